//! Tensors that outlast a step: weights, or a sequence's KV.

use std::ptr::NonNull;

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::{Arena, Device, Precision, Tensor};
use crate::shared::llama::backend::explained;
use crate::shared::llama::{OutOfMemory, Reading};

pub struct Tensors {
    _arena: Arena,
    tensors: Vec<*mut sys::ggml_tensor>,
    buffer: NonNull<sys::ggml_backend_buffer>,
    pub bytes: u64,
}

impl Tensors {
    /// Their values are not set. There must be at least one.
    pub fn new<'a>(
        device: Device,
        shapes: impl ExactSizeIterator<Item = (Precision, &'a [usize])>,
        reading: Reading,
    ) -> Result<Self> {
        let arena = Arena::new(shapes.len(), 0);
        let tensors: Vec<_> = shapes.map(|(kind, shape)| arena.tensor(kind.0, shape).0).collect();
        let all = arena.0.as_ptr();
        let memory = device.memory();
        // SAFETY: the arena is alive.
        let bytes =
            unsafe { sys::ggml_backend_alloc_ctx_tensors_from_buft_size(all, memory) } as u64;
        // SAFETY: as above. A graph takes a tensor that has a buffer, even an empty one, for placed.
        let allocate = || unsafe {
            NonNull::new(match reading {
                Reading::Whole => sys::ggml_backend_alloc_ctx_tensors_from_buft(all, memory),
                Reading::DryRun => {
                    let empty = sys::ggml_backend_buft_alloc_buffer(memory, 0);
                    tensors.iter().for_each(|&tensor| (*tensor).buffer = empty);
                    empty
                }
            })
        };
        let buffer = explained(allocate).map_err(|error| OutOfMemory(error.to_string()))?;
        Ok(Self { _arena: arena, tensors, buffer, bytes })
    }

    pub fn get(&self, index: usize) -> Tensor<'_> {
        Tensor::new(self.tensors[index])
    }

    /// Sets the whole of one.
    pub fn set(&self, index: usize, bytes: &[u8]) {
        self.get(index).write(0, bytes);
    }
}

impl Drop for Tensors {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and no graph outlives the tensors that it borrows.
        unsafe { sys::ggml_backend_buffer_free(self.buffer.as_ptr()) }
    }
}
