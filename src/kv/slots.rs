//! The live sequences in a context, and the tokens that each one holds.
//!
//! Between calls, a slot's `computed` tokens are exactly those that its sequence can go on from.

use std::ops::{Index, Range};
use std::sync::Arc;

use anyhow::Result;

use super::context::{Chunk, KvContext, SlotId};
use crate::llama::{Layout, Shape};
use crate::protocol::{Prompt, Token};

/// Besides the latest shared one. Older checkpoints are on disk, or not worth their RAM.
const CHECKPOINTS_IN_RAM: usize = 3;

#[derive(Default)]
pub struct Slot {
    pub computed: Prompt,
    /// Rows beyond those tokens, which a restore has loaded and which wait for their checkpoint.
    pub staged_rows: usize,
    /// By rising length.
    pub checkpoints: Vec<Checkpoint>,
    /// While a request runs here, the length that it has been promised room for.
    pub reserved: Option<usize>,
    last_used: u64,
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
    rows: Range<usize>,
    row_bytes: Vec<u8>,
    /// `None` for a sequence that has only staged rows.
    checkpoint: Option<Vec<u8>>,
}

/// Every sequence, while one context makes way for another. Rows that sequences have in common are
/// copied once, so each comes with the slot that has its first rows.
pub struct Evacuated(Vec<(SlotId, SlotId, Snapshot)>);

pub struct Slots<C> {
    /// `None` between `evacuate` and `move_in`, when only reservations may be touched.
    context: Option<C>,
    shape: Shape,
    layout: Layout,
    slots: Vec<Slot>,
    /// Counts uses, to order them.
    clock: u64,
}

impl Slot {
    pub fn len(&self) -> usize {
        self.computed.len()
    }

    pub fn rows(&self) -> usize {
        self.len() + self.staged_rows
    }
}

impl Snapshot {
    pub fn bytes(&self) -> u64 {
        (self.row_bytes.len() + self.checkpoint.as_ref().map_or(0, Vec::len)) as u64
    }
}

impl<C: KvContext> Slots<C> {
    /// Later contexts may have up to `max_slots`.
    pub fn new(context: C, max_slots: usize) -> Self {
        let slots = std::iter::repeat_with(Slot::default).take(max_slots).collect();
        let (shape, layout) = (context.shape(), context.layout());
        Self { context: Some(context), shape, layout, slots, clock: 0 }
    }

    pub fn context(&self) -> &C {
        self.context.as_ref().expect("nothing is done while the context is being replaced")
    }

    pub fn context_mut(&mut self) -> &mut C {
        self.context.as_mut().expect("nothing is done while the context is being replaced")
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// By their ids, including those that the context has no room for yet.
    pub fn all(&self) -> &[Slot] {
        &self.slots
    }

    pub fn occupied(&self) -> impl Iterator<Item = SlotId> {
        (0..self.shape.sequences).filter(|&id| self[id].rows() > 0)
    }

    /// Sequences that no request is using, least recently used first.
    pub fn idle(&self) -> Vec<SlotId> {
        let mut idle: Vec<_> = self.occupied().filter(|&id| self[id].reserved.is_none()).collect();
        idle.sort_by_key(|&id| self[id].last_used);
        idle
    }

    pub fn set_reserved(&mut self, id: SlotId, length: Option<usize>) {
        self.clock += 1;
        (self.slots[id].reserved, self.slots[id].last_used) = (length, self.clock);
    }

    /// Cells without a row in them, reserved or not.
    pub fn free_cells(&self) -> usize {
        self.shape.cells - self.context().rows_used()
    }

    pub fn matches(&self, prompt: &Prompt) -> Vec<Match> {
        let compare = |slot: SlotId| {
            let common = prompt.common_prefix(&self[slot].computed);
            let limit = common.min(prompt.reusable_length());
            let checkpoints = self[slot].checkpoints.iter().map(|checkpoint| checkpoint.length);
            let points = checkpoints.chain([self[slot].len()]).filter(|&length| length <= limit);
            let resumable =
                if self.layout.needs_checkpoints() { points.max().unwrap_or(0) } else { limit };
            Match { slot, common, resumable }
        };
        self.occupied().map(compare).collect()
    }

    /// Has the empty slot hold what belongs to this namespace.
    pub fn begin(&mut self, id: SlotId, namespace: Option<[u8; 16]>) {
        self.slots[id].computed = Prompt::new(namespace, Vec::new());
    }

    /// Runs one step. Each part continues a slot, and asks for logits after its last few tokens.
    /// Returns where each part's logits are. After an error the slots must be cleared.
    pub fn decode(&mut self, parts: &[(SlotId, &[Token], usize)]) -> Result<Vec<Range<usize>>> {
        for &(id, tokens, _) in parts {
            self.slots[id].computed.tokens.extend_from_slice(tokens);
        }
        let chunk = |&(slot, tokens, outputs): &(SlotId, &[Token], usize)| {
            let sequence = &self.slots[slot].computed;
            Chunk { slot, sequence, start: sequence.len() - tokens.len(), outputs }
        };
        let chunks: Vec<_> = parts.iter().map(chunk).collect();
        self.context.as_mut().expect("a step has a context").decode(&chunks)
    }

    /// Drops all but the first `accepted` of the `drafted` tokens that ended the slot's last step.
    /// After a failure the slot must be cleared.
    pub fn reject(&mut self, id: SlotId, drafted: usize, accepted: usize) -> bool {
        let length = self[id].len() - drafted + accepted;
        self.slots[id].computed.tokens.truncate(length);
        self.context_mut().reject(id, length, accepted + 1)
    }

    pub fn clear(&mut self, id: SlotId) {
        self.context_mut().clear(id);
        let slot = &mut self.slots[id];
        (slot.computed.tokens, slot.staged_rows, slot.checkpoints) = Default::default();
    }

    /// Goes back to a resumable length, or failing that to the start.
    pub fn rewind(&mut self, id: SlotId, length: usize) {
        if length == self[id].len() {
            return;
        }
        let state = self.state_at(id, length);
        self.context_mut().truncate_rows(id, length);
        self.slots[id].computed.tokens.truncate(length);
        self.resume_from(id, state);
    }

    /// Starts the empty slot `to` from a resumable length of `from`, sharing its rows.
    pub fn fork(&mut self, from: SlotId, to: SlotId, length: usize) {
        let state = self.state_at(from, length);
        self.context_mut().share_rows(from, to, length);
        let source = &self[from].computed;
        self.slots[to].computed = Prompt::new(source.namespace, source.tokens[..length].to_vec());
        self.slots[to].checkpoints = self[from].checkpoints.clone();
        self.resume_from(to, state);
    }

    /// Remembers the slot's present state, and returns its size.
    pub fn take_checkpoint(&mut self, id: SlotId, shared: bool) -> u64 {
        let length = self[id].len();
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

    /// Extends the slot's rows to all of `tokens`, from saved rows that cover at least what it
    /// lacks. Where the layout has checkpoints, they are staged until `load_checkpoint`.
    pub fn load_rows(&mut self, id: SlotId, tokens: &[Token], rows: &[u8]) -> Result<()> {
        let new = self[id].rows()..tokens.len();
        self.context_mut().load_rows(id, new.clone(), rows)?;
        match self.layout.needs_checkpoints() {
            true => self.slots[id].staged_rows += new.len(),
            false => self.slots[id].computed.tokens.extend_from_slice(&tokens[new]),
        }
        Ok(())
    }

    /// Has the slot go on from the end of `tokens`, whose rows it has. On failure it is cleared.
    pub fn load_checkpoint(&mut self, id: SlotId, tokens: &[Token], state: &[u8]) -> Result<()> {
        let held = self[id].len();
        self.slots[id].computed.tokens.extend_from_slice(&tokens[held..]);
        self.drop_staged_rows(id);
        self.context_mut().load_checkpoint(id, state).inspect_err(|_| self.clear(id))
    }

    pub fn drop_staged_rows(&mut self, id: SlotId) {
        if std::mem::take(&mut self.slots[id].staged_rows) > 0 {
            let length = self[id].len();
            self.context_mut().truncate_rows(id, length);
        }
    }

    pub fn snapshot(&mut self, id: SlotId) -> Snapshot {
        self.snapshot_from(id, 0)
    }

    /// Puts a snapshot of the start of `tokens` into the empty slot.
    pub fn restore(&mut self, id: SlotId, tokens: &[Token], snapshot: &Snapshot) -> Result<()> {
        self.slots[id].computed.tokens = tokens[..snapshot.rows.end].to_vec();
        self.load_snapshot(id, snapshot).inspect_err(|_| self.clear(id))
    }

    /// Copies every sequence out, and frees the context.
    pub fn evacuate(&mut self) -> Evacuated {
        let ids: Vec<_> = self.occupied().collect();
        let copy_out = |(earlier, &id): (usize, &SlotId)| {
            let common =
                |&other: &SlotId| (self[id].computed.common_prefix(&self[other].computed), other);
            let (shared, donor) = ids[..earlier].iter().map(common).max().unwrap_or((0, id));
            (id, donor, self.snapshot_from(id, shared))
        };
        let sequences = ids.iter().enumerate().map(copy_out).collect();
        self.context = None;
        Evacuated(sequences)
    }

    pub fn move_in(&mut self, context: C, Evacuated(sequences): Evacuated) {
        (self.shape, self.context) = (context.shape(), Some(context));
        for (id, donor, snapshot) in sequences {
            self.context_mut().share_rows(donor, id, snapshot.rows.start);
            self.load_snapshot(id, &snapshot).expect("a sequence fits the context sized for it");
        }
    }

    fn snapshot_from(&mut self, id: SlotId, first_row: usize) -> Snapshot {
        let (rows, has_state) = (first_row..self[id].rows(), !self[id].computed.is_empty());
        let context = self.context_mut();
        let row_bytes = context.save_rows(id, rows.clone());
        Snapshot { rows, row_bytes, checkpoint: has_state.then(|| context.save_checkpoint(id)) }
    }

    fn load_snapshot(&mut self, id: SlotId, snapshot: &Snapshot) -> Result<()> {
        let context = self.context_mut();
        context.load_rows(id, snapshot.rows.clone(), &snapshot.row_bytes)?;
        snapshot.checkpoint.iter().try_for_each(|state| context.load_checkpoint(id, state))
    }

    fn state_at(&mut self, id: SlotId, length: usize) -> Option<Arc<Vec<u8>>> {
        let held = self[id].checkpoints.iter().find(|checkpoint| checkpoint.length == length);
        let held = held.map(|checkpoint| Arc::clone(&checkpoint.state));
        let is_current = length == self[id].len() || !self.layout.needs_checkpoints();
        held.or_else(|| is_current.then(|| Arc::new(self.context_mut().save_checkpoint(id))))
    }

    fn resume_from(&mut self, id: SlotId, state: Option<Arc<Vec<u8>>>) {
        let length = self[id].len();
        self.slots[id].checkpoints.retain(|checkpoint| checkpoint.length <= length);
        let Some(state) = state else { return self.clear(id) };
        if let Err(error) = self.context_mut().load_checkpoint(id, &state) {
            tracing::warn!("recomputing {length} tokens, whose state would not load: {error}");
            self.clear(id);
        }
    }
}

impl<C> Index<SlotId> for Slots<C> {
    type Output = Slot;

    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[id]
    }
}
