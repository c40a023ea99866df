//! A visit to one frontier, and what it measures.

use anyhow::{Context as _, Result};
use indicatif::ProgressBar;

use crate::shared::protocol::{
    DeviceUsage, Event, ExpertCache, Phases, PromptInput, Request, Sampling, Stats, Token, Usage,
    per_second,
};
use crate::worker::EmbeddedWorker;
use crate::worker::kv::kv_bytes;

pub struct Sample {
    /// Of the request that read the prompt up to the frontier.
    pub prefill: Stats,
    /// Of the one that went on from there. Its prefill, of one token, is the first decode step.
    decode: Usage,
    /// The KV at the frontier, by device.
    pub kv_read: Vec<(String, u64)>,
    /// Before its decode steps, and after them.
    pub expert_cache: Option<(ExpertCache, ExpertCache)>,
}

impl Sample {
    /// Prefills what is new of `text` up to the frontier, and decodes from there.
    pub fn take(
        worker: &mut EmbeddedWorker,
        text: &[Token],
        frontier: usize,
        gen_tokens: usize,
        bar: &ProgressBar,
    ) -> Result<Self> {
        let (prompt, rest) = text.split_at(frontier);
        let reading = Request {
            will_be_extended: true,
            reports_progress: true,
            // A reply that began as the text goes on would do some of the next frontier's prefill.
            logit_bias: rest.first().map(|&next| (next, f32::NEG_INFINITY)).into_iter().collect(),
            ..greedy(prompt, 1)
        };
        let (first_token, prefill) = complete(worker, reading, bar)?;
        let before = worker.ledger();
        let (_, decode) =
            complete(worker, greedy(&[prompt, &[first_token]].concat(), gen_tokens), bar)?;
        Ok(Self {
            kv_read: share_out(prefill.stats.kv_bytes, before.devices),
            expert_cache: before.expert_cache.zip(worker.ledger().expert_cache),
            prefill: prefill.stats,
            decode,
        })
    }

    pub fn prefill_rate(&self) -> f64 {
        per_second(self.prefill.prefill_tokens, self.prefill.prefill_ms)
    }

    pub fn decoded(&self) -> usize {
        self.decode.completion_tokens
    }

    pub fn decode_steps(&self) -> usize {
        self.decoded() - self.decode.draft_tokens_accepted
    }

    pub fn decode_phases(&self) -> Phases {
        let mut phases = self.decode.stats.prefill_phases;
        phases.add(&self.decode.stats.decode_phases);
        phases
    }

    pub fn decode_ms(&self) -> f64 {
        self.first_step_ms() + self.decode.stats.decode_ms
    }

    pub fn decode_rate(&self) -> f64 {
        per_second(self.decoded(), self.decode_ms())
    }

    pub fn first_step_ms(&self) -> f64 {
        self.decode.stats.prefill_ms
    }

    /// Those after the first decode step.
    pub fn steady_tokens(&self) -> usize {
        self.decoded() - 1
    }

    pub fn steady_rate(&self) -> f64 {
        per_second(self.steady_tokens(), self.decode.stats.decode_ms)
    }

    pub fn expert_hit_share(&self) -> f64 {
        let (before, after) = self.expert_cache.unwrap_or_default();
        (after.hits - before.hits) as f64 / (after.lookups - before.lookups).max(1) as f64
    }
}

/// Runs each kind of step once, and leaves nothing for the first frontier to reuse.
pub fn warm_up(worker: &mut EmbeddedWorker, prompt: &[Token], gen_tokens: usize) -> Result<()> {
    let request = Request { cache_prompt: false, ..greedy(prompt, gen_tokens + 1) };
    complete(worker, request, &ProgressBar::hidden()).map(drop)
}

fn greedy(prompt: &[Token], tokens: usize) -> Request {
    Request {
        max_tokens: Some(tokens),
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        ignore_eos: true,
        // A frontier's figures would otherwise depend on the frontiers before it.
        lends_reply: false,
        ..Request::new([PromptInput::Tokens(prompt.into())])
    }
}

/// Returns the reply's last token, and its usage.
fn complete(
    worker: &mut EmbeddedWorker,
    request: Request,
    bar: &ProgressBar,
) -> Result<(Token, Usage)> {
    let counts_reply = !request.reports_progress;
    let start = bar.position();
    let mut last = None;
    worker.submit(request)?;
    loop {
        match worker.next_event()? {
            Event::Progress { progress, .. } => {
                bar.set_position(start + (progress.processed - progress.cache) as u64)
            }
            Event::Delta(delta) => {
                bar.inc(counts_reply.into());
                last = Some(delta.token);
            }
            Event::Finished { usage, .. } => {
                return Ok((last.context("the model gave no token")?, *usage));
            }
            Event::Scored { .. } => {}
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
