//! The worker's loop: admit requests, plan a batch, decode it, apply the results.

mod admission;
mod intake;
mod load;
mod memory;
mod resume;
mod sampler;
mod save;
mod scheduler;
mod sequence;
pub mod worker;

use std::sync::Arc;
use std::time::Instant;

use tracing::info;

use self::memory::Memory;
use self::scheduler::{Demand, Limits};
pub use self::sequence::Job;
use self::sequence::{Sequence, SpecialTokens, Step};
use crate::kv::SlotId;
use crate::llama::Model;
use crate::protocol::{
    Error, ErrorKind, Event, FinishReason, Ledger, ModelInfo, RequestId, SequenceState,
    SequenceUsage, Usage, per_second,
};

pub struct Engine {
    model: Arc<Model>,
    special: SpecialTokens,
    pub info: ModelInfo,
    prefill_beside_decode: usize,
    kv_budget_bytes: u64,
    memory: Memory,
    /// In order of arrival; parked sequences wait here too.
    waiting: Vec<Sequence>,
    /// In order of admission.
    running: Vec<(SlotId, Sequence)>,
    /// The next in line did not fit, and will not until something leaves.
    is_full: bool,
    events: Vec<(RequestId, Event)>,
    logs_requests: bool,
    /// Since the start, for progress bars.
    pub computed_tokens: u64,
}

impl Engine {
    pub fn submit(&mut self, job: Job) {
        let mut sequence = Sequence::new(job, self.info.context_tokens, &self.special);
        let same_client =
            self.waiting.iter().filter(|other| other.client() == sequence.client()).count();
        let figures = &mut sequence.usage.figures;
        figures.queue_depth_at_submit = self.waiting.len() + 1;
        figures.client_queue_depth_at_submit = same_client + 1;
        figures.requested_logical_concurrency = self.info.parallel;
        self.waiting.push(sequence);
        self.is_full = false;
    }

    /// Stops a request. What it has computed stays cached, so a retry gets further.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|sequence| sequence.job.id != id);
        while let Some(at) = self.running.iter().position(|(_, sequence)| sequence.job.id == id) {
            let (slot, _) = self.running[at];
            info!("request {id} stopped after {} tokens", self.memory.slots[slot].tokens.len());
            self.leave(at);
        }
        self.is_full = false;
    }

    pub fn has_work(&self) -> bool {
        !self.running.is_empty() || !self.waiting.is_empty()
    }

    /// Runs one batch, and returns what happened.
    pub fn step(&mut self) -> Vec<(RequestId, Event)> {
        self.make_room();
        self.admit();
        let grants = self.plan();
        if grants.iter().any(|&tokens| tokens > 0) {
            self.compute(&grants);
            self.computed_tokens += grants.iter().sum::<usize>() as u64;
        }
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
    }

    /// Fails every request and saves every sequence. The saves finish when the engine is dropped.
    pub fn shut_down(&mut self) -> Vec<(RequestId, Event)> {
        let sequences = self.running.iter().map(|(_, sequence)| sequence).chain(&self.waiting);
        let mut ids: Vec<_> = sequences.map(|sequence| sequence.job.id).collect();
        ids.dedup();
        for id in ids {
            self.fail(id, Error::new(ErrorKind::Unavailable, "the server is shutting down"));
        }
        self.finish_saving();
        std::mem::take(&mut self.events)
    }

    pub fn ledger(&self) -> Ledger {
        let mut ledger = self.memory.slots.ledger(self.kv_budget_bytes);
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
        let slots = &mut self.memory.slots;
        let rewound = slots.idle().into_iter().map(|slot| {
            slots.rewind(slot, length);
            slots.context().state_bytes(slot)
        });
        rewound.sum()
    }

    fn plan(&self) -> Vec<usize> {
        let demand = |(slot, sequence): &(SlotId, Sequence)| {
            let computed = self.memory.slots[*slot].tokens.len();
            Demand {
                pending: sequence.tokens.len() - computed,
                stride: sequence.next_stop(computed) - computed,
                decoding: sequence.is_decoding(computed),
            }
        };
        let batch = self.memory.slots.context().batch_limit();
        let limits = Limits { batch, prefill_beside_decode: self.prefill_beside_decode };
        scheduler::plan(&self.running.iter().map(demand).collect::<Vec<_>>(), limits)
    }

    fn compute(&mut self, grants: &[usize]) {
        let members: Vec<_> = (0..grants.len()).filter(|&at| grants[at] > 0).collect();
        let (mut parts, mut decoded) = (Vec::new(), Vec::new());
        for &at in &members {
            let (slot, sequence) = &self.running[at];
            let start = self.memory.slots[*slot].tokens.len();
            let end = start + grants[at];
            parts.push((
                *slot,
                &sequence.tokens[start..end],
                usize::from(end == sequence.tokens.len()),
            ));
            decoded.push(sequence.is_decoding(start));
        }
        let started = Instant::now();
        let outputs = match self.memory.slots.decode(&parts) {
            Ok(outputs) => outputs,
            Err(error) => return self.fail_step(&members, &error),
        };
        let step = Step {
            took: started.elapsed(),
            width: members.len(),
            any_decoded: decoded.contains(&true),
        };

        let mut endings = Vec::new();
        for ((at, mut output), decoded) in members.into_iter().zip(outputs).zip(decoded) {
            let (slot, sequence) = &mut self.running[at];
            sequence.count_step(step, grants[at], decoded);
            self.memory.save_progress(*slot, sequence);
            endings.extend(
                output.next().and_then(|row| self.sample(at, row)).map(|ending| (at, ending)),
            );
        }
        // From the back, so that the places of the others stay valid.
        let mut failures = Vec::new();
        for (at, ending) in endings.into_iter().rev() {
            match ending {
                Ok(reason) => self.finish(at, reason),
                Err(error) => failures.push((self.running[at].1.job.id, error)),
            }
        }
        failures.into_iter().for_each(|(id, error)| self.fail(id, error));
    }

    /// Takes a sequence's next token from a row of logits. Returns how it ended, if it did.
    fn sample(&mut self, at: usize, row: usize) -> Option<Result<FinishReason, Error>> {
        let (_, sequence) = &mut self.running[at];
        if sequence.tokens.len() >= sequence.limit {
            return Some(Ok(FinishReason::Length));
        }
        let logits = self.memory.slots.context().logits(row);
        let advanced = sequence.advance(logits, &self.model.vocab(), &self.special);
        let ending = advanced.map(|(delta, finish)| {
            self.events.push((sequence.job.id, Event::Delta(delta)));
            finish
        });
        ending.transpose()
    }

    fn finish(&mut self, at: usize, reason: FinishReason) {
        let kv_bytes = self.memory.slots.context().state_bytes(self.running[at].0);
        let Sequence { job, mut usage, .. } = self.leave(at);
        usage.figures.kv_bytes = kv_bytes;
        usage.figures.execution_plan = match usage.figures.physical_execution_width {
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
        let (slot, mut sequence) = self.running.remove(at);
        self.memory.release(slot, &mut sequence);
        self.is_full = false;
        sequence
    }

    fn fail(&mut self, id: RequestId, error: Error) {
        self.cancel(id);
        self.events.push((id, Event::Failed(error)));
    }

    fn fail_step(&mut self, members: &[usize], error: &anyhow::Error) {
        tracing::error!("a decode step failed: {error}");
        let failed: Vec<_> =
            members.iter().map(|&at| (self.running[at].0, self.running[at].1.job.id)).collect();
        failed.iter().for_each(|&(slot, _)| self.memory.clear(slot));
        for (_, id) in failed {
            self.fail(
                id,
                Error::new(
                    ErrorKind::Internal,
                    format!("the model could not compute a step: {error}"),
                ),
            );
        }
    }
}

fn log_request(id: RequestId, usage: &Usage) {
    let figures = &usage.figures;
    info!(
        "request {id}: {} prompt tokens, {}; computed {} at {:.0}/s; generated {} at {:.1}/s",
        usage.prompt_tokens,
        resume::describe_reuse(usage),
        figures.prefill_tokens,
        per_second(figures.prefill_tokens, figures.prefill_ms),
        usage.completion_tokens,
        per_second(usage.completion_tokens.saturating_sub(1), figures.decode_ms),
    );
}
