//! Replaces the context by another, and keeps its sequences.
//!
//! llama.cpp cannot resize a context, so this copies the sequences out, frees the context, makes
//! another and copies them back. Nothing is recomputed.

use anyhow::{Context as _, Result, bail};
use bytesize::ByteSize;
use tracing::{debug, info, warn};

use super::context::{Allocation, Allocator, KvContext};
use super::ledger::{Footprint, kv_bytes};
use super::patience::Patience;
use super::slots::{Evacuated, Slots};
use crate::llama::Shape;
use crate::protocol::{DeviceUsage, HOST};

#[derive(Debug)]
pub enum NoRoom {
    /// The context is as it was, and this is why it is no larger.
    Full(anyhow::Error),
    NoContext(NoContext),
}

/// The old context is gone, and a device has refused the new one. Nothing can be done with the
/// sequences until `recover` succeeds.
#[derive(Debug)]
pub enum NoContext {
    Retry,
    /// Not even the memory that the old one had has come back.
    Lost(anyhow::Error),
}

pub struct Resizer<A> {
    allocator: A,
    is_in_ram: bool,
    /// Of the latest context whose KV lay with its layers.
    footprint: Footprint,
    unfinished: Option<Resize>,
    /// A wait for memory has just run out, so the next attempt is not to begin another.
    has_given_up: bool,
}

struct Resize {
    sequences: Evacuated,
    /// By preference. If none can be had, the context becomes as it was.
    wanted: Vec<Allocation>,
    /// While `wanted` is worth waiting for.
    for_wanted: Option<Patience>,
    for_any: Patience,
}

impl From<NoContext> for NoRoom {
    fn from(reason: NoContext) -> Self {
        Self::NoContext(reason)
    }
}

impl<A: Allocator> Resizer<A> {
    pub fn new(mut allocator: A, shape: Shape) -> Result<(Self, A::Context)> {
        let first = Allocation { shape, is_in_ram: false };
        let context = allocator.allocate(first).context("cannot allocate a context")?;
        let footprint = Footprint::of(&context);
        Ok((
            Self { allocator, is_in_ram: false, footprint, unfinished: None, has_given_up: false },
            context,
        ))
    }

    pub fn free_bytes(&self, device: &str) -> Option<u64> {
        self.allocator.free_bytes(device)
    }

    pub fn has_context(&self) -> bool {
        self.unfinished.is_none()
    }

    /// Goes on with a resize that was refused its memory, if there is one.
    pub fn recover(&mut self, slots: &mut Slots<A::Context>) -> Result<(), NoContext> {
        self.has_given_up = false;
        self.unfinished.take().map_or(Ok(()), |resize| if_possible(self.finish(resize, slots)))
    }

    /// To the first of `shapes` that there is memory for. `is_last_resort` says that a request
    /// fails if this does, so that it is worth a wait, or a move to RAM.
    pub fn resize(
        &mut self,
        slots: &mut Slots<A::Context>,
        shapes: &[Shape],
        is_last_resort: bool,
    ) -> Result<(), NoRoom> {
        let may_be_in_ram = self.is_in_ram || (is_last_resort && self.footprint.is_on_cards());
        let placed = |is_in_ram| shapes.iter().map(move |&shape| Allocation { shape, is_in_ram });
        let wanted = placed(false).chain(placed(true).filter(|_| may_be_in_ram)).collect();
        self.replace_if_free(slots, wanted, is_last_resort && !self.has_given_up)
    }

    /// Moves KV that had to leave the cards back onto them, if they have room by now.
    pub fn return_to_cards(&mut self, slots: &mut Slots<A::Context>) -> Result<(), NoContext> {
        let back = Allocation { shape: slots.shape(), is_in_ram: false };
        if self.is_in_ram {
            if_possible(self.replace_if_free(slots, vec![back], false))
        } else {
            Ok(())
        }
    }

    /// For after a step that was refused memory, which leaves llama.cpp's compute buffers unusable.
    pub fn renew(&mut self, slots: &mut Slots<A::Context>) -> Result<(), NoContext> {
        let same = Allocation { shape: slots.shape(), is_in_ram: self.is_in_ram };
        if_possible(self.replace(slots, vec![same], false))
    }

    /// If it `insists`, it waits a while for a device that refuses.
    fn replace_if_free(
        &mut self,
        slots: &mut Slots<A::Context>,
        mut wanted: Vec<Allocation>,
        insists: bool,
    ) -> Result<(), NoRoom> {
        let (usage, mut shortage) = (slots.context().usage(), None);
        wanted.retain(|&allocation| {
            self.check_free_memory(&usage, allocation)
                .map_err(|reason| shortage = Some(reason))
                .is_ok()
        });
        match shortage {
            Some(reason) if wanted.is_empty() => Err(NoRoom::Full(reason)),
            _ => self.replace(slots, wanted, insists),
        }
    }

    /// RAM is overcommitted, so an allocation that succeeds may still get the process killed.
    fn check_free_memory(&self, usage: &[DeviceUsage], allocation: Allocation) -> Result<()> {
        for DeviceUsage { name, kv_bytes: held, .. } in usage {
            let copy = if name == HOST { kv_bytes(usage) } else { 0 };
            let more = (self.footprint.kv_bytes(name, allocation) + copy).saturating_sub(*held);
            if let Some(free) = self.free_bytes(name).filter(|&free| free < more) {
                let (more, free) = (ByteSize(more), ByteSize(free));
                bail!("it needs {more} more on {name}, where only {free} is free now");
            }
        }
        Ok(())
    }

    fn replace(
        &mut self,
        slots: &mut Slots<A::Context>,
        wanted: Vec<Allocation>,
        insists: bool,
    ) -> Result<(), NoRoom> {
        let (for_wanted, for_any) = (insists.then(Patience::default), Patience::default());
        self.finish(Resize { sequences: slots.evacuate(), wanted, for_wanted, for_any }, slots)
    }

    fn finish(&mut self, mut resize: Resize, slots: &mut Slots<A::Context>) -> Result<(), NoRoom> {
        let refusal = match self.allocate(&resize.wanted) {
            Ok(context) => {
                slots.move_in(context, resize.sequences);
                return Ok(());
            }
            Err(refusal) => refusal,
        };
        if resize.for_wanted.as_mut().is_some_and(|patience| patience.allows_retry(&refusal)) {
            self.unfinished = Some(resize);
            return Err(NoContext::Retry.into());
        }
        let old = Allocation { shape: slots.shape(), is_in_ram: self.is_in_ram };
        match self.allocate(&[old, Allocation { is_in_ram: true, ..old }]) {
            Ok(context) => {
                self.has_given_up |= resize.for_wanted.is_some();
                slots.move_in(context, resize.sequences);
                Err(NoRoom::Full(refusal))
            }
            Err(error) => {
                let may_retry = resize.for_any.allows_retry(&error);
                self.unfinished = Some(resize);
                Err(if may_retry { NoContext::Retry } else { NoContext::Lost(error) }.into())
            }
        }
    }

    /// Makes the first of `wanted` that the devices grant.
    fn allocate(&mut self, wanted: &[Allocation]) -> Result<A::Context> {
        let (&allocation, others) = wanted.split_first().expect("something is wanted");
        let context = match self.allocator.allocate(allocation) {
            Err(_) if !others.is_empty() => return self.allocate(others),
            made => made?,
        };
        match (std::mem::replace(&mut self.is_in_ram, allocation.is_in_ram), allocation.is_in_ram) {
            (false, true) if self.footprint.is_on_cards() => warn!(
                "the KV cache has moved to RAM, which is slower, because the GPU has no room for {} tokens; is another program using it?",
                allocation.shape.cells
            ),
            (true, false) if self.footprint.is_on_cards() => {
                info!("the KV cache is back on the GPU")
            }
            _ => debug!("resized KV to {allocation:?}"),
        }
        if !allocation.is_in_ram {
            self.footprint = Footprint::of(&context);
        }
        Ok(context)
    }
}

/// For a resize that can be done without.
pub fn if_possible(resized: Result<(), NoRoom>) -> Result<(), NoContext> {
    match resized {
        Err(NoRoom::NoContext(reason)) => Err(reason),
        Ok(()) | Err(NoRoom::Full(_)) => Ok(()),
    }
}
