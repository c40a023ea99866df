//! Elastic KV: how large the context should be. It starts small, grows as sequences need, and
//! shrinks again.
//!
//! If another program has taken a card's memory, other sequences give way first. Only for a sequence
//! that is alone does the KV move to RAM, and it moves back once the card has room.

use anyhow::{Result, anyhow};
use tracing::warn;

use super::context::{Allocator, KvContext, SlotId};
use super::resize::{NoContext, NoRoom, Resizer, if_possible};
use super::slots::{Slot, Slots};
use crate::llama::{Layout, Shape};

pub struct Growth<A> {
    pub resizer: Resizer<A>,
    /// The context stays between these two shapes.
    min_shape: Shape,
    max_shape: Shape,
    window: usize,
}

impl<A: Allocator> Growth<A> {
    /// Makes the first context too.
    pub fn new(
        allocator: A,
        min_shape: Shape,
        max_shape: Shape,
    ) -> Result<(Self, Slots<A::Context>)> {
        let window = allocator.window();
        let (resizer, context) = Resizer::new(allocator, min_shape)?;
        Ok((
            Self { resizer, min_shape, max_shape, window },
            Slots::new(context, max_shape.sequences),
        ))
    }

    pub fn max_shape(&self) -> Shape {
        self.max_shape
    }

    /// An empty slot that no request has, after adding slots if that is needed and possible.
    pub fn vacant(&mut self, slots: &mut Slots<A::Context>) -> Result<Option<SlotId>, NoContext> {
        let (shape, vacant) = (slots.shape(), slots.all().iter().position(|slot| !is_in_use(slot)));
        if vacant >= Some(shape.sequences) {
            let sequences = (shape.sequences * 2).min(self.max_shape.sequences);
            if_possible(self.grow_to(slots, &[Shape { sequences, ..shape }], false))?;
        }
        Ok(vacant.filter(|&id| id < slots.shape().sequences))
    }

    /// Grows the context, if need be, until every slot has room for its reserved length.
    pub fn fit_reservations(&mut self, slots: &mut Slots<A::Context>) -> Result<(), NoRoom> {
        let (needed, shape, budget) =
            (self.cells_needed(slots), slots.shape(), self.max_shape.cells);
        if needed <= shape.cells {
            return Ok(());
        }
        if needed > budget {
            return Err(NoRoom::Full(anyhow!("the KV budget of {budget} tokens is full")));
        }
        // Half as much again makes resizes rare, and keeps the allocation within twice the use.
        let with = |cells: usize| Shape {
            cells: cells.next_multiple_of(Shape::CELL_STEP).min(budget),
            ..shape
        };
        let is_alone = slots.all().iter().filter(|slot| is_in_use(slot)).count() == 1;
        self.grow_to(slots, &[with(needed + needed / 2), with(needed)], is_alone)
    }

    /// A fork shares rows, but needs cells for the rest of its state. Without them it starts empty.
    pub fn make_room_for_fork(
        &mut self,
        slots: &mut Slots<A::Context>,
        id: SlotId,
        length: usize,
    ) -> Result<(), NoContext> {
        let cells = match (slots.layout(), self.window) {
            (Layout::Opaque, _) => length,
            (_, 0) => return Ok(()),
            (_, window) => length.min(window + slots.context().pass_limit()),
        };
        slots.set_reserved(id, Some(cells));
        let grown = self.fit_reservations(slots);
        slots.set_reserved(id, None);
        if_possible(grown)
    }

    /// Gives back what the sequences do not fill.
    pub fn shrink(&mut self, slots: &mut Slots<A::Context>) -> Result<(), NoContext> {
        let used_slots = slots.all().iter().rposition(is_in_use).map_or(0, |id| id + 1);
        let shape = Shape {
            cells: self
                .cells_needed(slots)
                .next_multiple_of(Shape::CELL_STEP)
                .max(self.min_shape.cells),
            sequences: used_slots.max(self.min_shape.sequences),
        };
        if shape == slots.shape() {
            return Ok(());
        }
        let shrunk = self.resizer.resize(slots, &[shape], false);
        if let Err(NoRoom::Full(error)) = &shrunk {
            warn!("cannot shrink the KV cache: {error}");
        }
        if_possible(shrunk)
    }

    /// Cells that nothing fills and nobody has been promised.
    pub fn spare_cells(&self, slots: &Slots<A::Context>) -> usize {
        slots.shape().cells.saturating_sub(self.cells_needed(slots))
    }

    fn cells_needed(&self, slots: &Slots<A::Context>) -> usize {
        let planned = |slot: &Slot| slot.rows().max(slot.reserved.unwrap_or(0));
        let all = slots.all().iter();
        match slots.layout() {
            Layout::Recurrent => 0,
            Layout::Opaque => all.map(planned).sum(),
            Layout::Plain | Layout::Split => {
                let to_come: usize = all.clone().map(|slot| planned(slot) - slot.rows()).sum();
                // Sequences share rows but not windows, and llama.cpp caps the windows' cache at
                // the context's size.
                let (window, step) = (self.window, slots.context().pass_limit());
                let windows: usize = all.map(|slot| planned(slot).min(window + step)).sum();
                let windows = if window == 0 {
                    0
                } else {
                    windows.min(window * slots.shape().sequences + step)
                };
                (slots.context().rows_used() + to_come).max(windows)
            }
        }
    }

    fn grow_to(
        &mut self,
        slots: &mut Slots<A::Context>,
        shapes: &[Shape],
        is_last_resort: bool,
    ) -> Result<(), NoRoom> {
        let grown = self.resizer.resize(slots, shapes, is_last_resort);
        if let (Err(NoRoom::Full(error)), Some(Shape { cells, sequences })) =
            (&grown, shapes.last())
        {
            warn!("the KV cache cannot grow to {cells} tokens in {sequences} slots: {error}");
        }
        grown
    }
}

fn is_in_use(slot: &Slot) -> bool {
    slot.reserved.is_some() || slot.rows() > 0
}
