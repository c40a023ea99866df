//! Elastic KV: the context starts small, grows as sequences need, and shrinks again.
//!
//! If another program has taken a card's memory, other sequences give way first. Only for a sequence
//! that is alone does the KV move to RAM, and it moves back once the card has room.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, bail};
use tracing::warn;

use super::resize::{Allocation, Footprint};
use super::slots::{Slot, SlotId, Slots};
use crate::llama::{Context, Layout, Model, Shape};
use crate::protocol::Compute;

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
        let footprint = Footprint::of(&context);
        Ok(Self { model, compute, context: Some(context), footprint, slots, least, most })
    }

    /// An empty slot that no request has, after adding slots if that is needed and possible.
    pub fn vacant(&mut self) -> Option<SlotId> {
        let id =
            self.slots.iter().position(|slot| slot.tokens.is_empty() && slot.reserved.is_none())?;
        let shape = self.context().shape();
        if id >= shape.sequences {
            let sequences = (shape.sequences * 2).min(self.most.sequences);
            self.grow_to(&[Shape { sequences, ..shape }], false).ok()?;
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
        let in_use = |slot: &&Slot| slot.reserved.is_some() || !slot.tokens.is_empty();
        let is_alone = self.slots.iter().filter(in_use).count() == 1;
        self.grow_to(&[with(needed + needed / 2), with(needed)], is_alone)
    }

    /// Moves KV that had to leave the cards back onto them, if they have room by now.
    pub fn return_to_cards(&mut self) {
        let back = Allocation { shape: self.context().shape(), is_in_ram: false };
        if self.compute.keeps_kv_in_ram {
            _ = self.resize(&[back], false);
        }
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
            && let Err(error) = self.resize(&self.allocations(&[shape], false), false)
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

    /// To the first of `shapes` that there is memory for. `is_last_resort` says that nothing else
    /// can give way, so that a request fails if this does.
    fn grow_to(&mut self, shapes: &[Shape], is_last_resort: bool) -> Result<()> {
        let Shape { cells, sequences } = shapes[shapes.len() - 1];
        self.resize(&self.allocations(shapes, is_last_resort), is_last_resort).inspect_err(
            |error| {
                warn!("the KV cache cannot grow to {cells} tokens in {sequences} slots: {error}");
            },
        )
    }

    /// Each shape on the cards, and then in RAM if the KV is there already or may go there.
    fn allocations(&self, shapes: &[Shape], may_leave_cards: bool) -> Vec<Allocation> {
        let may_be_in_ram =
            self.compute.keeps_kv_in_ram || (may_leave_cards && self.footprint.is_on_cards());
        let placed = |is_in_ram| shapes.iter().map(move |&shape| Allocation { shape, is_in_ram });
        placed(false).chain(placed(true).filter(|_| may_be_in_ram)).collect()
    }
}
