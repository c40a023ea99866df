//! A context: KV memory and compute buffers of one shape, and the decode step.

use std::sync::Arc;

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::handle::{Batch, Handle};
use super::{Head, Layout, Model, shim};
use crate::shared::protocol::{
    Compute, FlashAttention, KvType, Logits, Payload, PromptCell, RopeScaling, Token,
};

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

/// Packing is not tried again at once for sequences for which it has found nothing to move.
#[derive(Default)]
pub(super) struct PackingBackoff {
    pub sequences: Vec<i32>,
    pub tokens_left: usize,
}

pub struct Context {
    // Fields are dropped in this order, and each points into those after it.
    pub(super) head: Option<Head>,
    pub(super) handle: Handle,
    pub(super) model: Arc<Model>,
    pub(super) layout: Layout,
    pub(super) compute: Compute,
    pub(super) packing_backoff: PackingBackoff,
    pub(super) is_in_ram: bool,
    /// From `launch` until `finish`.
    pub(super) launched: Option<Batch>,
    /// Rows that a card may still be reading.
    pub(super) uploading: Option<Payload>,
}

impl Context {
    pub fn new(model: &Arc<Model>, compute: &Compute, shape: Shape) -> Result<Self> {
        Self::with_room_for(model, compute, shape, shape.sequences)
    }

    pub(super) fn with_room_for(
        model: &Arc<Model>,
        compute: &Compute,
        shape: Shape,
        max_sequences: usize,
    ) -> Result<Self> {
        let params = params(model, compute, shape);
        let handle = Handle::new(model, params, model.kv_tier(compute.kv_tier))?;
        // SAFETY: the handle was just made.
        let layout =
            Layout::from_shim(unsafe { shim::lw_memory_layout(handle.as_ptr()) }, model.window());
        // A tape cannot replay Evo2's filters.
        let may_have_tape = layout != Layout::Opaque && !model.is_evo2();
        if compute.takes_drafts && may_have_tape && model.has_recurrent_state() {
            // SAFETY: the handle is alive, and its memory has recurrent state.
            unsafe { shim::lw_add_tape(handle.as_ptr()) };
        }
        let head = model.head().map(|weights| Head::new(weights, &handle, params, max_sequences));
        Ok(Self {
            head: head.transpose()?,
            handle,
            model: Arc::clone(model),
            layout,
            compute: compute.clone(),
            packing_backoff: PackingBackoff::default(),
            is_in_ram: false,
            launched: None,
            uploading: None,
        })
    }

    /// For one that an engine will drive. On a card it then picks shortlists, and holds a reserve.
    pub fn for_serving(mut self) -> Self {
        self.prepare_to_serve();
        self
    }

    pub fn with_shortlists(mut self) -> Self {
        self.add_shortlists();
        self
    }

    pub(super) fn prepare_to_serve(&mut self) {
        // SAFETY: the handle is alive.
        unsafe { shim::lw_prepare_to_serve(self.handle.as_ptr()) };
        self.add_shortlists();
    }

    fn add_shortlists(&mut self) {
        for handle in [&self.handle].into_iter().chain(self.head.as_ref().map(|head| &head.context))
        {
            // SAFETY: the handle is alive.
            unsafe { shim::lw_add_shortlist(handle.as_ptr()) };
        }
        self.head.iter_mut().for_each(Head::add_vocabulary);
    }

    /// The size of the model's heads, if a GPU's flash attention lacks it, and so leaves attention
    /// to the CPU.
    pub fn unsupported_head(&self) -> Option<usize> {
        // SAFETY: the handle is alive.
        let size = unsafe { shim::lw_unsupported_head(self.handle.as_ptr()) };
        (size > 0).then_some(size as usize)
    }

    pub fn head(&self) -> Option<&Head> {
        self.head.as_ref()
    }

    pub fn head_mut(&mut self) -> Option<&mut Head> {
        self.head.as_mut()
    }

    /// Whether its weights or its KV are.
    pub fn is_quantised(&self) -> bool {
        self.model.is_quantised() || self.compute.kv_type != KvType::F16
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
        let handle = self.handle.as_ptr();
        // SAFETY: the handle is alive.
        let (cells, sequences) =
            unsafe { (sys::llama_n_ctx(handle), sys::llama_n_seq_max(handle)) };
        Shape { cells: cells as usize, sequences: sequences as usize }
    }

    /// So many fit, whichever sequences they are of.
    pub fn max_tokens(&self) -> usize {
        self.shape().cells.min(self.model.max_positions())
    }

    /// The most cells that its devices could compute with, however much memory they had.
    pub fn max_cells(&self) -> usize {
        // SAFETY: the handle is alive.
        let cells = unsafe { shim::lw_max_cells(self.handle.as_ptr()) };
        cells / Shape::CELL_STEP * Shape::CELL_STEP
    }

    /// The most tokens that one `decode` takes.
    pub fn batch_limit(&self) -> usize {
        // SAFETY: the handle is alive.
        unsafe { sys::llama_n_batch(self.handle.as_ptr()) as usize }
    }

    /// Computes the batch, and waits until the devices have finished.
    pub fn decode(&mut self, batch: Batch) -> Result<()> {
        self.launch(batch).map(|()| self.finish())
    }

    /// Starts on the batch. A card may still be computing when this returns, so until `finish`
    /// nothing may be done but to save rows that the batch does not compute.
    pub fn launch(&mut self, mut batch: Batch) -> Result<()> {
        assert!(batch.tokens.len() <= self.batch_limit(), "the batch is over its limit");
        self.reserve_compute()?;
        if batch.has_drafts && self.needs_even_drafts() {
            // SAFETY: only a context with a tape has room for drafts.
            unsafe { shim::lw_tape_next_step(self.handle.as_ptr()) };
        }
        // A step that is refused memory leaves the buffers unusable.
        self.handle.launch(&mut batch).inspect_err(|_| self.handle.release_compute())?;
        self.launched = Some(batch);
        Ok(())
    }

    /// Waits for the batch that was launched.
    pub fn finish(&mut self) {
        self.handle.wait();
        self.finish_upload();
        if let (Some(batch), Some(head)) = (self.launched.take(), &mut self.head)
            && batch.rows.is_empty()
        {
            head.follow(&batch);
        }
    }

    /// Whether the latest `launch` left nearly all of its work to be done.
    pub fn launches_at_once(&self) -> bool {
        // SAFETY: the handle is alive.
        unsafe { shim::lw_launches_at_once(self.handle.as_ptr()) }
    }

    /// Runs steps of the usual widths on the empty context, and leaves it empty. That pages the
    /// weights in, and has a GPU load its kernels, which differ for a prompt, a draft and a token.
    pub fn warm_up(&mut self, is_on_gpu: bool) -> Result<()> {
        let widths: &[usize] = if is_on_gpu { &[128, 4, 1] } else { &[1] };
        for &width in widths {
            // Different tokens, so that a mixture uses many of its experts.
            let width = width.min(self.pass_limit()).min(self.max_tokens());
            let tokens = (0..width).map(|at| at * 37 % self.vocab_size());
            let mut batch = Batch::default();
            batch.add(
                0,
                0,
                &tokens.map(|token| PromptCell::from(token as Token)).collect::<Vec<_>>(),
                1,
            );
            batch.shortlists = true;
            self.decode(batch)?;
            self.clear(0);
        }
        Ok(())
    }

    /// The logits after the token at `index` in the last batch, which must have asked for them.
    pub fn logits(&self, index: usize) -> Logits<'_> {
        assert!(self.launched.is_none(), "the step has not been finished");
        self.handle.logits(index)
    }
}

pub(super) fn params(model: &Model, compute: &Compute, shape: Shape) -> sys::llama_context_params {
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
        n_outputs_max: (shape.sequences + model.spare_logit_rows()) as u32,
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
