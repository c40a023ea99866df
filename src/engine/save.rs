//! Hands a sequence's new state to the store. Each token's row is written once.

use std::sync::Arc;
use std::time::Instant;

use super::memory::Memory;
use super::sequence::Sequence;
use crate::cache::GRID;
use crate::kv::SlotId;
use crate::protocol::{Figures, millis};

impl Memory {
    /// After each step: takes a checkpoint if one is due, and saves the blocks that are complete.
    pub fn save_progress(&mut self, slot: SlotId, sequence: &mut Sequence) {
        if !sequence.uses_cache() {
            return;
        }
        let (length, figures) = (self.slots[slot].tokens.len(), &mut sequence.usage.figures);
        if let Some(mark) = sequence.marks.iter().find(|mark| mark.length == length) {
            self.checkpoint(slot, mark.shared, figures);
            self.save_up_to(slot, length, false, figures);
        }
        if self.saved[slot].trail.end() < length / GRID * GRID {
            self.save_up_to(slot, length / GRID * GRID, false, figures);
        }
    }

    /// When a request ends or is cut short.
    pub(super) fn save_end(&mut self, slot: SlotId, figures: &mut Figures) {
        let Some(cache) = &self.cache else { return };
        // A reply may repeat one that is stored already.
        let stored = cache.find(&cache.chain(&self.slots[slot].tokens)).trail;
        if stored.end() > self.saved[slot].trail.end() {
            self.saved[slot].trail = stored;
        }
        let length = self.slots[slot].tokens.len();
        if self.slots.layout().needs_checkpoints()
            && length > 0
            && !self.saved[slot].trail.has_checkpoint(length)
        {
            self.checkpoint(slot, false, figures);
        }
        self.save(slot, false, figures);
    }

    /// Catches up on what a full queue left unsaved.
    pub fn save_idle(&mut self, wait: bool) {
        for slot in self.slots.idle() {
            self.save(slot, wait, &mut Figures::default());
        }
    }

    /// Saves all that the slot holds. Without `wait`, stops when the writer's queue is full.
    pub(super) fn save(&mut self, slot: SlotId, wait: bool, figures: &mut Figures) {
        self.save_up_to(slot, self.slots[slot].tokens.len(), wait, figures);
    }

    fn checkpoint(&mut self, slot: SlotId, shared: bool, figures: &mut Figures) {
        let started = Instant::now();
        let bytes = self.slots.take_checkpoint(slot, shared);
        figures.cache_snapshot_bytes += bytes;
        figures.cache_snapshot_ms += millis(started.elapsed());
        if shared {
            figures.cache_shared_prefix_snapshots += 1;
            figures.cache_shared_prefix_bytes += bytes;
            figures.cache_shared_prefix_ms += millis(started.elapsed());
        }
    }

    fn save_up_to(&mut self, slot: SlotId, end: usize, wait: bool, figures: &mut Figures) {
        let Self { slots, cache: Some(cache), saved, .. } = self else { return };
        let saved = &mut saved[slot];
        let unsaved = slots[slot]
            .checkpoints
            .iter()
            .filter(|held| held.length <= end && !saved.trail.has_checkpoint(held.length));
        let checkpoints: Vec<_> = unsaved.cloned().collect();
        // Past the cap, the store could take a block only by evicting its ancestors.
        let is_full = |bytes| bytes > cache.cap();
        if (saved.trail.end() >= end && checkpoints.is_empty())
            || is_full(saved.trail.bytes())
            || !cache.writer.has_room(wait)
        {
            return;
        }
        let started = Instant::now();
        let mut copying_ms = 0.0;
        let tokens = slots[slot].tokens[..end].to_vec();
        let chain = cache.chain(&tokens);
        while saved.trail.end() < end
            && !is_full(saved.trail.bytes())
            && cache.writer.has_room(wait)
        {
            let (start, copying) = (saved.trail.end(), Instant::now());
            let block_end = end.min((start + 1).next_multiple_of(GRID));
            let rows = slots.save_rows(slot, start..block_end);
            copying_ms += millis(copying.elapsed());
            figures.cache_snapshot_bytes += rows.len() as u64;
            figures.cache_disk_queued_bytes += rows.len() as u64;
            saved.ticket = cache.add_block(&mut saved.trail, &chain, block_end, rows);
        }
        for checkpoint in checkpoints {
            if checkpoint.length <= saved.trail.end() && cache.writer.has_room(wait) {
                figures.cache_disk_queued_bytes += checkpoint.state.len() as u64;
                let state = Arc::clone(&checkpoint.state);
                saved.ticket = cache.add_checkpoint(
                    &mut saved.trail,
                    &chain,
                    checkpoint.length,
                    checkpoint.shared,
                    state,
                );
            }
        }
        figures.cache_snapshot_ms += copying_ms;
        figures.cache_disk_enqueue_ms += millis(started.elapsed()) - copying_ms;
    }
}
