//! The context sweep: prefill speed, decode speed and KV bytes at growing depths.

mod frontiers;
pub mod ordered;
mod report;
mod sample;
mod series;
mod variant;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use indicatif::ProgressBar;
use tracing::info;

pub use self::frontiers::Frontiers;
pub use self::report::Sweep;
use self::sample::Sample;
use self::series::Series;
pub use self::variant::Variant;
use super::{alternating, text};
use crate::shared::protocol::{
    DeviceUsage, Event, PromptCell, PromptInput, Request, Sampling, Settings, millis,
};
use crate::shared::{files, progress};
use crate::worker::chat::Encoded;
use crate::worker::engine::{Origin, Pace};
use crate::worker::kv::{Patience, kv_bytes};
use crate::worker::plan::{Budget, Plan};
use crate::worker::{self, Intake, LlamaEngine, Machine};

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

/// A loaded model, and the text that it reads.
struct Subject {
    variant: Variant,
    engine: LlamaEngine,
    intake: Intake,
    tokens: Vec<PromptCell>,
}

/// The variants take turns, since memory may hold only one.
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
    let mut loaded: Option<Subject> = None;
    for repeat in 0..options.repeat {
        for (at, _) in alternating(&vec![(); runs.len()], repeat) {
            let run = &mut runs[at];
            let kept = loaded.take().filter(|subject| subject.variant == run.variant);
            let subject = kept.map_or_else(|| run.load(own_text.as_deref(), options), Ok)?;
            run.sweep(loaded.insert(subject), options.gen_tokens, &bar)?;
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
        let mut settings =
            Settings { ctx_size: Some(room), cache: None, logs_requests: false, ..settings };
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

    fn load(&self, own_text: Option<&str>, options: &Options) -> Result<Subject> {
        let loaded = worker::load(&self.settings, &Machine::alone(&self.settings), || true)?;
        let decoder = loaded
            .decoder
            .context("this model makes embeddings, so there is no decoding to sweep")?;
        let mut engine = decoder.engine;
        let intake = loaded.intake;
        let last = self.last_frontier();
        let text = own_text.map_or_else(|| text::prose(last, 0), String::from);
        let tokens = intake.tokenize(
            PromptInput::Text { text, add_special: true },
            Default::default(),
            &Default::default(),
        )?;
        ensure!(
            tokens.len() >= last,
            "the prompt file has {} tokens, but the last frontier needs {last}",
            tokens.len()
        );
        let warm_up = &tokens[..WARM_UP_TOKENS.min(last)];
        visit(&mut engine, &intake, warm_up, options.gen_tokens.min(4), &ProgressBar::hidden())?;
        Ok(Subject { variant: self.variant, engine, intake, tokens })
    }

    fn sweep(&mut self, subject: &mut Subject, gen_tokens: usize, bar: &ProgressBar) -> Result<()> {
        let Subject { engine, intake, tokens, variant } = subject;
        let last = self.last_frontier();
        engine.rewind(0);
        if engine.ledger().expert_cache.is_some() {
            engine.shrink();
        }
        for (&frontier, samples) in self.frontiers.iter().zip(&mut self.samples) {
            let sample = visit(engine, intake, &tokens[..frontier], gen_tokens, bar)?;
            let prefill = sample.prefill_rate();
            let decode = sample.decode_rate(0);
            let place = format!("{frontier} of {last} tokens {variant}");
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

/// Prefills what is new of `prompt`, decodes, and goes back to the end of the prompt.
fn visit(
    engine: &mut LlamaEngine,
    intake: &Intake,
    prompt: &[PromptCell],
    gen_tokens: usize,
    bar: &ProgressBar,
) -> Result<Sample> {
    let request = Request {
        // The prefill gives the first token, so this makes `gen_tokens` decode steps.
        max_tokens: Some(gen_tokens + 1),
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        ignore_eos: true,
        ..Request::new([])
    };
    let mut encoded = Encoded { cells: prompt.to_vec(), ..Encoded::default() };
    encoded.landmarks.history_end = Some(prompt.len());
    let origin =
        Origin { id: 0, request, cancellation: Default::default(), received: Instant::now() };
    intake
        .choices(&Arc::new(origin), vec![encoded])
        .into_iter()
        .for_each(|sequence| engine.submit(sequence));

    let mut steps = Vec::new();
    let mut is_decoding = false;
    let mut experts_before = None;
    loop {
        let started = Instant::now();
        let computed = engine.tokens_done();
        if engine.step()? == Pace::Retry {
            std::thread::sleep(Patience::PAUSE);
        }
        let tokens = engine.tokens_done() - computed;
        steps.extend(
            (is_decoding && tokens > 0).then(|| (tokens as usize, millis(started.elapsed()))),
        );
        bar.inc(tokens);
        for (_, event) in engine.take_events() {
            match event? {
                Event::Finished { usage, .. } => {
                    let kv_bytes = engine.rewind(prompt.len());
                    let ledger = engine.ledger();
                    let kv_read = share_out(kv_bytes, ledger.devices);
                    let expert_cache = experts_before.zip(ledger.expert_cache);
                    return Ok(Sample {
                        stats: usage.stats,
                        steps,
                        kv_bytes,
                        kv_read,
                        expert_cache,
                    });
                }
                _ if is_decoding => {}
                _ => {
                    is_decoding = true;
                    experts_before = engine.ledger().expert_cache;
                }
            }
        }
    }
}

/// In proportion to the KV that each device has.
fn share_out(bytes: u64, devices: Vec<DeviceUsage>) -> Vec<(String, u64)> {
    let share = bytes as f64 / kv_bytes(&devices).max(1) as f64;
    devices
        .into_iter()
        .map(|device| (device.name, (device.kv_bytes as f64 * share) as u64))
        .collect()
}
