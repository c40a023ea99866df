//! A context: KV memory and compute buffers of a fixed size, and the decode step.

use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::backend::{count_progress, explained};
use super::{Head, Layout, Model, shim};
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
    // Fields are dropped in this order, and each points into those after it.
    pub(super) head: Option<Head>,
    pub(super) handle: Handle,
    pub(super) model: Arc<Model>,
    pub(super) layout: Layout,
    shape: Shape,
}

/// Owns a `llama_context`.
pub(super) struct Handle {
    pointer: NonNull<sys::llama_context>,
    pub logits_bytes: u64,
}

impl Handle {
    /// The result must be dropped before `model`.
    pub fn new(model: &Model, params: sys::llama_context_params) -> Result<Self> {
        // SAFETY: the model is alive.
        let make = || NonNull::new(unsafe { sys::llama_init_from_model(model.as_ptr(), params) });
        let pointer = explained(make)?;
        // SAFETY: the pool is never freed, and a `Handle` cannot leave the thread that it belongs to.
        unsafe {
            sys::llama_attach_threadpool(
                pointer.as_ptr(),
                shim::lw_threads(params.n_threads),
                null_mut(),
            )
        };
        // SAFETY: the handle is alive, and `count_progress` uses no user data.
        unsafe {
            sys::llama_set_abort_callback(pointer.as_ptr(), Some(count_progress), null_mut())
        };
        let logits = model.vocab().size() * params.n_outputs_max as usize;
        Ok(Self { pointer, logits_bytes: (logits * size_of::<f32>()) as u64 })
    }

    /// The batch must be within the context's limit.
    pub fn decode(&mut self, batch: &mut Batch) -> Result<()> {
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
            let status = sys::llama_decode(self.as_ptr(), view);
            sys::llama_synchronize(self.as_ptr());
            (status == 0).then_some(())
        })
    }

    pub fn as_ptr(&self) -> *mut sys::llama_context {
        self.pointer.as_ptr()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { sys::llama_free(self.as_ptr()) }
    }
}

impl Context {
    /// Rows of logits in a step beyond one for each sequence, for drafts and for scoring a prompt.
    pub const SPARE_LOGIT_ROWS: usize = 64;

    pub fn new(model: &Arc<Model>, compute: &Compute, shape: Shape) -> Result<Self> {
        let params = params(compute, shape);
        let handle = Handle::new(model, params)?;
        // SAFETY: the handle was just made.
        let layout = Layout::from_shim(unsafe { shim::lw_memory_layout(handle.as_ptr()) });
        let head = model.head().map(|weights| Head::new(weights, &handle, params)).transpose()?;
        Ok(Self { head, handle, model: Arc::clone(model), layout, shape })
    }

    pub fn head(&self) -> Option<&Head> {
        self.head.as_ref()
    }

    pub fn head_mut(&mut self) -> Option<&mut Head> {
        self.head.as_mut()
    }

    pub fn vocab_size(&self) -> usize {
        self.model.vocab().size()
    }

    /// The most tokens that the device takes at once.
    pub fn pass_limit(&self) -> usize {
        // SAFETY: the handle is alive.
        unsafe { sys::llama_n_ubatch(self.handle.as_ptr()) as usize }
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
        self.handle.decode(batch)?;
        if let Some(head) = &mut self.head {
            head.follow(batch);
        }
        Ok(())
    }

    /// Runs steps of the usual widths on the empty context, and leaves it empty. That pages the
    /// weights in, and has a GPU load its kernels, which differ for a prompt, a draft and a token.
    pub fn warm_up(&mut self, is_on_gpu: bool) -> Result<()> {
        let widths: &[usize] = if is_on_gpu { &[128, 4, 1] } else { &[1] };
        for &width in widths {
            // Different tokens, so that a mixture uses many of its experts.
            let tokens = (0..width.min(self.pass_limit())).map(|at| at * 37 % self.vocab_size());
            let mut batch = Batch::default();
            batch.add(0, 0, &tokens.map(|token| token as Token).collect::<Vec<_>>(), 1);
            self.decode(&mut batch)?;
            self.clear(0);
        }
        Ok(())
    }

    /// The logits after the token at `index` in the last batch, which must have asked for them.
    pub fn logits(&self, index: usize) -> &[f32] {
        // SAFETY: the handle is alive.
        let row = unsafe { sys::llama_get_logits_ith(self.handle.as_ptr(), index as i32) };
        assert!(!row.is_null(), "token {index} did not ask for logits");
        // SAFETY: a row has a value for each token, and lasts until `decode`, which needs `&mut`.
        unsafe { std::slice::from_raw_parts(row, self.vocab_size()) }
    }
}

pub(super) fn params(compute: &Compute, shape: Shape) -> sys::llama_context_params {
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
        n_outputs_max: (shape.sequences + Context::SPARE_LOGIT_ROWS) as u32,
        n_rs_seq: compute.rollback as u32,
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
        offload_kqv: !compute.keeps_kv_in_ram,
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
    pub(super) tokens: Vec<Token>,
    pub(super) positions: Vec<i32>,
    pub(super) sequences: Vec<i32>,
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
