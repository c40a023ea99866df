//! `tune`.

use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use super::flags::{EngineFlags, MAX_TOKENS, MODEL_HELP, Output};
use super::values::{count, seconds};
use crate::bench;
use crate::shared::paths::Paths;
use crate::tune::{self, Tuning};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// No new trial starts after this long
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    seconds: Duration,
    /// How full the context is in the deep trials, if the machine gets that far in a sixth of the time
    #[arg(long, value_name = "TOKENS", default_value_t = 16384, value_parser = count(16, MAX_TOKENS))]
    depth: usize,
    /// Let flash attention change, although this model's stored prompts then no longer match
    #[arg(long)]
    orphan_cache: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    let (name, settings) = args.engine.resolve_untuned(&args.model, paths)?;
    let path = Tuning::path(&paths.tuning, &settings.weights[0]);
    let before = Tuning::load(&path);
    let options = tune::Options {
        time: args.seconds,
        depth: args.depth,
        given: args.engine.given(),
        may_orphan_cache: args.orphan_cache,
    };
    let (best, table) = tune::run(&settings, before, &options)?;
    best.store(&path)?;
    info!("stored in {}; `serve` uses it wherever no flag says otherwise", path.display());
    if best.flash_attention != before.flash_attention {
        warn!(
            "flash attention has changed, so prompts that were stored for this model will be computed again"
        );
    }
    bench::print(&table, bench::describe_run(&name, &settings), args.output.format)
}
