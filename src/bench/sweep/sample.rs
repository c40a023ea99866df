//! A visit to one frontier, and what it measures.

use anyhow::Result;
use indicatif::ProgressBar;

use crate::shared::protocol::{
    DeviceUsage, Event, ExpertCache, PromptInput, Request, Sampling, Token, Usage, per_second,
};
use crate::worker::EmbeddedWorker;

pub struct Sample {
    pub usage: Usage,
    pub kv_bytes: u64,
    /// The same, by device.
    pub kv_read: Vec<(String, u64)>,
    /// Before its decode steps, and after them.
    pub expert_cache: Option<(ExpertCache, ExpertCache)>,
}

impl Sample {
    /// Prefills what is new of `prompt`, decodes, and leaves the worker at the end of the prompt.
    pub fn take(
        worker: &mut EmbeddedWorker,
        prompt: &[Token],
        gen_tokens: usize,
        bar: &ProgressBar,
    ) -> Result<Self> {
        // The prefill gives the first token, so this makes `gen_tokens` decode steps.
        worker.submit(Request { reports_progress: true, ..greedy(prompt, gen_tokens + 1) })?;
        let start = bar.position();
        let mut at_first_token = None;
        let usage = loop {
            match worker.next_event()? {
                Event::Progress { progress, .. } => {
                    bar.set_position(start + (progress.processed - progress.cache) as u64)
                }
                Event::Delta(_) if at_first_token.is_some() => bar.inc(1),
                Event::Delta(_) => at_first_token = Some(worker.ledger()),
                Event::Finished { usage, .. } => break *usage,
                Event::Scored { .. } => {}
            }
        };
        let experts_before = at_first_token.and_then(|ledger| ledger.expert_cache);
        let expert_cache = experts_before.zip(worker.ledger().expert_cache);

        // A reply of one token adds no KV, and takes the place of the longer one.
        let kv_bytes = finish(worker, greedy(prompt, 1))?.stats.kv_bytes;
        let kv_read = share_out(kv_bytes, worker.ledger().devices);
        Ok(Self { usage, kv_bytes, kv_read, expert_cache })
    }

    pub fn prefill_rate(&self) -> f64 {
        per_second(self.usage.stats.prefill_tokens, self.usage.stats.prefill_ms)
    }

    pub fn decoded(&self) -> usize {
        self.usage.completion_tokens - 1
    }

    pub fn decode_rate(&self) -> f64 {
        per_second(self.decoded(), self.usage.stats.decode_ms)
    }

    /// Those after the first decode step.
    pub fn steady_tokens(&self) -> usize {
        self.decoded() - self.usage.decode_steps.first_tokens
    }

    pub fn steady_rate(&self) -> f64 {
        let steady_ms = self.usage.stats.decode_ms - self.usage.decode_steps.first_ms;
        per_second(self.steady_tokens(), steady_ms)
    }

    pub fn expert_hit_share(&self) -> f64 {
        let (before, after) = self.expert_cache.unwrap_or_default();
        (after.hits - before.hits) as f64 / (after.lookups - before.lookups).max(1) as f64
    }
}

/// Runs each kind of step once, and leaves nothing for the first frontier to reuse.
pub fn warm_up(worker: &mut EmbeddedWorker, prompt: &[Token], gen_tokens: usize) -> Result<()> {
    finish(worker, Request { cache_prompt: false, ..greedy(prompt, gen_tokens + 1) }).map(drop)
}

fn greedy(prompt: &[Token], tokens: usize) -> Request {
    Request {
        max_tokens: Some(tokens),
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        ignore_eos: true,
        ..Request::new([PromptInput::Tokens(prompt.into())])
    }
}

fn finish(worker: &mut EmbeddedWorker, request: Request) -> Result<Usage> {
    worker.submit(request)?;
    loop {
        if let Event::Finished { usage, .. } = worker.next_event()? {
            return Ok(*usage);
        }
    }
}

/// In proportion to the KV that each device has.
fn share_out(bytes: u64, devices: Vec<DeviceUsage>) -> Vec<(String, u64)> {
    let allocated: u64 = devices.iter().map(|device| device.kv_bytes).sum();
    let share = bytes as f64 / allocated.max(1) as f64;
    devices
        .into_iter()
        .map(|device| (device.name, (device.kv_bytes as f64 * share) as u64))
        .collect()
}
