//! The live sequences in a context, and the tokens that each one holds.
//!
//! Between calls, a slot's `computed` tokens are exactly those that its sequence can go on from.

use std::ops::{Index, Range};

use anyhow::Result;

use super::checkpoints::{Checkpoint, Checkpoints};
use super::context::{Chunk, KvContext, SlotId, StepKind};
use super::downloads::{Backlog, Downloads, Of};
use crate::shared::cache::CheckpointPart;
use crate::shared::llama::{Layout, Shape};
use crate::shared::protocol::{Payload, Prompt, PromptCell};

#[derive(Default)]
pub struct Slot {
    pub computed: Prompt,
    /// Rows beyond those tokens, which wait for a restore to bring their checkpoint.
    pub staged_rows: usize,
    pub checkpoints: Checkpoints,
    /// While a request runs here, the length that it has been promised room for.
    pub reserved: Option<usize>,
    last_used: u64,
}

/// How a live sequence relates to a prompt.
#[derive(Debug, Clone, Copy)]
pub struct Match {
    pub slot: SlotId,
    pub common: usize,
    /// How many of the common tokens can be kept.
    pub resumable: usize,
    /// Of how many the rows are worth keeping, which is more if the store has a later checkpoint.
    pub rows: usize,
}

/// A sequence's state outside any context.
pub struct Snapshot {
    length: usize,
    rows: Payload,
    checkpoint: Vec<CheckpointPart>,
}

pub struct Slots<C> {
    context: C,
    slots: Vec<Slot>,
    downloads: Downloads,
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
        self.checkpoint.iter().fold(self.rows.len(), |bytes, part| bytes + part.state.len()) as u64
    }
}

impl<C: KvContext> Slots<C> {
    /// The context may grow to `max_slots`.
    pub fn new(context: C, max_slots: usize) -> Self {
        Self {
            context,
            slots: std::iter::repeat_with(Slot::default).take(max_slots).collect(),
            downloads: Downloads::default(),
            clock: 0,
        }
    }

    pub fn context(&self) -> &C {
        &self.context
    }

    /// For whoever leaves every row where it is.
    pub fn context_mut(&mut self) -> &mut C {
        self.downloads.wait_before_a_step();
        &mut self.context
    }

    /// For whoever moves rows.
    pub fn settled_context(&mut self) -> &mut C {
        self.downloads.wait_for_all();
        &mut self.context
    }

    /// A step may be under way, if the slot is not in it.
    pub fn save_rows(&mut self, id: SlotId, range: Range<usize>) -> Payload {
        self.downloads.add(Of::Rows { slot: id, end: range.end }, self.context.save_rows(id, range))
    }

    /// Whether `settled_context` would have to wait.
    pub fn is_downloading(&self) -> bool {
        self.downloads.has_unread()
    }

    pub fn download_backlog(&mut self) -> Backlog {
        self.downloads.backlog()
    }

    pub fn forget_finished_downloads(&mut self) {
        self.downloads.forget_finished();
    }

    pub fn shape(&self) -> Shape {
        self.context.shape()
    }

    pub fn layout(&self) -> Layout {
        self.context.layout()
    }

    /// By their ids, including those that the context has no room for yet.
    pub fn all(&self) -> &[Slot] {
        &self.slots
    }

    pub fn occupied(&self) -> impl Iterator<Item = SlotId> {
        (0..self.slots.len()).filter(|&id| self[id].rows() > 0)
    }

    /// Sequences that no request is using, least recently used first.
    pub fn idle(&self) -> Vec<SlotId> {
        let mut idle: Vec<_> = self.occupied().filter(|&id| self[id].reserved.is_none()).collect();
        idle.sort_by_key(|&id| self[id].last_used);
        idle
    }

    pub fn set_reserved(&mut self, id: SlotId, length: Option<usize>) {
        self.clock += 1;
        self.slots[id].reserved = length;
        self.slots[id].last_used = self.clock;
    }

    pub fn matches(&self, prompt: &Prompt) -> Vec<Match> {
        let compare = |slot: SlotId| {
            let common = prompt.common_prefix(&self[slot].computed);
            let limit = common.min(prompt.reusable_length());
            let checkpoints =
                self[slot].checkpoints.all().iter().map(|checkpoint| checkpoint.length);
            let points = checkpoints.chain([self[slot].len()]).filter(|&length| length <= limit);
            let resumable =
                if self.layout().needs_checkpoints() { points.max().unwrap_or(0) } else { limit };
            Match { slot, common, resumable, rows: resumable }
        };
        let is_kin = |&slot: &SlotId| prompt.may_share_with(&self[slot].computed);
        self.occupied().filter(is_kin).map(compare).collect()
    }

    /// Has what the slot holds, which is a start of this prompt, belong to it.
    pub fn begin(&mut self, id: SlotId, prompt: &Prompt) {
        let computed = &mut self.slots[id].computed;
        *computed = prompt.with_cells(std::mem::take(&mut computed.cells));
    }

    /// Launches a step, and finishes it.
    pub fn decode(&mut self, parts: &[(SlotId, &[PromptCell], usize)]) -> Result<()> {
        self.launch(parts, StepKind { shortlists: true, has_drafts: false })
            .map(|_| self.context.finish())
    }

    /// Each part continues a slot, and asks for logits after its last few tokens. Returns where
    /// each part's logits will be. After an error the slots must be cleared.
    pub fn launch(
        &mut self,
        parts: &[(SlotId, &[PromptCell], usize)],
        kind: StepKind,
    ) -> Result<Vec<Range<usize>>> {
        self.downloads.wait_before_a_step();
        for &(id, tokens, _) in parts {
            self.slots[id].computed.cells.extend_from_slice(tokens);
        }
        let chunk = |&(slot, tokens, outputs): &(SlotId, &[PromptCell], usize)| {
            let sequence = &self.slots[slot].computed;
            Chunk { slot, sequence, start: sequence.len() - tokens.len(), outputs }
        };
        let chunks: Vec<_> = parts.iter().map(chunk).collect();
        self.context.launch(&chunks, kind)
    }

    /// Drops all but the first `accepted` of the `drafted` tokens that ended the slot's last step.
    /// After a failure the slot must be cleared.
    pub fn keep_drafted(&mut self, id: SlotId, drafted: usize, accepted: usize) -> bool {
        let length = self[id].len() - drafted + accepted;
        self.slots[id].computed.cells.truncate(length);
        self.context.keep_drafted(id, length, accepted + 1)
    }

    pub fn clear(&mut self, id: SlotId) {
        self.truncating(id, 0).clear(id);
        let slot = &mut self.slots[id];
        (slot.computed.cells, slot.staged_rows, slot.checkpoints) = Default::default();
    }

    /// Goes back to a resumable length, or failing that to the start. The rows of the first `rows`
    /// tokens stay, staged where they are beyond that length.
    pub fn rewind(&mut self, id: SlotId, length: usize, rows: usize) {
        if length == self[id].len() {
            return;
        }
        let state = self.state_at(id, length);
        self.truncating(id, rows).truncate_rows(id, rows);
        self.slots[id].computed.cells.truncate(length);
        self.resume_from(id, state, rows);
    }

    /// Starts the empty slot `to` as a rewound copy of `from`, sharing its rows.
    pub fn fork(&mut self, from: SlotId, to: SlotId, length: usize, rows: usize) {
        let state = self.state_at(from, length);
        self.context.share_rows(from, to, rows);
        let source = &self[from].computed;
        self.slots[to].computed = source.with_cells(source.cells[..length].to_vec());
        self.slots[to].checkpoints = self[from].checkpoints.clone();
        self.resume_from(to, state, rows);
    }

    /// Remembers the slot's present state, and returns how many bytes that copied.
    pub fn take_checkpoint(&mut self, id: SlotId, shared: bool) -> u64 {
        let length = self[id].len();
        if self[id].checkpoints.at(length).is_some() {
            return 0;
        }
        let (parts, bytes) = self.copy_out(id, self.layout().window());
        self.slots[id].checkpoints.add(Checkpoint { length, shared, parts });
        bytes
    }

    /// The slot's present state beside its rows, and how many bytes of it had to be copied. Of a
    /// window, it takes only the last `window` rows.
    pub fn copy_out(&mut self, id: SlotId, window: usize) -> (Vec<CheckpointPart>, u64) {
        let Slot { checkpoints, computed, .. } = &mut self.slots[id];
        let save =
            |range| self.downloads.add(Of::Checkpoint, self.context.save_checkpoint(id, range));
        checkpoints.copy_out(computed.len(), window, save)
    }

    /// For a slot whose checkpoints the store has.
    pub fn forget_checkpoints(&mut self, id: SlotId) {
        self.slots[id].checkpoints = Checkpoints::default();
    }

    /// Extends the slot's rows to all of `tokens`, from saved rows that cover at least what it
    /// lacks. Where the layout has checkpoints, they are staged until `load_checkpoint`.
    pub fn load_rows(&mut self, id: SlotId, tokens: &[PromptCell], rows: &Payload) -> Result<()> {
        let new = self[id].rows()..tokens.len();
        self.context_mut().load_rows(id, new.clone(), rows)?;
        match self.layout().needs_checkpoints() {
            true => self.slots[id].staged_rows += new.len(),
            false => self.slots[id].computed.cells.extend_from_slice(&tokens[new]),
        }
        Ok(())
    }

    /// Has the slot go on from the end of `tokens`, whose rows it has. On failure it is cleared.
    pub fn load_checkpoint(
        &mut self,
        id: SlotId,
        tokens: &[PromptCell],
        parts: &[CheckpointPart],
    ) -> Result<()> {
        let held = self[id].len();
        self.slots[id].computed.cells.extend_from_slice(&tokens[held..]);
        self.drop_staged_rows(id);
        self.load_state(id, parts)
    }

    /// Loads some of the window of the checkpoint at `length`, ahead of `load_checkpoint`. Until that,
    /// the slot has only staged rows. On failure it is cleared.
    pub fn stage_window(
        &mut self,
        id: SlotId,
        length: usize,
        range: Range<usize>,
        state: &[u8],
    ) -> Result<()> {
        self.slots[id].staged_rows = self[id].rows();
        self.slots[id].computed.cells.clear();
        let window = length.saturating_sub(self.layout().window())..length;
        self.context_mut().cut_window(id, window);
        self.context.load_checkpoint(id, range, state).inspect_err(|_| self.clear(id))
    }

    pub fn drop_staged_rows(&mut self, id: SlotId) {
        match (std::mem::take(&mut self.slots[id].staged_rows), self[id].len()) {
            (0, _) => {}
            // The state from before a rewind may still be there.
            (_, 0) => self.clear(id),
            (_, length) => self.truncating(id, length).truncate_rows(id, length),
        }
    }

    /// The slot must not be empty.
    pub fn snapshot(&mut self, id: SlotId) -> Snapshot {
        let length = self[id].len();
        Snapshot {
            length,
            rows: self.save_rows(id, 0..length),
            checkpoint: self.copy_out(id, self.layout().window()).0,
        }
    }

    /// Puts a snapshot of the start of `tokens` into the empty slot. On failure it is cleared.
    pub fn restore(
        &mut self,
        id: SlotId,
        tokens: &[PromptCell],
        snapshot: &Snapshot,
    ) -> Result<()> {
        let Snapshot { length, rows, checkpoint } = snapshot;
        self.context_mut().load_rows(id, 0..*length, rows)?;
        self.load_checkpoint(id, &tokens[..*length], checkpoint)
    }

    fn truncating(&mut self, id: SlotId, kept: usize) -> &mut C {
        self.downloads.wait_before_truncating(id, kept);
        &mut self.context
    }

    fn state_at(&mut self, id: SlotId, length: usize) -> Option<Vec<CheckpointPart>> {
        match self[id].checkpoints.at(length) {
            Some(checkpoint) => Some(checkpoint.parts.clone()),
            None if length == 0 || !self.layout().needs_checkpoints() => Some(Vec::new()),
            None => (length == self[id].len()).then(|| self.copy_out(id, self.layout().window()).0),
        }
    }

    fn resume_from(&mut self, id: SlotId, state: Option<Vec<CheckpointPart>>, rows: usize) {
        let length = self[id].len();
        self.slots[id].staged_rows = rows - length;
        let Some(state) = state.filter(|_| rows > 0) else { return self.clear(id) };
        if let Err(error) = self.load_state(id, &state) {
            tracing::warn!("recomputing {length} tokens, whose state would not load: {error}");
        }
    }

    /// On failure the slot is cleared.
    fn load_state(&mut self, id: SlotId, parts: &[CheckpointPart]) -> Result<()> {
        let length = self[id].len();
        let first = length.saturating_sub(self.layout().window());
        self.slots[id].checkpoints.resume(length, parts);
        self.context_mut().cut_window(id, first..length);
        let load = |CheckpointPart { range, state }: &CheckpointPart| {
            self.context.load_checkpoint(id, range.start.max(first)..range.end, state)
        };
        parts.iter().try_for_each(load).inspect_err(|_| self.clear(id))
    }
}

impl<C> Index<SlotId> for Slots<C> {
    type Output = Slot;

    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[id]
    }
}
