//! llama.cpp behind the two traits of `context`.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::context::{Allocation, Allocator, Chunk, KvContext, SlotId};
use crate::device;
use crate::llama::{Batch, Context, Layout, Model, Shape};
use crate::protocol::{Compute, DeviceUsage};

/// The shape that serves one request of `cells` tokens. Sequence slots that are free come at once.
pub fn first_shape(model: &Model, cells: usize, parallel: usize) -> Shape {
    let sequences = if model.has_state_per_sequence() { 1 } else { parallel };
    Shape { cells: cells.next_multiple_of(Shape::CELL_STEP), sequences }
}

pub struct LlamaAllocator {
    pub model: Arc<Model>,
    pub compute: Compute,
}

impl Allocator for LlamaAllocator {
    type Context = Context;

    fn allocate(&mut self, Allocation { shape, is_in_ram }: Allocation) -> Result<Context> {
        let compute = Compute { keeps_kv_in_ram: is_in_ram, ..self.compute.clone() };
        Context::new(&self.model, &compute, shape)
    }

    fn free_bytes(&self, device: &str) -> Option<u64> {
        device::free_bytes(device)
    }

    fn window(&self) -> usize {
        self.model.window()
    }
}

impl KvContext for Context {
    fn decode(&mut self, chunks: &[Chunk]) -> Result<Vec<Range<usize>>> {
        let mut batch = Batch::default();
        let add = |&Chunk { slot, sequence, start, outputs }: &Chunk| {
            batch.add(slot, start, &sequence.tokens[start..], outputs)
        };
        let rows = chunks.iter().map(add).collect();
        Context::decode(self, &mut batch).map(|()| rows)
    }

    fn shape(&self) -> Shape {
        Context::shape(self)
    }

    fn layout(&self) -> Layout {
        Context::layout(self)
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

    fn share_rows(&mut self, from: SlotId, to: SlotId, count: usize) {
        Context::share_rows(self, from, to, count)
    }

    fn truncate_rows(&mut self, slot: SlotId, count: usize) {
        Context::truncate_rows(self, slot, count)
    }

    fn save_rows(&mut self, slot: SlotId, range: Range<usize>) -> Vec<u8> {
        Context::save_rows(self, slot, range)
    }

    fn load_rows(&mut self, slot: SlotId, range: Range<usize>, rows: &[u8]) -> Result<()> {
        Context::load_rows(self, slot, range, rows)
    }

    fn save_checkpoint(&mut self, slot: SlotId) -> Vec<u8> {
        Context::save_checkpoint(self, slot)
    }

    fn load_checkpoint(&mut self, slot: SlotId, state: &[u8]) -> Result<()> {
        Context::load_checkpoint(self, slot, state)
    }

    fn clear(&mut self, slot: SlotId) {
        Context::clear(self, slot)
    }

    fn batch_limit(&self) -> usize {
        Context::batch_limit(self)
    }

    fn pass_limit(&self) -> usize {
        Context::pass_limit(self)
    }

    fn logits(&self, row: usize) -> &[f32] {
        Context::logits(self, row)
    }

    fn rollback_limit(&self) -> usize {
        Context::rollback_limit(self)
    }

    fn reject(&mut self, slot: SlotId, length: usize, kept: usize) -> bool {
        Context::reject(self, slot, length, kept)
    }
}
