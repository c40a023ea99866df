//! Replaces the context by another, and keeps its sequences.
//!
//! llama.cpp cannot resize a context, so this copies the sequences out, frees the context, makes
//! another and copies them back. Nothing is recomputed.

use std::time::Instant;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use tracing::{debug, info, warn};

use super::ledger::kv_bytes;
use super::patience::Patience;
use super::slots::{SlotId, Slots};
use crate::device;
use crate::llama::{Context, Shape};
use crate::protocol::{Compute, DeviceUsage, HOST, common_prefix, millis};

/// A context's size, and where its KV lies.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Allocation {
    pub shape: Shape,
    /// Otherwise each layer's KV is on the layer's own device.
    pub is_in_ram: bool,
}

/// What a context took of each device, from which the needs of another shape are estimated.
pub(super) struct Footprint {
    shape: Shape,
    devices: Vec<DeviceUsage>,
}

impl Footprint {
    pub fn of(context: &Context) -> Self {
        Self { shape: context.shape(), devices: context.usage() }
    }

    pub fn is_on_cards(&self) -> bool {
        self.devices.iter().any(|device| device.name != HOST && device.kv_bytes > 0)
    }

    fn kv_bytes(&self, device: &str, Allocation { shape, is_in_ram }: Allocation) -> u64 {
        let scaled = |used: &DeviceUsage| {
            let rows = used.kv_bytes - used.fixed_state_bytes;
            rows * shape.cells as u64 / self.shape.cells as u64
                + used.fixed_state_bytes * shape.sequences as u64 / self.shape.sequences as u64
        };
        let lies_there = |used: &&DeviceUsage| device == if is_in_ram { HOST } else { &used.name };
        self.devices.iter().filter(lies_there).map(scaled).sum()
    }
}

impl Slots {
    /// Takes the first of `wanted` that there is memory for; on failure, the context stays as it
    /// was. If it `insists`, it waits a while for a device that refuses.
    pub(super) fn resize(&mut self, wanted: &[Allocation], insists: bool) -> Result<()> {
        let (mut possible, mut shortage) = (Vec::new(), Ok(()));
        for &allocation in wanted {
            match self.check_free_memory(allocation) {
                Ok(()) => possible.push(allocation),
                Err(reason) => shortage = Err(reason),
            }
        }
        if possible.is_empty() { shortage } else { self.replace_context(&possible, insists) }
    }

    /// For after a step that was refused memory, which leaves llama.cpp's compute buffers unusable.
    pub fn renew_context(&mut self) {
        _ = self.replace_context(&[self.allocation()], false);
    }

    fn allocation(&self) -> Allocation {
        Allocation { shape: self.context().shape(), is_in_ram: self.compute.keeps_kv_in_ram }
    }

    /// RAM is overcommitted, so an allocation that succeeds may still get the process killed.
    fn check_free_memory(&self, allocation: Allocation) -> Result<()> {
        let usage = self.context().usage();
        for DeviceUsage { name, kv_bytes: held, .. } in &usage {
            let copy = if name == HOST { kv_bytes(&usage) } else { 0 };
            let more = (self.footprint.kv_bytes(name, allocation) + copy).saturating_sub(*held);
            if let Some(free) = device::free_bytes(name).filter(|&free| free < more) {
                let (more, free) = (ByteSize(more), ByteSize(free));
                bail!("it needs {more} more on {name}, where only {free} is free now");
            }
        }
        Ok(())
    }

    fn replace_context(&mut self, wanted: &[Allocation], insists: bool) -> Result<()> {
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

        let old = self.allocation();
        self.context = None;
        let made = self.allocate(wanted, insists);
        if made.is_err() {
            self.allocate(&[old, Allocation { is_in_ram: true, ..old }], true)
                .expect("the memory that the KV cache just had is gone");
        }

        for (id, donor, snapshot) in saved {
            let tokens = std::mem::take(&mut self.slots[id].tokens);
            self.context_mut().share_rows(donor, id, snapshot.rows.start);
            self.slots[id].tokens.extend(&tokens[..snapshot.rows.start]);
            self.restore(id, &tokens, &snapshot).expect("a sequence fits the context sized for it");
        }
        let new = self.allocation();
        match (old.is_in_ram, new.is_in_ram) {
            (false, true) => warn!(
                "the KV cache has moved to RAM, which is slower, because the GPU has no room for {} tokens; is another program using it?",
                new.shape.cells
            ),
            (true, false) => info!("the KV cache is back on the GPU"),
            _ => {}
        }
        debug!("resized KV from {old:?} to {new:?} in {:.0} ms", millis(started.elapsed()));
        made
    }

    /// Makes the first of `wanted` that the devices grant.
    fn allocate(&mut self, wanted: &[Allocation], insists: bool) -> Result<()> {
        let mut patience = Patience::default();
        let (&last, earlier) = wanted.split_last().expect("something is wanted");
        while !earlier.iter().any(|&allocation| self.try_to_allocate(allocation).is_ok()) {
            match self.try_to_allocate(last) {
                Err(error) if insists && patience.waits_after(&error) => {}
                outcome => return outcome,
            }
        }
        Ok(())
    }

    fn try_to_allocate(&mut self, Allocation { shape, is_in_ram }: Allocation) -> Result<()> {
        let compute = Compute { keeps_kv_in_ram: is_in_ram, ..self.compute.clone() };
        let context = Context::new(&self.model, &compute, shape)?;
        if !is_in_ram {
            self.footprint = Footprint::of(&context);
        }
        (self.context, self.compute) = (Some(context), compute);
        Ok(())
    }
}
