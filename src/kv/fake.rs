//! A context for tests. It holds hashes in place of tensors, fails when it is told to, and panics
//! where llama.cpp would abort or give a wrong token.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::context::{Allocation, Allocator, Chunk, KvContext, SlotId};
use crate::llama::{Layout, OutOfMemory, Shape};
use crate::protocol::{DeviceUsage, HOST, Token};

pub const ROW_BYTES: u64 = 8;
pub const STATE_BYTES: u64 = 16;

/// The machine as the test wants it. Each count is of operations that are yet to fail.
#[derive(Default)]
pub struct Faults {
    pub allocations: Cell<u32>,
    pub decodes_for_memory: Cell<u32>,
    pub decodes: Cell<u32>,
    pub rejections: Cell<u32>,
    pub is_card_full: Cell<bool>,
    pub is_ram_full: Cell<bool>,
}

#[derive(Clone)]
pub struct FakeModel {
    pub layout: Layout,
    pub batch_limit: usize,
    pub window: usize,
    pub faults: Rc<Faults>,
}

pub struct FakeContext {
    model: FakeModel,
    allocation: Allocation,
    sequences: Vec<Sequence>,
    cells_used: Rc<Cell<usize>>,
    logits: Vec<f32>,
}

#[derive(Clone, Default)]
struct Sequence {
    rows: Vec<Rc<Row>>,
    /// A length and its hash, in a layout with checkpoints.
    state: (u64, u64),
    /// The states before each token of the last step.
    history: Vec<(u64, u64)>,
}

/// It frees its cell when the last sequence lets go of it.
struct Row {
    hash: u64,
    cells_used: Rc<Cell<usize>>,
}

impl Drop for Row {
    fn drop(&mut self) {
        self.cells_used.set(self.cells_used.get() - 1);
    }
}

/// What the model makes of a sequence: each token changes it, and so does the namespace.
pub fn next_hash(hash: u64, namespace: Option<[u8; 16]>, token: Token) -> u64 {
    let input = u64::from(token as u32) << 8 | u64::from(namespace.map_or(0, |bytes| bytes[0]));
    (hash.rotate_left(23) ^ (input + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The one logit that the model gives.
pub fn logit(hash: u64) -> f32 {
    (hash >> 40) as f32
}

fn strikes(count: &Cell<u32>) -> bool {
    count.replace(count.get().saturating_sub(1)) > 0
}

fn words(bytes: &[u8]) -> Result<Vec<u64>> {
    let (words, rest) = bytes.as_chunks();
    ensure!(rest.is_empty() && words.len() >= 2, "these bytes are not ours");
    Ok(words.iter().map(|&word| u64::from_le_bytes(word)).collect())
}

impl Allocator for FakeModel {
    type Context = FakeContext;

    fn allocate(&mut self, allocation: Allocation) -> Result<FakeContext> {
        if strikes(&self.faults.allocations) {
            return Err(OutOfMemory("refused".into()).into());
        }
        let sequences = vec![Sequence::default(); allocation.shape.sequences];
        Ok(FakeContext {
            model: self.clone(),
            allocation,
            sequences,
            cells_used: Rc::default(),
            logits: Vec::new(),
        })
    }

    fn free_bytes(&self, device: &str) -> Option<u64> {
        let is_full =
            if device == HOST { &self.faults.is_ram_full } else { &self.faults.is_card_full };
        Some(if is_full.get() { 0 } else { 1 << 40 })
    }

    fn window(&self) -> usize {
        self.window
    }
}

impl FakeContext {
    fn push_row(&mut self, slot: SlotId, hash: u64) {
        self.cells_used.set(self.cells_used.get() + 1);
        assert!(self.cells_used.get() <= self.shape().cells, "the context has overflowed");
        self.sequences[slot]
            .rows
            .push(Rc::new(Row { hash, cells_used: Rc::clone(&self.cells_used) }));
    }

    /// An opaque state takes a cell for each token, and shares none.
    fn holds_opaque_states(&self) -> bool {
        let tokens: u64 = self.sequences.iter().map(|sequence| sequence.state.0).sum();
        self.layout() != Layout::Opaque || tokens <= self.shape().cells as u64
    }

    /// The hash from which the sequence goes on at `length`, on which its two parts must agree.
    fn hash_at(&self, slot: SlotId, length: usize) -> u64 {
        let (Sequence { rows, state, .. }, layout) = (&self.sequences[slot], self.layout());
        let of_rows = (rows.len() as u64, rows.last().map_or(0, |row| row.hash));
        let (actual, hash) = if layout.has_rows() { of_rows } else { *state };
        assert_eq!(actual, length as u64, "slot {slot} is not as long as its tokens");
        assert!(layout != Layout::Split || of_rows == *state, "its rows and its state disagree");
        hash
    }
}

impl KvContext for FakeContext {
    fn shape(&self) -> Shape {
        self.allocation.shape
    }

    fn layout(&self) -> Layout {
        self.model.layout
    }

    fn usage(&self) -> Vec<DeviceUsage> {
        let Shape { cells, sequences } = self.shape();
        let has_fixed_state = matches!(self.layout(), Layout::Split | Layout::Recurrent);
        let fixed_state_bytes = u64::from(has_fixed_state) * STATE_BYTES * sequences as u64;
        let row_bytes = u64::from(self.layout() != Layout::Recurrent) * ROW_BYTES * cells as u64;
        let mut devices =
            [HOST, "CARD"].map(|name| DeviceUsage { name: name.into(), ..DeviceUsage::default() });
        let holder = &mut devices[usize::from(!self.allocation.is_in_ram)];
        (holder.kv_bytes, holder.fixed_state_bytes) =
            (row_bytes + fixed_state_bytes, fixed_state_bytes);
        devices.into()
    }

    fn rows_used(&self) -> usize {
        self.cells_used.get()
    }

    fn state_bytes(&self, slot: SlotId) -> u64 {
        let state = u64::from(self.layout().needs_checkpoints()) * STATE_BYTES;
        self.sequences[slot].rows.len() as u64 * ROW_BYTES + state
    }

    fn share_rows(&mut self, from: SlotId, to: SlotId, count: usize) {
        assert!(
            self.sequences[to].rows.is_empty(),
            "rows are shared into a sequence that has some"
        );
        if self.layout().has_rows() {
            self.sequences[to].rows = self.sequences[from].rows[..count].to_vec();
        }
    }

    fn truncate_rows(&mut self, slot: SlotId, count: usize) {
        self.sequences[slot].rows.truncate(count);
    }

    /// The position of the first, the hash before it, and then theirs.
    fn save_rows(&mut self, slot: SlotId, range: Range<usize>) -> Vec<u8> {
        if !self.layout().has_rows() || range.is_empty() {
            return Vec::new();
        }
        let rows = &self.sequences[slot].rows;
        let before = rows[..range.start].last().map_or(0, |row| row.hash);
        let words =
            [range.start as u64, before].into_iter().chain(rows[range].iter().map(|row| row.hash));
        words.flat_map(u64::to_le_bytes).collect()
    }

    fn load_rows(&mut self, slot: SlotId, range: Range<usize>, rows: &[u8]) -> Result<()> {
        if !self.layout().has_rows() || range.is_empty() {
            return Ok(());
        }
        let words = words(rows)?;
        let (first, hashes) = (words[0] as usize, &words[1..]);
        assert!(self.rows_used() + hashes.len() - 1 <= self.shape().cells, "the rows have no room");
        let held = &self.sequences[slot].rows;
        let expected = (range.start, hashes[range.start - first]);
        assert_eq!(
            (held.len(), held.last().map_or(0, |row| row.hash)),
            expected,
            "the rows do not join"
        );
        range.for_each(|at| self.push_row(slot, hashes[at - first + 1]));
        Ok(())
    }

    fn save_checkpoint(&mut self, slot: SlotId) -> Vec<u8> {
        let (length, hash) = self.sequences[slot].state;
        let bytes = [length, hash].into_iter().flat_map(u64::to_le_bytes);
        bytes.filter(|_| self.layout().needs_checkpoints()).collect()
    }

    fn load_checkpoint(&mut self, slot: SlotId, state: &[u8]) -> Result<()> {
        if self.layout().needs_checkpoints() {
            let words = words(state)?;
            self.sequences[slot].state = (words[0], words[1]);
            ensure!(self.holds_opaque_states(), "there are no cells for it");
        }
        Ok(())
    }

    fn clear(&mut self, slot: SlotId) {
        self.sequences[slot] = Sequence::default();
    }

    fn batch_limit(&self) -> usize {
        self.model.batch_limit
    }

    fn pass_limit(&self) -> usize {
        self.model.batch_limit
    }

    fn decode(&mut self, chunks: &[Chunk]) -> Result<Vec<Range<usize>>> {
        let width: usize = chunks.iter().map(|chunk| chunk.sequence.len() - chunk.start).sum();
        assert!((1..=self.batch_limit()).contains(&width), "a batch of {width} tokens");
        self.logits.clear();
        let mut outputs = Vec::new();
        for &Chunk { slot, sequence, start, outputs: wanted } in chunks {
            let (mut hash, first) = (self.hash_at(slot, start), self.logits.len());
            self.sequences[slot].history.clear();
            for (at, &token) in sequence.tokens.iter().enumerate().skip(start) {
                self.sequences[slot].history.push((at as u64, hash));
                hash = next_hash(hash, sequence.namespace, token);
                self.sequences[slot].state = (at as u64 + 1, hash);
                if self.layout().has_rows() {
                    self.push_row(slot, hash);
                }
                self.logits.extend((at + wanted >= sequence.len()).then(|| logit(hash)));
            }
            outputs.push(first..self.logits.len());
        }
        assert!(self.holds_opaque_states(), "the context has overflowed");
        match () {
            () if strikes(&self.model.faults.decodes_for_memory) => {
                Err(OutOfMemory("refused".into()).into())
            }
            () if strikes(&self.model.faults.decodes) => bail!("the device failed"),
            () => Ok(outputs),
        }
    }

    fn logits(&self, row: usize) -> &[f32] {
        &self.logits[row..=row]
    }

    fn rollback_limit(&self) -> usize {
        match self.layout() {
            Layout::Plain => usize::MAX,
            Layout::Split | Layout::Recurrent => 3,
            Layout::Opaque => 0,
        }
    }

    fn reject(&mut self, slot: SlotId, length: usize, kept: usize) -> bool {
        let limit = self.rollback_limit();
        let sequence = &mut self.sequences[slot];
        assert!(sequence.history.len() - kept <= limit, "too much is taken back");
        sequence.state = sequence.history[kept];
        sequence.rows.truncate(length);
        !strikes(&self.model.faults.rejections)
    }
}
