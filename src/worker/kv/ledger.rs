//! The account of a live context, from llama.cpp's own figures.

use super::checkpoints;
use super::context::KvContext;
use super::slots::Slots;
use crate::shared::llama::{Allocation, Layout, Shape};
use crate::shared::protocol::{DeviceUsage, HOST, Ledger, SequenceState, SequenceUsage};

/// KV bytes as a function of a context's shape.
#[derive(Debug, Clone, Copy)]
pub struct Rates {
    pub per_token: u64,
    pub per_sequence: u64,
}

impl Rates {
    pub fn of(usage: &[DeviceUsage], shape: Shape) -> Self {
        let fixed: u64 = usage.iter().map(|device| device.fixed_state_bytes).sum();
        Self {
            per_token: (kv_bytes(usage) - fixed) / shape.cells as u64,
            per_sequence: fixed / shape.sequences as u64,
        }
    }
}

pub fn kv_bytes(usage: &[DeviceUsage]) -> u64 {
    usage.iter().map(|device| device.kv_bytes).sum()
}

/// What a context took of each device, from which the needs of another shape are estimated.
pub struct Footprint {
    shape: Shape,
    devices: Vec<DeviceUsage>,
}

impl Footprint {
    pub fn of(context: &impl KvContext) -> Self {
        Self { shape: context.shape(), devices: context.usage() }
    }

    pub fn is_on_cards(&self) -> bool {
        self.devices.iter().any(|device| device.name != HOST && device.kv_bytes > 0)
    }

    pub fn kv_bytes(&self, device: &str, Allocation { shape, is_in_ram }: Allocation) -> u64 {
        let scaled = |used: &DeviceUsage| {
            let rows = used.kv_bytes - used.fixed_state_bytes;
            rows * shape.cells as u64 / self.shape.cells as u64
                + used.fixed_state_bytes * shape.sequences as u64 / self.shape.sequences as u64
        };
        let lies_there = |used: &&DeviceUsage| device == if is_in_ram { HOST } else { &used.name };
        self.devices.iter().filter(lies_there).map(scaled).sum()
    }
}

/// The part of the ledger that the slots know.
pub fn of_slots(slots: &Slots<impl KvContext>, rates: Rates) -> Ledger {
    let context = slots.context();
    let shape = slots.shape();
    let devices = context.usage();
    let describe = |id| SequenceUsage {
        state: if slots[id].reserved.is_some() {
            SequenceState::Running
        } else {
            SequenceState::Idle
        },
        tokens: slots[id].rows(),
        kv_bytes: context.state_bytes(id),
    };
    let is_listed = |&id: &usize| slots[id].rows() > 0 || slots[id].reserved.is_some();
    let sequences: Vec<_> = (0..shape.sequences).filter(is_listed).map(describe).collect();
    let cells = match slots.layout() {
        Layout::Opaque => sequences.iter().map(|sequence| sequence.tokens).sum(),
        _ => context.rows_used(),
    };
    Ledger {
        kv_bytes_per_token: rates.per_token,
        fixed_bytes_per_sequence: rates.per_sequence,
        kv_used_bytes: rates.per_token * cells as u64 + rates.per_sequence * sequences.len() as u64,
        kv_allocated_bytes: kv_bytes(&devices),
        kv_used_tokens: cells,
        kv_allocated_tokens: shape.cells,
        allocated_slots: shape.sequences,
        host_state_bytes: checkpoints::bytes(slots.all().iter().map(|slot| &slot.checkpoints)),
        expert_cache: context.expert_cache(),
        sequences,
        devices,
        ..Ledger::default()
    }
}
