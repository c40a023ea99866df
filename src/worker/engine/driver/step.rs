//! A step, in two halves. `launch` gives the devices a batch, and `finish` takes its logits.
//!
//! A card has nothing to do from the end of one step until the launch of the next, so only what
//! decides that batch happens then. Tokens are written out and sent after the launch.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use tracing::{debug, debug_span, error};

use super::{Engine, Pace, fail, refuse};
use crate::shared::llama::{DeviceTime, OutOfMemory};
use crate::shared::protocol::{Error, ErrorKind, PromptCell, millis};
use crate::worker::engine::batch::Part;
use crate::worker::engine::sequence::{Generator, StepCost};
use crate::worker::engine::stopwatch::Stopwatch;
use crate::worker::kv::{KvContext, Readiness, Scoring, StepKind, Wait};
use crate::worker::speculate::{self, Bounds, DraftRequest, StepTime};

/// What a restore, a growth or a packing may copy in a step.
const COPIED_IN_A_STEP: u64 = 32 << 20;
/// Steps with a prompt in them are long and few, so a restore or a growth takes more of each.
const COPIED_BESIDE_PREFILL: u64 = 256 << 20;
const FAILURE: &str = "the model could not compute a step";

/// A step that the devices have been given.
pub(super) struct Launched {
    pub batch: Vec<Part>,
    /// Where each part's logits will be.
    rows: Vec<Range<usize>>,
    /// How long it took to decide on the batch, and to launch it.
    deciding: Duration,
    launching: Duration,
    returned: Instant,
}

impl<C: KvContext, G: Generator> Engine<C, G> {
    /// Both halves. A worker with a socket calls them apart, and sends events between.
    pub fn step(&mut self) -> Result<Pace> {
        let pace = self.launch()?;
        self.finish().map(|()| pace)
    }

    /// Starts a step if there is one to take, and then does all that need not come before it. Only
    /// `take_events` and `ledger` may be called until `finish`.
    ///
    /// After an error from either half, nothing that the context holds can be trusted, so no step
    /// may follow.
    pub fn launch(&mut self) -> Result<Pace> {
        let started = Instant::now();
        let is_awaited = !self.is_idle();
        self.follow_removals();
        let pace = self.try_launch(started);
        self.queue_deltas();
        if pace.is_ok() {
            self.kv.save_idle(self.urgency);
        }
        // A long step would otherwise leave the ledger a step behind.
        if self.scheduler.has_prefill() {
            self.published_at = None;
        }
        self.publish_if_due();
        if self.launched.is_none() && is_awaited {
            self.note_pause(started.elapsed());
        }
        self.has_just_computed = self.launched.is_some();
        pace.context(FAILURE)
    }

    /// Waits for the step that was launched, if one was, and chooses its tokens.
    pub fn finish(&mut self) -> Result<()> {
        let Some(Launched { batch, rows, deciding, launching, returned }) = self.launched.take()
        else {
            return Ok(());
        };
        let meanwhile = returned.elapsed();
        let before = DeviceTime::now();
        self.kv.finish(&rows).context(FAILURE)?;
        let computed = Instant::now();
        let was_hidden = (DeviceTime::now() - before).gpu >= meanwhile;
        let unhidden = if was_hidden { Duration::ZERO } else { meanwhile };
        self.charge(&batch, launching + (computed - returned) - unhidden);

        batch.iter().zip(rows).for_each(|(part, rows)| self.apply(part, rows));
        // A token would otherwise wait for all of a launch that computes, or for another's prompt.
        let may_wait = self.kv.context().launches_at_once()
            && batch.iter().all(|part| part.is_decoding)
            && self.scheduler.only_decodes();
        if !may_wait {
            self.queue_deltas();
        }
        self.has_just_computed = !self.is_idle();
        self.note_pause(deciding + unhidden + computed.elapsed());
        self.publish_if_changed();
        Ok(())
    }

    fn try_launch(&mut self, started: Instant) -> Result<Pace> {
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
        self.publish_if_changed();

        if !self.has_just_computed {
            self.stopwatch = Stopwatch::start();
        }
        let context = self.kv.context();
        let mut batch = self.scheduler.next_batch(context.batch_limit(), context.pass_limit());
        if batch.is_empty() {
            self.kv.give_way();
            return Ok(match admitted {
                Err(Wait::ForMemory) => Pace::Retry,
                Ok(()) if !is_growing && !is_loading && self.events.is_empty() => Pace::Idle,
                _ => Pace::Busy,
            });
        }
        let incoming = batch.iter().map(|part| part.cells.len()).sum();
        match self.stopwatch.copying(|| self.kv.prepare_step(incoming, COPIED_IN_A_STEP))? {
            Readiness::Ready => {}
            Readiness::Refused => return Ok(Pace::Retry),
            Readiness::GivenUp(reason) => {
                self.queue_deltas();
                for part in batch {
                    refuse(&self.leave(part.slot, false), &reason, &mut self.events);
                }
                return Ok(Pace::Busy);
            }
        }
        let deciding = started.elapsed();
        self.add_drafts(&mut batch);

        let parts: Vec<_> =
            batch.iter().map(|part| (part.slot, &part.cells[..], part.outputs)).collect();
        let needs_all = |part: &Part| self.scheduler.sequence(part.slot).needs_all_logits();
        let kind = StepKind {
            shortlists: !batch.iter().all(needs_all),
            has_drafts: batch.iter().any(|part| part.drafted + part.padding > 0),
        };
        let id_of = |part: &Part| self.scheduler.sequence(part.slot).origin.id;
        let ids = || batch.iter().map(|part| format!("{:016x}", id_of(part))).collect::<Vec<_>>();
        // It names the requests in whatever llama.cpp logs of the step.
        let _step = debug_span!("step", requests = ids().join(" ")).entered();
        let launch_started = Instant::now();
        let rows = match self.stopwatch.launching(|| self.kv.launch(&parts, kind)) {
            Err(error) if error.is::<OutOfMemory>() => return Ok(self.requeue(&batch, &error)),
            rows => rows?,
        };
        let returned = Instant::now();
        let launching = returned - launch_started;
        self.launched = Some(Launched { batch, rows, deciding, launching, returned });
        Ok(Pace::Busy)
    }

    fn add_drafts(&mut self, batch: &mut [Part]) {
        if self.speculator.is_off() || !batch.iter().all(|part| part.is_decoding) {
            return;
        }
        let mut forced =
            |part: &Part| self.scheduler.sequence_mut(part.slot).generator.expected().to_vec();
        let expected: Vec<_> = batch.iter().map(&mut forced).collect();
        let slots: Vec<_> = batch.iter().map(|part| part.slot).collect();
        let longest = self.kv.context().longest_draft(&slots).min(speculate::LONGEST_DRAFT);
        let requests = batch.iter().zip(expected).map(|(&Part { slot, .. }, expected)| {
            let sequence = self.scheduler.sequence(slot);
            let remaining = sequence.limit - sequence.history.len();
            DraftRequest {
                slot,
                cells: &sequence.history.cells,
                reply: sequence.reply().len(),
                opening: &[],
                max_length: longest.min(remaining - 1),
                remaining,
                expected,
                guesser: sequence.generator.guesser(),
                partition: sequence.history.label.partition,
                may_use_recent: sequence.uses_cache(),
            }
        });
        let requests: Vec<_> = requests.collect();
        // Within one pass of the device, so that no window moves past cells that a rollback needs.
        let room = self.kv.context().pass_limit().saturating_sub(batch.len());
        let room = room.min(self.limits.spare_logit_rows).min(self.kv.spare_cells());
        let depth = self.kv.context().rows_used();
        let even_up_to = self.kv.context().needs_even_drafts().then_some(longest);
        let drafts = self.speculator.propose(
            &requests,
            Bounds { room, depth, even_up_to },
            self.kv.context_mut(),
        );
        for (part, draft) in batch.iter_mut().zip(drafts) {
            part.drafted = draft.tokens.len();
            part.padding = draft.padding;
            part.cells.extend(PromptCell::of_text(&draft.tokens));
            // The same token again is likely to need the same experts.
            part.cells.extend(std::iter::repeat_n(part.cells[part.drafted], part.padding));
            part.outputs = part.cells.len();
        }
    }

    fn note_pause(&mut self, pause: Duration) {
        if pause > self.longest_pause {
            debug!("the longest pause so far: {pause:.1?}");
            self.longest_pause = pause;
        }
    }

    /// `computing` is from the launch until the logits were there.
    fn charge(&mut self, batch: &[Part], computing: Duration) {
        let phases = self.stopwatch.lap();
        if !self.speculator.is_off() && batch.iter().all(|part| part.is_decoding) {
            let width = batch.iter().map(|part| part.cells.len()).sum();
            let depth = self.kv.context().rows_used();
            let time = StepTime { millis: millis(computing), launch_ms: phases.launch_ms };
            self.speculator.count_step(self.kv.context_mut(), depth, width, time);
        }
        let any_decoded = batch.iter().any(|part| part.is_decoding);
        let cost = StepCost { phases, width: batch.len(), any_decoded };
        for part in batch {
            let stats = &mut self.scheduler.sequence_mut(part.slot).usage.stats;
            cost.charge(stats, part.cells.len(), part.is_decoding);
        }
        self.has_just_prefilled = batch.iter().any(|part| !part.is_decoding);
        if self.has_just_prefilled {
            self.prefill_ms += phases.total_ms();
            self.scheduler.charge_those_left_out(batch, phases.total_ms());
        }
        if any_decoded {
            self.decode_ms += phases.total_ms();
        }
    }

    /// Chooses a part's tokens, and keeps of its draft what they bear out.
    fn apply(&mut self, part: &Part, rows: Range<usize>) {
        let slot = part.slot;
        let sequence = self.scheduler.sequence_mut(slot);
        let id = sequence.origin.id;
        if sequence.origin.request.reports_progress && sequence.reply().is_empty() {
            self.events.push((id, Ok(sequence.progress(self.kv.computed(slot)))));
        }
        let logits: Vec<_> = (rows.start..rows.end - part.padding)
            .map(|row| self.kv.context().logits(row))
            .collect();
        let emit = |event| self.events.push((id, Ok(event)));
        let (accepted, ending) = sequence.take_logits(
            &logits,
            self.kv.computed(slot) - part.padding,
            part.draft(),
            emit,
        );
        drop(logits);
        match part.is_decoding {
            true => self.generated_tokens += 1 + accepted as u64,
            false => self.prefilled_tokens += part.cells.len() as u64,
        }
        self.speculator.count_draft(sequence.history.label.partition, part.drafted, accepted);
        if part.drafted + part.padding > 0 {
            self.kv.keep_drafted(slot, part.drafted + part.padding, accepted);
        }
        if let Some(alternatives) = sequence.shared_scoring() {
            let stored = sequence.stored_scores;
            self.kv.keep_scores(slot, Scoring { scores: &sequence.scores, alternatives, stored });
        }
        // It only starts the copies, which go on beside the next step.
        let save = || self.kv.save_progress(slot, &sequence.marks, &mut sequence.usage.stats);
        self.stopwatch.copying(save);
        match ending {
            Ok(None) => self.scheduler.advance(slot, self.kv.computed(slot)),
            Ok(Some(reason)) => self.end_reply(slot, reason),
            Err(error) => fail(&self.leave(slot, false).origin, error, &mut self.events),
        }
    }

    /// The sequences of a step that was refused memory have lost their state. They queue again, and
    /// resume from what the store has of them.
    fn requeue(&mut self, batch: &[Part], error: &anyhow::Error) -> Pace {
        self.queue_deltas();
        let retries = self.kv.count_refused_step(error);
        if !retries {
            error!("a decode step failed: {error}");
        }
        for &Part { slot, .. } in batch.iter().rev() {
            if !retries {
                let message = format!("the model could not compute a step: {error}");
                let origin = &self.scheduler.sequence(slot).origin;
                fail(origin, Error::new(ErrorKind::Unavailable, message), &mut self.events);
            }
            self.speculator.release(slot, None);
            self.scheduler.preempt(slot, None);
            self.kv.abandon(slot);
        }
        self.published_at = None;
        Pace::Retry
    }
}
