//! Finds the longest stored prefix of a prompt.

use anyhow::{Context as _, Result, ensure};

use super::index::{Index, Record};
use super::key::{Chain, GRID, Key};
use crate::protocol::common_prefix;

/// What the store holds of one run of tokens.
#[derive(Debug, Clone, Default)]
pub struct StoredPrefix {
    /// They tile the tokens from the first; a block may hold more than its part here.
    pub blocks: Vec<Record>,
    /// By rising position.
    pub checkpoints: Vec<Record>,
}

impl StoredPrefix {
    pub fn end(&self) -> usize {
        self.blocks.last().map_or(0, |block| block.end)
    }

    pub fn bytes(&self) -> u64 {
        self.blocks.iter().map(|block| block.bytes).sum()
    }

    pub fn has_checkpoint(&self, length: usize) -> bool {
        self.checkpoints.iter().any(|checkpoint| checkpoint.end == length)
    }

    pub fn truncate(&mut self, length: usize) {
        self.checkpoints.retain(|checkpoint| checkpoint.end <= length);
        self.blocks.retain(|block| block.start < length);
        if let Some(last) = self.blocks.pop() {
            self.blocks.push(clip(last, length));
        }
    }

    /// Follows parents from `key` to the first token, keeping what lies before `end`.
    pub(super) fn leading_to(index: &Index, key: Key, mut end: usize) -> Result<Self> {
        let mut prefix = Self::default();
        let mut next = Some(key);
        let mut child_start = usize::MAX;
        while end > 0 {
            let block = next.map(|key| index.get(key)).transpose()?.flatten();
            let block = block.context("a block has lost its parent")?;
            ensure!(block.start < child_start && block.end >= end, "its blocks do not join up");
            if block.start < end {
                prefix.checkpoints.extend(index.checkpoints(block.key, end)?.into_iter().rev());
                prefix.blocks.push(clip(block, end));
                end = block.start;
            }
            (next, child_start) = (block.parent, block.start);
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
pub struct Found {
    pub prefix: StoredPrefix,
    /// Where the block that agrees longest ends. Past the trail's end, the prompt has left it.
    pub entry_end: usize,
}

pub fn find(index: &Index, chain: &Chain) -> Result<Found> {
    let length = chain.tokens.len();
    let mut best = None;
    // A block at an anchor implies blocks at all earlier ones, so the last can be bisected.
    let (mut low, mut high) = (0, length.div_ceil(GRID));
    while low < high {
        let cell = low.midpoint(high);
        let start = cell * GRID;
        let (anchor, tokens) = chain.address(length.min(start + GRID));
        let closest = index
            .neighbours(anchor, tokens)?
            .into_iter()
            .map(|(key, stored)| {
                (start + common_prefix(tokens, &stored), start + stored.len(), key)
            })
            .max_by_key(|&(common, end, _)| (common, end));
        match closest {
            Some(_) => (best, low) = (closest, cell + 1),
            None => high = cell,
        }
    }
    let Some((common, entry_end, key)) = best else { return Ok(Found::default()) };
    Ok(Found { prefix: StoredPrefix::leading_to(index, key, common)?, entry_end })
}
