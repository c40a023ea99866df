//! The step, which joins the scheduler, the KV manager and the drafters.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use tracing::{error, info, warn};

use super::batch::{Limits, Part};
use super::reuse;
use super::scheduler::{Candidate, Position, Scheduler};
use super::scores::RecentScores;
use super::sequence::{Generator, Origin, Sequence, StepCost};
use crate::cache::Urgency;
use crate::kv::{
    Admitted, KvContext, KvManager, NoRoom, Patience, Progress, SlotId, Wait, kv_bytes,
};
use crate::llama::OutOfMemory;
use crate::protocol::{
    DeviceUsage, Error, ErrorKind, Event, FinishReason, Ledger, Prefill, RequestId, SequenceState,
    SequenceUsage, millis,
};
use crate::speculate::{self, DraftRequest, Speculator};

/// What a restore, a growth or a packing may copy in a step.
const COPIED_IN_A_STEP: u64 = 32 << 20;
/// Steps with a prompt in them are long and few, so a restore or a growth takes more of each.
const COPIED_BESIDE_PREFILL: u64 = 256 << 20;
/// The ledger is published at every change of who runs, and this often in between.
const LEDGER_INTERVAL: Duration = Duration::from_millis(250);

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
    /// With steps that are refused memory, since the last reply ended.
    patience: Patience,
    events: Events,
    publish: Box<dyn FnMut(Ledger)>,
    /// `None` if the ledger has changed in a way that should show at once.
    published_at: Option<Instant>,
    prefilled_tokens: u64,
    generated_tokens: u64,
    /// Of what idle sequences still have to save.
    urgency: Urgency,
    longest_pause: Duration,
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
            patience: Patience::default(),
            scores: RecentScores::default(),
            events: Vec::new(),
            publish: Box::new(publish),
            published_at: None,
            prefilled_tokens: 0,
            generated_tokens: 0,
            urgency: Urgency::Routine,
            longest_pause: Duration::ZERO,
            kv,
            speculator,
            limits,
        };
        engine.publish_if_due();
        engine
    }

    pub fn submit(&mut self, sequence: Sequence<G>) {
        self.scheduler.add(sequence);
        self.kv.reconsider();
        (self.urgency, self.published_at) = (Urgency::Routine, None);
    }

    /// After an error nothing that the context holds can be trusted, so no step may follow.
    pub fn step(&mut self) -> Result<Pace> {
        let (started, mut computing, is_awaited) =
            (Instant::now(), Duration::ZERO, !self.is_idle());
        let pace = self.try_step(&mut computing);
        if is_awaited {
            self.longest_pause = self.longest_pause.max(started.elapsed() - computing);
        }
        self.publish_if_due();
        pace.context("the model could not compute a step")
    }

    fn try_step(&mut self, computing: &mut Duration) -> Result<Pace> {
        let max_bytes =
            if self.scheduler.has_prefill() { COPIED_BESIDE_PREFILL } else { COPIED_IN_A_STEP };
        self.drop_cancelled();
        let is_growing = self.grow(max_bytes);
        let is_loading = self.continue_restores(max_bytes);
        // After the restores, since one that fails gives up rows that it shared, and then needs its own.
        if self.make_room().is_err() {
            return Ok(Pace::Retry);
        }
        let admitted = self.admit();
        self.kv.save_idle(self.urgency);
        self.publish_if_due();

        let started = Instant::now();
        let context = self.kv.context();
        let mut batch = self.scheduler.next_batch(context.batch_limit(), context.pass_limit());
        if batch.is_empty() {
            return Ok(match admitted {
                Err(Wait::ForMemory) => Pace::Retry,
                Ok(()) if !is_growing && !is_loading && self.events.is_empty() => Pace::Idle,
                _ => Pace::Busy,
            });
        }
        let incoming = batch.iter().map(|part| part.tokens.len()).sum();
        if !self.kv.prepare_step(incoming, COPIED_IN_A_STEP)? {
            return Ok(Pace::Retry);
        }
        let ready = Instant::now();
        self.add_drafts(&mut batch);
        let rows = match self.decode(&batch, started) {
            Err(error) if error.is::<OutOfMemory>() => return Ok(self.requeue(&batch, &error)),
            rows => rows?,
        };
        *computing = ready.elapsed();
        batch.iter().zip(rows).for_each(|(part, rows)| self.apply(part, rows));
        Ok(Pace::Busy)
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

    /// Fails every request. The steps that follow only save what those had computed.
    pub fn fail_all(&mut self, error: &Error) {
        for sequence in self.scheduler.all() {
            fail(&sequence.origin, error.clone(), &mut self.events);
        }
        self.save_everything();
    }

    pub fn needs_checkpoints(&self) -> bool {
        self.kv.layout().needs_checkpoints()
    }

    /// Of prompts and replies, since the start.
    pub fn tokens_done(&self) -> u64 {
        self.prefilled_tokens + self.generated_tokens
    }

    /// For benchmarks: takes every idle sequence back to `length`, and returns their state's size.
    pub fn rewind(&mut self, length: usize) -> u64 {
        self.speculator.forget_replies();
        self.kv.rewind_idle(length)
    }

    pub fn ledger(&self) -> Ledger {
        let reading = self.scheduler.running().filter(|(_, sequence)| sequence.reply().is_empty());
        let progress = |(slot, sequence): (_, &Sequence<G>)| Prefill {
            tokens: self.kv.computed(slot),
            prompt_tokens: sequence.prompt.len(),
        };
        let mut ledger = Ledger {
            prefills: reading.map(progress).collect(),
            prefilled_tokens: self.prefilled_tokens,
            generated_tokens: self.generated_tokens,
            waiting_sequences: self.scheduler.queued().count(),
            longest_pause_ms: millis(self.longest_pause),
            ..self.kv.ledger()
        };
        DeviceUsage::add_drafter(&mut ledger.devices, self.speculator.usage());
        for (sequence, snapshot) in self.scheduler.parked() {
            let (tokens, kv_bytes) =
                (sequence.prompt.len(), snapshot.map_or(0, |state| state.bytes()));
            ledger.host_state_bytes += kv_bytes;
            ledger.sequences.push(SequenceUsage { state: SequenceState::Parked, tokens, kv_bytes });
        }
        ledger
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
            info!("request {id} stopped after {} tokens", self.kv.computed(slot));
            self.leave(slot, false);
        }
    }

    fn grow(&mut self, max_bytes: u64) -> bool {
        let has_grown = self.kv.grow(max_bytes);
        self.published_at = self.published_at.filter(|_| !has_grown);
        has_grown
    }

    /// Finds a cell for each running sequence's next token. A full budget parks sequences, and
    /// fails only one that does not fit even alone.
    fn make_room(&mut self) -> Result<(), Wait> {
        loop {
            let lengths =
                self.scheduler.running().map(|(slot, sequence)| (slot, sequence.prompt.len()));
            let reason = match self.kv.reserve(lengths) {
                Ok(()) => return Ok(()),
                Err(NoRoom::Wait(wait)) => return Err(wait),
                Err(NoRoom::Full(reason)) => reason,
            };
            let Some(slot) = self.scheduler.next_to_park() else { return Ok(()) };
            if self.scheduler.running().count() == 1 {
                refuse(&self.leave(slot, false), &reason, &mut self.events);
                continue;
            }
            let sequence = self.scheduler.sequence_mut(slot);
            info!(
                "request {} is parked at {} tokens: {reason}",
                sequence.origin.id,
                sequence.prompt.len()
            );
            let snapshot = self.kv.park(slot, &mut sequence.usage.stats);
            self.speculator.release(slot, None);
            self.scheduler.park(slot, snapshot);
            self.scheduler.mark_full();
            self.published_at = None;
        }
    }

    /// Returns whether more has arrived than this step could load.
    fn continue_restores(&mut self, max_bytes: u64) -> bool {
        let only_decodes = self.scheduler.only_decodes();
        let mut is_loading = false;
        for slot in self.scheduler.restoring() {
            let progress = self.kv.restore(slot, &self.scheduler.sequence(slot).prompt, max_bytes);
            is_loading |= matches!(progress, Progress::Loading);
            // No step may follow for as long as the disk takes.
            if !only_decodes && matches!(progress, Progress::Waiting { is_reading: true }) {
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
            match self.kv.admit(&sequence.prompt, length, sequence.uses_cache(), snapshot) {
                Ok(Admitted { slot, progress }) => {
                    if self.scheduler.admit(position, slot) {
                        let stats = &mut self.scheduler.sequence_mut(slot).usage.stats;
                        (stats.queue_ms, stats.resident_requests_at_admission) =
                            (queue_ms, running + 1);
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
        if sequence.is_scoring() {
            let running = self.scheduler.running().map(|(_, other)| other);
            let known =
                self.scores.known(sequence, running).into_iter().skip(sequence.scores.len());
            let (id, known) = (sequence.origin.id, known.collect::<Vec<_>>());
            if !known.is_empty() {
                self.events.push((id, Ok(self.scheduler.queued_mut(position).add_scores(known))));
            }
        }
    }

    fn follow_restore(&mut self, slot: SlotId, progress: Progress) {
        let reuse = match progress {
            Progress::Waiting { is_reading: false } => return,
            Progress::Waiting { .. } | Progress::Loading => {
                return self.scheduler.note_reading(slot);
            }
            Progress::Ready(reuse) => reuse,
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

    fn add_drafts(&mut self, batch: &mut [Part]) {
        if self.speculator.is_off() || !batch.iter().all(|part| part.is_decoding) {
            return;
        }
        let mut forced =
            |part: &Part| self.scheduler.sequence_mut(part.slot).generator.expected().to_vec();
        let expected: Vec<_> = batch.iter().map(&mut forced).collect();
        let longest = self.kv.context().rollback_limit().min(speculate::LONGEST_DRAFT);
        let requests = batch.iter().zip(expected).map(|(&Part { slot, .. }, expected)| {
            let sequence = self.scheduler.sequence(slot);
            let remaining = sequence.limit - sequence.prompt.len();
            DraftRequest {
                slot,
                tokens: &sequence.prompt.tokens,
                reply: sequence.reply().len(),
                opening: &[],
                max_length: longest.min(remaining - 1),
                remaining,
                expected,
                may_use_recent: sequence.uses_cache(),
            }
        });
        let requests: Vec<_> = requests.collect();
        // Within one pass of the device, so that no window moves past cells that a rollback needs.
        let room = self.kv.context().pass_limit().saturating_sub(batch.len());
        let room = room.min(self.limits.spare_logit_rows).min(self.kv.spare_cells());
        let depth = self.kv.context().rows_used();
        let drafts = self.speculator.propose(&requests, room, depth, self.kv.context_mut());
        for (part, draft) in batch.iter_mut().zip(drafts) {
            (part.drafted, part.outputs) = (draft.len(), 1 + draft.len());
            // Lookup may copy on into an image, whose cells are no tokens.
            part.tokens.extend(draft.into_iter().map(|token| token.max(0)));
        }
    }

    /// Returns where each part's logits are.
    fn decode(&mut self, batch: &[Part], started: Instant) -> Result<Vec<Range<usize>>> {
        let parts: Vec<_> =
            batch.iter().map(|part| (part.slot, &part.tokens[..], part.outputs)).collect();
        let decoding = Instant::now();
        let rows = self.kv.decode(&parts)?;
        let on_device = decoding.elapsed();
        if !self.speculator.is_off() && batch.iter().all(|part| part.is_decoding) {
            let width = batch.iter().map(|part| part.tokens.len()).sum();
            let depth = self.kv.context().rows_used();
            self.speculator.count_step(self.kv.context_mut(), depth, width, millis(on_device));
        }
        let any_decoded = batch.iter().any(|part| part.is_decoding);
        let cost = StepCost { took: started.elapsed(), on_device, width: batch.len(), any_decoded };
        for part in batch {
            let stats = &mut self.scheduler.sequence_mut(part.slot).usage.stats;
            cost.charge(stats, part.tokens.len(), part.is_decoding);
        }
        Ok(rows)
    }

    /// Turns a part's logits into events, and keeps of its draft what they bear out.
    fn apply(&mut self, part: &Part, rows: Range<usize>) {
        let (slot, context) = (part.slot, self.kv.context());
        let sequence = self.scheduler.sequence_mut(slot);
        let (id, logits) =
            (sequence.origin.id, rows.map(|row| context.logits(row)).collect::<Vec<_>>());
        let emit = |event| self.events.push((id, Ok(event)));
        let (accepted, ending) =
            sequence.take_logits(&logits, self.kv.computed(slot), part.draft(), emit);
        match part.is_decoding {
            true => self.generated_tokens += 1 + accepted as u64,
            false => self.prefilled_tokens += part.tokens.len() as u64,
        }
        self.speculator.count_draft(part.drafted, accepted);
        self.kv.reject(slot, part.drafted, accepted);
        self.kv.save_progress(slot, &sequence.marks, &mut sequence.usage.stats);
        match ending {
            Ok(None) => self.scheduler.advance(slot, self.kv.computed(slot)),
            Ok(Some(reason)) => self.finish(slot, reason),
            Err(error) => fail(&self.leave(slot, false).origin, error, &mut self.events),
        }
    }

    fn finish(&mut self, slot: SlotId, reason: FinishReason) {
        let kv_bytes = self.kv.context().state_bytes(slot);
        let mut sequence = self.leave(slot, true);
        let (id, choice) = (sequence.origin.id, sequence.choice);
        let usage = Box::new(sequence.final_usage(kv_bytes));
        self.events.push((id, Ok(Event::Finished { choice, reason, usage })));
    }

    fn leave(&mut self, slot: SlotId, is_finished: bool) -> Sequence<G> {
        let mut sequence = self.scheduler.remove(slot);
        self.speculator
            .release(slot, (is_finished && sequence.uses_cache()).then(|| sequence.reply()));
        self.kv.release(slot, &mut sequence.usage.stats);
        self.scores.remember(&mut sequence);
        (self.patience, self.published_at) = (Patience::default(), None);
        sequence
    }

    /// The sequences of a step that was refused memory have lost their state. They queue again, and
    /// resume from what the store has of them.
    fn requeue(&mut self, batch: &[Part], error: &anyhow::Error) -> Pace {
        let retries = self.patience.allows_retry(error);
        if !retries {
            error!("a decode step failed: {error}");
            self.patience = Patience::default();
        }
        for &Part { slot, .. } in batch.iter().rev() {
            if !retries {
                let message = format!("the model could not compute a step: {error}");
                let origin = &self.scheduler.sequence(slot).origin;
                fail(origin, Error::new(ErrorKind::Internal, message), &mut self.events);
            }
            self.speculator.release(slot, None);
            self.scheduler.park(slot, None);
            self.kv.abandon(slot);
        }
        self.published_at = None;
        Pace::Retry
    }

    fn publish_if_due(&mut self) {
        if self.published_at.is_none_or(|at| at.elapsed() >= LEDGER_INTERVAL) {
            let ledger = self.ledger();
            (self.publish)(ledger);
            self.published_at = Some(Instant::now());
        }
    }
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
        format!("no memory for a context of {} tokens just now: {reason}", sequence.prompt.len());
    warn!("request {}: {message}", sequence.origin.id);
    fail(&sequence.origin, Error::new(ErrorKind::Unavailable, message), events);
}
