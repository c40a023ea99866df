//! Finds the longest stored prefix of a prompt.

use anyhow::{Context as _, Result, ensure};

use super::file::{Header, Kind, Record};
use super::key::{Chain, GRID, Key};
use crate::protocol::{Token, common_prefix};

/// Entries by their place: blocks form a tree through `parent`, and checkpoints are leaves of it.
pub trait Tree {
    fn get(&self, key: Key) -> Result<Option<Record>>;
    /// By rising position.
    fn checkpoints(&self, block: Key, up_to: usize) -> Result<Vec<Record>>;
    /// Blocks at `anchor` with their tokens, among them one that agrees longest with `tokens`.
    fn neighbours(&self, anchor: Key, tokens: &[Token]) -> Result<Vec<(Key, Vec<Token>)>>;
}

/// What the store holds of one run of tokens.
#[derive(Debug, Clone, Default)]
pub struct StoredPrefix {
    /// They tile the tokens from the first; a block may hold more than its part here.
    pub blocks: Vec<Record>,
    /// By rising position.
    pub checkpoints: Vec<Record>,
    /// The tokens that the last block holds beyond its part.
    pub(super) beyond: Vec<Token>,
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

    /// Takes in more of the last block, as far as `tokens` have gone on as it does. A reply may
    /// repeat a stored one, whose rows need no second copy.
    pub fn follow(&mut self, tokens: &[Token]) {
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
    ) -> Result<()> {
        let (limit, ends) = (limit.min(self.end()), self.checkpoints.iter().map(|known| known.end));
        let known = ends.filter(|&end| end <= limit).fold(limit.saturating_sub(GRID), usize::max);
        for end in (known + 1..=limit).rev() {
            if let Some(stray) =
                tree.get(Header::new(Kind::Checkpoint, "", chain, end..end, None).key())?
            {
                self.checkpoints.push(stray);
                self.checkpoints.sort_by_key(|checkpoint| checkpoint.end);
                break;
            }
        }
        Ok(())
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
pub struct Hit {
    pub prefix: StoredPrefix,
    /// Where the block that agrees longest ends. Past the prefix's end, the prompt has left it.
    pub entry_end: usize,
}

pub fn find(tree: &dyn Tree, chain: &Chain) -> Result<Hit> {
    let length = chain.tokens.len();
    let mut best = None;
    // A block at an anchor implies blocks at all earlier ones, so the last can be bisected.
    let (mut low, mut high) = (0, length.div_ceil(GRID));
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
    let (end, entry_end) = (start + common, start + stored.len());
    let mut prefix = StoredPrefix::leading_to(tree, key, entry_end)?;
    let block_end =
        prefix.blocks.iter().rfind(|block| block.start < end).map_or(end, |last| last.end);
    prefix.truncate(end);
    prefix.beyond = stored[common..block_end - start].to_vec();
    Ok(Hit { prefix, entry_end })
}
