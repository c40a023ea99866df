//! Finds the longest stored prefix of a prompt.

use std::ops::Range;

use anyhow::{Context as _, Result, ensure};

use super::file::{Header, Kind, Record};
use super::key::{Chain, GRID, Key};
use crate::shared::protocol::{PromptCell, common_prefix};

/// Entries by their place: blocks form a tree through `parent`, and checkpoints are leaves of it.
pub trait Tree {
    fn get(&self, key: Key) -> Result<Option<Record>>;
    /// By rising position.
    fn checkpoints(&self, block: Key, up_to: usize) -> Result<Vec<Record>>;
    /// Blocks at `anchor` with their tokens, among them one that agrees longest with `tokens`.
    fn neighbours(&self, anchor: Key, tokens: &[PromptCell])
    -> Result<Vec<(Key, Vec<PromptCell>)>>;
}

/// What the store holds of one run of tokens.
#[derive(Debug, Clone, Default)]
pub struct StoredPrefix {
    /// They tile the tokens from the first; a block may hold more than its part here.
    pub blocks: Vec<Record>,
    /// By rising position.
    pub checkpoints: Vec<Record>,
    /// The tokens that the last block holds beyond its part.
    pub(super) beyond: Vec<PromptCell>,
}

impl StoredPrefix {
    pub fn end(&self) -> usize {
        self.blocks.last().map_or(0, |block| block.end)
    }

    pub fn bytes(&self) -> u64 {
        self.blocks.iter().map(|block| block.bytes).sum()
    }

    /// The entries that make up the checkpoint after `length` tokens, by rising position, if all of
    /// them are here: a whole one, or those with the rows of the `window` before it.
    pub fn checkpoint_at(&self, length: usize, window: usize) -> Option<Vec<Record>> {
        let mut parts = self.parts_before(length, window);
        let first = parts.last()?;
        let is_complete =
            first.kind == Kind::Checkpoint || first.start + window <= length || first.start == 0;
        parts.reverse();
        is_complete.then_some(parts)
    }

    /// The longest length up to `limit` that has all of its checkpoint here.
    pub fn latest_checkpoint(&self, limit: usize, window: usize) -> Option<usize> {
        let mut ends = self.checkpoints.iter().map(|entry| entry.end);
        ends.rfind(|&end| end <= limit && self.checkpoint_at(end, window).is_some())
    }

    pub fn has_window_rows(&self, range: &Range<usize>) -> bool {
        let has_them = |entry: &Record| entry.end == range.end && entry.start <= range.start;
        self.checkpoints.iter().any(|entry| entry.kind == Kind::Window && has_them(entry))
    }

    /// From the entry that ends at `length` back, for as long as they join up and are needed.
    fn parts_before(&self, length: usize, window: usize) -> Vec<Record> {
        let earlier =
            &self.checkpoints[..self.checkpoints.partition_point(|entry| entry.end <= length)];
        let there = earlier.iter().rev().take_while(|entry| entry.end == length);
        let last = there.min_by_key(|entry| entry.kind != Kind::Checkpoint);
        let before = |part: &&Record| {
            let reaching = earlier.iter().rev().take_while(|entry| entry.end >= part.start);
            let rows =
                reaching.filter(|entry| entry.kind == Kind::Window && entry.start < part.start);
            rows.last().filter(|_| part.kind == Kind::Window && part.start + window > length)
        };
        std::iter::successors(last, before).copied().collect()
    }

    /// Takes in more of the last block, as far as `tokens` have gone on as it does. A reply may
    /// repeat a stored one, whose rows need no second copy.
    pub fn follow(&mut self, tokens: &[PromptCell]) {
        let Some(last) = self.blocks.last_mut() else { return };
        let more = common_prefix(&self.beyond, tokens.get(last.end..).unwrap_or_default());
        last.end += more;
        self.beyond.drain(..more);
    }

    pub fn truncate(&mut self, length: usize) {
        if length < self.end() {
            self.beyond.clear();
        }
        self.checkpoints.retain(|checkpoint| checkpoint.end <= length);
        self.blocks.retain(|block| block.start < length);
        if let Some(last) = self.blocks.pop() {
            self.blocks.push(clip(last, length));
        }
    }

    /// Forgets an entry, and all that continue it.
    pub fn remove(&mut self, entry: &Record) {
        match entry.is_checkpoint() {
            true => self.checkpoints.retain(|checkpoint| checkpoint.key != entry.key),
            false => self.truncate(entry.start),
        }
    }

    /// Adds the latest checkpoint within one block of `limit`, whatever its parent. Sequences that
    /// run together may each store the same tokens, and a checkpoint lies under only one of the copies.
    pub(super) fn adopt_checkpoint(
        &mut self,
        tree: &dyn Tree,
        chain: &Chain,
        limit: usize,
        window: usize,
    ) -> Result<()> {
        let kinds =
            if window > 0 { &[Kind::Window, Kind::Checkpoint][..] } else { &[Kind::Checkpoint] };
        let get = |kind, end| tree.get(Header::new(kind, "", chain, end..end, None).key());
        let limit = limit.min(self.end());
        let known =
            self.latest_checkpoint(limit, window).unwrap_or(0).max(limit.saturating_sub(GRID));
        for (end, &kind) in
            (known + 1..=limit).rev().flat_map(|end| std::iter::repeat(end).zip(kinds))
        {
            let mut next = get(kind, end)?;
            while let Some(stray) = next {
                self.add_checkpoint(stray);
                if self.checkpoint_at(end, window).is_some() {
                    return Ok(());
                }
                next = get(kind, stray.start)?.filter(|earlier| earlier.start < stray.start);
            }
        }
        Ok(())
    }

    pub(super) fn add_checkpoint(&mut self, entry: Record) {
        self.checkpoints.retain(|known| known.key != entry.key);
        self.checkpoints
            .insert(self.checkpoints.partition_point(|known| known.end <= entry.end), entry);
    }

    /// Follows parents from `key` to the first token, keeping what lies before `end`.
    pub(super) fn leading_to(tree: &dyn Tree, key: Key, mut end: usize) -> Result<Self> {
        let mut prefix = Self::default();
        let mut next = Some(key);
        let mut child_start = usize::MAX;
        while end > 0 {
            let block = next.map(|key| tree.get(key)).transpose()?.flatten();
            let block = block.context("a block has lost its parent")?;
            ensure!(block.start < child_start && block.end >= end, "its blocks do not join up");
            if block.start < end {
                prefix.checkpoints.extend(tree.checkpoints(block.key, end)?.into_iter().rev());
                prefix.blocks.push(clip(block, end));
                end = block.start;
            }
            next = block.parent;
            child_start = block.start;
        }
        prefix.blocks.reverse();
        prefix.checkpoints.reverse();
        Ok(prefix)
    }
}

fn clip(block: Record, limit: usize) -> Record {
    let end = block.end.min(limit);
    let bytes = block.bytes * (end - block.start) as u64 / (block.end - block.start) as u64;
    Record { end, bytes, ..block }
}

#[derive(Debug, Default)]
pub struct Hit {
    pub prefix: StoredPrefix,
    /// Where the block that agrees longest ends. Past the prefix's end, the prompt has left it.
    pub entry_end: usize,
}

pub fn find(tree: &dyn Tree, chain: &Chain) -> Result<Hit> {
    let length = chain.cells.len();
    let mut best = None;
    // A block at an anchor implies blocks at all earlier ones, so the last can be bisected.
    let mut low = 0;
    let mut high = length.div_ceil(GRID);
    while low < high {
        let cell = low.midpoint(high);
        let start = cell * GRID;
        let (anchor, tokens) = chain.address(length.min(start + GRID));
        let closest = tree
            .neighbours(anchor, tokens)?
            .into_iter()
            .map(|(key, stored)| (start, common_prefix(tokens, &stored), stored, key))
            .max_by_key(|(_, common, stored, _)| (*common, stored.len()));
        match closest {
            Some(_) => (best, low) = (closest, cell + 1),
            None => high = cell,
        }
    }
    let Some((start, common, stored, key)) = best else { return Ok(Hit::default()) };
    let end = start + common;
    let entry_end = start + stored.len();
    let mut prefix = StoredPrefix::leading_to(tree, key, entry_end)?;
    let block_end =
        prefix.blocks.iter().rfind(|block| block.start < end).map_or(end, |last| last.end);
    prefix.truncate(end);
    prefix.beyond = stored[common..block_end - start].to_vec();
    Ok(Hit { prefix, entry_end })
}
