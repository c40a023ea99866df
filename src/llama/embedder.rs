//! A context that turns a text into one vector.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use llama_cpp_sys_2 as sys;

use super::context::params;
use super::handle::Handle;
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

/// The vector of a text's first `tokens`, not yet normalised.
#[derive(Default)]
pub struct Pooled {
    pub tokens: usize,
    pub sum: Vec<f32>,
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
        if model.is_causal() {
            let in_parts = Self::with_parts(model, compute, capacity, CAUSAL_PART, free_bytes)?;
            // Without KV, a part would not see those before it.
            // SAFETY: the handle is alive.
            if !unsafe { sys::llama_get_memory(in_parts.handle.as_ptr()) }.is_null() {
                return Ok(in_parts);
            }
        }
        Self::with_parts(model, compute, capacity, capacity, free_bytes)
    }

    fn with_parts(
        model: &Arc<Model>,
        compute: &Compute,
        capacity: usize,
        part: usize,
        free_bytes: u64,
    ) -> Result<Self> {
        let pooling = model.pooling().unwrap_or(sys::LLAMA_POOLING_TYPE_MEAN);
        ensure!(
            pooling != sys::LLAMA_POOLING_TYPE_RANK,
            "this model ranks texts; it does not embed them"
        );
        // llama.cpp keeps a row of logits for each token, even for a model that gives none.
        let needed = (part * model.vocab().size() * size_of::<f32>()) as u64;
        ensure!(
            needed < free_bytes,
            "a text of up to {capacity} tokens needs {} of RAM, which is not free",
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

    /// Adds the next part of `text` to `pooled`, whose earlier parts must be the last that it computed.
    pub fn advance(&mut self, text: &[Token], pooled: &mut Pooled) -> Result<()> {
        let (context, start) = (self.handle.as_ptr(), pooled.tokens);
        if start == 0 {
            // SAFETY: the handle is alive, and llama.cpp allows for a model without memory.
            unsafe { sys::llama_memory_seq_rm(sys::llama_get_memory(context), 0, -1, -1) };
            pooled.sum = vec![0.0; self.model.embedding_width()];
        }
        let part = &text[start..text.len().min(start + self.part)];
        let mut batch = Batch::default();
        batch.add(0, start, part, part.len());
        self.handle.decode(&mut batch)?;
        // SAFETY: a pooled row has the model's width, and lasts until the next decode.
        let row = unsafe {
            let row = sys::llama_get_embeddings_seq(context, 0);
            (!row.is_null()).then(|| std::slice::from_raw_parts(row, pooled.sum.len()))
        };
        let row = row.context("this model gives no embedding")?;
        ensure!(
            row.iter().all(|value| value.is_finite()),
            "the result is not a number; the model's file may be damaged"
        );
        pooled.tokens += part.len();
        let weight = match self.pooling {
            sys::LLAMA_POOLING_TYPE_CLS => f32::from(start == 0),
            sys::LLAMA_POOLING_TYPE_LAST => f32::from(pooled.tokens == text.len()),
            _ => part.len() as f32,
        };
        pooled.sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        Ok(())
    }

    pub fn usage(&self) -> Vec<DeviceUsage> {
        self.handle.usage()
    }
}
