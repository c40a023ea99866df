//! Gives sequences their slots and their room, and decides which idle ones stay live.
//!
//! A sequence stays in its slot until that or its memory is wanted. It is offered to the store before
//! it gives up any of its tokens.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tracing::warn;

use super::context::{Devices, KvContext, SlotId, StepKind};
use super::growth::{Growth, cells_needed};
use super::patience::Need;
use super::resize::{NoRoom, Wait};
use super::restore::{Restore, Reuse, Status};
use super::saver::{Disk, Mark, Saver};
use super::scores::Scoring;
use super::slots::{Match, Slots, Snapshot};
use super::{ledger, placing};
use crate::shared::cache::{StoredPrefix, Urgency};
use crate::shared::llama::{Layout, OutOfMemory, Shape};
use crate::shared::protocol::{HOST, Label, Ledger, Prompt, PromptCell, Stats};

/// So many idle sequences keep checkpoints in RAM that the store has too.
const IDLE_WITH_CHECKPOINTS: usize = 2;

pub struct KvManager<C> {
    slots: Slots<C>,
    growth: Growth,
    saver: Saver,
    disk: Option<Disk>,
    /// For each slot.
    restores: Vec<Option<Restore>>,
    /// For each slot: its request neither reads the cache nor leaves anything in it.
    is_private: Vec<bool>,
    removals_seen: u64,
}

pub struct Admitted {
    pub slot: SlotId,
    pub progress: RestoreState,
}

/// How far a slot is from being ready to compute.
pub enum RestoreState {
    /// The store has yet to answer, or to deliver more. It will wake the engine.
    Waiting {
        is_reading: bool,
    },
    /// There is more to load at the next step.
    Loading,
    Ready(Reuse),
}

/// Of the context, for a step.
pub enum Readiness {
    Ready,
    /// A device has refused the memory for it, and is worth asking again.
    Refused,
    /// It has refused for too long. No sequence has lost anything.
    GivenUp(anyhow::Error),
}

impl<C: KvContext> KvManager<C> {
    /// The context may grow to `max_shape`, and never gets smaller than it is.
    pub fn new(
        context: C,
        max_shape: Shape,
        devices: Box<dyn Devices>,
        disk: Option<Disk>,
    ) -> Self {
        let growth = Growth::new(&context, max_shape, devices);
        let count = max_shape.sequences;
        let cache = disk.as_ref().map(|disk| Arc::clone(&disk.cache));
        Self {
            saver: Saver::new(cache, count, &context),
            restores: std::iter::repeat_with(|| None).take(count).collect(),
            is_private: vec![false; count],
            removals_seen: 0,
            slots: Slots::new(context, count),
            growth,
            disk,
        }
    }

    pub fn context(&self) -> &C {
        self.slots.context()
    }

    /// For a drafter that lives in the context. It must leave the sequences as they are.
    pub fn context_mut(&mut self) -> &mut C {
        self.slots.context_mut()
    }

    pub fn layout(&self) -> Layout {
        self.slots.layout()
    }

    /// How far apart checkpoints for the store should be at least; `None` if there is no store.
    pub fn checkpoint_spacing(&self) -> Option<usize> {
        self.disk.as_ref().map(|_| self.saver.spacing())
    }

    pub fn computed(&self, slot: SlotId) -> usize {
        self.slots[slot].len()
    }

    /// Cells that nothing fills and nobody has been promised.
    pub fn spare_cells(&self) -> usize {
        self.slots.shape().cells.saturating_sub(cells_needed(&self.slots))
    }

    pub fn ledger(&self) -> Ledger {
        Ledger {
            kv_budget_tokens: self.growth.max_shape().cells,
            is_growing: self.growth.resizer.is_under_way(),
            ..ledger::of_slots(&self.slots, self.growth.resizer.rates())
        }
    }

    /// Grows the context by about `max_bytes`, if it needs that or soon will. Returns whether it did.
    pub fn grow(&mut self, max_bytes: u64) -> bool {
        self.growth.advance(&mut self.slots, max_bytes)
    }

    /// For when a request arrives: memory that was not to be had before may be now.
    pub fn reconsider(&mut self) {
        self.growth.reconsider();
    }

    /// Finds a slot that holds as much of `prompt` as any live sequence does, with room for `length`
    /// tokens, and starts to look for more in the store. A preempted sequence brings its `snapshot`.
    pub fn admit(
        &mut self,
        prompt: &Prompt,
        length: usize,
        uses_cache: bool,
        snapshot: Option<&Snapshot>,
    ) -> Result<Admitted, NoRoom> {
        if self.growth.resizer.devices.is_waiting_for_room() {
            return Err(Wait::ForMemory.into());
        }
        if self.running().is_empty() && self.growth.resizer.is_in_ram() {
            self.growth.resizer.return_to_cards(self.slots.settled_context());
        }
        let reads = uses_cache && snapshot.is_none();
        let mut matches = if reads { self.slots.matches(prompt) } else { Vec::new() };
        matches.retain(|live| !self.is_removed(&self.slots[live.slot].computed.label));
        let closest = matches.iter().max_by_key(|live| live.common);
        let (common, known) =
            closest.map_or((0, 0), |live| (live.common, self.computed(live.slot)));
        let source = placing::source(&matches, prompt, &self.slots, &self.saver);
        let slot = placing::slot(source, prompt, &self.slots, &self.saver, &mut self.growth)?;
        let shared = source.filter(|source| source.slot != slot).map_or(0, |source| source.rows);
        self.growth
            .prepare_for(&self.slots, length.saturating_sub(shared + self.computed(slot)))?;

        self.start_from(slot, source, prompt);
        self.slots.set_reserved(slot, Some(length));
        if let Err(no_room) = self.fit_reservations() {
            self.slots.set_reserved(slot, None);
            self.slots.drop_staged_rows(slot);
            // A fork may lie in cells that others have been promised.
            if shared > 0 {
                self.clear(slot);
            }
            return Err(no_room);
        }

        self.is_private[slot] = !uses_cache;
        if let Some(Err(error)) =
            snapshot.map(|state| self.slots.restore(slot, &prompt.cells, state))
        {
            warn!("recomputing a preempted sequence, whose state would not load: {error}");
        }
        let live = Reuse { tokens: self.computed(slot), common, known, ..Reuse::default() };
        let Some(disk) = self.disk.as_mut().filter(|_| uses_cache) else {
            return Ok(Admitted { slot, progress: RestoreState::Ready(live) });
        };
        self.restores[slot] =
            Some(Restore::start(disk, prompt, live, &self.slots[slot], self.slots.layout()));
        Ok(Admitted { slot, progress: RestoreState::Waiting { is_reading: false } })
    }

    /// Loads what has arrived for an admitted slot that is not yet ready, up to about `max_bytes`.
    pub fn restore(&mut self, slot: SlotId, prompt: &Prompt, max_bytes: u64) -> RestoreState {
        let restore = self.restores[slot].as_mut().expect("the slot is being restored");
        match restore.advance(&mut self.slots, slot, prompt, max_bytes) {
            Status::Waiting => RestoreState::Waiting { is_reading: restore.is_reading() },
            Status::Unfinished => RestoreState::Loading,
            Status::Finished => RestoreState::Ready(self.end_restore(slot).unwrap_or_default()),
        }
    }

    /// Promises each slot room for this many tokens. At the context's limit, idle sequences give way.
    pub fn reserve(
        &mut self,
        lengths: impl Iterator<Item = (SlotId, usize)>,
    ) -> Result<(), NoRoom> {
        lengths.for_each(|(slot, length)| self.slots.set_reserved(slot, Some(length)));
        self.fit_reservations()
    }

    /// Readies the context for a step of `incoming` tokens, moving about `max_bytes` of rows at most.
    pub fn prepare_step(&mut self, incoming: usize, max_bytes: u64) -> Result<Readiness> {
        let running = self.running();
        // A prompt's rows would land above the idle ones, but a token's can be fetched back later.
        let is_urgent = incoming > running.len();
        if self.context_mut().poll_packing(&running, incoming)
            && (is_urgent || !self.slots.is_downloading())
        {
            self.slots.settled_context().pack(&running, incoming, max_bytes);
        }
        self.context_mut().tend_experts(true);
        let outcome = match self.context_mut().reserve_compute() {
            Ok(()) => Readiness::Ready,
            Err(refusal) if self.growth.waits.count_refusal(Need::ComputeBuffers, &refusal) => {
                // Other models give way first. Then a slow reply is better than none.
                let Growth { resizer, waits, .. } = &mut self.growth;
                if waits.has_lasted(Need::ComputeBuffers, 1) {
                    resizer.devices.ask_for_room();
                } else if waits.has_lasted(Need::ComputeBuffers, 3) {
                    resizer.move_to_ram(self.slots.settled_context());
                }
                return Ok(Readiness::Refused);
            }
            Err(refusal) if refusal.is::<OutOfMemory>() => Readiness::GivenUp(refusal),
            Err(error) => return Err(error),
        };
        self.growth.waits.end(Need::ComputeBuffers);
        Ok(outcome)
    }

    /// For a step that could not be launched. Returns whether to try it again.
    pub fn count_refused_step(&mut self, error: &anyhow::Error) -> bool {
        self.growth.waits.count_refusal(Need::Step, error)
    }

    /// For when there is no step to take: the cache of experts still makes way for other programs.
    pub fn give_way(&mut self) {
        if self.context().expert_cache().is_some() {
            self.context_mut().tend_experts(false);
        }
    }

    /// Starts a step. Each part continues a slot, and asks for logits after its last few tokens.
    /// Returns where those will be. After an `OutOfMemory` error the slots have lost their state,
    /// and are to be `abandon`ed. After any other, nothing that the context holds can be trusted.
    pub fn launch(
        &mut self,
        parts: &[(SlotId, &[PromptCell], usize)],
        kind: StepKind,
    ) -> Result<Vec<Range<usize>>> {
        // A NaN in any row reaches the logits of the part's last token, so those are always made.
        let checked: Vec<_> =
            parts.iter().map(|&(slot, tokens, outputs)| (slot, tokens, outputs.max(1))).collect();
        let rows = self.slots.launch(&checked, kind)?;
        let wanted =
            |(rows, &(.., outputs)): (Range<usize>, &(_, _, usize))| rows.end - outputs..rows.end;
        Ok(rows.into_iter().zip(parts).map(wanted).collect())
    }

    /// Waits for the step that gave these `rows`. After an error nothing that the context holds can
    /// be trusted.
    pub fn finish(&mut self, rows: &[Range<usize>]) -> Result<()> {
        self.context_mut().finish();
        ensure!(
            rows.iter().all(|rows| self.context().logits(rows.end - 1).are_numbers()),
            "its results are not numbers; the device may be faulty, or the model's file damaged"
        );
        Ok(())
    }

    /// Frees the slot of a step that was refused memory.
    pub fn abandon(&mut self, slot: SlotId) {
        self.clear(slot);
        self.slots.set_reserved(slot, None);
    }

    /// For every slot of a step that had drafts. Drops what that step did not bear out.
    pub fn keep_drafted(&mut self, slot: SlotId, drafted: usize, accepted: usize) {
        if (accepted < drafted || self.context().needs_even_drafts())
            && !self.slots.keep_drafted(slot, drafted, accepted)
        {
            warn!("recomputing {} tokens: llama.cpp could not drop a draft", self.computed(slot));
            self.clear(slot);
        }
    }

    /// They are saved with the blocks of their tokens.
    pub fn keep_scores(&mut self, slot: SlotId, scoring: Scoring) {
        if self.disk.is_some() {
            self.saver.scores[slot].follow(scoring);
        }
    }

    pub fn save_progress(&mut self, slot: SlotId, marks: &[Mark], stats: &mut Stats) {
        if !self.is_private[slot] {
            self.saver.save_progress(&mut self.slots, slot, marks, stats);
        }
    }

    /// Whether its conversation has been removed from the cache since its request came.
    pub fn is_removed(&self, label: &Label) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.cache.removals().cover(label))
    }

    /// Gives up the idle sequences that have been removed from the cache. Returns whether anything
    /// has been removed from it since the last call.
    pub fn follow_removals(&mut self) -> bool {
        let count = self.disk.as_ref().map_or(0, |disk| disk.cache.removals().count);
        if count == std::mem::replace(&mut self.removals_seen, count) {
            return false;
        }
        for slot in self.slots.idle() {
            if self.is_removed(&self.slots[slot].computed.label) {
                self.clear(slot);
            }
        }
        true
    }

    /// Catches up on what a full queue left unsaved. A step may be under way.
    pub fn save_idle(&mut self, urgency: Urgency) {
        self.slots.forget_finished_downloads();
        for (age, slot) in self.slots.idle().into_iter().rev().enumerate() {
            let is_old =
                age >= IDLE_WITH_CHECKPOINTS && !self.slots[slot].checkpoints.all().is_empty();
            self.saver.save_rest(
                &mut self.slots,
                slot,
                if is_old { Urgency::Due } else { urgency },
            );
            if is_old && self.saver.is_stored(&self.slots, slot) {
                self.slots.forget_checkpoints(slot);
            }
        }
    }

    /// Ends a request's hold on its slot. The sequence stays live for the next turn.
    pub fn release(&mut self, slot: SlotId, stats: &mut Stats) {
        self.growth.waits.end(Need::Step);
        self.end_restore(slot);
        match self.is_private[slot] || self.is_removed(&self.slots[slot].computed.label) {
            true => self.clear(slot),
            false => self.saver.save_end(&mut self.slots, slot, Urgency::Routine, stats),
        }
        self.slots.set_reserved(slot, None);
        self.growth.reconsider();
    }

    /// Takes a sequence out of the context. Returns its state, unless the store has that or there
    /// is no RAM for it.
    pub fn preempt(&mut self, slot: SlotId, stats: &mut Stats) -> Option<Snapshot> {
        self.end_restore(slot);
        if !self.is_private[slot] {
            self.saver.save_end(&mut self.slots, slot, Urgency::LastChance, stats);
        }
        let is_needed = self.computed(slot) > 0 && !self.saver.is_stored(&self.slots, slot);
        let fits = || {
            Some(2 * self.context().state_bytes(slot))
                < self.growth.resizer.devices.free_bytes(HOST)
        };
        let is_kept = is_needed && fits();
        if is_needed && !is_kept {
            warn!(
                "{} tokens will be recomputed: there is no RAM to keep them in",
                self.computed(slot)
            );
        }
        let snapshot = is_kept.then(|| self.slots.snapshot(slot));
        self.clear(slot);
        self.slots.set_reserved(slot, None);
        snapshot
    }

    /// Gives up the idle sequences that the store has, and the memory that the others do not need.
    pub fn shrink(&mut self) {
        self.save_idle(Urgency::LastChance);
        for slot in self.slots.idle() {
            if self.saver.is_stored(&self.slots, slot)
                || self.slots[slot].computed.label.is_fleeting
            {
                self.clear(slot);
            }
        }
        self.growth.shrink(&mut self.slots);
    }

    /// Leaves the slot with the source's resumable prefix, or else empty.
    fn start_from(&mut self, slot: SlotId, source: Option<Match>, prompt: &Prompt) {
        match source {
            Some(source) if source.slot == slot => {
                // A checkpoint that is not worth writing yet is not worth it for a dropped reply
                // either. Nor is that worth a wait for a longer backlog, which has to be saved first.
                let backlog = source.rows.saturating_sub(self.saver.saved(slot).end());
                match self.computed(slot) - source.resumable {
                    0 => {}
                    lost if lost < self.saver.spacing().max(backlog) => {
                        self.saver.save_rest(&mut self.slots, slot, Urgency::Routine)
                    }
                    _ => self.save_before_loss(slot),
                }
                self.slots.rewind(slot, source.resumable, source.rows);
            }
            Some(source) => {
                self.evict(slot);
                self.growth.make_room_for_fork(&mut self.slots, slot, source.resumable);
                self.slots.fork(source.slot, slot, source.resumable, source.rows);
            }
            None => self.evict(slot),
        }
        self.slots.begin(slot, prompt);
        self.saver.scores[slot] = Default::default();
        let mut saved =
            source.map(|source| self.saver.saved(source.slot).clone()).unwrap_or_default();
        saved.truncate(self.computed(slot));
        self.saver.set_saved(slot, saved);
    }

    fn end_restore(&mut self, slot: SlotId) -> Option<Reuse> {
        let (reuse, stored) = self.restores[slot].take()?.finish(&mut self.slots, slot);
        // What the lookup found is newer than what the slot inherited.
        stored.into_iter().for_each(|stored| self.saver.set_saved(slot, stored));
        Some(reuse)
    }

    fn fit_reservations(&mut self) -> Result<(), NoRoom> {
        loop {
            match self.growth.fit_reservations(&mut self.slots) {
                Err(NoRoom::Full(_)) if !self.slots.idle().is_empty() => {
                    self.evict(self.slots.idle()[0])
                }
                outcome => return outcome,
            }
        }
    }

    fn running(&self) -> Vec<SlotId> {
        (0..self.slots.all().len()).filter(|&slot| self.slots[slot].reserved.is_some()).collect()
    }

    fn evict(&mut self, slot: SlotId) {
        self.save_before_loss(slot);
        self.clear(slot);
    }

    fn save_before_loss(&mut self, slot: SlotId) {
        self.saver.save_rest(&mut self.slots, slot, Urgency::LastChance);
        let unsaved = self.computed(slot).saturating_sub(self.saver.saved(slot).end());
        if unsaved > 0
            && self
                .disk
                .as_ref()
                .is_some_and(|disk| !disk.cache.queue.has_room(Urgency::LastChance))
        {
            warn!("{unsaved} tokens go unsaved: the prompt cache's disk is too far behind");
        }
    }

    fn clear(&mut self, slot: SlotId) {
        self.saver.set_saved(slot, StoredPrefix::default());
        self.saver.scores[slot] = Default::default();
        self.slots.clear(slot);
    }
}
