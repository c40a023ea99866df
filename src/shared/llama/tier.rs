//! Which tier a model's KV is in, and the base tier itself, which uses only llama.h.

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::context::params;
use super::handle::Handle;
use super::shim::lw_memory_class::{LW_INDEXED_CLASS, LW_USUAL_CLASS};
use super::{Allocation, Context, Layout, Model, shim};
use crate::shared::protocol::{KvTier, Payload};

/// The architectures that pass the oracle in the fast tier. One that a new llama.cpp brings is not
/// among them until it has.
const FAST: &str = include_str!("fast_tier.txt");

impl Model {
    pub fn kv_tier(&self, wanted: KvTier) -> KvTier {
        let architecture = self.architecture();
        if FAST.lines().any(|name| name == architecture) { wanted } else { KvTier::Base }
    }
}

impl Context {
    pub fn kv_tier(&self) -> KvTier {
        if self.layout == Layout::Opaque { KvTier::Base } else { KvTier::Fast }
    }

    /// A name for the form of its saved state, unless that is what version 1 of the prompt cache
    /// first held for such a model.
    pub fn state_form(&self) -> Option<&'static str> {
        // SAFETY: the handle is alive.
        match (self.kv_tier(), unsafe { shim::lw_class_of_memory(self.handle.as_ptr()) }) {
            (KvTier::Base, LW_USUAL_CLASS) => Some("whole-state"),
            (KvTier::Fast, LW_INDEXED_CLASS) => Some("indexed-rows"),
            _ => None,
        }
    }

    pub(super) fn save_whole(&mut self, sequence: usize) -> Payload {
        let handle = self.handle.as_ptr();
        let id = self.id(sequence);
        // SAFETY: the handle is alive, and llama.cpp writes no more than the given size.
        unsafe {
            let mut state = vec![0; sys::llama_state_seq_get_size(handle, id)];
            let size = sys::llama_state_seq_get_data(handle, state.as_mut_ptr(), state.len(), id);
            state.truncate(size);
            Payload::new(state)
        }
    }

    /// Resizes it by making a new one, with every sequence in RAM meanwhile. After an error it is
    /// as it was.
    pub(super) fn remake(&mut self, allocation: Allocation) -> Result<()> {
        let before = Allocation { shape: self.shape(), is_in_ram: self.is_in_ram };
        if allocation == before {
            return Ok(());
        }
        // SAFETY: the handle is alive, and has so many sequences.
        let is_held = |&sequence: &usize| unsafe {
            sys::llama_memory_seq_pos_max(
                sys::llama_get_memory(self.handle.as_ptr()),
                sequence as i32,
            ) >= 0
        };
        let held: Vec<_> = (0..before.shape.sequences).filter(is_held).collect();
        let states: Vec<_> =
            held.into_iter().map(|sequence| (sequence, self.save_whole(sequence))).collect();

        let make = |Allocation { shape, is_in_ram }| {
            let params = sys::llama_context_params {
                offload_kqv: !is_in_ram,
                ..params(&self.model, &self.compute, shape)
            };
            Handle::new(&self.model, params, KvTier::Base)
        };
        let mut outcome = Ok(());
        self.handle.replace_with(|| {
            make(allocation).or_else(|refusal| {
                outcome = Err(refusal);
                make(before)
            })
        });
        if outcome.is_ok() {
            self.is_in_ram = allocation.is_in_ram;
        }
        self.prepare_to_serve();
        for (sequence, state) in states {
            self.load_checkpoint(sequence, 0..0, &state)
                .expect("a sequence fits where it has room");
        }
        outcome
    }
}
