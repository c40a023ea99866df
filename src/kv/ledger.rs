//! The account of a live context, from llama.cpp's own figures.

use super::slots::Slots;
use crate::device;
use crate::llama::{Layout, Shape};
use crate::protocol::{DeviceUsage, Ledger, SequenceState, SequenceUsage};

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

impl Slots {
    /// The engine adds what is outside the context: parked and waiting sequences.
    pub fn ledger(&self, kv_budget_bytes: u64, drafter: Vec<DeviceUsage>) -> Ledger {
        let (context, shape) = (self.context(), self.context().shape());
        let mut devices = context.usage();
        DeviceUsage::add_drafter(&mut devices, drafter);
        for usage in &mut devices {
            usage.free_bytes = device::free_bytes(&usage.name);
        }
        let rates = Rates::of(&devices, shape);
        let describe = |id| SequenceUsage {
            state: if self[id].reserved.is_some() {
                SequenceState::Running
            } else {
                SequenceState::Idle
            },
            tokens: self[id].tokens.len(),
            kv_bytes: context.state_bytes(id),
        };
        let sequences: Vec<_> = self.occupied().map(describe).collect();
        let cells = match self.layout() {
            Layout::Opaque => sequences.iter().map(|sequence| sequence.tokens).sum(),
            _ => context.rows_used(),
        };
        let checkpoints = self.slots.iter().flat_map(|slot| &slot.checkpoints);
        Ledger {
            kv_bytes_per_token: rates.per_token,
            fixed_bytes_per_sequence: rates.per_sequence,
            kv_used_bytes: rates.per_token * cells as u64
                + rates.per_sequence * sequences.len() as u64,
            kv_allocated_bytes: kv_bytes(&devices),
            kv_budget_bytes,
            kv_allocated_tokens: shape.cells,
            kv_budget_tokens: self.most.cells,
            allocated_slots: shape.sequences,
            host_state_bytes: checkpoints.map(|checkpoint| checkpoint.state.len() as u64).sum(),
            waiting_sequences: 0,
            prefilled_tokens: 0,
            generated_tokens: 0,
            sequences,
            devices,
        }
    }
}
