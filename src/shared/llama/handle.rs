//! A `llama_context` as llama.cpp has it, and the batch that it computes.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::abort;
use std::ptr::{NonNull, null_mut};

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use super::backend::explained;
use super::{Model, Reading, shim, threads};
use crate::shared::protocol::{Candidate, KvTier, Logits, PromptCell};

const _: () = assert!(shim::LW_SHORTLIST_LENGTH as usize == Logits::SHORTLIST);

/// What `write` fills in. It is empty if that returns false.
pub(super) fn shortlist_from(
    write: impl FnOnce(*mut shim::lw_candidate) -> bool,
) -> Vec<Candidate> {
    let mut picked = [shim::lw_candidate { token: 0, logit: 0.0 }; Logits::SHORTLIST];
    if !write(picked.as_mut_ptr()) {
        return Vec::new();
    }
    picked.map(|shim::lw_candidate { token, logit }| Candidate { token, logit }).into()
}

/// Owns a `llama_context`.
pub(super) struct Handle {
    pointer: NonNull<sys::llama_context>,
    pub vocab_size: usize,
    /// On several GPUs. llama.cpp gives that up for good when it is once refused memory.
    pub can_overlap_passes: bool,
}

impl Handle {
    /// The result must be dropped before `model`.
    pub fn new(model: &Model, params: sys::llama_context_params, tier: KvTier) -> Result<Self> {
        // SAFETY: the model is alive. Plans are made before any other thread uses ggml.
        let make = || unsafe {
            NonNull::new(match model.reading() {
                Reading::Whole => sys::llama_init_from_model(model.as_ptr(), params),
                Reading::DryRun => shim::lw_dry_context(model.as_ptr(), &params),
            })
        };
        let pointer = explained(make)?;
        // SAFETY: the handle is alive, and a `Handle` cannot leave the thread that it belongs to.
        unsafe {
            shim::lw_adopt(pointer.as_ptr(), tier == KvTier::Base);
            shim::lw_use_threads(pointer.as_ptr(), threads::up_to(params.n_threads));
        }
        // SAFETY: the handle is alive.
        let can_overlap_passes = unsafe { shim::lw_overlaps_passes(pointer.as_ptr()) };
        Ok(Self { pointer, vocab_size: model.vocab().size(), can_overlap_passes })
    }

    /// Frees it before `make` runs, since the devices may not have room for both. If that fails,
    /// there is no context to go on with, and the process ends.
    pub fn replace_with(&mut self, make: impl FnOnce() -> Result<Self>) {
        // SAFETY: it is written again before anything else can see it, even after a panic.
        unsafe { std::ptr::drop_in_place(self) };
        let made = catch_unwind(AssertUnwindSafe(make)).unwrap_or_else(|_| abort());
        let made = made.unwrap_or_else(|error| {
            tracing::error!("cannot allocate the context again: {error:#}");
            abort()
        });
        // SAFETY: what was there has been dropped.
        unsafe { std::ptr::write(self, made) };
    }

    /// The most that its buffer for logits grows to.
    pub fn logits_bytes(&self) -> u64 {
        // SAFETY: the handle is alive.
        let rows = unsafe { shim::lw_max_outputs(self.as_ptr()) } as usize;
        (rows * self.vocab_size * size_of::<f32>()) as u64
    }

    /// Computes the batch, and waits until the devices have finished.
    pub fn decode(&mut self, batch: &mut Batch) -> Result<()> {
        let launched = self.launch(batch);
        self.wait();
        launched
    }

    pub fn wait(&mut self) {
        // SAFETY: the handle is alive.
        unsafe { sys::llama_synchronize(self.as_ptr()) }
    }

    /// The batch must be within the context's limit. llama.cpp has copied it when this returns.
    pub fn launch(&mut self, batch: &mut Batch) -> Result<()> {
        let mut owner_counts = vec![1; batch.tokens.len()];
        let mut owners: Vec<_> = batch.sequences.iter_mut().map(std::ptr::from_mut).collect();
        let has_rows = !batch.rows.is_empty();
        // For rows, llama.cpp reads as many sections of positions as the model has.
        let mut positions = batch.positions.repeat(if has_rows { 4 } else { 1 });
        let view = sys::llama_batch {
            n_tokens: batch.tokens.len() as i32,
            token: if has_rows { null_mut() } else { batch.tokens.as_mut_ptr().cast() },
            embd: if has_rows { batch.rows.as_mut_ptr() } else { null_mut() },
            pos: positions.as_mut_ptr(),
            n_seq_id: owner_counts.as_mut_ptr(),
            seq_id: owners.as_mut_ptr(),
            logits: batch.wants_logits.as_mut_ptr(),
        };
        // SAFETY: every array in the view has `n_tokens` items or rows and outlives the call.
        let decode = || unsafe {
            match &batch.angles[..] {
                [] => shim::lw_launch(
                    self.as_ptr(),
                    &view,
                    batch.sequences.as_ptr(),
                    batch.shortlists,
                ),
                angles => shim::lw_launch_turned(
                    self.as_ptr(),
                    &view,
                    batch.sequences.as_ptr(),
                    batch.shortlists,
                    angles.as_ptr(),
                ),
            }
        };
        explained(|| (decode() == 0).then_some(()))
    }

    /// After the token at `index` in the last batch, which must have been waited for.
    pub fn logits(&self, index: usize) -> Logits<'_> {
        let handle = self.as_ptr();
        let fetch = move || {
            // SAFETY: the handle is alive. It writes a row only before it first hands that out.
            let row = unsafe { shim::lw_logits(handle, index as i32) };
            assert!(!row.is_null(), "token {index} did not ask for logits");
            // SAFETY: a row has a value for each token, and lasts until a call that needs `&mut`.
            unsafe { std::slice::from_raw_parts(row, self.vocab_size) }
        };
        // SAFETY: the handle is alive, and there is room for a whole shortlist.
        let shortlist =
            shortlist_from(|into| unsafe { shim::lw_shortlist(handle, index as i32, into) });
        if shortlist.is_empty() { fetch().into() } else { Logits::new(shortlist, fetch) }
    }

    pub fn as_ptr(&self) -> *mut sys::llama_context {
        self.pointer.as_ptr()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { shim::lw_free(self.as_ptr()) }
    }
}

/// The tokens of one step, from any number of sequences.
#[derive(Default)]
pub struct Batch {
    pub(super) tokens: Vec<PromptCell>,
    /// If there are any, one for each token, which the model reads in place of its own embedding.
    pub(super) rows: Vec<f32>,
    /// If there are any, the positions that M-RoPE turns them by, in four sections.
    pub(super) angles: Vec<i32>,
    pub(super) positions: Vec<i32>,
    pub(super) sequences: Vec<i32>,
    wants_logits: Vec<i8>,
    /// A card is to pick the likeliest tokens, and to keep the rest of the logits until they are
    /// asked for.
    pub shortlists: bool,
    /// Each of its sequences will be told how many of its tokens to `keep`.
    pub has_drafts: bool,
}

impl Batch {
    /// Every token of a reply needs its logits.
    pub(super) fn has_prompt(&self) -> bool {
        self.wants_logits.contains(&0)
    }

    /// Adds tokens that continue `sequence` at position `start`, asking for the logits after the
    /// last `outputs` of them. Returns the indexes of those logits.
    pub fn add(
        &mut self,
        sequence: usize,
        start: usize,
        tokens: &[PromptCell],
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
