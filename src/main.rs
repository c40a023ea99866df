//! longwick serves GGUF models through llama.cpp. docs/architecture.md is the map.
//!
//! It serves with two kinds of process. The `server` speaks HTTP, and starts a `worker` for each
//! model, which computes. Both use what is in `shared`. `cli` reads the command line and starts
//! either. Commands such as `plan`, `doctor`, `tune` and the sweep run the worker's code in their
//! own process.

mod bench;
mod cli;
mod server;
mod shared;
mod tune;
mod worker;

fn main() -> std::process::ExitCode {
    cli::main()
}
