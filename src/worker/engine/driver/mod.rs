//! Joins the scheduler, the KV manager and the drafters. This file lets sequences in and out, and
//! `step` computes them.

mod step;

use std::time::{Duration, Instant};

use tracing::{info, warn};

use self::step::Launched;
use super::batch::Limits;
use super::reuse;
use super::scheduler::{Candidate, Position, Scheduler};
use super::scores::RecentScores;
use super::sequence::{Generator, Origin, Sequence};
use super::stopwatch::Stopwatch;
use crate::shared::cache::Urgency;
use crate::shared::protocol::{
    DeviceUsage, Error, ErrorKind, Event, FinishReason, Ledger, Prefill, RequestId, SequenceState,
    SequenceUsage, Stats, millis, per_second,
};
use crate::worker::kv::{
    Admitted, KvContext, KvManager, NoRoom, RestoreState, SlotId, Wait, kv_bytes,
};
use crate::worker::speculate::{Reply, Speculator};

/// The ledger is published at every change of who runs, and this often in between.
const LEDGER_INTERVAL: Duration = Duration::from_millis(250);
/// Both processes hold an event twice while it passes between them, as values and as JSON.
const SCORES_IN_AN_EVENT: usize = 64;

/// An error ends its whole request.
pub type Events = Vec<(RequestId, Result<Event, Error>)>;

/// When the next step is due.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pace {
    /// At once.
    Busy,
    /// After `Patience::PAUSE`: a device has refused memory.
    Retry,
    /// When something arrives: a request, a cancellation, or news from the store.
    Idle,
}

pub struct Engine<C, G> {
    scheduler: Scheduler<G>,
    kv: KvManager<C>,
    speculator: Speculator<C>,
    scores: RecentScores,
    limits: Limits,
    events: Events,
    publish: Box<dyn FnMut(Ledger)>,
    /// `None` if the ledger has changed in a way that should show at once.
    published_at: Option<Instant>,
    prefilled_tokens: u64,
    generated_tokens: u64,
    /// Of the steps that have read prompts, and of those that have written replies.
    prefill_ms: f64,
    decode_ms: f64,
    /// Of what idle sequences still have to save.
    urgency: Urgency,
    longest_pause: Duration,
    launched: Option<Launched>,
    /// It runs on from step to step, while those follow each other at once.
    stopwatch: Stopwatch,
    has_just_computed: bool,
    has_just_prefilled: bool,
}

impl<C: KvContext, G: Generator> Engine<C, G> {
    /// `publish` gets the ledger before any event that it reflects is taken.
    pub fn new(
        kv: KvManager<C>,
        speculator: Speculator<C>,
        limits: Limits,
        publish: impl FnMut(Ledger) + 'static,
    ) -> Self {
        let mut engine = Self {
            scheduler: Scheduler::new(limits, kv.layout().needs_checkpoints()),
            scores: RecentScores::default(),
            events: Vec::new(),
            publish: Box::new(publish),
            published_at: None,
            prefilled_tokens: 0,
            generated_tokens: 0,
            urgency: Urgency::Routine,
            longest_pause: Duration::ZERO,
            launched: None,
            stopwatch: Stopwatch::start(),
            has_just_computed: false,
            has_just_prefilled: false,
            prefill_ms: 0.0,
            decode_ms: 0.0,
            kv,
            speculator,
            limits,
        };
        engine.publish_if_due();
        engine
    }

    pub fn submit(&mut self, mut sequence: Sequence<G>) {
        // It came while the latest step ran.
        if self.has_just_prefilled && self.has_just_computed {
            sequence.usage.stats.behind_prompts_ms = millis(sequence.origin.received.elapsed());
        }
        self.scheduler.add(sequence);
        self.kv.reconsider();
        self.urgency = Urgency::Routine;
        self.published_at = None;
    }

    pub fn take_events(&mut self) -> Events {
        std::mem::take(&mut self.events)
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.all().next().is_none()
    }

    /// Until the next request, steps also save the checkpoints that were not worth writing at once.
    pub fn save_everything(&mut self) {
        self.urgency = Urgency::Due;
    }

    /// If it is idle, gives back what memory it can. Returns whether there was any.
    pub fn shrink(&mut self) -> bool {
        let allocated = |kv: &KvManager<C>| kv_bytes(&kv.context().usage());
        let before = allocated(&self.kv);
        if self.is_idle() {
            self.kv.shrink();
            self.published_at = None;
            self.publish_if_due();
        }
        allocated(&self.kv) < before
    }

    /// Empties the cache of experts, and keeps it so for the `pause`, even while there are requests.
    /// Returns whether it had any memory.
    pub fn release_experts(&mut self, pause: Duration) -> bool {
        let had_any = self.kv.context_mut().release_experts(pause);
        self.published_at = None;
        self.publish_if_due();
        had_any
    }

    /// Fails every request. The steps that follow only save what those had computed.
    pub fn fail_all(&mut self, error: &Error) {
        self.queue_deltas();
        for sequence in self.scheduler.all() {
            fail(&sequence.origin, error.clone(), &mut self.events);
        }
        self.save_everything();
    }

    pub fn needs_checkpoints(&self) -> bool {
        self.kv.layout().needs_checkpoints()
    }

    pub fn ledger(&self) -> Ledger {
        let reading = self.scheduler.running().filter(|(_, sequence)| sequence.reply().is_empty());
        let progress = |(slot, sequence): (_, &Sequence<G>)| {
            let batch = self.launched.as_ref().map(|launched| &launched.batch);
            let part = batch.map(|batch| batch.iter().find(|part| part.slot == slot));
            let Stats { prefill_tokens, prefill_ms, .. } = sequence.usage.stats;
            Prefill {
                tokens: self
                    .kv
                    .computed(slot)
                    .saturating_sub(part.flatten().map_or(0, |part| part.cells.len())),
                prompt_tokens: sequence.history.len(),
                tokens_per_second: per_second(prefill_tokens, prefill_ms),
                is_waiting: matches!(part, Some(None)),
            }
        };
        let mut ledger = Ledger {
            prefills: reading.map(progress).collect(),
            prefilled_tokens: self.prefilled_tokens,
            generated_tokens: self.generated_tokens,
            prefill_ms: self.prefill_ms,
            decode_ms: self.decode_ms,
            waiting_sequences: self.scheduler.queued().count(),
            longest_pause_ms: millis(self.longest_pause),
            ..self.kv.ledger()
        };
        DeviceUsage::add_drafter(&mut ledger.devices, self.speculator.usage());
        for (sequence, snapshot) in self.scheduler.preempted() {
            let tokens = sequence.history.len();
            let kv_bytes = snapshot.map_or(0, |state| state.bytes());
            ledger.host_state_bytes += kv_bytes;
            ledger.sequences.push(SequenceUsage {
                state: SequenceState::Preempted,
                tokens,
                kv_bytes,
            });
        }
        ledger
    }

    fn follow_removals(&mut self) {
        if self.kv.follow_removals() {
            self.speculator.forget_replies();
            self.scores = RecentScores::default();
            self.published_at = None;
        }
    }

    /// What a cancelled request has computed stays cached, so a retry gets further.
    fn drop_cancelled(&mut self) {
        if self.scheduler.remove_cancelled_from_queue() {
            self.published_at = None;
        }
        let cancelled = self.scheduler.running().filter(|(_, sequence)| sequence.is_cancelled());
        for (slot, id) in
            cancelled.map(|(slot, sequence)| (slot, sequence.origin.id)).collect::<Vec<_>>()
        {
            info!("request {id:016x} stopped after {} tokens", self.kv.computed(slot));
            self.leave(slot, false);
        }
    }

    fn grow(&mut self, max_bytes: u64) -> bool {
        let has_grown = self.stopwatch.copying(|| self.kv.grow(max_bytes));
        if has_grown {
            self.published_at = None;
        }
        has_grown
    }

    /// Finds a cell for each running sequence's next token. A full budget preempts sequences, and
    /// fails only one that does not fit even alone.
    fn make_room(&mut self) -> Result<(), Wait> {
        loop {
            let lengths =
                self.scheduler.running().map(|(slot, sequence)| (slot, sequence.history.len()));
            let reason = match self.stopwatch.copying(|| self.kv.reserve(lengths)) {
                Ok(()) => return Ok(()),
                Err(NoRoom::Wait(wait)) => return Err(wait),
                Err(NoRoom::Full(reason)) => reason,
            };
            let Some(slot) = self.scheduler.next_to_preempt() else { return Ok(()) };
            if self.scheduler.running().count() == 1 {
                refuse(&self.leave(slot, false), &reason, &mut self.events);
                continue;
            }
            let sequence = self.scheduler.sequence_mut(slot);
            info!(
                "request {:016x} is preempted at {} tokens: {reason}",
                sequence.origin.id,
                sequence.history.len()
            );
            queue_deltas(sequence, &mut self.events);
            let snapshot = self.kv.preempt(slot, &mut sequence.usage.stats);
            self.speculator.release(slot, None);
            self.scheduler.preempt(slot, snapshot);
            self.scheduler.mark_full();
            self.published_at = None;
        }
    }

    /// Returns whether more has arrived than this step could load.
    fn continue_restores(&mut self, max_bytes: u64) -> bool {
        let only_decodes = self.scheduler.only_decodes();
        let mut is_loading = false;
        for slot in self.scheduler.restoring() {
            let prompt = &self.scheduler.sequence(slot).history;
            let progress = self.stopwatch.copying(|| self.kv.restore(slot, prompt, max_bytes));
            is_loading |= matches!(progress, RestoreState::Loading);
            // No step may follow for as long as the disk takes.
            if !only_decodes && matches!(progress, RestoreState::Waiting { is_reading: true }) {
                self.published_at = None;
            }
            self.follow_restore(slot, progress);
        }
        is_loading
    }

    fn admit(&mut self) -> Result<(), Wait> {
        loop {
            let running = self.scheduler.running().count();
            let Some(position) = self.scheduler.next_in_line() else { return Ok(()) };
            self.take_known_scores(position);
            let Candidate { sequence, snapshot, length } = self.scheduler.candidate(position);
            let queue_ms = millis(sequence.origin.received.elapsed());
            self.published_at = None;
            let admit =
                || self.kv.admit(&sequence.history, length, sequence.uses_cache(), snapshot);
            match self.stopwatch.copying(admit) {
                Ok(Admitted { slot, progress }) => {
                    if self.scheduler.admit(position, slot) {
                        let stats = &mut self.scheduler.sequence_mut(slot).usage.stats;
                        stats.queue_ms = queue_ms;
                        stats.resident_requests_at_admission = running + 1;
                    }
                    self.follow_restore(slot, progress);
                }
                Err(NoRoom::Full(reason)) if running == 0 => {
                    refuse(sequence, &reason, &mut self.events)
                }
                Err(NoRoom::Full(_)) => self.scheduler.mark_full(),
                Err(NoRoom::Wait(wait)) => return Err(wait),
            }
        }
    }

    /// They decide how much KV a sequence that scores its prompt may reuse.
    fn take_known_scores(&mut self, position: Position) {
        let sequence = self.scheduler.candidate(position).sequence;
        if !sequence.is_scoring() {
            return;
        }
        let recent = self.scores.known(sequence, self.scheduler.running().map(|(_, other)| other));
        let sequence = self.scheduler.queued_mut(position);
        let longer =
            std::cmp::max_by_key(std::mem::take(&mut sequence.found_scores), recent, Vec::len);
        let mut known = longer.into_iter().skip(sequence.scores.len()).peekable();
        while known.peek().is_some() {
            let part = known.by_ref().take(SCORES_IN_AN_EVENT).collect();
            self.events.push((sequence.origin.id, Ok(sequence.add_scores(part))));
        }
    }

    fn follow_restore(&mut self, slot: SlotId, progress: RestoreState) {
        let reuse = match progress {
            RestoreState::Waiting { is_reading: false } => return,
            RestoreState::Waiting { .. } | RestoreState::Loading => {
                return self.scheduler.note_reading(slot);
            }
            RestoreState::Ready(reuse) => reuse,
        };
        self.published_at = None;
        if self.scheduler.start(slot, reuse.tokens) {
            let sequence = self.scheduler.sequence_mut(slot);
            reuse::account(sequence, reuse);
            if sequence.uses_cache() && self.kv.layout().needs_checkpoints() {
                sequence.marks = reuse::marks(sequence, reuse, self.kv.checkpoint_spacing());
            }
        }
    }

    fn end_reply(&mut self, slot: SlotId, reason: FinishReason) {
        let kv_bytes = self.kv.context().state_bytes(slot);
        let mut sequence = self.leave(slot, true);
        let id = sequence.origin.id;
        let choice = sequence.choice;
        let usage = Box::new(sequence.final_usage(kv_bytes));
        self.events.push((id, Ok(Event::Finished { choice, reason, usage })));
    }

    fn leave(&mut self, slot: SlotId, is_finished: bool) -> Sequence<G> {
        let mut sequence = self.scheduler.remove(slot);
        queue_deltas(&mut sequence, &mut self.events);
        let label = &sequence.history.label;
        let is_kept = sequence.uses_cache() && !self.kv.is_removed(label);
        let reply = Reply { partition: label.partition, cells: sequence.reply() };
        let is_lent = is_finished && is_kept && sequence.origin.request.lends_reply;
        self.speculator.release(slot, is_lent.then_some(reply));
        self.kv.release(slot, &mut sequence.usage.stats);
        if is_kept {
            self.scores.remember(&mut sequence);
        }
        self.published_at = None;
        sequence
    }

    fn queue_deltas(&mut self) {
        self.scheduler.all_mut().for_each(|sequence| queue_deltas(sequence, &mut self.events));
    }

    fn publish_if_changed(&mut self) {
        if self.published_at.is_none() {
            self.publish_if_due();
        }
    }

    fn publish_if_due(&mut self) {
        if self.published_at.is_none_or(|at| at.elapsed() >= LEDGER_INTERVAL) {
            let ledger = self.ledger();
            (self.publish)(ledger);
            self.published_at = Some(Instant::now());
        }
    }
}

/// Nothing may follow a request's error.
fn queue_deltas(sequence: &mut Sequence<impl Generator>, events: &mut Events) {
    let id = sequence.origin.id;
    let is_awaited = !sequence.is_cancelled();
    sequence.queue_deltas(|event| events.extend(is_awaited.then_some((id, Ok(event)))));
}

/// The request's sequences leave at the next step.
fn fail(origin: &Origin, error: Error, events: &mut Events) {
    if origin.cancellation.set() {
        events.push((origin.id, Err(error)));
    }
}

/// For a sequence that does not fit even alone, since another program took the memory.
fn refuse<G>(sequence: &Sequence<G>, reason: &anyhow::Error, events: &mut Events) {
    let message =
        format!("no memory for a context of {} tokens just now: {reason}", sequence.history.len());
    warn!("request {:016x}: {message}", sequence.origin.id);
    fail(&sequence.origin, Error::new(ErrorKind::Unavailable, message), events);
}
