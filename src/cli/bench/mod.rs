//! `bench`.

mod replay;
mod servers;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::flags::{BackendModules, EngineFlags, MAX_TOKENS, MODEL_HELP, Output};
use super::models::installed_models;
use super::values::{count, plot_path, seconds};
use crate::bench;
use crate::bench::speculation;
use crate::shared::paths::Paths;
use crate::shared::{files, llama, signals};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time to the first token: cold, live, from disk and after a restart
    Cache(CacheArgs),
    /// An agent's day: what is computed twice, written and copied, and the longest pause
    Agent(AgentArgs),
    /// Plain against assisted decoding, for each drafter
    Speculation(SpeculationArgs),
    /// Throughput and latency with 1, 2, 4 ... 128 prompts at once
    Concurrency(servers::ConcurrencyArgs),
    /// Streamed requests of several sizes, and an agent's turns
    Requests(servers::RequestsArgs),
    /// How well a model predicts a text, with each type of KV
    Perplexity(PerplexityArgs),
    /// The time for each token and each turn in which no device computes
    Overhead(OverheadArgs),
    /// The time for each token of a reply in the grammar and the parser of calls
    Calls(CallsArgs),
    /// How fast each device moves its memory, which limits decoding
    Bandwidth(BandwidthArgs),
    /// Draw saved sweeps together
    Plot(PlotArgs),
}

#[derive(clap::Args)]
pub struct PlotArgs {
    /// The CSV or JSON of `serve --bench-ctx`, or the CSV of ds4-bench
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[arg(long, value_name = "FILE.svg", value_parser = plot_path)]
    plot: PathBuf,
}

#[derive(clap::Args)]
pub struct AgentArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The length that the conversation reaches
    #[arg(long, value_name = "TOKENS", default_value_t = 100_000, value_parser = count(1000, MAX_TOKENS))]
    tokens: usize,
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = count(8, 10_000))]
    turns: usize,
    /// The length of each of its two pauses
    #[arg(long, value_name = "SECONDS", default_value = "75", value_parser = seconds)]
    pause: Duration,
    /// Play a day in the shape of this agent's requests instead, through its dialect
    #[arg(long, value_name = "AGENT", value_enum, ignore_case = true, conflicts_with_all = ["turns", "pause"])]
    like: Option<bench::replay::Agent>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(clap::Args)]
pub struct BandwidthArgs {
    /// CPU threads [default: one for each performance core]
    #[arg(long, short = 't', value_name = "N", value_parser = count(1, 512))]
    threads: Option<usize>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    modules: BackendModules,
}

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct PerplexityArgs {
    #[arg(help = format!("{MODEL_HELP} [default: the installed model, if there is just one]"))]
    model: Option<String>,
    file: PathBuf,
    /// The text is scored in parts of this length
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = count(2, MAX_TOKENS))]
    chunk: usize,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(clap::Args)]
pub struct OverheadArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Lengths of context
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', default_value = "1000", value_parser = count(1, MAX_TOKENS))]
    depths: Vec<usize>,
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count(1, MAX_TOKENS))]
    gen_tokens: usize,
    /// Replies to take the median of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count(1, 1000))]
    repeat: usize,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(clap::Args)]
pub struct CallsArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// How many tools are on offer
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count(1, 512))]
    tools: usize,
    #[arg(long, value_name = "N", default_value_t = 30_000, value_parser = count(100, MAX_TOKENS))]
    gen_tokens: usize,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(clap::Args)]
pub struct SpeculationArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// [default: all that suit the model]
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    cases: Vec<speculation::Case>,
    /// Speech for a Whisper to transcribe
    #[arg(long, value_name = "FILE")]
    audio: Option<PathBuf>,
    /// Requests that run at the same time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1, 255))]
    clients: usize,
    /// Words of prose to put before each case
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count(0, MAX_TOKENS))]
    words: usize,
    /// The longest reply
    #[arg(long, value_name = "N", default_value_t = 192, value_parser = count(2, MAX_TOKENS))]
    gen_tokens: usize,
    /// Alternating runs to take the median of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count(1, 1000))]
    repeat: usize,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(clap::Args)]
pub struct CacheArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Prompt lengths
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', default_value = "256,1024,2100", value_parser = count(2, MAX_TOKENS))]
    lengths: Vec<usize>,
    /// Trials to take the median of
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1, 1000))]
    repeat: usize,
    #[command(flatten)]
    output: Output,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg", value_parser = plot_path)]
    plot: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(command: &Command, paths: &Paths) -> Result<()> {
    match command {
        Command::Cache(args) => cache(args, paths),
        Command::Agent(args) => agent(args, paths),
        Command::Speculation(args) => speculation(args, paths),
        Command::Concurrency(args) => servers::concurrency(args, paths),
        Command::Requests(args) => servers::requests(args, paths),
        Command::Perplexity(args) => perplexity(args, paths),
        Command::Overhead(args) => overhead(args, paths),
        Command::Calls(args) => calls(args, paths),
        Command::Bandwidth(args) => bandwidth(args),
        Command::Plot(args) => bench::sweep::plot_saved(&args.files, &args.plot),
    }
}

fn agent(args: &AgentArgs, paths: &Paths) -> Result<()> {
    let (name, settings) = args.engine.resolve(&args.model, paths)?;
    let report = bench::describe_run(&name, &settings);
    let folder = args.engine.cache.path(paths);
    let options =
        bench::agent::Options { tokens: args.tokens, turns: args.turns, pause: args.pause };
    let table = match args.like {
        Some(agent) => replay::run(settings, &folder, agent, args.tokens)?,
        None => measure(bench::agent::run(settings, &folder, &options))?,
    };
    bench::print(&table, report, args.output.format)
}

fn calls(args: &CallsArgs, paths: &Paths) -> Result<()> {
    let (name, settings) = args.engine.resolve(&args.model, paths)?;
    let table = bench::calls::run(&settings, args.tools, args.gen_tokens)?;
    bench::print(&table, bench::describe_run(&name, &settings), args.output.format)
}

fn bandwidth(args: &BandwidthArgs) -> Result<()> {
    args.modules.load()?;
    let threads = args.threads.unwrap_or_else(llama::default_threads);
    bench::bandwidth::run(threads)?.print(args.output.format)
}

fn cache(args: &CacheArgs, paths: &Paths) -> Result<()> {
    let (name, settings) = args.engine.resolve(&args.model, paths)?;
    let folder = args.engine.cache.path(paths);
    let results = measure(bench::cache::run(settings, &folder, &args.lengths, args.repeat))?;
    results.print(&name, args.output.format)?;
    args.plot.as_ref().map_or(Ok(()), |path| results.plot(&name, path))
}

fn speculation(args: &SpeculationArgs, paths: &Paths) -> Result<()> {
    let (name, placements) = args.engine.resolve_each_placement(&args.model, paths)?;
    let options = speculation::Options {
        cases: &args.cases,
        audio: args.audio.as_deref(),
        clients: args.clients,
        words: args.words,
        gen_tokens: args.gen_tokens,
        repeat: args.repeat,
    };
    let table = measure(speculation::run(&placements, &options))?;
    bench::print(&table, bench::describe_run(&name, &placements[0]), args.output.format)
}

fn perplexity(args: &PerplexityArgs, paths: &Paths) -> Result<()> {
    let text = files::read_text(&args.file)?;
    let models = args
        .model
        .clone()
        .map_or_else(|| installed_models(&args.engine, paths), |model| Ok(vec![model]))?;
    ensure!(models.len() == 1, "name a model before the file: {}", models.join(", "));
    let (name, settings) = args.engine.resolve(&models[0], paths)?;
    let report = bench::describe_run(&name, &settings);
    bench::print(
        &measure(bench::perplexity::run(settings, &text, args.chunk))?,
        report,
        args.output.format,
    )
}

fn overhead(args: &OverheadArgs, paths: &Paths) -> Result<()> {
    let (name, settings) = args.engine.resolve(&args.model, paths)?;
    let report = bench::describe_run(&name, &settings);
    let folder = args.engine.cache.path(paths);
    let table = measure(bench::overhead::run(
        settings,
        &folder,
        &args.depths,
        args.gen_tokens,
        args.repeat,
    ))?;
    bench::print(&table, report, args.output.format)
}

/// Dropping a benchmark deletes its files, which a signal's default action would not.
fn measure<T>(benchmark: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = signals::runtime()?;
    let outcome = runtime.block_on(async {
        tokio::select! {
            results = benchmark => results,
            () = signals::termination()? => Err(anyhow!("interrupted")),
        }
    });
    runtime.shutdown_background();
    outcome
}
