//! Live sequences and the store, as one memory. `resume` reads it, and `save` writes it.
//!
//! A sequence is saved before it gives up its slot or any of its tokens.

use std::sync::Arc;

use anyhow::Result;
use tracing::warn;

use super::sequence::Sequence;
use crate::cache::{PromptCache, StoredPrefix, Ticket};
use crate::device;
use crate::kv::{SlotId, Slots};
use crate::protocol::Stats;

/// An idle sequence slows attention for the others, and one this small is back in a blink.
pub const QUICK_TO_RESTORE: u64 = 128 << 20;

pub struct Memory {
    pub slots: Slots,
    pub(super) cache: Option<Arc<PromptCache>>,
    /// For each slot.
    pub(super) saved: Vec<Saved>,
    /// The last write of any sequence that is no longer live. Lookups must be able to see it.
    pub(super) released: Ticket,
}

/// What of a slot's tokens the store has, or has been handed.
#[derive(Clone, Default)]
pub(super) struct Saved {
    pub prefix: StoredPrefix,
    pub ticket: Ticket,
}

impl Memory {
    pub fn new(slots: Slots, parallel: usize, cache: Option<Arc<PromptCache>>) -> Self {
        Self { slots, cache, saved: vec![Saved::default(); parallel], released: 0 }
    }

    /// Grows the context to hold what is reserved; at its limit, idle sequences give way.
    pub fn fit_reservations(&mut self) -> Result<()> {
        loop {
            let Err(reason) = self.slots.fit_reservations() else { return Ok(()) };
            let Some(&oldest) = self.slots.idle().first() else { return Err(reason) };
            self.evict(oldest);
        }
    }

    /// Ends a request's hold on its slot. The sequence stays live for the next turn.
    pub fn release(&mut self, slot: SlotId, sequence: &mut Sequence) {
        match sequence.uses_cache() {
            true => self.save_end(slot, &mut sequence.usage.stats),
            false => self.clear(slot),
        }
        self.slots.set_reserved(slot, None);
    }

    /// Takes a running sequence out of the context, into the store or else into RAM.
    pub fn park(&mut self, slot: SlotId, sequence: &mut Sequence) {
        sequence.usage.stats.times_parked += 1;
        if sequence.uses_cache() {
            self.save_end(slot, &mut sequence.usage.stats);
            self.save(slot, true, &mut sequence.usage.stats);
        }
        if !self.is_stored(slot) {
            match self.slots.context().state_bytes(slot) < device::ram().free_bytes / 2 {
                true => sequence.snapshot = Some(self.slots.snapshot(slot, 0)),
                false => {
                    warn!("request {} will be recomputed: no RAM to park it in", sequence.job.id)
                }
            }
        }
        self.clear(slot);
        self.slots.set_reserved(slot, None);
    }

    /// Frees the idle sequences of at most `bytes` that the store can give back.
    pub fn release_stored(&mut self, bytes: u64) {
        for slot in self.slots.idle() {
            if self.can_restore(slot, bytes) {
                self.clear(slot);
            }
        }
    }

    pub(super) fn can_restore(&self, slot: SlotId, bytes: u64) -> bool {
        self.is_stored(slot) && self.slots.context().state_bytes(slot) <= bytes
    }

    pub(super) fn evict(&mut self, slot: SlotId) {
        self.save(slot, true, &mut Stats::default());
        self.clear(slot);
    }

    pub fn clear(&mut self, slot: SlotId) {
        self.released = self.released.max(std::mem::take(&mut self.saved[slot]).ticket);
        self.slots.clear(slot);
    }

    fn is_stored(&self, slot: SlotId) -> bool {
        let (prefix, length) = (&self.saved[slot].prefix, self.slots[slot].tokens.len());
        let has_state = !self.slots.layout().needs_checkpoints() || prefix.has_checkpoint(length);
        let is_reliable =
            self.cache.as_ref().is_some_and(|cache| !cache.writer.is_losing_entries());
        is_reliable && prefix.end() >= length && has_state
    }
}
