//! Hands sequences' new state to the store's queue. Each token's row is written once.

use std::sync::Arc;
use std::time::Instant;

use super::checkpoints::Checkpoint;
use super::context::{KvContext, SlotId};
use super::ledger::Rates;
use super::scores::SlotScores;
use super::slots::Slots;
use crate::shared::cache::{Chain, Fetcher, GRID, PromptCache, StoredPrefix, Urgency};
use crate::shared::protocol::{Prompt, Stats, millis};

/// A checkpoint this small is written at every turn.
const SMALL_CHECKPOINT: u64 = 8 << 20;
/// A crash loses no more tokens than this, however large their checkpoint.
const WIDEST_SPACING: u64 = 8192;
/// More rows than this would not fit the pinned memory, and whoever has to change a row would wait
/// until the earlier ones had left it.
const MOST_DOWNLOADING: u64 = 48 << 20;

/// The prompt cache, and the means to read it without waiting.
pub struct Disk {
    pub cache: Arc<PromptCache>,
    pub fetcher: Fetcher,
}

/// A length at which a prefill stops for a checkpoint.
#[derive(Debug, Clone, Copy)]
pub struct Mark {
    pub length: usize,
    /// Conversations have the prefix up to there in common.
    pub shared: bool,
    /// Nothing suggests that a later prompt will leave this one there.
    pub is_on_grid: bool,
}

pub struct Saver {
    cache: Option<Arc<PromptCache>>,
    /// For each slot, what of its tokens the store has, or has been handed.
    saved: Vec<StoredPrefix>,
    /// For each slot, that of its latest save.
    chains: Vec<Option<Chain>>,
    /// For each slot.
    pub scores: Vec<SlotScores>,
    spacing: usize,
}

impl Saver {
    pub fn new(cache: Option<Arc<PromptCache>>, slots: usize, context: &impl KvContext) -> Self {
        let rates = Rates::of(&context.usage(), context.shape());
        let bytes = match context.layout().window() {
            0 => rates.per_sequence,
            // Its cache has room for a pass beside it, but is no larger than the context.
            window => {
                let cells = context.shape().cells.min(window + context.pass_limit());
                rates.per_sequence * window as u64 / cells as u64
            }
        };
        let spacing = match bytes {
            ..=SMALL_CHECKPOINT => 0,
            bytes => (bytes / rates.per_token.max(1)).min(WIDEST_SPACING),
        };
        Self {
            cache,
            saved: vec![StoredPrefix::default(); slots],
            chains: std::iter::repeat_with(|| None).take(slots).collect(),
            scores: vec![SlotScores::default(); slots],
            spacing: spacing as usize,
        }
    }

    /// After how many tokens a whole checkpoint costs no more than their rows do.
    pub fn spacing(&self) -> usize {
        self.spacing
    }

    /// Whether what is handed to the store will be there later.
    pub fn is_reliable(&self) -> bool {
        self.cache.as_ref().is_some_and(|cache| !cache.queue.is_losing_entries())
    }

    pub fn saved(&self, slot: SlotId) -> &StoredPrefix {
        &self.saved[slot]
    }

    pub fn set_saved(&mut self, slot: SlotId, prefix: StoredPrefix) {
        self.chains[slot].take_if(|_| prefix.end() == 0);
        self.saved[slot] = prefix;
    }

    /// Whether the store can be trusted to give back all that the slot holds.
    pub fn is_stored(&self, slots: &Slots<impl KvContext>, slot: SlotId) -> bool {
        let saved = &self.saved[slot];
        let length = slots[slot].len();
        let layout = slots.layout();
        let has_state =
            !layout.needs_checkpoints() || saved.checkpoint_at(length, layout.window()).is_some();
        self.is_reliable() && saved.end() >= length && has_state
    }

    /// After each step: takes a checkpoint if one is due, and saves the blocks that are complete.
    pub fn save_progress(
        &mut self,
        slots: &mut Slots<impl KvContext>,
        slot: SlotId,
        marks: &[Mark],
        stats: &mut Stats,
    ) {
        let length = slots[slot].len();
        let has_grid = !marks.is_empty() && self.keeps_up(slots);
        let marks = marks.iter().filter(|mark| has_grid || !mark.is_on_grid);
        if let Some(mark) = marks.clone().find(|mark| mark.length == length) {
            checkpoint(slots, slot, mark.shared, stats);
            self.save_up_to(slots, slot, length, Urgency::Routine, stats);
        }
        // The CPU copies a window out as it fills, since all of it at once would be a long pause.
        let window = if slots.context().downloads_state() { 0 } else { slots.layout().window() };
        let next_mark = marks.map(|mark| mark.length).filter(|&mark| mark > length).min();
        let wanted = match next_mark {
            Some(mark) => window.saturating_sub(mark - length),
            None if self.cache.is_some() => window,
            None => 0,
        };
        if slots[slot].checkpoints.new_rows(length, wanted).len() >= GRID {
            stats.cache_snapshot_bytes += slots.copy_out(slot, wanted).1;
        }
        if self.saved[slot].end() < length / GRID * GRID {
            self.save_up_to(slots, slot, length / GRID * GRID, Urgency::Routine, stats);
        }
    }

    /// When a request ends or is cut short.
    pub fn save_end(
        &mut self,
        slots: &mut Slots<impl KvContext>,
        slot: SlotId,
        urgency: Urgency,
        stats: &mut Stats,
    ) {
        let length = slots[slot].len();
        let needs_one = self.cache.is_some() && slots.layout().needs_checkpoints() && length > 0;
        if needs_one && self.saved[slot].checkpoint_at(length, slots.layout().window()).is_none() {
            checkpoint(slots, slot, false, stats);
        }
        self.save_up_to(slots, slot, length, urgency, stats);
    }

    /// Catches up on what a full queue left unsaved of an idle sequence.
    pub fn save_rest(&mut self, slots: &mut Slots<impl KvContext>, slot: SlotId, urgency: Urgency) {
        self.save_up_to(slots, slot, slots[slot].len(), urgency, &mut Stats::default());
    }

    /// Otherwise a checkpoint of the grid would be copied only to be dropped, or would take the
    /// pinned memory that the next needs.
    fn keeps_up(&self, slots: &mut Slots<impl KvContext>) -> bool {
        self.cache.as_ref().is_some_and(|cache| cache.queue.has_room(Urgency::Routine))
            && slots.download_backlog().checkpoint_bytes <= SMALL_CHECKPOINT
    }

    /// Stops when the queue has no more room.
    fn save_up_to(
        &mut self,
        slots: &mut Slots<impl KvContext>,
        slot: SlotId,
        end: usize,
        urgency: Urgency,
        stats: &mut Stats,
    ) {
        let (Some(cache), saved) = (&self.cache, &mut self.saved[slot]) else { return };
        if slots[slot].computed.label.is_fleeting {
            return;
        }
        saved.follow(&slots[slot].computed.cells);
        let owner = slots[slot].computed.label.partition.owner;
        // The store may have had these blocks already, without scores.
        self.scores[slot].save(cache, saved, owner);
        let window = slots.layout().window();
        // Whole checkpoints that come faster than their spacing wait in RAM, for a later one or a pause.
        let spacing = if urgency == Urgency::Routine && window == 0 { self.spacing } else { 0 };
        let is_due = |saved: &StoredPrefix, held: &Checkpoint| {
            let latest = saved.latest_checkpoint(held.length, window).unwrap_or(0);
            latest < held.length && (held.shared || latest + spacing <= held.length)
        };
        let held = slots[slot].checkpoints.all().iter().filter(|held| held.length <= end);
        let checkpoints: Vec<_> = held.filter(|held| is_due(saved, held)).cloned().collect();
        // Past the cap, the store could take a block only by evicting its ancestors.
        let has_room =
            |saved: &StoredPrefix| saved.bytes() <= cache.cap && cache.queue.has_room(urgency);
        if (saved.end() >= end && checkpoints.is_empty()) || !has_room(saved) {
            return;
        }
        let started = Instant::now();
        let mut copying_ms = 0.0;
        let chain = self.chains[slot].get_or_insert_with(|| cache.chain(&Prompt::default()));
        chain.follow(&slots[slot].computed);
        while saved.end() < end && has_room(saved) {
            // Rows that are being downloaded have yet to be written, and that wakes the engine.
            cache.queue.wish_for_room();
            if urgency == Urgency::Routine && slots.download_backlog().row_bytes >= MOST_DOWNLOADING
            {
                break;
            }
            let start = saved.end();
            let copying = Instant::now();
            let block_end = end.min((start + 1).next_multiple_of(GRID));
            let rows = slots.save_rows(slot, start..block_end);
            copying_ms += millis(copying.elapsed());
            stats.cache_snapshot_bytes += rows.len() as u64;
            stats.cache_disk_queued_bytes += rows.len() as u64;
            cache.add_block(saved, chain, block_end, rows);
        }
        self.scores[slot].save(cache, saved, owner);
        for checkpoint in checkpoints {
            if checkpoint.length > saved.end() || !is_due(saved, &checkpoint) {
                continue;
            }
            for part in checkpoint.parts {
                if !saved.has_window_rows(&part.range) && cache.queue.has_room(urgency) {
                    stats.cache_disk_queued_bytes += part.state.len() as u64;
                    let shared = checkpoint.shared && part.range.end == checkpoint.length;
                    cache.add_checkpoint(saved, chain, part, window, shared);
                }
            }
        }
        stats.cache_snapshot_ms += copying_ms;
        stats.cache_disk_enqueue_ms += millis(started.elapsed()) - copying_ms;
    }
}

fn checkpoint(slots: &mut Slots<impl KvContext>, slot: SlotId, shared: bool, stats: &mut Stats) {
    let started = Instant::now();
    let bytes = slots.take_checkpoint(slot, shared);
    stats.cache_snapshot_bytes += bytes;
    stats.cache_snapshot_ms += millis(started.elapsed());
    if shared {
        stats.cache_shared_prefix_snapshots += 1;
        stats.cache_shared_prefix_bytes += bytes;
        stats.cache_shared_prefix_ms += millis(started.elapsed());
    }
}
