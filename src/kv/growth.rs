//! Elastic KV: the context starts small, grows as sequences need, and shrinks again.
//!
//! llama.cpp cannot resize a context, so a resize copies the sequences out, frees the context,
//! makes another and copies them back. Nothing is recomputed.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, bail};
use bytesize::ByteSize;
use tracing::{debug, warn};

use super::slots::{Slot, SlotId, Slots};
use crate::device;
use crate::llama::{Context, Layout, Model, Shape};
use crate::protocol::{Compute, HOST, common_prefix, millis};

/// The shape that serves one request of `cells` tokens. Sequence slots that are free come at once.
pub(super) fn first_shape(model: &Model, cells: usize, parallel: usize) -> Shape {
    let sequences = if model.has_state_per_sequence() { 1 } else { parallel };
    Shape { cells: cells.next_multiple_of(Shape::CELL_STEP), sequences }
}

impl Slots {
    /// `most` is the budget. `least_cells` are allocated at once, and never given back.
    pub fn new(
        model: Arc<Model>,
        compute: Compute,
        least_cells: usize,
        most: Shape,
    ) -> Result<Self> {
        let least = first_shape(&model, least_cells.min(most.cells), most.sequences);
        let context = Context::new(&model, &compute, least).context("cannot allocate a context")?;
        let empty = || Slot {
            tokens: vec![],
            checkpoints: vec![],
            reserved: None,
            last_used: Instant::now(),
        };
        let slots = std::iter::repeat_with(empty).take(most.sequences).collect();
        Ok(Self { model, compute, context: Some(context), slots, least, most })
    }

    /// An empty slot that no request has, after adding slots if that is needed and possible.
    pub fn vacant(&mut self) -> Option<SlotId> {
        let id =
            self.slots.iter().position(|slot| slot.tokens.is_empty() && slot.reserved.is_none())?;
        let shape = self.context().shape();
        if id >= shape.sequences {
            let sequences = (shape.sequences * 2).min(self.most.sequences);
            self.grow_to(Shape { sequences, ..shape }).ok()?;
        }
        Some(id)
    }

    /// Grows the context, if need be, until every slot has room for its reserved length.
    pub fn fit_reservations(&mut self) -> Result<()> {
        let (needed, shape) = (self.cells_needed(), self.context().shape());
        if needed <= shape.cells {
            return Ok(());
        }
        if needed > self.most.cells {
            bail!("the KV budget of {} tokens is full", self.most.cells);
        }
        // Half as much again makes resizes rare, and keeps the allocation within twice the use.
        let with = |cells: usize| Shape {
            cells: cells.next_multiple_of(Shape::CELL_STEP).min(self.most.cells),
            ..shape
        };
        let (roomy, tight) = (with(needed + needed / 2), with(needed));
        self.grow_to(roomy)
            .or_else(|error| if tight == roomy { Err(error) } else { self.grow_to(tight) })
    }

    /// A fork shares rows, but needs cells for a window of its own. Without them it starts empty.
    pub fn make_room_for_window(&mut self, id: SlotId, length: usize) {
        if self.model.window() > 0 {
            self.set_reserved(id, Some(length.min(self.model.window() + self.compute.ubatch_size)));
            _ = self.fit_reservations();
        }
    }

    /// Gives back what the sequences do not fill.
    pub fn shrink(&mut self) {
        let shape = Shape {
            cells: self.cells_needed().next_multiple_of(Shape::CELL_STEP).max(self.least.cells),
            sequences: self.occupied().last().map_or(0, |id| id + 1).max(self.least.sequences),
        };
        if shape != self.context().shape()
            && let Err(error) = self.resize(shape)
        {
            warn!("cannot shrink the KV cache: {error}");
        }
    }

    /// Cells that nothing fills and nobody has been promised.
    pub fn spare_cells(&self) -> usize {
        self.context().shape().cells.saturating_sub(self.cells_needed())
    }

    fn cells_needed(&self) -> usize {
        let planned = |slot: &Slot| slot.tokens.len().max(slot.reserved.unwrap_or(0));
        let to_come: usize = self.slots.iter().map(|slot| planned(slot) - slot.tokens.len()).sum();
        match self.layout() {
            Layout::Recurrent => 0,
            Layout::Opaque => self.slots.iter().map(planned).sum(),
            Layout::Plain | Layout::Split => {
                // Sequences share rows but not windows, and llama.cpp caps the windows' cache at
                // the context's size.
                let (window, step) = (self.model.window(), self.compute.ubatch_size);
                let windows: usize =
                    self.slots.iter().map(|slot| planned(slot).min(window + step)).sum();
                let windows =
                    if window == 0 { 0 } else { windows.min(window * self.ids().len() + step) };
                (self.context().rows_used() + to_come).max(windows)
            }
        }
    }

    fn grow_to(&mut self, shape: Shape) -> Result<()> {
        self.check_free_memory(shape).and_then(|()| self.resize(shape)).inspect_err(|error| {
            warn!(
                "the KV cache cannot grow to {} tokens in {} slots: {error}",
                shape.cells, shape.sequences
            );
        })
    }

    /// RAM is overcommitted, so an allocation that succeeds may still get the process killed.
    fn check_free_memory(&self, shape: Shape) -> Result<()> {
        let now = self.context().shape();
        let scaled = |bytes: u64, to: usize, from: usize| bytes * (to - from) as u64 / from as u64;
        let usage = self.context().usage();
        let copy: u64 = usage.iter().map(|device| device.kv_bytes).sum();
        for device in &usage {
            let more = scaled(device.kv_bytes - device.fixed_state_bytes, shape.cells, now.cells)
                + scaled(device.fixed_state_bytes, shape.sequences, now.sequences)
                + if device.name == HOST { copy } else { 0 };
            if let Some(free) = device::free_bytes(&device.name).filter(|&free| free < more) {
                let (more, free) = (ByteSize(more), ByteSize(free));
                bail!("it needs {more} more on {}, where only {free} is free now", device.name);
            }
        }
        Ok(())
    }

    /// On failure the old shape is kept, with its sequences.
    fn resize(&mut self, shape: Shape) -> Result<()> {
        let started = Instant::now();
        let ids: Vec<_> = self.occupied().collect();
        let mut saved = Vec::new();
        for (earlier, &id) in ids.iter().enumerate() {
            // Rows that sequences have in common are copied once, and shared again afterwards.
            let common =
                |&other: &SlotId| (common_prefix(&self[other].tokens, &self[id].tokens), other);
            let (shared, donor) = ids[..earlier].iter().map(common).max().unwrap_or((0, id));
            saved.push((id, donor, self.snapshot(id, shared)));
        }

        let old = self.context().shape();
        self.context = None;
        let made =
            Context::new(&self.model, &self.compute, shape).map(|new| self.context = Some(new));
        if made.is_err() {
            let again = Context::new(&self.model, &self.compute, old);
            self.context = Some(again.expect("the memory that the KV cache just had is gone"));
        }

        for (id, donor, snapshot) in saved {
            let tokens = std::mem::take(&mut self.slots[id].tokens);
            self.context_mut().share_rows(donor, id, snapshot.rows.start);
            self.slots[id].tokens.extend(&tokens[..snapshot.rows.start]);
            self.restore(id, &tokens, &snapshot).expect("a sequence fits the context sized for it");
        }
        debug!("resized KV from {old:?} to {shape:?} in {:.0} ms", millis(started.elapsed()));
        made
    }
}
