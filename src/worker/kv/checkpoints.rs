//! The checkpoints that a live sequence keeps in RAM.
//!
//! Those of a sliding window are made of parts, which they share: each row is copied out once.

use std::collections::HashMap;
use std::ops::Range;

use crate::shared::cache::CheckpointPart;
use crate::shared::protocol::Payload;

/// Besides the latest shared one. Older checkpoints are on disk, or not worth their RAM.
const KEPT: usize = 3;

#[derive(Clone)]
pub struct Checkpoint {
    pub length: usize,
    /// Taken at a prefix that conversations share.
    pub shared: bool,
    /// By rising position.
    pub parts: Vec<CheckpointPart>,
}

#[derive(Clone, Default)]
pub struct Checkpoints {
    /// By rising length.
    kept: Vec<Checkpoint>,
    /// The latest rows of the window that have been copied out, whether or not a checkpoint has them.
    window_rows: Vec<CheckpointPart>,
}

impl Checkpoints {
    pub fn all(&self) -> &[Checkpoint] {
        &self.kept
    }

    pub fn at(&self, length: usize) -> Option<&Checkpoint> {
        self.kept.iter().find(|checkpoint| checkpoint.length == length)
    }

    /// What has to be copied out to have the last `window` rows of a sequence of `length` tokens.
    pub fn new_rows(&self, length: usize, window: usize) -> Range<usize> {
        let first = length.saturating_sub(window);
        match (self.window_rows.first(), self.window_rows.last()) {
            (Some(oldest), Some(latest)) if oldest.range.start <= first => {
                latest.range.end.max(first)..length
            }
            _ => first..length,
        }
    }

    /// The state of the sequence, which has `length` tokens. Also returns how many bytes that copied.
    pub fn copy_out(
        &mut self,
        length: usize,
        window: usize,
        save: impl FnOnce(Range<usize>) -> Payload,
    ) -> (Vec<CheckpointPart>, u64) {
        let range = self.new_rows(length, window);
        if window > 0 && range.is_empty() {
            return (self.window_rows.clone(), 0);
        }
        let state = save(range.clone());
        let bytes = state.len() as u64;
        let part = CheckpointPart { range, state };
        if window == 0 {
            return (vec![part], bytes);
        }
        let stays =
            |rows: &Range<usize>| rows.end + window > length && rows.end <= part.range.start;
        self.window_rows.retain(|earlier| stays(&earlier.range));
        self.window_rows.push(part);
        (self.window_rows.clone(), bytes)
    }

    pub fn add(&mut self, checkpoint: Checkpoint) {
        self.kept.push(checkpoint);
        let spared = self.kept.iter().rfind(|kept| kept.shared).map(|kept| kept.length);
        let oldest = self.kept[self.kept.len().saturating_sub(KEPT)].length;
        self.kept.retain(|kept| kept.length >= oldest || Some(kept.length) == spared);
    }

    /// The sequence now goes on from `length`, where its state is `parts`.
    pub fn resume(&mut self, length: usize, parts: &[CheckpointPart]) {
        self.kept.retain(|checkpoint| checkpoint.length <= length);
        self.window_rows = parts.iter().filter(|part| !part.range.is_empty()).cloned().collect();
    }
}

/// A part that several have counts once.
pub fn bytes<'a>(of_slots: impl Iterator<Item = &'a Checkpoints>) -> u64 {
    let parts = of_slots
        .flat_map(|slot| slot.kept.iter().flat_map(|kept| &kept.parts).chain(&slot.window_rows));
    let sizes: HashMap<_, _> =
        parts.map(|part| (part.state.identity(), part.state.len() as u64)).collect();
    sizes.values().sum()
}
