//! llama.cpp behind `KvContext`.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

use super::context::{Chunk, KvContext, SlotId, StepKind};
use crate::shared::llama::{Allocation, Batch, Context, Layout, Shape};
use crate::shared::protocol::{DeviceUsage, ExpertCache, Logits, Payload};

/// The shape that serves one request of `cells` tokens. Sequence slots that are free come at once.
pub fn first_shape(has_state_per_sequence: bool, cells: usize, parallel: usize) -> Shape {
    let sequences = if has_state_per_sequence { 1 } else { parallel };
    Shape { cells: cells.next_multiple_of(Shape::CELL_STEP), sequences }
}

impl KvContext for Context {
    fn launch(&mut self, chunks: &[Chunk], kind: StepKind) -> Result<Vec<Range<usize>>> {
        self.use_adapter(chunks[0].sequence.namespace);
        let mut batch = Batch::default();
        batch.shortlists = kind.shortlists;
        batch.has_drafts = kind.has_drafts;
        let add = |&Chunk { slot, sequence, start, outputs }: &Chunk| {
            batch.add(slot, start, &sequence.cells[start..], outputs)
        };
        let rows = chunks.iter().map(add).collect();
        match chunks {
            [only] => self.launch_one_sequence(batch, &only.sequence.cells)?,
            _ => Context::launch(self, batch)?,
        }
        Ok(rows)
    }

    fn finish(&mut self) {
        Context::finish(self)
    }

    fn launches_at_once(&self) -> bool {
        Context::launches_at_once(self)
    }

    fn shape(&self) -> Shape {
        Context::shape(self)
    }

    fn layout(&self) -> Layout {
        Context::layout(self)
    }

    fn window(&self) -> usize {
        Context::window(self)
    }

    fn usage(&self) -> Vec<DeviceUsage> {
        Context::usage(self)
    }

    fn rows_used(&self) -> usize {
        Context::rows_used(self)
    }

    fn state_bytes(&self, slot: SlotId) -> u64 {
        Context::state_bytes(self, slot)
    }

    fn downloads_state(&self) -> bool {
        Context::downloads_state(self)
    }

    fn share_rows(&mut self, from: SlotId, to: SlotId, count: usize) {
        Context::share_rows(self, from, to, count)
    }

    fn truncate_rows(&mut self, slot: SlotId, count: usize) {
        Context::truncate_rows(self, slot, count)
    }

    fn save_rows(&mut self, slot: SlotId, range: Range<usize>) -> Payload {
        Context::save_rows(self, slot, range)
    }

    fn load_rows(&mut self, slot: SlotId, range: Range<usize>, rows: &Payload) -> Result<()> {
        Context::load_rows(self, slot, range, rows)
    }

    fn cut_window(&mut self, slot: SlotId, range: Range<usize>) {
        Context::cut_window(self, slot, range)
    }

    fn save_checkpoint(&mut self, slot: SlotId, range: Range<usize>) -> Payload {
        Context::save_checkpoint(self, slot, range)
    }

    fn load_checkpoint(&mut self, slot: SlotId, range: Range<usize>, state: &[u8]) -> Result<()> {
        Context::load_checkpoint(self, slot, range, state)
    }

    fn clear(&mut self, slot: SlotId) {
        Context::clear(self, slot)
    }

    fn resize(&mut self, allocation: Allocation, max_bytes: u64) -> Result<bool> {
        Context::resize(self, allocation, max_bytes)
    }

    fn reserve_compute(&mut self) -> Result<()> {
        Context::reserve_compute(self)
    }

    fn poll_packing(&mut self, running: &[SlotId], incoming: usize) -> bool {
        Context::poll_packing(self, running, incoming)
    }

    fn pack(&mut self, running: &[SlotId], incoming: usize, max_bytes: u64) {
        Context::pack(self, running, incoming, max_bytes)
    }

    fn expert_cache(&self) -> Option<ExpertCache> {
        Context::expert_cache(self)
    }

    fn tend_experts(&mut self, may_grow: bool) {
        Context::tend_experts(self, may_grow)
    }

    fn release_experts(&mut self, pause: Duration) -> bool {
        Context::release_experts(self, pause)
    }

    fn batch_limit(&self) -> usize {
        Context::batch_limit(self)
    }

    fn pass_limit(&self) -> usize {
        Context::pass_limit(self)
    }

    fn logits(&self, row: usize) -> Logits<'_> {
        Context::logits(self, row)
    }

    fn longest_draft(&self, slots: &[SlotId]) -> usize {
        Context::longest_draft(self, slots)
    }

    fn needs_even_drafts(&self) -> bool {
        Context::needs_even_drafts(self)
    }

    fn keep_drafted(&mut self, slot: SlotId, length: usize, kept: usize) -> bool {
        Context::keep_drafted(self, slot, length, kept)
    }
}
