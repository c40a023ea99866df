//! The engine of an encoder-decoder. A step reads at most one source, and continues every reply.
//!
//! A source is read as a whole, so there is no prefix to share or to keep.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::driver::Pace;
use super::sequence::StepCost;
use super::stopwatch::Stopwatch;
use crate::shared::llama::{OutOfMemory, SPARE_LOGIT_ROWS};
use crate::shared::protocol::{
    Cancellation, DeviceUsage, Error, Ledger, Partition, RequestId, SequenceState, SequenceUsage,
    Token, Usage, millis,
};
use crate::worker::networks::{Network, Part, Source};
use crate::worker::speculate::{Bounds, DraftRequest, LONGEST_DRAFT, Speculator, StepTime};

/// One request's work, or one choice's: a reply to each of its sources in turn.
pub trait Job {
    type Event;

    fn id(&self) -> RequestId;
    /// Empty if the request names none.
    fn client(&self) -> &str {
        ""
    }
    fn partition(&self) -> Partition {
        Partition::default()
    }
    fn cancellation(&self) -> &Cancellation;
    fn received(&self) -> Instant;
    fn usage(&mut self) -> &mut Usage;
    /// What it is answering now. `None` while it waits for the next, and once it has finished.
    fn source(&mut self) -> Result<Option<Arc<Source>>, Error>;
    /// The decoder's, of which the last is still to be computed.
    fn tokens(&self) -> &[Token];
    /// `None` until its reply to this source has begun.
    fn draft_request(&self, slot: usize) -> Option<DraftRequest<'_>>;
    /// Takes the logits after its last token and after each of `draft`, for as long as that was
    /// right. Returns how much of it was.
    fn take_logits(&mut self, logits: &[&[f32]], draft: &[Token]) -> Result<usize, Error>;
    fn take_events(&mut self) -> Vec<Self::Event>;
    fn is_finished(&self) -> bool;
}

/// An error ends its whole request.
pub type JobEvents<J> = Vec<(RequestId, Result<<J as Job>::Event, Error>)>;

pub struct Seq2Seq<J: Job> {
    network: Network,
    speculator: Speculator<Network>,
    /// By slot.
    running: Vec<Option<J>>,
    /// Later ones were refused memory, and are not tried again until all is done.
    usable_slots: usize,
    waiting: VecDeque<J>,
    events: JobEvents<J>,
    read_tokens: u64,
    generated_tokens: u64,
    read_ms: f64,
    decode_ms: f64,
}

impl<J: Job> Seq2Seq<J> {
    pub fn new(network: Network, speculator: Speculator<Network>) -> Self {
        let running = (0..network.slots()).map(|_| None).collect();
        let waiting = VecDeque::new();
        let events = Vec::new();
        Self {
            usable_slots: network.slots(),
            network,
            speculator,
            running,
            waiting,
            events,
            read_tokens: 0,
            generated_tokens: 0,
            read_ms: 0.0,
            decode_ms: 0.0,
        }
    }

    pub fn submit(&mut self, mut job: J) {
        if self.is_idle() {
            self.usable_slots = self.running.len();
        }
        let same_client =
            self.waiting.iter().filter(|other| other.client() == job.client()).count();
        let stats = &mut job.usage().stats;
        stats.queue_depth_at_submit = self.waiting.len() + 1;
        stats.client_queue_depth_at_submit = same_client + 1;
        stats.requested_logical_concurrency = self.running.len();
        self.waiting.push_back(job);
    }

    /// After an `OutOfMemory` error it can be tried again.
    pub fn step(&mut self) -> Result<Pace> {
        self.retire();
        self.admit();
        let (ready, unread) = self.sort_by_source();
        let is_busy = !ready.is_empty() || unread.is_some();
        if !ready.is_empty() {
            self.decode(&ready)?;
        }
        if let Some((slot, source)) = unread {
            match self.encode(slot, &source) {
                Err(error) if error.is::<OutOfMemory>() && slot > 0 => {
                    self.usable_slots = self.usable_slots.min(slot);
                    self.running[slot]
                        .take()
                        .into_iter()
                        .for_each(|job| self.waiting.push_front(job));
                }
                encoded => encoded?,
            }
        }
        Ok(if self.retire() || is_busy { Pace::Busy } else { Pace::Idle })
    }

    pub fn take_events(&mut self) -> JobEvents<J> {
        std::mem::take(&mut self.events)
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.iter().all(Option::is_none)
    }

    /// If it is idle, gives back all but the weights. Returns whether there was anything.
    pub fn shrink(&mut self) -> bool {
        let before = self.ledger().devices;
        if self.is_idle() {
            self.network.release();
            self.speculator.shrink();
        }
        self.ledger().devices != before
    }

    pub fn fail_all(&mut self, error: &Error) {
        for job in self.running.iter().flatten().chain(&self.waiting) {
            fail(job, error.clone(), &mut self.events);
        }
        self.retire();
    }

    pub fn ledger(&self) -> Ledger {
        let network = &self.network;
        let own = self.network.usage();
        let per_token = Network::kv_bytes_per_token(network.sizes());
        let slot_bytes = per_token * network.tokens_per_slot() as u64;
        let describe = |slot| {
            let read = network.source(slot).map_or(0, |source| network.length_of(source));
            let tokens = read + network.tokens(slot).len();
            SequenceUsage {
                state: SequenceState::Running,
                tokens,
                kv_bytes: per_token * tokens as u64,
            }
        };
        let busy = (0..network.slots()).filter(|&slot| self.running[slot].is_some());
        let sequences: Vec<_> = busy.map(describe).collect();
        let allocated_slots = (own.kv_bytes / slot_bytes) as usize;
        let kv_allocated_bytes = own.kv_bytes;
        let mut devices = vec![own];
        DeviceUsage::add_drafter(&mut devices, self.speculator.usage());
        Ledger {
            kv_bytes_per_token: per_token,
            kv_used_bytes: sequences.iter().map(|sequence| sequence.kv_bytes).sum(),
            kv_allocated_bytes,
            kv_budget_bytes: slot_bytes * network.slots() as u64,
            kv_allocated_tokens: allocated_slots * network.tokens_per_slot(),
            kv_budget_tokens: network.slots() * network.tokens_per_slot(),
            allocated_slots,
            waiting_sequences: self.waiting.len(),
            prefilled_tokens: self.read_tokens,
            generated_tokens: self.generated_tokens,
            prefill_ms: self.read_ms,
            decode_ms: self.decode_ms,
            kv_used_tokens: sequences.iter().map(|sequence| sequence.tokens).sum(),
            sequences,
            devices,
            ..Ledger::default()
        }
    }

    /// Collects the jobs' events, and frees the slots of those that have ended. Returns whether any had.
    fn retire(&mut self) -> bool {
        self.waiting.retain(|job| !job.cancellation().is_set());
        let mut has_freed = false;
        for (slot, place) in self.running.iter_mut().enumerate() {
            let Some(job) = place else { continue };
            let id = job.id();
            self.events.extend(job.take_events().into_iter().map(|event| (id, Ok(event))));
            if job.is_finished() || job.cancellation().is_set() {
                *place = None;
                has_freed = true;
                self.network.clear(slot);
            }
        }
        has_freed
    }

    fn admit(&mut self) {
        while let Some(slot) = self.running[..self.usable_slots].iter().position(Option::is_none)
            && let Some(mut job) = self.waiting.pop_front()
        {
            let queue_ms = millis(job.received().elapsed());
            let stats = &mut job.usage().stats;
            stats.queue_ms = queue_ms;
            stats.resident_requests_at_admission = 1 + self.running.iter().flatten().count();
            self.running[slot] = Some(job);
        }
    }

    /// The slots that have read their sources, and the first that has not.
    fn sort_by_source(&mut self) -> (Vec<usize>, Option<(usize, Arc<Source>)>) {
        let mut ready = Vec::new();
        let mut unread = None;
        for (slot, job) in self.running.iter_mut().enumerate() {
            let Some(job) = job else { continue };
            match job.source() {
                Ok(Some(source)) if self.network.has_read(slot, &source) => ready.push(slot),
                Ok(source) => unread = unread.or(source.map(|source| (slot, source))),
                Err(error) => fail(job, error, &mut self.events),
            }
        }
        (ready, unread)
    }

    fn encode(&mut self, slot: usize, source: &Arc<Source>) -> Result<()> {
        let mut stopwatch = Stopwatch::start();
        stopwatch.launching(|| self.network.encode(slot, source))?;
        let length = self.network.length_of(source);
        self.read_tokens += length as u64;
        let cost = StepCost { phases: stopwatch.lap(), width: 1, any_decoded: false };
        self.read_ms += cost.phases.total_ms();
        cost.charge(&mut job(&mut self.running, slot).usage().stats, length, false);
        Ok(())
    }

    fn decode(&mut self, slots: &[usize]) -> Result<()> {
        let mut stopwatch = Stopwatch::start();
        let drafts = self.draft(slots);
        let is_comparable = drafts.is_some();
        let mut drafts = drafts.unwrap_or_default();
        drafts.resize(slots.len(), Vec::new());
        let with_draft =
            |(&slot, draft): (_, &Vec<_>)| [job(&mut self.running, slot).tokens(), draft].concat();
        let replies: Vec<_> = slots.iter().zip(&drafts).map(with_draft).collect();
        let parts: Vec<_> = (0..slots.len())
            .map(|at| Part { slot: slots[at], tokens: &replies[at], outputs: 1 + drafts[at].len() })
            .collect();
        let decoding = Instant::now();
        stopwatch.launching(|| self.network.decode(&parts))?;
        let on_device = decoding.elapsed();
        let width = slots.len();
        if is_comparable {
            let tokens = parts.iter().map(|part| part.outputs).sum();
            self.speculator.count_step(
                &mut self.network,
                0,
                tokens,
                StepTime::whole(millis(on_device)),
            );
        }

        let cost = StepCost { phases: stopwatch.lap(), width, any_decoded: true };
        self.decode_ms += cost.phases.total_ms();
        let mut logits = self.network.logits();
        for (&slot, draft) in slots.iter().zip(&drafts) {
            let job = job(&mut self.running, slot);
            let rows = Vec::from_iter(logits.by_ref().take(1 + draft.len()));
            cost.charge(&mut job.usage().stats, rows.len(), true);
            match job.take_logits(&rows, draft) {
                Ok(accepted) => {
                    self.generated_tokens += 1 + accepted as u64;
                    self.speculator.count_draft(job.partition(), draft.len(), accepted);
                }
                Err(error) => fail(job, error, &mut self.events),
            }
        }
        Ok(())
    }

    /// `None` in a step that starts a reply, which may be wider than a plain one.
    fn draft(&mut self, slots: &[usize]) -> Option<Vec<Vec<Token>>> {
        let mut requests = Vec::new();
        for &slot in slots {
            match self.running[slot].as_ref()?.draft_request(slot) {
                Some(request) => requests.push(DraftRequest {
                    max_length: request.max_length.min(LONGEST_DRAFT),
                    ..request
                }),
                None => self.speculator.release(slot, None),
            }
        }
        (requests.len() == slots.len()).then(|| {
            let bounds = Bounds { room: SPARE_LOGIT_ROWS, depth: 0, even_up_to: None };
            let drafts = self.speculator.propose(&requests, bounds, &mut self.network);
            drafts.into_iter().map(|draft| draft.tokens).collect()
        })
    }
}

fn job<J>(running: &mut [Option<J>], slot: usize) -> &mut J {
    running[slot].as_mut().expect("the slot has a job")
}

/// The request's jobs leave at the end of the step.
fn fail<J: Job>(job: &J, error: Error, events: &mut JobEvents<J>) {
    if job.cancellation().set() {
        events.push((job.id(), Err(error)));
    }
}
