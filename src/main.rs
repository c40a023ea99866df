//! longwick serves GGUF models through llama.cpp. docs/architecture.md is the map.

mod bench;
mod cache;
mod chat;
mod cli;
mod cores;
mod device;
mod engine;
mod files;
mod http;
mod kv;
mod llama;
mod log;
mod models;
mod paths;
mod plan;
mod pool;
mod progress;
mod protocol;
mod report;
mod sampling;
mod seq2seq;
mod signals;
mod speculate;
mod speech;
#[cfg(test)]
mod testing;
mod tune;
mod worker;

fn main() -> std::process::ExitCode {
    cli::main()
}
