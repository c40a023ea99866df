//! The context sweep: prefill speed, decode speed and KV bytes at growing depths.

mod earlier;
mod frontiers;
mod report;
mod sample;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use indicatif::ProgressBar;
use tracing::info;

use self::earlier::Earlier;
pub use self::frontiers::Frontiers;
pub use self::report::Sweep;
use self::sample::Sample;
use super::text;
use crate::chat::Encoded;
use crate::engine::{Origin, Pace};
use crate::kv::Patience;
use crate::plan::{Budget, Plan};
use crate::protocol::{Event, PromptInput, Request, Sampling, Settings, Token, millis};
use crate::worker::{self, Intake, LlamaEngine, Machine};
use crate::{files, progress};

const WARM_UP_TOKENS: usize = 64;

pub struct Options {
    pub frontiers: Frontiers,
    pub gen_tokens: usize,
    pub repeat: usize,
    pub prompt_file: Option<PathBuf>,
    pub compare: Option<PathBuf>,
}

pub fn run(mut settings: Settings, options: &Options) -> Result<Sweep> {
    let own_text = options.prompt_file.as_deref().map(files::read_text).transpose()?;
    let earlier = options.compare.as_deref().map(Earlier::read).transpose()?;
    let frontiers = choose_frontiers(&settings, options)?;
    let last = frontiers[frontiers.len() - 1];
    // The token that the last step samples needs a place too, though it is never computed.
    let room = last.max(WARM_UP_TOKENS) + options.gen_tokens + 1;
    settings = Settings {
        ctx_size: Some(room),
        kv_reserve: room,
        cache: None,
        logs_requests: false,
        ..settings
    };
    let loaded = worker::load(&settings, &Machine::alone(&settings), || true)?;
    let decoder =
        loaded.decoder.context("this model makes embeddings, so there is no decoding to sweep")?;
    let (mut engine, intake) = (decoder.engine, loaded.intake);

    let text = own_text.unwrap_or_else(|| text::prose(last, 0));
    let tokens = intake.tokenize(&PromptInput::Text { text, add_special: true })?;
    ensure!(
        tokens.len() >= last,
        "the prompt file has {} tokens, but the last frontier needs {last}",
        tokens.len()
    );
    let warm_up = &tokens[..WARM_UP_TOKENS.min(last)];
    visit(&mut engine, &intake, warm_up, options.gen_tokens.min(4), &ProgressBar::hidden())?;

    let bar =
        progress::count("sweep", options.repeat * (last + frontiers.len() * options.gen_tokens));
    let mut samples: Vec<Vec<Sample>> = frontiers.iter().map(|_| Vec::new()).collect();
    for _ in 0..options.repeat {
        engine.rewind(0);
        for (&frontier, samples) in frontiers.iter().zip(&mut samples) {
            let sample =
                visit(&mut engine, &intake, &tokens[..frontier], options.gen_tokens, &bar)?;
            let (prefill, decode) = (sample.prefill_rate(), sample.decode_rate(0));
            bar.suspend(|| {
                info!("{frontier} of {last} tokens: prefill {prefill:.0}/s, decode {decode:.1}/s")
            });
            samples.push(sample);
        }
    }
    Ok(Sweep { settings, frontiers, samples, earlier })
}

fn choose_frontiers(settings: &Settings, options: &Options) -> Result<Vec<usize>> {
    let plan = Plan::new(settings, Budget::here(settings)?)?;
    plan.check()?;
    // Where memory sets the context, the generated tokens must fit inside it too.
    let is_tight = plan.max_shape.cells <= plan.context_tokens + options.gen_tokens
        && settings.ctx_size.is_none();
    options.frontiers.within(plan.context_tokens.saturating_sub(if is_tight {
        options.gen_tokens + 1
    } else {
        0
    }))
}

/// Prefills what is new of `prompt`, decodes, and goes back to the end of the prompt.
fn visit(
    engine: &mut LlamaEngine,
    intake: &Intake,
    prompt: &[Token],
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
    let mut encoded = Encoded { tokens: prompt.to_vec(), ..Encoded::default() };
    encoded.landmarks.history_end = Some(prompt.len());
    let origin =
        Origin { id: 0, request, cancellation: Default::default(), received: Instant::now() };
    intake
        .choices(&Arc::new(origin), vec![encoded])
        .into_iter()
        .for_each(|sequence| engine.submit(sequence));

    let (mut steps, mut is_decoding) = (Vec::new(), false);
    loop {
        let (started, computed) = (Instant::now(), engine.tokens_done());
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
                    let (prefill_tokens, prefill_ms) =
                        (usage.stats.prefill_tokens, usage.stats.prefill_ms);
                    return Ok(Sample {
                        prefill_tokens,
                        prefill_ms,
                        steps,
                        kv_bytes: engine.rewind(prompt.len()),
                    });
                }
                _ => is_decoding = true,
            }
        }
    }
}
