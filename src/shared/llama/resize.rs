//! Changing a context's size in place, and the order of its cells. No sequence is lost by either.

use std::sync::Arc;

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::backend::explained;
use super::context::params;
use super::handle::Handle;
use super::shim::lw_resizing::{LW_REFUSED, LW_RESIZED, LW_UNFINISHED};
use super::{Context, Layout, Model, OutOfMemory, Shape, shim};
use crate::shared::protocol::Compute;

/// Of each sequence, for rows that are too scattered to move.
const TOKENS_BETWEEN_SEARCHES: usize = 64;

/// A context's size, and where its KV lies.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Allocation {
    pub shape: Shape,
    /// Otherwise each layer's KV is on the layer's own device.
    pub is_in_ram: bool,
}

impl Context {
    /// For one that will be resized, to no more than `max_sequences`. It is made tiny and then
    /// grown, since the buffer that llama.cpp makes can be freed only as a whole.
    pub fn elastic(
        model: &Arc<Model>,
        compute: &Compute,
        shape: Shape,
        max_sequences: usize,
    ) -> Result<Self> {
        let tiny = Shape { cells: Shape::CELL_STEP, ..shape };
        let mut context = Self::with_room_for(model, compute, tiny, max_sequences)?.for_serving();
        // Some state that is not understood loads only into as many slots as it was saved from.
        let sequences =
            if context.layout == Layout::Opaque { max_sequences } else { shape.sequences };
        let shape = Shape { sequences, ..shape };
        context.resize(Allocation { shape, is_in_ram: false }, u64::MAX)?;
        context.reserve_compute().map(|()| context)
    }

    /// Returns whether it has got there. `kv::KvContext` has the rules.
    pub fn resize(&mut self, allocation: Allocation, max_bytes: u64) -> Result<bool> {
        if self.layout == Layout::Opaque {
            return self.remake(allocation).map(|()| true);
        }
        let params = sys::llama_context_params {
            offload_kqv: !allocation.is_in_ram,
            ..params(&self.model, &self.compute, allocation.shape)
        };
        let is_resized = self.handle.resize(&params, max_bytes);
        let Some(head) = &mut self.head else { return is_resized };
        // It may read the target's KV.
        head.context.forget_graphs();
        if is_resized? { head.resize(params, &self.handle).map(|()| true) } else { Ok(false) }
    }

    /// Allocates the buffers that a step computes in, if a resize or a refusal has taken them.
    pub fn reserve_compute(&mut self) -> Result<()> {
        self.handle.reserve_compute()?;
        self.head.as_mut().map_or(Ok(()), |head| head.context.reserve_compute())?;
        // SAFETY: the handle is alive.
        unsafe { shim::lw_reserve_tape(self.handle.as_ptr()) };
        Ok(())
    }

    /// Whether a step of `incoming` tokens for the `running` sequences would attend over many rows
    /// of the others, and `pack` is worth a try. Each call counts as a step of the back-off.
    pub fn poll_packing(&mut self, running: &[usize], incoming: usize) -> bool {
        let running = self.ids(running);
        // SAFETY: the handle is alive, and `ids` has checked the sequences.
        let is_scattered = |handle: &Handle| unsafe {
            shim::lw_is_scattered(handle.as_ptr(), running.as_ptr(), running.len(), incoming as u32)
        };
        let backoff = &mut self.packing_backoff;
        if backoff.sequences == running {
            let each = incoming.div_ceil(running.len());
            backoff.tokens_left = backoff.tokens_left.saturating_sub(each);
            if backoff.tokens_left > 0 {
                return false;
            }
        }
        is_scattered(&self.handle) | self.head.iter().any(|head| is_scattered(&head.context))
    }

    /// Moves up to about `max_bytes` of rows towards that end.
    pub fn pack(&mut self, running: &[usize], incoming: usize, max_bytes: u64) {
        let running = self.ids(running);
        // SAFETY: the handle is alive, and `ids` has checked the sequences.
        let pack = |handle: &Handle| unsafe {
            let count = running.len();
            shim::lw_pack(handle.as_ptr(), running.as_ptr(), count, incoming as u32, max_bytes as _)
        };
        let has_moved = pack(&self.handle) | self.head.iter().any(|head| pack(&head.context));
        let tokens_left = if has_moved { 0 } else { TOKENS_BETWEEN_SEARCHES };
        self.packing_backoff.sequences = running;
        self.packing_backoff.tokens_left = tokens_left;
    }

    fn ids(&self, sequences: &[usize]) -> Vec<i32> {
        sequences.iter().map(|&sequence| self.id(sequence)).collect()
    }
}

impl Handle {
    pub(super) fn resize(
        &mut self,
        params: &sys::llama_context_params,
        max_bytes: u64,
    ) -> Result<bool> {
        // SAFETY: the handle is alive, and the parameters outlive the call.
        let attempt =
            |handle: &Self| unsafe { shim::lw_resize(handle.as_ptr(), params, max_bytes as usize) };
        let mut outcome = attempt(self);
        // A tensor needs its old buffer and its new one at once, and no step is waiting to run.
        if outcome == LW_REFUSED && max_bytes == u64::MAX {
            self.release_compute();
            outcome = attempt(self);
        }
        match outcome {
            LW_RESIZED => {
                let overlaps = self.can_overlap_passes && params.offload_kqv;
                // SAFETY: the handle is alive.
                unsafe { shim::lw_overlap_passes(self.as_ptr(), overlaps) };
                Ok(true)
            }
            LW_UNFINISHED => Ok(false),
            LW_REFUSED => Err(OutOfMemory("a device has refused memory for the KV".into()).into()),
        }
    }

    fn reserve_compute(&mut self) -> Result<()> {
        // SAFETY: the handle is alive.
        explained(|| unsafe { shim::lw_reserve_compute(self.as_ptr()) }.then_some(()))
    }

    pub(super) fn release_compute(&mut self) {
        // SAFETY: the handle is alive, and `decode` is only called after `reserve_compute`.
        unsafe { shim::lw_release_compute(self.as_ptr()) }
    }

    fn forget_graphs(&mut self) {
        // SAFETY: the handle is alive.
        unsafe { shim::lw_forget_graphs(self.as_ptr()) }
    }
}

/// How many copies of KV this process has made to, from and within devices, and their bytes.
pub fn device_copies() -> (u64, u64) {
    // SAFETY: this only reads two counters.
    let copies = unsafe { shim::lw_device_copies() };
    (copies.count, copies.bytes)
}
