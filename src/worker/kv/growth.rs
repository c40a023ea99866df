//! Elastic KV: how large the context should be. It starts small, and grows ahead of its sequences.
//!
//! If memory is short, idle sequences give way first, then other models, then other running
//! sequences. Only for one that is alone does the KV move to RAM, and it moves back once it can.

use anyhow::anyhow;
use tracing::{debug, warn};

use super::context::{Devices, KvContext, SlotId};
use super::patience::{Need, Waits};
use super::resize::{NoRoom, Resizer, Wait};
use super::slots::{Slot, Slots};
use crate::shared::llama::{Layout, Shape};

/// A growth takes a step for each tensor at most, so this many cells last eight replies until it is done.
const LEAD_CELLS: usize = 512;
/// A conversation this long is an agent's, which will have other requests beside it.
const LONG_CONVERSATION: usize = 2048;
/// Cells that are not used yet take the place of experts, so fewer are added at a time.
const HEADROOM_BESIDE_EXPERTS: usize = 4096;

pub struct Growth {
    pub resizer: Resizer,
    /// The context stays between these two shapes.
    min_shape: Shape,
    max_shape: Shape,
    most_headroom: usize,
    /// False once a gradual growth has found no memory, until a request comes or ends.
    may_grow_gradually: bool,
    pub waits: Waits,
}

impl Growth {
    /// It never gets smaller than `context` is now.
    pub fn new(context: &impl KvContext, max_shape: Shape, devices: Box<dyn Devices>) -> Self {
        Self {
            resizer: Resizer::new(context, devices),
            min_shape: context.shape(),
            max_shape,
            most_headroom: context.expert_cache().map_or(usize::MAX, |_| HEADROOM_BESIDE_EXPERTS),
            may_grow_gradually: false,
            waits: Waits::default(),
        }
    }

    pub fn max_shape(&self) -> Shape {
        self.max_shape
    }

    /// What was refused before may be tried again.
    pub fn reconsider(&mut self) {
        self.may_grow_gradually = true;
    }

    /// Begins a growth that can be foreseen, or takes the one under way further by about
    /// `max_bytes`. Returns whether it did anything.
    pub fn advance(&mut self, slots: &mut Slots<impl KvContext>, max_bytes: u64) -> bool {
        if !self.resizer.is_under_way() {
            return self.foreseen(slots).is_some_and(|shape| self.begin(slots, &[shape]));
        }
        // Replies are not held up for a growth that can wait.
        if running(slots) > 0 && slots.is_downloading() {
            return true;
        }
        if let Err(error) = self.resizer.advance(slots.settled_context(), max_bytes) {
            debug!("gave up growing the KV cache ahead of need: {error}");
            self.may_grow_gradually = false;
        }
        true
    }

    /// An empty slot that no request has, after adding slots if that is needed and possible.
    pub fn vacant(&mut self, slots: &Slots<impl KvContext>) -> Result<Option<SlotId>, Wait> {
        let shape = slots.shape();
        let vacant = slots.all().iter().position(|slot| !is_in_use(slot));
        if vacant >= Some(shape.sequences) && self.begin(slots, &[self.with_more_slots(shape)]) {
            return Err(Wait::ForGrowth);
        }
        Ok(vacant.filter(|&id| id < shape.sequences))
    }

    /// Has a sequence that will need `more` cells wait while the context grows for it, if it can.
    pub fn prepare_for(&mut self, slots: &Slots<impl KvContext>, more: usize) -> Result<(), Wait> {
        let needed = (cells_needed(slots) + more).min(self.max_shape.cells);
        let is_short = needed > slots.shape().cells && slots.layout() != Layout::Recurrent;
        match is_short && self.begin(slots, &self.shapes_for(slots, needed)) {
            true => Err(Wait::ForGrowth),
            false => Ok(()),
        }
    }

    /// Grows the context at once, if need be, until every slot has room for its reserved length.
    pub fn fit_reservations(&mut self, slots: &mut Slots<impl KvContext>) -> Result<(), NoRoom> {
        let needed = cells_needed(slots);
        let budget = self.max_shape.cells;
        if needed <= slots.shape().cells {
            return Ok(());
        }
        if needed > budget {
            return Err(NoRoom::Full(anyhow!("the KV budget of {budget} tokens is full")));
        }
        if self.resizer.devices.is_waiting_for_room() {
            return Err(Wait::ForMemory.into());
        }
        let shapes = self.shapes_for(slots, needed);
        let mut grown = self.resizer.resize(slots.settled_context(), &shapes, false);
        if grown.is_err() && slots.idle().is_empty() && self.resizer.devices.ask_for_room() {
            return Err(Wait::ForMemory.into());
        }
        if grown.is_err() && slots.all().iter().filter(|slot| is_in_use(slot)).count() == 1 {
            grown = self.resizer.resize(slots.settled_context(), &shapes, true);
            if grown.as_ref().is_err_and(|refusal| self.waits.count_refusal(Need::Growth, refusal))
            {
                return Err(Wait::ForMemory.into());
            }
        }
        self.waits.end(Need::Growth);
        grown.map_err(|error| {
            warn!("the KV cache cannot grow to {needed} tokens: {error}");
            NoRoom::Full(error)
        })
    }

    /// A fork shares rows, but needs cells for the rest of its state. Without them it starts empty.
    pub fn make_room_for_fork(
        &mut self,
        slots: &mut Slots<impl KvContext>,
        id: SlotId,
        length: usize,
    ) {
        let cells = match (slots.layout(), slots.context().window()) {
            (Layout::Opaque, _) => length,
            (_, 0) => return,
            (_, window) => length.min(window + slots.context().pass_limit()),
        };
        slots.set_reserved(id, Some(cells));
        _ = self.fit_reservations(slots);
        slots.set_reserved(id, None);
    }

    /// Gives back what the sequences do not fill.
    pub fn shrink(&mut self, slots: &mut Slots<impl KvContext>) {
        let used_slots = slots.all().iter().rposition(is_in_use).map_or(0, |id| id + 1);
        let shape = Shape {
            cells: cells_needed(slots).next_multiple_of(Shape::CELL_STEP).max(self.min_shape.cells),
            sequences: used_slots.max(self.min_shape.sequences),
        };
        self.may_grow_gradually = false;
        if (shape != slots.shape() || self.resizer.is_under_way())
            && let Err(error) = self.resizer.resize(slots.settled_context(), &[shape], false)
        {
            warn!("cannot shrink the KV cache: {error}");
        }
    }

    /// Returns whether a growth is under way, this one or an earlier.
    fn begin(&mut self, slots: &Slots<impl KvContext>, shapes: &[Shape]) -> bool {
        if self.may_grow_gradually && !self.resizer.is_under_way() {
            self.may_grow_gradually = self.resizer.begin(slots.context(), shapes);
        }
        self.resizer.is_under_way()
    }

    /// Between turns it makes room for a long one, and during a reply for the rest of that.
    fn foreseen(&self, slots: &Slots<impl KvContext>) -> Option<Shape> {
        let needed = cells_needed(slots);
        let shape = slots.shape();
        let is_idle = running(slots) == 0;
        let lead = if is_idle {
            self.headroom(needed) / 2
        } else {
            (LEAD_CELLS * running(slots).div_ceil(8)).min(needed / 8)
        };
        let ample = needed + self.headroom(needed) * 3 / 2;
        let ample = (ample / Shape::CELL_STEP * Shape::CELL_STEP).min(self.max_shape.cells);
        let cells = if needed + lead > shape.cells { ample.max(shape.cells) } else { shape.cells };
        let lacks_a_side_slot =
            is_idle && shape.sequences == 1 && slots[0].len() >= LONG_CONVERSATION;
        let wanted =
            Shape { cells, ..if lacks_a_side_slot { self.with_more_slots(shape) } else { shape } };
        (wanted != shape).then_some(wanted)
    }

    /// Half as much again makes growth rare, and keeps the allocation within twice the use.
    fn headroom(&self, needed: usize) -> usize {
        (needed / 2).min(self.most_headroom)
    }

    fn shapes_for(&self, slots: &Slots<impl KvContext>, needed: usize) -> [Shape; 2] {
        [needed + self.headroom(needed), needed].map(|cells| Shape {
            cells: cells.next_multiple_of(Shape::CELL_STEP).min(self.max_shape.cells),
            ..slots.shape()
        })
    }

    fn with_more_slots(&self, shape: Shape) -> Shape {
        Shape { sequences: (shape.sequences * 2).min(self.max_shape.sequences), ..shape }
    }
}

/// Those that are filled, or that a sequence has been promised.
pub fn cells_needed(slots: &Slots<impl KvContext>) -> usize {
    let planned = |slot: &Slot| slot.rows().max(slot.reserved.unwrap_or(0));
    let all = slots.all().iter();
    let context = slots.context();
    match slots.layout() {
        Layout::Recurrent => 0,
        Layout::Opaque => all.map(planned).sum(),
        Layout::Plain | Layout::Windowed(_) | Layout::Split => {
            let to_come: usize = all.clone().map(|slot| planned(slot) - slot.rows()).sum();
            // Sequences share rows but not windows, and llama.cpp caps the windows' cache at the
            // context's size.
            let window = context.window();
            let step = context.pass_limit();
            let windows: usize = all.map(|slot| planned(slot).min(window + step)).sum();
            let windows =
                if window == 0 { 0 } else { windows.min(window * slots.shape().sequences + step) };
            (context.rows_used() + to_come).max(windows)
        }
    }
}

fn running(slots: &Slots<impl KvContext>) -> usize {
    slots.all().iter().filter(|slot| slot.reserved.is_some()).count()
}

fn is_in_use(slot: &Slot) -> bool {
    slot.reserved.is_some() || slot.rows() > 0
}
