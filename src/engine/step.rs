//! One step: who computes what, one decode, and the tokens that come of it.

use std::ops::Range;
use std::time::Instant;

use tracing::warn;

use super::Engine;
use super::scheduler::{self, Demand, Limits};
use super::sequence::{Sequence, Step};
use crate::kv::SlotId;
use crate::llama::{Context, OutOfMemory};
use crate::protocol::{Error, ErrorKind, Event, FinishReason, Token, millis};
use crate::speculate::{self, DraftRequest};

/// A running sequence's part in a step.
struct Part {
    /// Its place in `running`.
    at: usize,
    /// What it has to compute anyway, followed by any draft.
    tokens: Vec<Token>,
    drafted: usize,
    /// For how many of the last tokens logits are needed.
    outputs: usize,
    is_decoding: bool,
}

type Ending = Result<FinishReason, Error>;

impl Engine {
    pub(super) fn compute(&mut self) {
        let started = Instant::now();
        let mut parts = self.plan();
        if parts.is_empty() {
            return;
        }
        let all_decode = parts.iter().all(|part| part.is_decoding);
        if all_decode {
            self.add_drafts(&mut parts);
        }
        let batch: Vec<_> = parts
            .iter()
            .map(|part| (self.running[part.at].0, &part.tokens[..], part.outputs))
            .collect();
        let decoding = Instant::now();
        let rows = match self.memory.slots.decode(&batch) {
            Ok(rows) => rows,
            Err(error) => return self.fail_step(&parts, &error),
        };
        let on_device = decoding.elapsed();
        if let Some(speculator) = self.speculator.as_mut().filter(|_| all_decode) {
            let width = parts.iter().map(|part| part.tokens.len()).sum();
            speculator.count_step(self.memory.slots.context_mut(), width, millis(on_device));
        }

        let any_decoded = parts.iter().any(|part| part.is_decoding);
        let step = Step { took: started.elapsed(), on_device, width: parts.len(), any_decoded };
        let mut endings = Vec::new();
        for (part, rows) in parts.iter().zip(rows) {
            let rows = self.score(part, rows);
            self.running[part.at].1.count_step(step, part.tokens.len(), part.is_decoding);
            endings.extend(self.apply(part, rows).map(|ending| (part.at, ending)));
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

    fn plan(&self) -> Vec<Part> {
        let computed = |slot: SlotId| self.memory.slots[slot].tokens.len();
        let scoring = self.running.iter().filter(|(_, sequence)| sequence.is_scoring()).count();
        // Logits are large, so a prompt is scored a few rows at a time.
        let longest = |sequence: &Sequence| {
            if sequence.is_scoring() { 1 + Context::SPARE_LOGIT_ROWS / scoring } else { usize::MAX }
        };
        let demand = |&(slot, ref sequence): &(SlotId, Sequence)| Demand {
            pending: sequence.tokens.len() - computed(slot),
            stride: (sequence.next_stop(computed(slot)) - computed(slot)).min(longest(sequence)),
            decoding: sequence.is_decoding(computed(slot)),
        };
        let demands: Vec<_> = self.running.iter().map(demand).collect();
        let batch = self.memory.slots.context().batch_limit();
        let grants = scheduler::plan(
            &demands,
            Limits { batch, prefill_beside_decode: self.prefill_beside_decode },
        );
        let part = |(at, grant): (usize, usize)| {
            let (slot, sequence) = &self.running[at];
            Part {
                at,
                tokens: sequence.tokens[computed(*slot)..][..grant].to_vec(),
                drafted: 0,
                outputs: if sequence.is_scoring() {
                    grant
                } else {
                    usize::from(grant == demands[at].pending)
                },
                is_decoding: demands[at].decoding,
            }
        };
        grants.into_iter().enumerate().filter(|&(_, grant)| grant > 0).map(part).collect()
    }

    fn add_drafts(&mut self, parts: &mut [Part]) {
        let Some(speculator) = &mut self.speculator else { return };
        let slots = &mut self.memory.slots;
        let longest = slots.context().rollback_limit().min(speculate::LONGEST_DRAFT);
        let expected: Vec<_> =
            parts.iter().map(|part| self.running[part.at].1.expected().to_vec()).collect();
        let ask = |(part, expected): (&Part, Vec<Token>)| {
            let (slot, sequence) = &self.running[part.at];
            let remaining = sequence.limit - sequence.tokens.len();
            DraftRequest {
                slot: *slot,
                tokens: &sequence.tokens,
                reply: sequence.usage.completion_tokens,
                most: longest.min(remaining - 1),
                remaining,
                expected,
                may_use_recent: sequence.uses_cache(),
            }
        };
        let asks: Vec<_> = parts.iter().zip(expected).map(ask).collect();
        // Within one pass of the device, so that no window moves past cells that a rollback needs.
        let room = slots.context().pass_limit().saturating_sub(parts.len());
        let room = room.min(Context::SPARE_LOGIT_ROWS).min(slots.spare_cells());
        for (part, draft) in
            parts.iter_mut().zip(speculator.propose(&asks, room, slots.context_mut()))
        {
            part.drafted = draft.len();
            part.outputs += draft.len();
            part.tokens.extend(draft);
        }
    }

    /// Reports the logprobs of a prompt that asked for them. Returns the rows left to sample from.
    fn score(&mut self, part: &Part, rows: Range<usize>) -> Range<usize> {
        let (slot, sequence) = &mut self.running[part.at];
        if !sequence.is_scoring() {
            return rows;
        }
        let (slots, vocab) = (&self.memory.slots, self.model.vocab());
        let computed = slots[*slot].tokens.len();
        let logits = rows.clone().map(|row| slots.context().logits(row));
        let tokens = sequence.score(computed - rows.len(), logits, &vocab);
        self.events.push((sequence.job.id, Event::Scored { choice: sequence.job.choice, tokens }));
        rows.end - usize::from(computed == sequence.tokens.len())..rows.end
    }

    /// Samples from the part's logits for as long as its draft was right, and drops the rest of the
    /// draft. Returns how the sequence ended, if it did.
    fn apply(&mut self, part: &Part, rows: Range<usize>) -> Option<Ending> {
        let draft = &part.tokens[part.tokens.len() - part.drafted..];
        let (mut ending, mut accepted) = (None, 0);
        for row in rows {
            ending = self.sample(part.at, row);
            if ending.is_some() || self.running[part.at].1.tokens.last() != draft.get(accepted) {
                break;
            }
            accepted += 1;
        }

        let (slot, sequence) = &mut self.running[part.at];
        match part.is_decoding {
            true => self.generated_tokens += 1 + accepted as u64,
            false => self.prefilled_tokens += part.tokens.len() as u64,
        }
        sequence.usage.draft_tokens += part.drafted;
        sequence.usage.draft_tokens_accepted += accepted;
        if let Some(speculator) = &mut self.speculator {
            speculator.count_draft(part.drafted, accepted);
        }
        if accepted < part.drafted && !self.memory.slots.reject(*slot, part.drafted, accepted) {
            warn!("request {} is recomputed: llama.cpp could not drop a draft", sequence.job.id);
            self.memory.clear(*slot);
        }
        self.memory.save_progress(*slot, sequence);
        ending
    }

    fn sample(&mut self, at: usize, row: usize) -> Option<Ending> {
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

    /// The sequences of a failed step have lost their state. If it only lacked memory, they queue
    /// again, and resume from what the store has of them.
    fn fail_step(&mut self, parts: &[Part], error: &anyhow::Error) {
        parts.iter().for_each(|part| self.memory.clear(self.running[part.at].0));
        if error.is::<OutOfMemory>() {
            self.memory.slots.renew_context();
        }
        if self.step_patience.waits_after(error) {
            for part in parts.iter().rev() {
                let (slot, mut sequence) = self.stop_running(part.at);
                self.memory.slots.set_reserved(slot, None);
                sequence.usage.stats.times_parked += 1;
                self.waiting.insert(0, sequence);
            }
            self.is_full = false;
            return;
        }
        tracing::error!("a decode step failed: {error}");
        let failed: Vec<_> = parts.iter().map(|part| self.running[part.at].1.job.id).collect();
        let error =
            Error::new(ErrorKind::Internal, format!("the model could not compute a step: {error}"));
        failed.into_iter().for_each(|id| self.fail(id, error.clone()));
    }
}
