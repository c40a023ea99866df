//! Takes a context to another shape, as far as its devices have the memory.
//!
//! A growth that nothing needs yet is made a little at each step, between which replies go on.

use anyhow::{Result, bail};
use bytesize::ByteSize;
use tracing::{debug, info, warn};

use super::context::{Devices, KvContext};
use super::ledger::{Footprint, Rates};
use crate::shared::llama::{Allocation, Shape};
use crate::shared::protocol::DeviceUsage;

#[derive(Debug)]
pub enum NoRoom {
    /// The context is as it was, and this is why it is no larger.
    Full(anyhow::Error),
    Wait(Wait),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wait {
    /// The next step takes it further.
    ForGrowth,
    /// Another program or another model may give some back.
    ForMemory,
}

pub struct Resizer {
    pub devices: Box<dyn Devices>,
    is_in_ram: bool,
    /// Of the latest shape whose KV lay with its layers.
    footprint: Footprint,
    rates: Rates,
    under_way: Option<Shape>,
}

impl From<Wait> for NoRoom {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl Resizer {
    pub fn new(context: &impl KvContext, devices: Box<dyn Devices>) -> Self {
        let footprint = Footprint::of(context);
        let rates = Rates::of(&context.usage(), context.shape());
        Self { devices, is_in_ram: false, footprint, rates, under_way: None }
    }

    /// Of the present shape, whatever a growth under way has added.
    pub fn rates(&self) -> Rates {
        self.rates
    }

    pub fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    /// Starts on the first of `shapes` that leaves the devices their margins. Returns whether one does.
    pub fn begin(&mut self, context: &impl KvContext, shapes: &[Shape]) -> bool {
        let usage = context.usage();
        let is_in_ram = self.is_in_ram;
        let fits = |&shape: &Shape| {
            self.check_free_memory(&usage, Allocation { shape, is_in_ram }, true).is_ok()
        };
        self.under_way = shapes.iter().copied().find(fits);
        self.is_under_way()
    }

    /// Takes the growth under way further. If a device refuses, it is given up.
    pub fn advance(&mut self, context: &mut impl KvContext, max_bytes: u64) -> Result<()> {
        let Some(shape) = self.under_way else { return Ok(()) };
        let before = self.present(context);
        self.attempt(context, Allocation { shape, ..before }, max_bytes)
            .inspect_err(|_| self.go_back(context, before))
    }

    /// At once, to the first of `shapes` that there is memory for; failing that, with the KV in RAM.
    pub fn resize(
        &mut self,
        context: &mut impl KvContext,
        shapes: &[Shape],
        may_move_to_ram: bool,
    ) -> Result<()> {
        let may_be_in_ram = self.is_in_ram || (may_move_to_ram && self.footprint.is_on_cards());
        let placed = |is_in_ram| shapes.iter().map(move |&shape| Allocation { shape, is_in_ram });
        self.take_first(context, placed(false).chain(placed(true).filter(|_| may_be_in_ram)))
    }

    /// For when the cards are too full to compute on. If that fails too, the KV stays where it is.
    pub fn move_to_ram(&mut self, context: &mut impl KvContext) {
        if !self.is_in_ram && self.footprint.is_on_cards() {
            _ = self.take_first(context, [Allocation { shape: context.shape(), is_in_ram: true }]);
        }
    }

    pub fn is_in_ram(&self) -> bool {
        self.is_in_ram
    }

    /// Moves KV that had to leave the cards back onto them, if they have room by now.
    pub fn return_to_cards(&mut self, context: &mut impl KvContext) {
        _ = self.take_first(context, [Allocation { shape: context.shape(), is_in_ram: false }]);
    }

    fn take_first(
        &mut self,
        context: &mut impl KvContext,
        wanted: impl IntoIterator<Item = Allocation>,
    ) -> Result<()> {
        let before = self.present(context);
        let mut outcome = Ok(());
        let mut is_touched = false;
        for allocation in wanted {
            outcome = self.check_free_memory(&context.usage(), allocation, false);
            if outcome.is_ok() {
                outcome = self.attempt(context, allocation, u64::MAX);
                is_touched = true;
            }
            if outcome.is_ok() {
                return Ok(());
            }
        }
        if is_touched {
            self.go_back(context, before);
        }
        outcome
    }

    /// RAM is overcommitted, so an allocation that succeeds may still get the process killed.
    fn check_free_memory(
        &self,
        usage: &[DeviceUsage],
        allocation: Allocation,
        keeps_margin: bool,
    ) -> Result<()> {
        for DeviceUsage { name, kv_bytes: held, expert_cache_bytes: lent, .. } in usage {
            let more = self.footprint.kv_bytes(name, allocation).saturating_sub(*held);
            let Some(free) = (more > 0).then(|| self.devices.free_bytes(name)).flatten() else {
                continue;
            };
            let free = free + lent;
            if free < more + if keeps_margin { self.devices.margin_bytes(name) } else { 0 } {
                let more = ByteSize(more);
                let free = ByteSize(free);
                bail!("it needs {more} more on {name}, where only {free} is free now");
            }
        }
        Ok(())
    }

    fn attempt(
        &mut self,
        context: &mut impl KvContext,
        allocation: Allocation,
        max_bytes: u64,
    ) -> Result<()> {
        if !context.resize(allocation, max_bytes)? {
            return Ok(());
        }
        context.reserve_compute()?;
        match (std::mem::replace(&mut self.is_in_ram, allocation.is_in_ram), allocation.is_in_ram) {
            (false, true) => warn!(
                "the KV cache has moved to RAM, which is slower, because the GPU has no room for {} tokens; is another program using it?",
                allocation.shape.cells
            ),
            (true, false) => info!("the KV cache is back on the GPU"),
            _ => debug!("resized KV to {allocation:?}"),
        }
        if !allocation.is_in_ram {
            self.footprint = Footprint::of(context);
        }
        self.rates = Rates::of(&context.usage(), allocation.shape);
        self.under_way = None;
        Ok(())
    }

    /// Gives back what a failed attempt has taken. The next step sees to its own buffers.
    fn go_back(&mut self, context: &mut impl KvContext, before: Allocation) {
        self.under_way = None;
        // Only a return to the cards can be refused.
        if context.resize(before, u64::MAX).is_err() {
            self.is_in_ram =
                context.resize(Allocation { is_in_ram: true, ..before }, u64::MAX).is_ok();
        }
    }

    fn present(&self, context: &impl KvContext) -> Allocation {
        Allocation { shape: context.shape(), is_in_ram: self.is_in_ram }
    }
}
