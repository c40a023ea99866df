//! Gives sequences their slots and their room, and decides which idle ones stay live.
//!
//! A sequence is offered to the store before it gives up its slot or any of its tokens.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use tracing::warn;

use super::context::{Allocator, KvContext, SlotId};
use super::growth::Growth;
use super::ledger;
use super::resize::{NoContext, NoRoom};
use super::restore::{Restore, Reuse, Status};
use super::saver::{Disk, Mark, Saver};
use super::slots::{Match, Slots, Snapshot};
use crate::cache::{StoredPrefix, Urgency};
use crate::llama::{Layout, OutOfMemory};
use crate::protocol::{HOST, Ledger, Prompt, Stats, Token};

/// An idle sequence slows attention for the others, and one this small is back in a blink.
const QUICK_TO_RESTORE: u64 = 128 << 20;

pub struct KvManager<A: Allocator> {
    slots: Slots<A::Context>,
    growth: Growth<A>,
    saver: Saver,
    disk: Option<Disk>,
    /// For each slot.
    restores: Vec<Option<Restore>>,
    /// For each slot: its request neither reads the cache nor leaves anything in it.
    is_private: Vec<bool>,
}

pub struct Admitted {
    pub slot: SlotId,
    pub progress: Progress,
}

/// Of getting a slot ready to compute.
pub enum Progress {
    /// The store has yet to answer, or to deliver more. It will wake the engine.
    Waiting {
        is_reading: bool,
    },
    /// There is more to load at the next step.
    Loading,
    Ready(Reuse),
}

impl<A: Allocator> KvManager<A> {
    pub fn new(growth: Growth<A>, slots: Slots<A::Context>, disk: Option<Disk>) -> Self {
        let count = slots.all().len();
        Self {
            saver: Saver::new(disk.as_ref().map(|disk| Arc::clone(&disk.cache)), count),
            restores: std::iter::repeat_with(|| None).take(count).collect(),
            is_private: vec![false; count],
            slots,
            growth,
            disk,
        }
    }

    pub fn context(&self) -> &A::Context {
        self.slots.context()
    }

    /// For a drafter that lives in the context. It must leave the sequences as they are.
    pub fn context_mut(&mut self) -> &mut A::Context {
        self.slots.context_mut()
    }

    pub fn layout(&self) -> Layout {
        self.slots.layout()
    }

    pub fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    pub fn computed(&self, slot: SlotId) -> usize {
        self.slots[slot].len()
    }

    /// Cells that nothing fills and nobody has been promised.
    pub fn spare_cells(&self) -> usize {
        self.growth.spare_cells(&self.slots)
    }

    /// `None` while there is no context.
    pub fn ledger(&self) -> Option<Ledger> {
        self.growth.resizer.has_context().then(|| Ledger {
            kv_budget_tokens: self.growth.max_shape().cells,
            ..ledger::of_slots(&self.slots)
        })
    }

    /// After any `NoContext`, this must succeed before anything else is asked.
    pub fn recover(&mut self) -> Result<(), NoContext> {
        self.growth.resizer.recover(&mut self.slots)
    }

    /// Finds a slot that holds as much of `prompt` as any live sequence does, with room for `length`
    /// tokens, and starts to look for more in the store. A parked sequence brings its `snapshot`.
    pub fn admit(
        &mut self,
        prompt: &Prompt,
        length: usize,
        uses_cache: bool,
        snapshot: Option<&Snapshot>,
    ) -> Result<Admitted, NoRoom> {
        if self.slots.all().iter().all(|slot| slot.reserved.is_none()) {
            self.growth.resizer.return_to_cards(&mut self.slots)?;
        }
        let reads = uses_cache && snapshot.is_none();
        let matches = if reads { self.slots.matches(prompt) } else { Vec::new() };
        let closest = matches.iter().max_by_key(|live| live.common);
        let (common, known) =
            closest.map_or((0, 0), |live| (live.common, self.computed(live.slot)));
        let sources = matches.into_iter().filter(|live| live.resumable > 0);
        let source = sources.max_by_key(|live| (live.resumable, self.is_idle(live.slot)));

        let slot = self.choose_slot(source)?;
        self.start_from(slot, source, prompt)?;
        self.slots.set_reserved(slot, Some(length));
        self.drop_idle_that_are_stored(QUICK_TO_RESTORE);
        if let Err(no_room) = self.fit_reservations() {
            self.slots.set_reserved(slot, None);
            // A fork may lie in cells that others have been promised.
            if matches!(no_room, NoRoom::Full(_))
                && source.is_some_and(|source| source.slot != slot)
            {
                self.clear(slot);
            }
            return Err(no_room);
        }

        self.is_private[slot] = !uses_cache;
        if let Some(Err(error)) =
            snapshot.map(|state| self.slots.restore(slot, &prompt.tokens, state))
        {
            warn!("recomputing a parked sequence, whose state would not load: {error}");
        }
        let live = Reuse { tokens: self.computed(slot), common, known, ..Reuse::default() };
        let Some(disk) = self.disk.as_mut().filter(|_| uses_cache) else {
            return Ok(Admitted { slot, progress: Progress::Ready(live) });
        };
        let needs_checkpoint = self.slots.layout().needs_checkpoints();
        self.restores[slot] = Some(Restore::start(disk, prompt, live, needs_checkpoint));
        Ok(Admitted { slot, progress: Progress::Waiting { is_reading: false } })
    }

    /// Loads what has arrived for an admitted slot that is not yet ready, up to about `max_bytes`.
    pub fn restore(&mut self, slot: SlotId, prompt: &Prompt, max_bytes: u64) -> Progress {
        let restore = self.restores[slot].as_mut().expect("the slot is being restored");
        match restore.advance(&mut self.slots, slot, prompt, max_bytes) {
            Status::Waiting => Progress::Waiting { is_reading: restore.is_reading() },
            Status::Unfinished => Progress::Loading,
            Status::Finished => Progress::Ready(self.end_restore(slot).unwrap_or_default()),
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

    /// Each part continues a slot, and asks for logits after its last few tokens. Returns where
    /// those are. After an error the slots have lost their state, and are to be `abandon`ed.
    pub fn decode(&mut self, parts: &[(SlotId, &[Token], usize)]) -> Result<Vec<Range<usize>>> {
        self.slots.decode(parts)
    }

    /// Frees the slots of a step that has failed.
    pub fn abandon(&mut self, slots: &[SlotId], error: &anyhow::Error) -> Result<(), NoContext> {
        for &slot in slots {
            self.clear(slot);
            self.slots.set_reserved(slot, None);
        }
        if error.is::<OutOfMemory>() { self.growth.resizer.renew(&mut self.slots) } else { Ok(()) }
    }

    /// Drops the end of a draft that the last step did not bear out.
    pub fn reject(&mut self, slot: SlotId, drafted: usize, accepted: usize) {
        if accepted < drafted && !self.slots.reject(slot, drafted, accepted) {
            warn!("recomputing {} tokens: llama.cpp could not drop a draft", self.computed(slot));
            self.clear(slot);
        }
    }

    pub fn save_progress(&mut self, slot: SlotId, marks: &[Mark], stats: &mut Stats) {
        if !self.is_private[slot] {
            self.saver.save_progress(&mut self.slots, slot, marks, stats);
        }
    }

    /// Catches up on what a full queue left unsaved.
    pub fn save_idle(&mut self) {
        for slot in self.slots.idle() {
            self.saver.save_rest(&mut self.slots, slot, Urgency::Routine);
        }
    }

    /// Ends a request's hold on its slot. The sequence stays live for the next turn.
    pub fn release(&mut self, slot: SlotId, stats: &mut Stats) {
        self.end_restore(slot);
        match self.is_private[slot] {
            true => self.clear(slot),
            false => self.saver.save_end(&mut self.slots, slot, Urgency::Routine, stats),
        }
        self.slots.set_reserved(slot, None);
    }

    /// Takes a sequence out of the context. Returns its state, unless the store has that or there
    /// is no RAM for it.
    pub fn park(&mut self, slot: SlotId, stats: &mut Stats) -> Option<Snapshot> {
        self.end_restore(slot);
        if !self.is_private[slot] {
            self.saver.save_end(&mut self.slots, slot, Urgency::LastChance, stats);
        }
        let is_needed = self.computed(slot) > 0 && !self.saver.is_stored(&self.slots, slot);
        let fits =
            || Some(2 * self.context().state_bytes(slot)) < self.growth.resizer.free_bytes(HOST);
        let is_kept = is_needed && fits();
        if is_needed && !is_kept {
            warn!(
                "{} tokens will be recomputed: there is no RAM to park them in",
                self.computed(slot)
            );
        }
        let snapshot = is_kept.then(|| self.slots.snapshot(slot));
        self.clear(slot);
        self.slots.set_reserved(slot, None);
        snapshot
    }

    /// Gives back the memory that idle sequences do not need.
    pub fn shrink(&mut self) -> Result<(), NoContext> {
        self.drop_idle_that_are_stored(u64::MAX);
        self.growth.shrink(&mut self.slots)
    }

    /// For benchmarks: takes every idle sequence back to `length`, and returns their state's size.
    pub fn rewind_idle(&mut self, length: usize) -> u64 {
        let rewound = self.slots.idle().into_iter().map(|slot| {
            self.slots.rewind(slot, length);
            self.context().state_bytes(slot)
        });
        rewound.sum()
    }

    /// The slot that it costs least to give to a sequence that starts from `source`.
    fn choose_slot(&mut self, source: Option<Match>) -> Result<SlotId, NoRoom> {
        let idle_source = source.filter(|source| self.is_idle(source.slot));
        let lost = |source: Match| self.computed(source.slot) - source.resumable;
        let continued = idle_source.filter(|&source| {
            lost(source) <= Reuse::TRIVIAL.min(source.resumable)
                || self.can_restore(source.slot, QUICK_TO_RESTORE)
        });
        let mostly_continued = idle_source.filter(|&source| lost(source) <= source.resumable);
        let mut others = self.slots.idle();
        others.retain(|&slot| Some(slot) != source.map(|source| source.slot));
        let expendable =
            others.iter().copied().find(|&slot| self.can_restore(slot, QUICK_TO_RESTORE));

        let slot_of = |source: Option<Match>| source.map(|source| source.slot);
        if let Some(slot) = slot_of(continued).or(expendable) {
            return Ok(slot);
        }
        let vacant = self.growth.vacant(&mut self.slots)?;
        let slot = vacant
            .or(slot_of(mostly_continued))
            .or(others.first().copied())
            .or(slot_of(idle_source));
        slot.ok_or_else(|| NoRoom::Full(anyhow!("there is no memory for another sequence")))
    }

    /// Leaves the slot with the source's resumable prefix, or else empty.
    fn start_from(
        &mut self,
        slot: SlotId,
        source: Option<Match>,
        prompt: &Prompt,
    ) -> Result<(), NoContext> {
        match source {
            Some(source) if source.slot == slot => {
                if source.resumable < self.computed(slot) {
                    self.save_before_loss(slot);
                }
                self.slots.rewind(slot, source.resumable);
            }
            Some(source) => {
                self.evict(slot);
                self.growth.make_room_for_fork(&mut self.slots, slot, source.resumable)?;
                self.slots.fork(source.slot, slot, source.resumable);
            }
            None => {
                self.evict(slot);
                self.slots.begin(slot, prompt.namespace);
            }
        }
        let mut saved =
            source.map(|source| self.saver.saved(source.slot).clone()).unwrap_or_default();
        saved.truncate(self.computed(slot));
        self.saver.set_saved(slot, saved);
        Ok(())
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

    fn drop_idle_that_are_stored(&mut self, max_bytes: u64) {
        for slot in self.slots.idle() {
            if self.can_restore(slot, max_bytes) {
                self.clear(slot);
            }
        }
    }

    fn is_idle(&self, slot: SlotId) -> bool {
        self.slots[slot].reserved.is_none()
    }

    fn can_restore(&self, slot: SlotId, max_bytes: u64) -> bool {
        self.saver.is_stored(&self.slots, slot) && self.context().state_bytes(slot) <= max_bytes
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
        self.slots.clear(slot);
    }
}
