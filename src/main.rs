//! longwick serves GGUF models through llama.cpp. docs/architecture.md is the map.
//!
//! It runs as two kinds of process. The `server` speaks HTTP, and starts a `worker` for each model,
//! which computes. Both use what is in `shared`. `cli` reads the command line and starts either, or
//! one of the measurements in `bench` and `tune`.

mod bench;
mod cli;
mod server;
mod shared;
mod tune;
mod worker;

fn main() -> std::process::ExitCode {
    cli::main()
}
