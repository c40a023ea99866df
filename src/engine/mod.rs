//! The worker's loop: admit requests, plan a batch, decode it, apply the results.

mod admission;
mod dry;
mod embedding;
mod intake;
mod load;
mod logprobs;
mod memory;
mod resume;
mod sampler;
mod save;
mod scheduler;
mod sequence;
mod step;
pub mod worker;

use std::sync::Arc;

use tracing::info;

use self::embedding::Embeddings;
use self::memory::Memory;
pub use self::sampler::likeliest;
pub use self::sequence::Job;
use self::sequence::{Sequence, SpecialTokens};
use crate::kv::{Patience, SlotId};
use crate::llama::Model;
use crate::protocol::{
    DeviceUsage, Error, ErrorKind, Event, FinishReason, Ledger, ModelInfo, RequestId,
    SequenceState, SequenceUsage, Usage, per_second,
};
use crate::speculate::Speculator;

pub struct Engine {
    model: Arc<Model>,
    special: SpecialTokens,
    pub info: ModelInfo,
    prefill_beside_decode: usize,
    kv_budget_bytes: u64,
    memory: Memory,
    embeddings: Embeddings,
    speculator: Option<Speculator>,
    /// In order of arrival; parked sequences wait here too.
    waiting: Vec<Sequence>,
    /// In order of admission.
    running: Vec<(SlotId, Sequence)>,
    /// The next in line did not fit, and will not until something leaves.
    is_full: bool,
    /// With steps that are refused memory, since the last reply ended.
    step_patience: Patience,
    events: Vec<(RequestId, Event)>,
    logs_requests: bool,
    /// Since the start.
    pub prefilled_tokens: u64,
    pub generated_tokens: u64,
}

impl Engine {
    pub fn submit(&mut self, job: Job) {
        let mut sequence = Sequence::new(job, self.info.context_tokens, &self.special);
        let same_client =
            self.waiting.iter().filter(|other| other.client() == sequence.client()).count();
        let stats = &mut sequence.usage.stats;
        stats.queue_depth_at_submit = self.waiting.len() + 1;
        stats.client_queue_depth_at_submit = same_client + 1;
        stats.requested_logical_concurrency = self.info.parallel;
        self.waiting.push(sequence);
        self.is_full = false;
    }

    /// Stops a request. What it has computed stays cached, so a retry gets further.
    pub fn cancel(&mut self, id: RequestId) {
        self.embeddings.cancel(id);
        self.waiting.retain(|sequence| sequence.job.id != id);
        while let Some(at) = self.running.iter().position(|(_, sequence)| sequence.job.id == id) {
            let (slot, _) = self.running[at];
            info!("request {id} stopped after {} tokens", self.memory.slots[slot].tokens.len());
            self.leave(at);
        }
        self.is_full = false;
    }

    pub fn has_work(&self) -> bool {
        !self.running.is_empty()
            || !self.waiting.is_empty()
            || self.embeddings.ids().next().is_some()
    }

    /// Runs one batch, and returns what happened.
    pub fn step(&mut self) -> Vec<(RequestId, Event)> {
        self.make_room();
        self.admit();
        self.compute();
        self.events.extend(self.embeddings.step());
        self.memory.save_idle(false);
        std::mem::take(&mut self.events)
    }

    /// Waits for the writer to take what is still unsaved; for when no reply would be delayed.
    pub fn finish_saving(&mut self) {
        self.memory.save_idle(true);
    }

    /// Gives back the memory that idle sequences do not need.
    pub fn shrink(&mut self) {
        self.memory.release_stored(u64::MAX);
        self.memory.slots.shrink();
        self.embeddings.shrink();
    }

    /// Fails every request, and saves every sequence.
    pub fn shut_down(&mut self) -> Vec<(RequestId, Event)> {
        let sequences = self.running.iter().map(|(_, sequence)| sequence).chain(&self.waiting);
        let mut ids: Vec<_> =
            sequences.map(|sequence| sequence.job.id).chain(self.embeddings.ids()).collect();
        ids.dedup();
        for id in ids {
            self.fail(id, Error::new(ErrorKind::Unavailable, "the server is shutting down"));
        }
        self.finish_saving();
        self.memory.cache.iter().for_each(|cache| cache.writer.flush());
        std::mem::take(&mut self.events)
    }

    pub fn ledger(&self) -> Ledger {
        let drafter = self.speculator.as_ref().map_or_else(Vec::new, Speculator::usage);
        let mut ledger = self.memory.slots.ledger(self.kv_budget_bytes, drafter);
        for embedder in self.embeddings.usage() {
            DeviceUsage::named(&mut ledger.devices, &embedder.name).compute_bytes +=
                embedder.compute_bytes + embedder.kv_bytes;
        }
        (ledger.prefilled_tokens, ledger.generated_tokens) =
            (self.prefilled_tokens, self.generated_tokens);
        ledger.waiting_sequences = self.waiting.len();
        for parked in self.waiting.iter().filter(|sequence| sequence.was_parked()) {
            let kv_bytes = parked.snapshot.as_ref().map_or(0, |snapshot| snapshot.bytes());
            ledger.host_state_bytes += kv_bytes;
            ledger.sequences.push(SequenceUsage {
                state: SequenceState::Parked,
                tokens: parked.tokens.len(),
                kv_bytes,
            });
        }
        ledger
    }

    /// For benchmarks: takes every idle sequence back to `length`, and returns their state's size.
    pub fn rewind(&mut self, length: usize) -> u64 {
        self.speculator.iter_mut().for_each(Speculator::forget_replies);
        let slots = &mut self.memory.slots;
        let rewound = slots.idle().into_iter().map(|slot| {
            slots.rewind(slot, length);
            slots.context().state_bytes(slot)
        });
        rewound.sum()
    }

    fn finish(&mut self, at: usize, reason: FinishReason) {
        let kv_bytes = self.memory.slots.context().state_bytes(self.running[at].0);
        let Sequence { job, mut usage, tokens, .. } = self.leave(at);
        if let Some(speculator) = self.speculator.as_mut().filter(|_| job.request.cache_prompt) {
            speculator.remember(&tokens[usage.prompt_tokens..]);
        }
        usage.stats.kv_bytes = kv_bytes;
        usage.stats.execution_plan = match usage.stats.physical_execution_width {
            1 => "serial-c1".into(),
            width => format!("batched-w{width}"),
        };
        if self.logs_requests {
            log_request(job.id, &usage);
        }
        self.events
            .push((job.id, Event::Finished { choice: job.choice, reason, usage: Box::new(usage) }));
    }

    fn leave(&mut self, at: usize) -> Sequence {
        let (slot, mut sequence) = self.stop_running(at);
        self.memory.release(slot, &mut sequence);
        self.is_full = false;
        self.step_patience = Patience::default();
        sequence
    }

    fn stop_running(&mut self, at: usize) -> (SlotId, Sequence) {
        let (slot, sequence) = self.running.remove(at);
        self.speculator.iter_mut().for_each(|speculator| speculator.release(slot));
        (slot, sequence)
    }

    fn fail(&mut self, id: RequestId, error: Error) {
        self.cancel(id);
        self.events.push((id, Event::Failed(error)));
    }
}

fn log_request(id: RequestId, usage: &Usage) {
    let stats = &usage.stats;
    let drafts = match usage.draft_tokens {
        0 => String::new(),
        drafted => format!(", {} of them from {drafted} drafted", usage.draft_tokens_accepted),
    };
    info!(
        "request {id}: {} prompt tokens, {}; computed {} at {:.0}/s; generated {} at {:.1}/s{drafts}",
        usage.prompt_tokens,
        usage.describe_reuse(),
        stats.prefill_tokens,
        per_second(stats.prefill_tokens, stats.prefill_ms),
        usage.completion_tokens,
        per_second(usage.completion_tokens.saturating_sub(1), stats.decode_ms),
    );
}
