//! The live sequences in a context, and the tokens that each one holds.
//!
//! Between calls, a slot's `tokens` are exactly what its sequence has computed. The one exception
//! is a restore: after `load_rows`, a layout with checkpoints needs `load_checkpoint` or
//! `truncate_rows`.

use std::ops::{Index, Range};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::resize::Footprint;
use crate::llama::{Batch, Context, Layout, Model, Shape};
use crate::protocol::{Compute, Token, common_prefix};

pub type SlotId = usize;

/// Besides the latest shared one. Older checkpoints are on disk, or not worth their RAM.
const CHECKPOINTS_IN_RAM: usize = 3;

pub struct Slot {
    pub tokens: Vec<Token>,
    /// By rising length.
    pub checkpoints: Vec<Checkpoint>,
    /// While a request runs here, the length that it has been promised room for.
    pub reserved: Option<usize>,
    pub last_used: Instant,
}

#[derive(Clone)]
pub struct Checkpoint {
    pub length: usize,
    /// Taken at a prefix that conversations share.
    pub shared: bool,
    pub state: Arc<Vec<u8>>,
}

/// How a live sequence relates to a prompt.
#[derive(Debug, Clone, Copy)]
pub struct Match {
    pub slot: SlotId,
    pub common: usize,
    /// How many of the common tokens can be kept.
    pub resumable: usize,
}

/// A sequence's state outside any context.
pub struct Snapshot {
    pub rows: Range<usize>,
    row_bytes: Vec<u8>,
    checkpoint: Vec<u8>,
}

impl Snapshot {
    pub fn bytes(&self) -> u64 {
        (self.row_bytes.len() + self.checkpoint.len()) as u64
    }
}

pub struct Slots {
    pub(super) model: Arc<Model>,
    pub(super) compute: Compute,
    /// `None` only while it is being replaced.
    pub(super) context: Option<Context>,
    /// Of the latest context whose KV lay with its layers.
    pub(super) footprint: Footprint,
    pub(super) slots: Vec<Slot>,
    /// The context stays between these two shapes.
    pub(super) least: Shape,
    pub(super) most: Shape,
}

impl Slots {
    pub fn context(&self) -> &Context {
        self.context.as_ref().expect("a resize always leaves a context")
    }

    pub fn context_mut(&mut self) -> &mut Context {
        self.context.as_mut().expect("a resize always leaves a context")
    }

    pub fn layout(&self) -> Layout {
        self.context().layout()
    }

    pub fn ids(&self) -> Range<SlotId> {
        0..self.context().shape().sequences
    }

    pub fn occupied(&self) -> impl Iterator<Item = SlotId> {
        self.ids().filter(|&id| !self[id].tokens.is_empty())
    }

    /// Sequences that no request is using, least recently used first.
    pub fn idle(&self) -> Vec<SlotId> {
        let mut idle: Vec<_> = self.occupied().filter(|&id| self[id].reserved.is_none()).collect();
        idle.sort_by_key(|&id| self[id].last_used);
        idle
    }

    pub fn set_reserved(&mut self, id: SlotId, length: Option<usize>) {
        self.slots[id].reserved = length;
        self.slots[id].last_used = Instant::now();
    }

    /// The last token is never resumable, since its logits are needed.
    pub fn matches(&self, prompt: &[Token]) -> Vec<Match> {
        let compare = |slot: SlotId| {
            let common = common_prefix(&self[slot].tokens, prompt);
            let limit = common.min(prompt.len() - 1);
            let checkpoints = self[slot].checkpoints.iter().map(|checkpoint| checkpoint.length);
            let points =
                checkpoints.chain([self[slot].tokens.len()]).filter(|&length| length <= limit);
            let resumable =
                if self.layout().needs_checkpoints() { points.max().unwrap_or(0) } else { limit };
            Match { slot, common, resumable }
        };
        self.occupied().map(compare).collect()
    }

    /// Runs one step. Each part continues a slot, and asks for logits after its last few tokens.
    /// Returns where each part's logits are. After an error the slots must be cleared.
    pub fn decode(&mut self, parts: &[(SlotId, &[Token], usize)]) -> Result<Vec<Range<usize>>> {
        let mut batch = Batch::default();
        let mut outputs = Vec::with_capacity(parts.len());
        for &(id, tokens, logits) in parts {
            outputs.push(batch.add(id, self[id].tokens.len(), tokens, logits));
            self.slots[id].tokens.extend_from_slice(tokens);
        }
        self.context_mut().decode(&mut batch).map(|()| outputs)
    }

    /// Drops all but the first `accepted` of the `drafted` tokens that ended the slot's last step.
    /// After a failure the slot must be cleared.
    pub fn reject(&mut self, id: SlotId, drafted: usize, accepted: usize) -> bool {
        let length = self[id].tokens.len() - drafted + accepted;
        self.slots[id].tokens.truncate(length);
        self.context_mut().reject(id, length, accepted + 1)
    }

    pub fn clear(&mut self, id: SlotId) {
        self.context_mut().clear(id);
        self.slots[id].tokens = Vec::new();
        self.slots[id].checkpoints.clear();
    }

    /// Goes back to a resumable length, or failing that to the start.
    pub fn rewind(&mut self, id: SlotId, length: usize) {
        if length == self[id].tokens.len() {
            return;
        }
        let state = self.state_at(id, length);
        self.truncate_rows(id, length);
        self.resume_from(id, state);
    }

    /// Starts the empty slot `to` from a resumable length of `from`, sharing its rows.
    pub fn fork(&mut self, from: SlotId, to: SlotId, length: usize) {
        let state = self.state_at(from, length);
        self.context_mut().share_rows(from, to, length);
        self.slots[to].tokens = self[from].tokens[..length].to_vec();
        self.slots[to].checkpoints = self[from].checkpoints.clone();
        self.resume_from(to, state);
    }

    /// Remembers the slot's present state, and returns its size.
    pub fn take_checkpoint(&mut self, id: SlotId, shared: bool) -> u64 {
        let length = self[id].tokens.len();
        if self[id].checkpoints.last().is_some_and(|last| last.length == length) {
            return 0;
        }
        let state = Arc::new(self.context_mut().save_checkpoint(id));
        let bytes = state.len() as u64;
        let checkpoints = &mut self.slots[id].checkpoints;
        checkpoints.push(Checkpoint { length, shared, state });
        let spared = checkpoints.iter().rfind(|kept| kept.shared).map(|kept| kept.length);
        let oldest = checkpoints[checkpoints.len().saturating_sub(CHECKPOINTS_IN_RAM)].length;
        checkpoints.retain(|kept| kept.length >= oldest || Some(kept.length) == spared);
        bytes
    }

    pub fn save_rows(&mut self, id: SlotId, range: Range<usize>) -> Vec<u8> {
        self.context_mut().save_rows(id, range)
    }

    /// Extends the slot to all of `tokens`, from saved rows that cover at least what it lacks.
    pub fn load_rows(&mut self, id: SlotId, tokens: &[Token], rows: &[u8]) -> Result<()> {
        let held = self[id].tokens.len();
        self.context_mut().load_rows(id, held..tokens.len(), rows)?;
        self.slots[id].tokens.extend_from_slice(&tokens[held..]);
        Ok(())
    }

    /// Leaves the rest of the state as it is, so it undoes `load_rows`.
    pub fn truncate_rows(&mut self, id: SlotId, length: usize) {
        self.context_mut().truncate_rows(id, length);
        self.slots[id].tokens.truncate(length);
    }

    /// Cells without a row in them, reserved or not.
    pub fn free_cells(&self) -> usize {
        self.context().shape().cells - self.context().rows_used()
    }

    pub fn load_checkpoint(&mut self, id: SlotId, state: &[u8]) -> Result<()> {
        self.context_mut().load_checkpoint(id, state).inspect_err(|_| self.clear(id))
    }

    /// Copies out all of the slot but its first `skipped` rows.
    pub fn snapshot(&mut self, id: SlotId, skipped: usize) -> Snapshot {
        let rows = skipped..self[id].tokens.len();
        let row_bytes = self.save_rows(id, rows.clone());
        Snapshot { rows, row_bytes, checkpoint: self.context_mut().save_checkpoint(id) }
    }

    /// Puts back a snapshot of the start of `tokens`. The slot must hold the rows that it skipped.
    pub fn restore(&mut self, id: SlotId, tokens: &[Token], snapshot: &Snapshot) -> Result<()> {
        self.load_rows(id, &tokens[..snapshot.rows.end], &snapshot.row_bytes)?;
        self.load_checkpoint(id, &snapshot.checkpoint)
    }

    fn state_at(&mut self, id: SlotId, length: usize) -> Option<Arc<Vec<u8>>> {
        let held = self[id].checkpoints.iter().find(|checkpoint| checkpoint.length == length);
        let held = held.map(|checkpoint| Arc::clone(&checkpoint.state));
        let is_current = length == self[id].tokens.len() || !self.layout().needs_checkpoints();
        held.or_else(|| is_current.then(|| Arc::new(self.context_mut().save_checkpoint(id))))
    }

    fn resume_from(&mut self, id: SlotId, state: Option<Arc<Vec<u8>>>) {
        let length = self[id].tokens.len();
        self.slots[id].checkpoints.retain(|checkpoint| checkpoint.length <= length);
        match state.map(|state| self.load_checkpoint(id, &state)) {
            Some(Ok(())) => {}
            Some(Err(error)) => {
                tracing::warn!("recomputing {length} tokens, whose state would not load: {error}")
            }
            None => self.clear(id),
        }
    }
}

impl Index<SlotId> for Slots {
    type Output = Slot;

    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[id]
    }
}
