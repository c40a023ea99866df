//! Hands a sequence's new state to the store. Each token's row is written once.

use std::sync::Arc;
use std::time::Instant;

use super::memory::Memory;
use super::sequence::Sequence;
use crate::cache::GRID;
use crate::kv::SlotId;
use crate::protocol::{Stats, millis};

impl Memory {
    /// After each step: takes a checkpoint if one is due, and saves the blocks that are complete.
    pub fn save_progress(&mut self, slot: SlotId, sequence: &mut Sequence) {
        if !sequence.uses_cache() {
            return;
        }
        let (length, stats) = (self.slots[slot].tokens.len(), &mut sequence.usage.stats);
        if let Some(mark) = sequence.marks.iter().find(|mark| mark.length == length) {
            self.checkpoint(slot, mark.shared, stats);
            self.save_up_to(slot, length, false, stats);
        }
        if self.saved[slot].prefix.end() < length / GRID * GRID {
            self.save_up_to(slot, length / GRID * GRID, false, stats);
        }
    }

    /// When a request ends or is cut short.
    pub(super) fn save_end(&mut self, slot: SlotId, stats: &mut Stats) {
        let Some(cache) = &self.cache else { return };
        // A reply may repeat one that is stored already.
        let stored = cache.find(&cache.chain(&self.slots[slot].tokens)).prefix;
        if stored.end() > self.saved[slot].prefix.end() {
            self.saved[slot].prefix = stored;
        }
        let length = self.slots[slot].tokens.len();
        if self.slots.layout().needs_checkpoints()
            && length > 0
            && !self.saved[slot].prefix.has_checkpoint(length)
        {
            self.checkpoint(slot, false, stats);
        }
        self.save(slot, false, stats);
    }

    /// Catches up on what a full queue left unsaved.
    pub fn save_idle(&mut self, wait: bool) {
        for slot in self.slots.idle() {
            self.save(slot, wait, &mut Stats::default());
        }
    }

    /// Saves all that the slot holds. Without `wait`, stops when the writer's queue is full.
    pub(super) fn save(&mut self, slot: SlotId, wait: bool, stats: &mut Stats) {
        self.save_up_to(slot, self.slots[slot].tokens.len(), wait, stats);
    }

    fn checkpoint(&mut self, slot: SlotId, shared: bool, stats: &mut Stats) {
        let started = Instant::now();
        let bytes = self.slots.take_checkpoint(slot, shared);
        stats.cache_snapshot_bytes += bytes;
        stats.cache_snapshot_ms += millis(started.elapsed());
        if shared {
            stats.cache_shared_prefix_snapshots += 1;
            stats.cache_shared_prefix_bytes += bytes;
            stats.cache_shared_prefix_ms += millis(started.elapsed());
        }
    }

    fn save_up_to(&mut self, slot: SlotId, end: usize, wait: bool, stats: &mut Stats) {
        let Self { slots, cache: Some(cache), saved, .. } = self else { return };
        let saved = &mut saved[slot];
        let unsaved = slots[slot]
            .checkpoints
            .iter()
            .filter(|held| held.length <= end && !saved.prefix.has_checkpoint(held.length));
        let checkpoints: Vec<_> = unsaved.cloned().collect();
        // Past the cap, the store could take a block only by evicting its ancestors.
        let is_full = |bytes| bytes > cache.cap();
        if (saved.prefix.end() >= end && checkpoints.is_empty())
            || is_full(saved.prefix.bytes())
            || !cache.writer.has_room(wait)
        {
            return;
        }
        let started = Instant::now();
        let mut copying_ms = 0.0;
        let tokens = slots[slot].tokens[..end].to_vec();
        let chain = cache.chain(&tokens);
        while saved.prefix.end() < end
            && !is_full(saved.prefix.bytes())
            && cache.writer.has_room(wait)
        {
            let (start, copying) = (saved.prefix.end(), Instant::now());
            let block_end = end.min((start + 1).next_multiple_of(GRID));
            let rows = slots.save_rows(slot, start..block_end);
            copying_ms += millis(copying.elapsed());
            stats.cache_snapshot_bytes += rows.len() as u64;
            stats.cache_disk_queued_bytes += rows.len() as u64;
            saved.ticket = cache.add_block(&mut saved.prefix, &chain, block_end, rows);
        }
        for checkpoint in checkpoints {
            if checkpoint.length <= saved.prefix.end() && cache.writer.has_room(wait) {
                stats.cache_disk_queued_bytes += checkpoint.state.len() as u64;
                let state = Arc::clone(&checkpoint.state);
                saved.ticket = cache.add_checkpoint(
                    &mut saved.prefix,
                    &chain,
                    checkpoint.length,
                    checkpoint.shared,
                    state,
                );
            }
        }
        stats.cache_snapshot_ms += copying_ms;
        stats.cache_disk_enqueue_ms += millis(started.elapsed()) - copying_ms;
    }
}
