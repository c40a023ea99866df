//! A context for tests. It holds hashes in place of tensors, fails when it is told to, and panics
//! where llama.cpp would abort or give a wrong token.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};

use super::context::{Chunk, Devices, KvContext, SlotId, StepKind};
use crate::shared::llama::{Allocation, Layout, OutOfMemory, Shape};
use crate::shared::protocol::{DeviceUsage, HOST, Logits, Payload, PromptCell, Source};

pub const ROW_BYTES: u64 = 8;
pub const STATE_BYTES: u64 = 16;
/// A gradual resize takes a step for each.
const TENSORS: u32 = 3;

/// The machine as the test wants it. Each count is of operations that are yet to fail.
#[derive(Default)]
pub struct Faults {
    pub allocations: Cell<u32>,
    pub decodes_for_memory: Cell<u32>,
    pub decodes: Cell<u32>,
    /// Steps that spoil their rows, and give NaN if logits are asked for.
    pub nans: Cell<u32>,
    /// Times that other models will free the card when they are asked.
    pub yielding_neighbours: Cell<u32>,
    pub rejections: Cell<u32>,
    pub is_card_full: Cell<bool>,
    pub is_ram_full: Cell<bool>,
    /// As on a card, a launch returns at once, and a save only starts a copy.
    pub is_asynchronous: Cell<bool>,
    /// Steps during which the copies under way get done, though nobody waits for them.
    pub quick_downloads: Cell<u32>,
    /// Steps that were launched while a copy was under way.
    pub steps_beside_downloads: Cell<u64>,
}

#[derive(Clone)]
pub struct FakeModel {
    pub layout: Layout,
    pub batch_limit: usize,
    /// Of a model whose checkpoints are whole, if it has one.
    pub window: usize,
    pub faults: Rc<Faults>,
}

pub struct FakeContext {
    model: FakeModel,
    allocation: Allocation,
    sequences: Vec<Sequence>,
    cells_used: Rc<Cell<usize>>,
    logits: Vec<f32>,
    resized_tensors: u32,
    can_compute: bool,
    /// The slots of the step that has been launched, until it is finished.
    computing: Vec<SlotId>,
    /// Each with the slot whose rows it reads and their end, or `None` if it is of a checkpoint.
    downloads: Vec<(Option<(SlotId, usize)>, Download)>,
}

/// It is done once somebody has waited for it.
#[derive(Clone)]
struct Download(Arc<(Vec<u8>, AtomicBool)>);

impl Source for Download {
    fn bytes(&self) -> &[u8] {
        self.wait_until_read();
        &self.0.0
    }

    fn size(&self) -> usize {
        self.0.0.len()
    }

    fn is_read(&self) -> bool {
        self.0.1.load(Relaxed)
    }

    fn wait_until_read(&self) {
        self.0.1.store(true, Relaxed);
    }
}

#[derive(Clone, Default)]
struct Sequence {
    rows: Vec<Rc<Row>>,
    /// A length and its hash, in a layout with checkpoints.
    state: (u64, u64),
    /// The hashes at its positions, in a layout with a window.
    window: BTreeMap<usize, u64>,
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
pub fn next_hash(hash: u64, namespace: Option<[u8; 16]>, token: PromptCell) -> u64 {
    let input =
        u64::from(token.to_bits() as u32) << 8 | u64::from(namespace.map_or(0, |bytes| bytes[0]));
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

fn refused() -> anyhow::Error {
    OutOfMemory("refused".into()).into()
}

impl Devices for Rc<Faults> {
    fn free_bytes(&self, device: &str) -> Option<u64> {
        let is_full = if device == HOST { &self.is_ram_full } else { &self.is_card_full };
        Some(if is_full.get() { 0 } else { 1 << 40 })
    }

    fn margin_bytes(&self, _: &str) -> u64 {
        0
    }

    fn ask_for_room(&mut self) -> bool {
        let yields = strikes(&self.yielding_neighbours);
        self.is_card_full.set(self.is_card_full.get() && !yields);
        yields
    }

    fn is_waiting_for_room(&self) -> bool {
        false
    }
}

impl FakeContext {
    pub fn new(model: FakeModel, shape: Shape) -> Self {
        Self {
            model,
            allocation: Allocation { shape, is_in_ram: false },
            sequences: vec![Sequence::default(); shape.sequences],
            cells_used: Rc::default(),
            logits: Vec::new(),
            resized_tensors: 0,
            can_compute: true,
            computing: Vec::new(),
            downloads: Vec::new(),
        }
    }

    fn download(
        &mut self,
        rows_of: Option<(SlotId, usize)>,
        words: impl Iterator<Item = u64>,
    ) -> Payload {
        let is_done = !self.model.faults.is_asynchronous.get();
        let bytes = words.flat_map(u64::to_le_bytes).collect();
        let download = Download(Arc::new((bytes, is_done.into())));
        self.downloads.push((rows_of, download.clone()));
        Payload::new(download)
    }

    /// For a change of the context, which spoils the rows of the slots that it `affects`.
    fn assert_may_change(&mut self, affects: impl Fn((SlotId, usize)) -> bool) {
        assert!(self.computing.is_empty(), "the context changes during a step");
        self.downloads.retain(|(_, download)| !download.is_read());
        assert!(
            !self.downloads.iter().any(|(rows_of, _)| rows_of.is_none_or(&affects)),
            "state changes while it is being copied"
        );
    }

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
        let Sequence { rows, state, window, .. } = &self.sequences[slot];
        let layout = self.layout();
        let of_rows = (rows.len() as u64, rows.last().map_or(0, |row| row.hash));
        let (actual, hash) = if layout.has_rows() { of_rows } else { *state };
        assert_eq!(actual, length as u64, "slot {slot} is not as long as its tokens");
        assert!(layout != Layout::Split || of_rows == *state, "its rows and its state disagree");
        let seen = length.saturating_sub(layout.window())..length;
        assert!(
            window
                .range(seen.start..)
                .map(|(&at, &hash)| (at, hash))
                .eq(seen.map(|at| (at, rows[at].hash))),
            "its rows and its window disagree"
        );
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

    fn window(&self) -> usize {
        self.model.window.max(self.layout().window())
    }

    fn usage(&self) -> Vec<DeviceUsage> {
        let Shape { cells, sequences } = self.shape();
        let has_fixed_state = !matches!(self.layout(), Layout::Plain | Layout::Opaque);
        let fixed_state_bytes = u64::from(has_fixed_state) * STATE_BYTES * sequences as u64;
        let row_bytes = u64::from(self.layout() != Layout::Recurrent) * ROW_BYTES * cells as u64;
        let mut devices =
            [HOST, "CARD"].map(|name| DeviceUsage { name: name.into(), ..DeviceUsage::default() });
        let holder = &mut devices[usize::from(!self.allocation.is_in_ram)];
        holder.kv_bytes = row_bytes + fixed_state_bytes;
        holder.fixed_state_bytes = fixed_state_bytes;
        devices.into()
    }

    fn rows_used(&self) -> usize {
        self.cells_used.get()
    }

    fn state_bytes(&self, slot: SlotId) -> u64 {
        let state = u64::from(self.layout().needs_checkpoints()) * STATE_BYTES;
        self.sequences[slot].rows.len() as u64 * ROW_BYTES + state
    }

    fn downloads_state(&self) -> bool {
        self.model.faults.is_asynchronous.get()
    }

    fn share_rows(&mut self, from: SlotId, to: SlotId, count: usize) {
        assert!(self.computing.is_empty(), "rows are shared during a step");
        assert!(
            self.sequences[to].rows.is_empty(),
            "rows are shared into a sequence that has some"
        );
        if self.layout().has_rows() {
            self.sequences[to].rows = self.sequences[from].rows[..count].to_vec();
        }
    }

    fn truncate_rows(&mut self, slot: SlotId, count: usize) {
        self.assert_may_change(|(other, end)| other == slot && end > count);
        self.sequences[slot].rows.truncate(count);
    }

    /// The position of the first, the hash before it, and then theirs.
    fn save_rows(&mut self, slot: SlotId, range: Range<usize>) -> Payload {
        assert!(!self.computing.contains(&slot), "rows are saved while they are computed");
        if !self.layout().has_rows() || range.is_empty() {
            return Payload::new(Vec::new());
        }
        let end = range.end;
        let rows = &self.sequences[slot].rows;
        let before = rows[..range.start].last().map_or(0, |row| row.hash);
        let words =
            [range.start as u64, before].into_iter().chain(rows[range].iter().map(|row| row.hash));
        let words: Vec<_> = words.collect();
        self.download(Some((slot, end)), words.into_iter())
    }

    fn load_rows(&mut self, slot: SlotId, range: Range<usize>, rows: &Payload) -> Result<()> {
        if !self.layout().has_rows() || range.is_empty() {
            return Ok(());
        }
        self.assert_may_change(|_| false);
        let words = words(rows)?;
        let first = words[0] as usize;
        let hashes = &words[1..];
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

    fn cut_window(&mut self, slot: SlotId, range: Range<usize>) {
        self.assert_may_change(|_| false);
        self.sequences[slot].window.retain(|at, _| range.contains(at));
    }

    /// A part of a window has the position of its first row, and then their hashes.
    fn save_checkpoint(&mut self, slot: SlotId, range: Range<usize>) -> Payload {
        assert!(self.computing.is_empty(), "a checkpoint is taken during a step");
        let Sequence { state: (length, hash), window, .. } = &self.sequences[slot];
        let words = match self.layout() {
            Layout::Plain => Vec::new(),
            Layout::Windowed(_) => {
                [range.start as u64].into_iter().chain(range.map(|at| window[&at])).collect()
            }
            _ => vec![*length, *hash],
        };
        self.download(None, words.into_iter())
    }

    fn load_checkpoint(&mut self, slot: SlotId, range: Range<usize>, state: &[u8]) -> Result<()> {
        if self.layout() == Layout::Plain {
            return Ok(());
        }
        self.assert_may_change(|_| false);
        let words = words(state)?;
        let sequence = &mut self.sequences[slot];
        match range.is_empty() {
            true => sequence.state = (words[0], words[1]),
            false => {
                sequence.window.extend(range.map(|at| (at, words[1 + at - words[0] as usize])))
            }
        }
        ensure!(self.holds_opaque_states(), "there are no cells for it");
        Ok(())
    }

    fn clear(&mut self, slot: SlotId) {
        self.assert_may_change(|(other, _)| other == slot);
        self.sequences[slot] = Sequence::default();
    }

    fn resize(&mut self, allocation: Allocation, max_bytes: u64) -> Result<bool> {
        self.assert_may_change(|_| true);
        let Shape { cells, sequences } = allocation.shape;
        let now = self.allocation;
        let allocates = cells > now.shape.cells
            || sequences > now.shape.sequences
            || (now.is_in_ram && !allocation.is_in_ram);
        if allocates && strikes(&self.model.faults.allocations) {
            return Err(refused());
        }
        self.resized_tensors += 1;
        if allocates && max_bytes < u64::MAX && self.resized_tensors < TENSORS {
            return Ok(false);
        }
        let is_empty = |sequence: &Sequence| sequence.rows.is_empty() && sequence.state.0 == 0;
        assert!(self.sequences.iter().skip(sequences).all(is_empty), "a sequence is cut off");
        self.sequences.resize(sequences, Sequence::default());
        self.can_compute &= allocation == now;
        self.allocation = allocation;
        self.resized_tensors = 0;
        assert!(self.rows_used() <= cells && self.holds_opaque_states(), "rows are cut off");
        Ok(true)
    }

    fn reserve_compute(&mut self) -> Result<()> {
        self.can_compute = self.can_compute || !strikes(&self.model.faults.allocations);
        self.can_compute.then_some(()).ok_or_else(refused)
    }

    /// Now and then, as the cells fill.
    fn poll_packing(&mut self, _: &[SlotId], _: usize) -> bool {
        self.rows_used().is_multiple_of(7)
    }

    fn pack(&mut self, _: &[SlotId], _: usize, _: u64) {
        self.assert_may_change(|_| true);
    }

    fn batch_limit(&self) -> usize {
        self.model.batch_limit
    }

    fn pass_limit(&self) -> usize {
        self.model.batch_limit
    }

    fn launch(&mut self, chunks: &[Chunk], kind: StepKind) -> Result<Vec<Range<usize>>> {
        let length = |chunk: &Chunk| chunk.sequence.len() - chunk.start;
        if kind.has_drafts && self.needs_even_drafts() {
            assert!(
                chunks.iter().all(|chunk| length(chunk) == length(&chunks[0])),
                "uneven drafts"
            );
        }
        self.assert_may_change(|_| false);
        let faults = &self.model.faults;
        faults.steps_beside_downloads.update(|steps| steps + u64::from(!self.downloads.is_empty()));
        if strikes(&faults.quick_downloads) {
            self.downloads.iter().for_each(|(_, download)| download.wait_until_read());
        }
        let width: usize = chunks.iter().map(length).sum();
        assert!((1..=self.batch_limit()).contains(&width), "a batch of {width} tokens");
        assert!(self.can_compute, "a step has no buffers");
        assert!(
            chunks.iter().all(|chunk| chunk.sequence.namespace == chunks[0].sequence.namespace)
        );
        self.logits.clear();
        let is_spoilt = strikes(&self.model.faults.nans);
        let mut outputs = Vec::new();
        for &Chunk { slot, sequence, start, outputs: wanted } in chunks {
            let mut hash = self.hash_at(slot, start);
            let first = self.logits.len();
            self.sequences[slot].history.clear();
            let window = self.layout().window();
            self.cut_window(slot, start.saturating_sub(window)..start);
            for (at, &token) in sequence.cells.iter().enumerate().skip(start) {
                self.sequences[slot].history.push((at as u64, hash));
                hash = next_hash(hash, sequence.namespace, token) + u64::from(is_spoilt);
                self.sequences[slot].window.extend((window > 0).then_some((at, hash)));
                self.sequences[slot].state = (at as u64 + 1, hash);
                if self.layout().has_rows() {
                    self.push_row(slot, hash);
                }
                let logit = if is_spoilt { f32::NAN } else { logit(hash) };
                self.logits.extend((at + wanted >= sequence.len()).then_some(logit));
            }
            outputs.push(first..self.logits.len());
        }
        assert!(self.holds_opaque_states(), "the context has overflowed");
        match () {
            () if strikes(&self.model.faults.decodes_for_memory) => {
                self.can_compute = false;
                Err(refused())
            }
            () if strikes(&self.model.faults.decodes) => bail!("the device failed"),
            () => {
                self.computing = chunks.iter().map(|chunk| chunk.slot).collect();
                Ok(outputs)
            }
        }
    }

    fn finish(&mut self) {
        self.computing.clear();
    }

    fn launches_at_once(&self) -> bool {
        self.model.faults.is_asynchronous.get()
    }

    fn logits(&self, row: usize) -> Logits<'_> {
        assert!(self.computing.is_empty(), "logits are read before their step is finished");
        self.logits[row..=row].into()
    }

    fn needs_even_drafts(&self) -> bool {
        matches!(self.layout(), Layout::Split | Layout::Recurrent)
    }

    fn longest_draft(&self, _: &[SlotId]) -> usize {
        match self.layout() {
            Layout::Plain | Layout::Windowed(_) => usize::MAX,
            Layout::Split | Layout::Recurrent => 5,
            Layout::Opaque => 0,
        }
    }

    fn keep_drafted(&mut self, slot: SlotId, length: usize, kept: usize) -> bool {
        assert!(self.computing.is_empty(), "a draft is dropped during its step");
        let limit = self.longest_draft(&[slot]);
        let sequence = &mut self.sequences[slot];
        assert!(sequence.history.len() - kept <= limit, "too much is taken back");
        sequence.state = sequence.history.get(kept).copied().unwrap_or(sequence.state);
        sequence.rows.truncate(length);
        sequence.window.split_off(&length);
        !strikes(&self.model.faults.rejections)
    }
}
