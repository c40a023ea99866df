//! `bench`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::flags::{EngineFlags, MODEL_HELP, MOST_TOKENS, Output, count};
use crate::paths::Paths;
use crate::{bench, signals};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time to the first token: cold, live, from disk and after a restart
    Cache(CacheArgs),
}

#[derive(clap::Args)]
pub struct CacheArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Prompt lengths
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', default_value = "256,1024,2100", value_parser = count(2, MOST_TOKENS))]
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

pub fn run(Command::Cache(args): &Command, paths: &Paths) -> Result<()> {
    let (name, settings) = args.engine.resolve(&args.model, paths)?;
    let folder = args.engine.cache.path(paths);
    let results = signals::runtime()?.block_on(async {
        // Dropping the benchmark deletes its cache, which the signal's default action would not.
        tokio::select! {
            results = bench::cache::run(settings, &folder, &args.lengths, args.repeat) => results,
            () = signals::termination()? => Err(anyhow!("interrupted")),
        }
    })?;
    results.print(&name, args.output.format)?;
    args.plot.as_ref().map_or(Ok(()), |path| results.plot(&name, path))
}

/// Finds a bad path before the measurement, not after it.
pub fn plot_path(text: &str) -> Result<PathBuf, String> {
    let path = Path::new(text);
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        return Err("the plot is an SVG file, so its name must end in .svg".into());
    }
    match path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
        Some(folder) => Err(format!("there is no folder {}", folder.display())),
        None => Ok(path.to_owned()),
    }
}
