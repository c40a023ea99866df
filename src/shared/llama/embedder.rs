//! A context that turns each text into one vector, or into one score.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use llama_cpp_sys_2 as sys;

use super::context::params;
use super::handle::Handle;
use super::{Batch, Model, Shape, shim};
use crate::shared::protocol::{Compute, DeviceUsage, KvType, Pooling, PromptCell, Token};

/// llama.cpp also computes logits for each token of a model that generates, so those go in parts.
const CAUSAL_PART: usize = 128;
/// Short texts share a batch.
const TEXTS_AT_ONCE: usize = 64;

pub struct Embedder {
    handle: Handle,
    model: Arc<Model>,
    pooling: sys::llama_pooling_type,
    /// The flag's.
    chosen_pooling: Option<Pooling>,
    part: usize,
    sequences: usize,
    capacity: usize,
}

pub struct Passage {
    pub tokens: Vec<Token>,
    /// If it is a query with a document to be scored, where the document begins.
    pub document_start: Option<usize>,
}

/// The vector of a text's first `tokens`, not yet normalised.
#[derive(Default)]
pub struct Pooled {
    pub tokens: usize,
    pub sum: Vec<f32>,
}

impl Embedder {
    /// For passages like this one.
    pub fn new(
        model: &Arc<Model>,
        compute: &Compute,
        passage: &Passage,
        free_bytes: u64,
    ) -> Result<Self> {
        let capacity = passage.tokens.len().next_multiple_of(2 * Shape::CELL_STEP);
        let with_parts = |part| {
            Self::with_parts(
                model,
                compute,
                pooling(model, compute.pooling, passage),
                capacity,
                part,
                free_bytes,
            )
        };
        if model.is_causal() {
            let in_parts = with_parts(CAUSAL_PART)?;
            // Without KV, a part would not see those before it.
            // SAFETY: the handle is alive.
            if !unsafe { sys::llama_get_memory(in_parts.handle.as_ptr()) }.is_null() {
                return Ok(in_parts);
            }
        }
        with_parts(capacity)
    }

    pub fn takes(&self, passage: &Passage) -> bool {
        self.capacity >= passage.tokens.len()
            && self.pooling == pooling(&self.model, self.chosen_pooling, passage)
    }

    fn with_parts(
        model: &Arc<Model>,
        compute: &Compute,
        pooling: sys::llama_pooling_type,
        capacity: usize,
        part: usize,
        free_bytes: u64,
    ) -> Result<Self> {
        let sequences =
            if model.has_state_per_sequence() && model.is_causal() { 1 } else { TEXTS_AT_ONCE };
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
            takes_drafts: false,
            kv_type: KvType::F16,
            ..compute.clone()
        };
        let params = sys::llama_context_params {
            embeddings: true,
            pooling_type: pooling,
            n_outputs_max: part as u32,
            ..params(model, &compute, Shape { cells: capacity, sequences })
        };
        Ok(Self {
            handle: Handle::new(model, params, model.kv_tier(compute.kv_tier))?,
            model: Arc::clone(model),
            pooling,
            chosen_pooling: compute.pooling,
            part,
            sequences,
            capacity,
        })
    }

    /// Computes the next part of the first passage, and as many of the others whole as fit beside it.
    /// `begun` holds its earlier parts, which must be the last that were computed. Returns the
    /// vectors that are finished.
    pub fn advance<'a>(
        &mut self,
        passages: impl Iterator<Item = &'a Passage>,
        begun: &mut Pooled,
    ) -> Result<Vec<Pooled>> {
        if begun.tokens == 0 {
            // SAFETY: the handle is alive, and llama.cpp allows for a model without memory.
            unsafe { sys::llama_memory_clear(sys::llama_get_memory(self.handle.as_ptr()), false) };
        }
        let mut batch = Batch::default();
        let mut parts = Vec::new();
        for (sequence, passage) in
            passages.enumerate().take(if begun.tokens == 0 { self.sequences } else { 1 })
        {
            let start = begun.tokens;
            let room = self.part - batch.tokens.len();
            if sequence > 0 && passage.tokens.len() > room {
                break;
            }
            let part = start..passage.tokens.len().min(start + room);
            batch.add(
                sequence,
                start,
                PromptCell::of_text(&passage.tokens[part.clone()]),
                part.len(),
            );
            self.add_segments(passage, part.clone(), &mut batch.rows);
            parts.push((part, passage.tokens.len()));
        }
        self.handle.decode(&mut batch)?;

        let mut finished = Vec::new();
        for (sequence, (part, length)) in parts.into_iter().enumerate() {
            let weight = match self.pooling {
                sys::LLAMA_POOLING_TYPE_MEAN => part.len() as f32,
                sys::LLAMA_POOLING_TYPE_CLS => f32::from(part.start == 0),
                _ => f32::from(part.end == length),
            };
            let row = self.row(sequence)?;
            begun.sum.resize(row.len(), 0.0);
            begun.sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
            begun.tokens = part.end;
            finished.extend((part.end == length).then(|| std::mem::take(begun)));
        }
        Ok(finished)
    }

    /// BERT was trained to see which segment a token is in, and llama.cpp cannot tell it.
    fn add_segments(&self, passage: &Passage, part: Range<usize>, rows: &mut Vec<f32>) {
        let Some(second) = passage.document_start else { return };
        if !self.model.has_segments() {
            return;
        }
        for at in part {
            let token = passage.tokens[at];
            let start = rows.len();
            assert!(
                (token as usize) < self.model.vocab().size(),
                "token {token} was not validated"
            );
            rows.resize(start + self.model.input_width(), 0.0);
            // SAFETY: the model has weights, segments and this token, and there is room for its row.
            unsafe {
                shim::lw_embed_token(
                    self.model.as_ptr(),
                    token,
                    at >= second,
                    rows[start..].as_mut_ptr(),
                )
            };
        }
    }

    fn row(&self, sequence: usize) -> Result<&[f32]> {
        let width = if self.pooling == sys::LLAMA_POOLING_TYPE_RANK {
            1
        } else {
            self.model.embedding_width()
        };
        // SAFETY: a pooled row is at least that wide, and lasts until the next decode.
        let row = unsafe {
            let row = sys::llama_get_embeddings_seq(self.handle.as_ptr(), sequence as i32);
            (!row.is_null()).then(|| std::slice::from_raw_parts(row, width))
        };
        let row = row.context("this model gives no embedding")?;
        ensure!(
            row.iter().all(|value| value.is_finite()),
            "the result is not a number; the model's file may be damaged"
        );
        Ok(row)
    }

    pub fn usage(&self) -> Vec<DeviceUsage> {
        self.handle.usage()
    }
}

/// As the user or the model says, or else by the mean.
fn pooling(model: &Model, chosen: Option<Pooling>, passage: &Passage) -> sys::llama_pooling_type {
    let rank = passage.document_start.map(|_| sys::LLAMA_POOLING_TYPE_RANK);
    let chosen = chosen.and_then(|chosen| match chosen {
        Pooling::Mean => Some(sys::LLAMA_POOLING_TYPE_MEAN),
        Pooling::Cls => Some(sys::LLAMA_POOLING_TYPE_CLS),
        Pooling::Last => Some(sys::LLAMA_POOLING_TYPE_LAST),
        Pooling::Rank => None,
    });
    rank.or(chosen).or(model.pooling()).unwrap_or(sys::LLAMA_POOLING_TYPE_MEAN)
}
