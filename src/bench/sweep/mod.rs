//! The context sweep: prefill speed, decode speed and KV bytes at growing depths.

mod frontiers;
pub mod ordered;
mod report;
mod sample;
mod series;
mod variant;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use tracing::info;

pub use self::frontiers::Frontiers;
pub use self::report::Sweep;
use self::sample::Sample;
use self::series::Series;
pub use self::variant::Variant;
use super::{alternating, text};
use crate::shared::protocol::{Defaults, Settings, Token};
use crate::shared::{files, progress};
use crate::worker::EmbeddedWorker;
use crate::worker::plan::{Budget, Plan};

const WARM_UP_TOKENS: usize = 64;

pub struct Options {
    pub frontiers: Frontiers,
    pub gen_tokens: usize,
    pub repeat: usize,
    pub prompt_file: Option<PathBuf>,
    pub compare: Option<PathBuf>,
}

/// The measurements with one variant.
struct Run {
    variant: Variant,
    settings: Settings,
    frontiers: Vec<usize>,
    /// What a decode step reads of the weights on each device.
    weights_read: Vec<(String, u64)>,
    /// For each frontier, one from each repeat.
    samples: Vec<Vec<Sample>>,
}

/// The variants take turns, and each turn loads the model anew, so that none gains from an earlier one.
pub fn run(variants: Vec<(Variant, Settings)>, options: &Options) -> Result<Sweep> {
    let own_text = options.prompt_file.as_deref().map(files::read_text).transpose()?;
    let earlier = options.compare.as_deref().map(Series::read).transpose()?.unwrap_or_default();
    let plan =
        |(variant, settings): (Variant, Settings)| match Run::plan(variant, settings, options) {
            Err(error) if variant != Variant::default() => {
                Err(error.context(format!("with {variant}")))
            }
            run => run,
        };
    let mut runs: Vec<_> = variants.into_iter().map(plan).collect::<Result<_>>()?;

    let tokens = |run: &Run| run.last_frontier() + run.frontiers.len() * options.gen_tokens;
    let bar = progress::count("sweep", options.repeat * runs.iter().map(tokens).sum::<usize>());
    for repeat in 0..options.repeat {
        for (at, _) in alternating(&vec![(); runs.len()], repeat) {
            runs[at].sweep(own_text.as_deref(), options.gen_tokens, &bar)?;
        }
    }
    Ok(Sweep { runs, earlier })
}

/// Draws saved sweeps together.
pub fn plot_saved(files: &[PathBuf], path: &Path) -> Result<()> {
    let series: Vec<_> = files.iter().map(|file| Series::read(file)).collect::<Result<_>>()?;
    series::draw(series.iter().flatten(), "context sweep", path)
}

impl Run {
    fn plan(variant: Variant, settings: Settings, options: &Options) -> Result<Self> {
        let frontiers = choose_frontiers(&settings, options)?;
        // The token that the last step samples needs a place too, though it is never computed.
        let room = frontiers[frontiers.len() - 1].max(WARM_UP_TOKENS) + options.gen_tokens + 1;
        let mut settings = Settings {
            ctx_size: Some(room),
            // With more slots, each frontier's reply would stay in the context beside the next.
            parallel: settings.parallel.or(Some(1)),
            // A model's own stop strings would cut the replies short.
            defaults: Defaults::default(),
            cache: None,
            logs_requests: false,
            ..settings
        };
        let plan = Plan::new(&settings, Budget::here(&settings)?)?;
        // Experts have the KV's memory until it is needed, as they do when serving.
        if !plan.caches_experts() {
            settings.kv_reserve = room;
        }
        let weights_read = plan.weights_read().collect();
        let samples = frontiers.iter().map(|_| Vec::new()).collect();
        Ok(Self { variant, settings, frontiers, weights_read, samples })
    }

    fn last_frontier(&self) -> usize {
        self.frontiers[self.frontiers.len() - 1]
    }

    /// A worker that has warmed up, and the text that it is to read.
    fn load(
        &self,
        own_text: Option<&str>,
        gen_tokens: usize,
    ) -> Result<(EmbeddedWorker, Vec<Token>)> {
        let mut worker = EmbeddedWorker::load(&self.settings)?;
        let last = self.last_frontier();
        let tokens =
            worker.tokenize(own_text.map_or_else(|| text::prose(last, 0), String::from))?;
        ensure!(
            tokens.len() >= last,
            "the prompt file has {} tokens, but the last frontier needs {last}",
            tokens.len()
        );
        sample::warm_up(&mut worker, &tokens[..WARM_UP_TOKENS.min(last)], gen_tokens.min(4))?;
        Ok((worker, tokens))
    }

    fn sweep(
        &mut self,
        own_text: Option<&str>,
        gen_tokens: usize,
        bar: &ProgressBar,
    ) -> Result<()> {
        let (mut worker, tokens) = self.load(own_text, gen_tokens)?;
        let last = self.last_frontier();
        for (&frontier, samples) in self.frontiers.iter().zip(&mut self.samples) {
            let sample = Sample::take(&mut worker, &tokens, frontier, gen_tokens, bar)?;
            let prefill = sample.prefill_rate();
            let decode = sample.decode_rate();
            let place = format!("{frontier} of {last} tokens {}", self.variant);
            bar.suspend(|| {
                info!("{}: prefill {prefill:.0}/s, decode {decode:.1}/s", place.trim_end())
            });
            samples.push(sample);
        }
        Ok(())
    }
}

fn choose_frontiers(settings: &Settings, options: &Options) -> Result<Vec<usize>> {
    let plan = Plan::new(settings, Budget::here(settings)?)?;
    plan.check()?;
    // Where memory sets the context, the generated tokens must fit inside it too.
    let is_tight = plan.max_shape.cells <= plan.context_tokens + options.gen_tokens
        && settings.ctx_size.is_none();
    let reply = if is_tight { options.gen_tokens + 1 } else { 0 };
    options.frontiers.within(plan.context_tokens.saturating_sub(reply))
}
