//! A context that the shim never sees, to compare ours with.

use std::ptr::NonNull;
use std::sync::Arc;

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::backend::explained;
use super::context::params;
use super::{Model, Shape};
use crate::shared::protocol::{Compute, Token};

/// Only its first sequence is used.
pub struct Untouched {
    context: NonNull<sys::llama_context>,
    model: Arc<Model>,
}

impl Untouched {
    pub fn new(model: &Arc<Model>, compute: &Compute, shape: Shape) -> Result<Self> {
        let params = params(model, compute, shape);
        // SAFETY: the model is alive, and is kept so.
        let make = || NonNull::new(unsafe { sys::llama_init_from_model(model.as_ptr(), params) });
        Ok(Self { context: explained(make)?, model: Arc::clone(model) })
    }

    /// Appends the tokens, and returns the logits after the last.
    pub fn read(&mut self, tokens: &[Token]) -> Result<Vec<f32>> {
        let context = self.context.as_ptr();
        // SAFETY: the context is alive, each batch is within its limit, and a row has a logit for each token.
        unsafe {
            for part in tokens.to_vec().chunks_mut(sys::llama_n_batch(context) as usize) {
                let batch = sys::llama_batch_get_one(part.as_mut_ptr(), part.len() as i32);
                explained(|| (sys::llama_decode(context, batch) == 0).then_some(()))?;
            }
            let row = explained(|| NonNull::new(sys::llama_get_logits_ith(context, -1)))?;
            Ok(std::slice::from_raw_parts(row.as_ptr(), self.model.vocab().size()).to_vec())
        }
    }

    pub fn clear(&mut self) {
        // SAFETY: the context is alive.
        unsafe { sys::llama_memory_clear(sys::llama_get_memory(self.context.as_ptr()), true) }
    }
}

impl Drop for Untouched {
    fn drop(&mut self) {
        // SAFETY: it is freed once, before its model.
        unsafe { sys::llama_free(self.context.as_ptr()) }
    }
}
