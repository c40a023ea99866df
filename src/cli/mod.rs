//! The command line: one file for each subcommand, and one place where errors are printed.

mod bench;
mod cache;
mod doctor;
mod flags;
mod manual;
mod models;
mod node;
mod plan;
mod run;
mod serve;
mod tune;
mod values;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::paths::{Paths, variable};
use crate::{device, llama};

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "State lives in LONGWICK_HOME, if set. LONGWICK_LOG=debug shows llama.cpp's own log."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve models over HTTP, or sweep one's context with --bench-ctx
    Serve(serve::Args),
    /// Answer one prompt, or chat in the terminal
    Run(run::Args),
    /// Download models, converting them if need be
    Pull(models::Names),
    /// Show the installed models and the catalogue
    List(flags::Output),
    /// Delete installed models
    Rm(models::Names),
    /// Show what fits in memory, without loading weights
    Plan(plan::Args),
    /// Inspect the prompt cache
    Cache(cache::Args),
    /// Take other measurements
    #[command(subcommand)]
    Bench(bench::Command),
    /// Find the fastest settings for a model on this machine, for `serve` to use
    Tune(tune::Args),
    /// Report devices, drivers and this build's abilities, or try a model's template
    Doctor(doctor::Args),
    /// Lend this machine's devices to a server elsewhere
    Node(node::Args),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
    #[command(hide = true)]
    Worker,
}

pub fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the output, such as `head`, has seen enough.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    start_log()?;
    device::check_instructions()?;
    if !matches!(command, Command::Worker) {
        llama::on_abort(|reason| {
            eprintln!("error: {reason}");
            std::process::exit(1);
        });
    }
    let paths = Paths::from_env()?;
    match command {
        Command::Serve(args) => serve::run(args, &paths),
        Command::Run(args) => run::run(&args, &paths),
        Command::Pull(names) => models::pull(&names, &paths),
        Command::List(output) => models::list(&output, &paths),
        Command::Rm(names) => models::remove(&names, &paths),
        Command::Plan(args) => plan::run(&args, &paths),
        Command::Cache(args) => cache::run(&args, &paths),
        Command::Bench(command) => bench::run(&command, &paths),
        Command::Tune(args) => tune::run(&args, &paths),
        Command::Completions { shell } => manual::completions(shell),
        Command::Manual { folder } => manual::write_pages(&folder),
        Command::Doctor(args) => doctor::run(&args, &paths),
        Command::Node(args) => node::run(&args),
        Command::Worker => crate::worker::run(),
    }
}

fn start_log() -> Result<()> {
    let level = variable("LONGWICK_LOG").map_or(Ok(Level::INFO), |level| level.parse());
    let level =
        level.map_err(|_| anyhow::anyhow!("LONGWICK_LOG must be error, warn, info or debug"))?;
    let has_colour = io::stderr().is_terminal() && variable("NO_COLOR").is_none();
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(has_colour)
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(Targets::new().with_target("longwick", level))
        .init();
    Ok(())
}
