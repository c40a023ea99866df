//! A context: KV memory and compute buffers of a fixed size, and the decode step.

use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use llama_cpp_sys_2 as sys;

use super::backend::explained;
use super::{Layout, Model, shim};
use crate::protocol::{Compute, FlashAttention, KvType, RopeScaling, Token};

/// How much a context holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// Tokens of KV, shared by all sequences.
    pub cells: usize,
    pub sequences: usize,
}

impl Shape {
    /// llama.cpp allocates cells in multiples of this.
    pub const CELL_STEP: usize = 256;
}

pub struct Context {
    pub(super) handle: NonNull<sys::llama_context>,
    pub(super) layout: Layout,
    shape: Shape,
    threads: *mut sys::ggml_threadpool,
    pub(super) vocab_size: usize,
    pub(super) logit_rows: usize,
    /// The handle points into the model.
    _model: Arc<Model>,
}

impl Context {
    pub fn new(model: &Arc<Model>, compute: &Compute, shape: Shape) -> Result<Self> {
        let params = params(compute, shape);
        // SAFETY: the model is alive, and the result keeps it so.
        let handle = explained(|| {
            NonNull::new(unsafe { sys::llama_init_from_model(model.as_ptr(), params) })
        })?;
        // SAFETY: the handle was just made.
        let layout = Layout::from_shim(unsafe { shim::lw_memory_layout(handle.as_ptr()) });
        let mut context = Self {
            handle,
            layout: layout.unwrap_or(Layout::Opaque),
            shape,
            threads: null_mut(),
            vocab_size: model.vocab().size(),
            logit_rows: params.n_outputs_max as usize,
            _model: Arc::clone(model),
        };
        layout.ok_or_else(|| anyhow!("this model does not generate text token by token"))?;
        // SAFETY: the pool is freed only after the context, in `drop`.
        unsafe {
            context.threads = shim::lw_threads_new(params.n_threads);
            sys::llama_attach_threadpool(handle.as_ptr(), context.threads, null_mut());
        }
        Ok(context)
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The most tokens that one `decode` takes.
    pub fn batch_limit(&self) -> usize {
        // SAFETY: the handle is alive.
        unsafe { sys::llama_n_batch(self.handle.as_ptr()) as usize }
    }

    /// Computes the batch, and waits until the device has finished.
    pub fn decode(&mut self, batch: &mut Batch) -> Result<()> {
        assert!(batch.tokens.len() <= self.batch_limit(), "the batch is over its limit");
        let mut owner_counts = vec![1; batch.tokens.len()];
        let mut owners: Vec<_> = batch.sequences.iter_mut().map(std::ptr::from_mut).collect();
        let view = sys::llama_batch {
            n_tokens: batch.tokens.len() as i32,
            token: batch.tokens.as_mut_ptr(),
            embd: null_mut(),
            pos: batch.positions.as_mut_ptr(),
            n_seq_id: owner_counts.as_mut_ptr(),
            seq_id: owners.as_mut_ptr(),
            logits: batch.wants_logits.as_mut_ptr(),
        };
        // SAFETY: every array in the view has `n_tokens` items and outlives the call.
        explained(|| unsafe {
            let status = sys::llama_decode(self.handle.as_ptr(), view);
            sys::llama_synchronize(self.handle.as_ptr());
            (status == 0).then_some(())
        })
    }

    /// The logits after the token at `index` in the last batch, which must have asked for them.
    pub fn logits(&self, index: usize) -> &[f32] {
        // SAFETY: the handle is alive.
        let row = unsafe { sys::llama_get_logits_ith(self.handle.as_ptr(), index as i32) };
        assert!(!row.is_null(), "token {index} did not ask for logits");
        // SAFETY: a row has a value for each token, and lasts until `decode`, which needs `&mut`.
        unsafe { std::slice::from_raw_parts(row, self.vocab_size) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: both are freed once, the context first since it uses the pool.
        unsafe {
            sys::llama_free(self.handle.as_ptr());
            shim::lw_threads_free(self.threads);
        }
    }
}

fn params(compute: &Compute, shape: Shape) -> sys::llama_context_params {
    let kv_type = match compute.kv_type {
        KvType::F16 => sys::GGML_TYPE_F16,
        KvType::Q8_0 => sys::GGML_TYPE_Q8_0,
        KvType::Q4_0 => sys::GGML_TYPE_Q4_0,
    };
    sys::llama_context_params {
        n_ctx: shape.cells as u32,
        n_seq_max: shape.sequences as u32,
        n_batch: compute.batch_size as u32,
        n_ubatch: compute.ubatch_size as u32,
        // Left at its default, this reserves a row of logits for every token of a batch.
        n_outputs_max: shape.sequences as u32,
        n_threads: compute.threads as i32,
        n_threads_batch: compute.threads as i32,
        type_k: kv_type,
        type_v: kv_type,
        flash_attn_type: match compute.flash_attention {
            FlashAttention::Auto => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
            FlashAttention::On => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
            FlashAttention::Off => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
        },
        rope_scaling_type: match compute.rope_scaling {
            None => sys::LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
            Some(RopeScaling::None) => sys::LLAMA_ROPE_SCALING_TYPE_NONE,
            Some(RopeScaling::Linear) => sys::LLAMA_ROPE_SCALING_TYPE_LINEAR,
            Some(RopeScaling::Yarn) => sys::LLAMA_ROPE_SCALING_TYPE_YARN,
        },
        rope_freq_scale: compute.rope_scale.map_or(0.0, f32::recip),
        kv_unified: true,
        swa_full: false,
        no_perf: true,
        // SAFETY: this only returns a value.
        ..unsafe { sys::llama_context_default_params() }
    }
}

/// The tokens of one step, from any number of sequences.
#[derive(Default)]
pub struct Batch {
    tokens: Vec<Token>,
    positions: Vec<i32>,
    sequences: Vec<i32>,
    wants_logits: Vec<i8>,
}

impl Batch {
    /// Adds tokens that continue `sequence` at position `start`, asking for the logits after the
    /// last `outputs` of them. Returns the indexes of those logits.
    pub fn add(
        &mut self,
        sequence: usize,
        start: usize,
        tokens: &[Token],
        outputs: usize,
    ) -> Range<usize> {
        self.tokens.extend_from_slice(tokens);
        self.positions.extend((start as i32..).take(tokens.len()));
        let end = self.tokens.len();
        self.sequences.resize(end, sequence as i32);
        self.wants_logits.resize(end - outputs, 0);
        self.wants_logits.resize(end, 1);
        end - outputs..end
    }
}
