//! A context that turns a text into one vector.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use llama_cpp_sys_2 as sys;

use super::context::{Handle, params};
use super::{Batch, Model, Shape};
use crate::protocol::{Compute, DeviceUsage, KvType, Token};

/// llama.cpp also computes logits for each token of a model that generates, so those go in parts.
const CAUSAL_PART: usize = 128;

pub struct Embedder {
    handle: Handle,
    model: Arc<Model>,
    pooling: sys::llama_pooling_type,
    part: usize,
    pub capacity: usize,
}

impl Embedder {
    /// Pools as the model says, or else by the mean.
    pub fn new(
        model: &Arc<Model>,
        compute: &Compute,
        tokens: usize,
        free_bytes: u64,
    ) -> Result<Self> {
        let capacity = tokens.next_multiple_of(2 * Shape::CELL_STEP);
        let pooling = model.pooling().unwrap_or(sys::LLAMA_POOLING_TYPE_MEAN);
        ensure!(
            pooling != sys::LLAMA_POOLING_TYPE_RANK,
            "this model ranks texts; it does not embed them"
        );
        let is_causal = model.setting("attention.causal").unwrap_or(true);
        let part = if is_causal { CAUSAL_PART } else { capacity };
        // llama.cpp keeps a row of logits for each token, even for a model that gives none.
        let needed = (part * model.vocab().size() * size_of::<f32>()) as u64;
        ensure!(
            needed < free_bytes,
            "a text of {tokens} tokens needs {} of RAM, which is not free",
            ByteSize(needed)
        );
        let compute = Compute {
            batch_size: part,
            ubatch_size: part,
            rollback: 0,
            kv_type: KvType::F16,
            ..compute.clone()
        };
        let params = sys::llama_context_params {
            embeddings: true,
            pooling_type: pooling,
            n_outputs_max: part as u32,
            ..params(&compute, Shape { cells: capacity, sequences: 1 })
        };
        Ok(Self {
            handle: Handle::new(model, params)?,
            model: Arc::clone(model),
            pooling,
            part,
            capacity,
        })
    }

    /// Not yet normalised.
    pub fn embed(&mut self, tokens: &[Token]) -> Result<Vec<f32>> {
        let context = self.handle.as_ptr();
        // SAFETY: the handle is alive, and llama.cpp allows for a model without memory.
        unsafe { sys::llama_memory_seq_rm(sys::llama_get_memory(context), 0, -1, -1) };
        let mut sum = vec![0.0; self.model.embedding_width()];
        for (start, part) in (0..).step_by(self.part).zip(tokens.chunks(self.part)) {
            let mut batch = Batch::default();
            batch.add(0, start, part, part.len());
            self.handle.decode(&mut batch)?;
            // SAFETY: a pooled row has the model's width, and lasts until the next decode.
            let pooled = unsafe {
                let row = sys::llama_get_embeddings_seq(context, 0);
                (!row.is_null()).then(|| std::slice::from_raw_parts(row, sum.len()))
            };
            let weight = match self.pooling {
                sys::LLAMA_POOLING_TYPE_CLS => f32::from(start == 0),
                sys::LLAMA_POOLING_TYPE_LAST => f32::from(start + part.len() == tokens.len()),
                _ => part.len() as f32,
            };
            let pooled = pooled.context("this model gives no embedding")?;
            sum.iter_mut().zip(pooled).for_each(|(sum, value)| *sum += weight * value);
        }
        ensure!(
            sum.iter().all(|value| value.is_finite()),
            "the result is not a number; the model's file may be damaged"
        );
        Ok(sum)
    }

    pub fn usage(&self) -> Vec<DeviceUsage> {
        self.handle.usage()
    }
}
