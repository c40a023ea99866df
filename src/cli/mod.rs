//! The command line: one file for each subcommand, and one place where errors are printed.

mod bench;
mod cache;
mod choice;
mod client;
mod connection;
mod doctor;
mod flags;
mod keys;
mod launch;
mod local;
mod manual;
mod models;
mod node;
mod oracle;
mod plan;
mod roster;
mod run;
mod running;
mod serve;
mod servers;
mod spellings;
mod transcribe;
mod tune;
mod values;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing::info;

use crate::shared::paths::Paths;
use crate::shared::{device, llama, log};

#[derive(Parser)]
#[command(
    version,
    args_override_self = true,
    about,
    after_help = "State lives in LONGWICK_HOME, if set. LONGWICK_LOG=debug shows llama.cpp's own log."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Also add the log to this file
    #[arg(long, global = true, env = log::FILE_VARIABLE, value_name = "FILE", help_heading = "Any command")]
    log_file: Option<PathBuf>,
    /// Ask the hub for nothing, as HF_HUB_OFFLINE does
    #[arg(long, global = true, help_heading = "Any command")]
    offline: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Serve models over HTTP, or sweep one's context with --bench-ctx
    Serve(serve::Args),
    /// Answer one prompt, or chat in the terminal
    Run(run::Args),
    /// Turn speech into text or subtitles
    Transcribe(transcribe::Args),
    /// Start a coding agent on a model
    Launch(launch::Args),
    /// Download or update models, converting them if need be
    Pull(models::Pull),
    /// Show the installed models and the catalogue
    List(flags::Output),
    /// Delete installed models
    Rm(models::Names),
    /// Show a model's size, quant, context, settings and template
    Show(running::Show),
    /// Show the models that running servers have loaded
    Ps(running::Ps),
    /// Have a running server unload a model
    Stop(running::Stop),
    /// Rank the catalogue for this machine, or show how one model fits; no weights are fetched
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
    /// Check that a model's KV comes through saving, growth, forks and rollbacks unchanged
    Oracle(oracle::Args),
    /// Lend this machine's devices to a server elsewhere
    Node(node::Args),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// Measure a model's sizes, for its entry in the built-in catalogue
    #[command(hide = true)]
    Sizes(choice::SizesArgs),
    #[command(hide = true)]
    Worker,
    #[command(hide = true)]
    Sweep,
}

pub fn main() -> ExitCode {
    let (arguments, notes) = spellings::translate(std::env::args_os().collect());
    match run(Cli::parse_from(arguments), &notes) {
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

fn run(Cli { command, log_file, offline }: Cli, notes: &[String]) -> Result<()> {
    log::start(log_file)?;
    if offline {
        crate::shared::models::go_offline();
    }
    notes.iter().for_each(|note| info!("{note}"));
    device::check_instructions()?;
    llama::check_cpu_kernels()?;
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
        Command::Transcribe(args) => transcribe::run(&args, &paths),
        Command::Launch(args) => launch::run(&args, &paths),
        Command::Pull(args) => models::pull(&args, &paths),
        Command::Show(args) => running::show(&args, &paths),
        Command::Ps(args) => running::list(&args, &paths),
        Command::Stop(args) => running::stop(&args, &paths),
        Command::List(output) => models::list(&output, &paths),
        Command::Rm(names) => models::remove(&names, &paths),
        Command::Plan(args) => plan::run(&args, &paths),
        Command::Cache(args) => cache::run(&args, &paths),
        Command::Bench(command) => bench::run(&command, &paths),
        Command::Tune(args) => tune::run(&args, &paths),
        Command::Completions { shell } => manual::completions(shell),
        Command::Manual { folder } => manual::write_pages(&folder),
        Command::Doctor(args) => doctor::run(&args, &paths),
        Command::Oracle(args) => oracle::run(&args, &paths),
        Command::Node(args) => node::run(&args),
        Command::Sizes(args) => choice::print_sizes(&args, &paths),
        Command::Worker => crate::worker::run(),
        Command::Sweep => crate::bench::sweep::ordered::run(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_flags_clash() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
