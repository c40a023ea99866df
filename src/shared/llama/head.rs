//! A head: a layer or a few that draft from the target's hidden states, in a context of their own.

use std::ptr::NonNull;

use anyhow::{Context as _, Result};
use llama_cpp_sys_2 as sys;

use super::backend::explained;
use super::handle::{Handle, shortlist_from};
use super::{Batch, Model, shim};
use crate::shared::protocol::{Candidate, KvTier, PromptCell, Token};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum HeadKind {
    /// Multi-token prediction, of which Gemma 4's assistant is a kind.
    Mtp,
    Eagle,
    /// It drafts all places in one pass.
    DFlash,
}

pub struct Head {
    pub kind: HeadKind,
    driver: NonNull<shim::lw_head>,
    pub(super) context: Handle,
    pub(super) rows: shim::lw_head_rows,
    /// For each sequence, the length up to which the head has seen the target compute it.
    followed: Vec<usize>,
    /// Following costs a layer's work at every step, so a head that is of no use is put to sleep.
    /// It still follows prompts, whose hidden states would not come again.
    pub is_awake: bool,
}

impl Head {
    pub const LONGEST_DRAFT: usize = 8;

    /// The result must be dropped before `target` and `weights`.
    pub(super) fn new(
        weights: &Model,
        target: &Handle,
        target_params: sys::llama_context_params,
        max_sequences: usize,
    ) -> Result<Self> {
        let kind = weights.head_kind().unwrap_or(HeadKind::Mtp);
        let context = Handle::new(weights, params(kind, target_params, target), KvTier::Fast)
            .context("cannot start the head")?;
        // SAFETY: both contexts outlive the driver.
        let start = || unsafe {
            shim::lw_head_new(
                target.as_ptr(),
                context.as_ptr(),
                max_sequences as i32,
                Self::LONGEST_DRAFT as i32,
            )
        };
        let driver = explained(|| NonNull::new(start())).context("cannot draft with this head")?;
        // SAFETY: the driver was just made.
        let rows = unsafe { shim::lw_head_own_rows(driver.as_ptr()) };
        Ok(Self { kind, driver, context, rows, followed: vec![0; max_sequences], is_awake: true })
    }

    /// For once its context has shortlists.
    pub(super) fn add_vocabulary(&mut self) {
        // SAFETY: the driver is alive.
        unsafe { shim::lw_head_add_vocabulary(self.driver.as_ptr()) }
    }

    pub(super) fn resize(
        &mut self,
        target_params: sys::llama_context_params,
        target: &Handle,
    ) -> Result<()> {
        self.context.resize(&params(self.kind, target_params, target), u64::MAX)?;
        // SAFETY: the driver is alive.
        unsafe { shim::lw_head_refit(self.driver.as_ptr()) };
        Ok(())
    }

    /// For a head in a file of its own, so that it loads no rows that another head has saved.
    pub fn set_identity(&mut self, identity: u64) {
        self.rows.identity = identity;
    }

    /// What it adds to each of the target's saved rows.
    pub fn row_bytes(&self) -> u64 {
        self.rows.row_bytes as u64
    }

    pub fn has_followed(&self, sequence: usize, length: usize) -> bool {
        self.followed[sequence] == length
    }

    /// The size of its draft vocabulary, which it has only on a card.
    pub fn vocabulary_rows(&self) -> Option<usize> {
        // SAFETY: the driver is alive.
        let rows = unsafe { shim::lw_head_vocabulary_rows(self.driver.as_ptr()) };
        (rows > 0).then_some(rows)
    }

    pub fn put_in_vocabulary(&mut self, row: usize, token: Token) {
        assert!(Some(row) < self.vocabulary_rows() && (token as usize) < self.context.vocab_size);
        // SAFETY: the driver is alive, and both matrices have such a row.
        unsafe { shim::lw_head_put(self.driver.as_ptr(), row, token) }
    }

    /// Whether a draft for so many sequences can be made from the draft vocabulary.
    pub fn can_narrow(&self, sequences: usize) -> bool {
        // SAFETY: the driver is alive.
        unsafe { shim::lw_head_can_narrow(self.driver.as_ptr(), sequences) }
    }

    /// `latest` holds one token for each sequence. Returns up to `length` more for each, which `pick`
    /// takes from the likeliest, given the sequence's place in `latest` and the token's position. A
    /// narrow draft's candidates are rows of the draft vocabulary.
    pub fn draft(
        &mut self,
        latest: &Batch,
        length: usize,
        is_narrow: bool,
        pick: impl Fn(usize, usize, Vec<Candidate>) -> Token,
    ) -> Vec<Vec<Token>> {
        let Batch { tokens, positions, sequences, .. } = latest;
        assert!(sequences.iter().all(|&sequence| (sequence as usize) < self.followed.len()));
        assert!(!is_narrow || self.can_narrow(tokens.len()));
        // SAFETY: the driver is alive.
        let longest = unsafe { shim::lw_head_longest(self.driver.as_ptr(), tokens.len().max(1)) };
        let length = length.min(longest);
        let mut tokens = PromptCell::text_of(tokens);
        let mut rows = vec![0; tokens.len()];
        let mut drafts = vec![Vec::new(); tokens.len()];
        for pass in 0..length {
            // SAFETY: the four arrays are equally long, and `rows` is as the pass before left it.
            let has_logits = unsafe {
                shim::lw_head_pass(
                    self.driver.as_ptr(),
                    tokens.as_ptr(),
                    positions.as_ptr(),
                    sequences.as_ptr(),
                    tokens.len(),
                    pass as i32,
                    length as i32,
                    is_narrow,
                    rows.as_mut_ptr(),
                )
            };
            if !has_logits {
                break;
            }
            for (at, draft) in drafts.iter_mut().enumerate() {
                let candidates = match is_narrow {
                    true => self.narrow_shortlist(rows[at] as usize),
                    false => self.context.logits(rows[at] as usize).likeliest(),
                };
                tokens[at] = pick(at, positions[at] as usize + 1 + pass, candidates);
                draft.push(tokens[at]);
            }
        }
        drafts
    }

    fn narrow_shortlist(&self, row: usize) -> Vec<Candidate> {
        // SAFETY: the latest pass was narrow and had this row, and there is room for a shortlist.
        shortlist_from(|into| unsafe {
            shim::lw_head_shortlist(self.driver.as_ptr(), row, into);
            true
        })
    }

    /// For just after the target has computed `batch`.
    pub(super) fn follow(&mut self, batch: &Batch) {
        let Batch { tokens, positions, sequences, .. } = batch;
        // SAFETY: the three arrays are equally long, and the target has accepted their ids.
        let has_followed = (self.is_awake || batch.has_prompt())
            && unsafe {
                shim::lw_head_follow(
                    self.driver.as_ptr(),
                    tokens.as_ptr().cast(),
                    positions.as_ptr(),
                    sequences.as_ptr(),
                    tokens.len(),
                )
            };
        for (&sequence, &position) in sequences.iter().zip(positions) {
            self.followed[sequence as usize] = if has_followed { position as usize + 1 } else { 0 };
        }
    }

    /// The sequence is now `length` long, having kept `kept` of its tokens in the last batch.
    pub(super) fn keep(&mut self, sequence: usize, length: usize, kept: usize) {
        if self.followed[sequence] > length {
            self.followed[sequence] = length;
            // SAFETY: the driver is alive, and indexing has checked the sequence.
            unsafe {
                shim::lw_head_keep(
                    self.driver.as_ptr(),
                    sequence as i32,
                    length as i32,
                    kept as i32,
                )
            }
        }
    }

    /// Drops what it has of the sequence's tokens from `length` on.
    pub(super) fn truncate(&mut self, sequence: usize, length: usize) {
        if length == 0 || self.followed[sequence] != length {
            self.followed[sequence] = 0;
            // SAFETY: the driver is alive, and indexing has checked the sequence.
            unsafe { shim::lw_head_truncate(self.driver.as_ptr(), sequence as i32, length as i32) }
        }
    }

    /// The target has checked both sequences.
    pub(super) fn share_rows(&mut self, from: usize, to: usize, count: usize) {
        let end = count as i32 - self.rows.lag;
        if !self.rows.context.is_null() && end > 0 {
            // SAFETY: the context is our own, and has rows.
            unsafe { shim::lw_rows_share(self.rows.context, from as i32, to as i32, end) }
        }
    }
}

/// A head's context follows its target's.
fn params(
    kind: HeadKind,
    of_target: sys::llama_context_params,
    target: &Handle,
) -> sys::llama_context_params {
    let params = sys::llama_context_params { ctx_other: target.as_ptr(), ..of_target };
    match kind {
        HeadKind::Mtp => sys::llama_context_params {
            ctx_type: sys::LLAMA_CONTEXT_TYPE_MTP,
            n_outputs_max: params.n_seq_max,
            ..params
        },
        // Their graphs make a row of logits for every token of a pass.
        HeadKind::Eagle | HeadKind::DFlash => sys::llama_context_params {
            n_ubatch: params.n_ubatch.min(params.n_outputs_max).min(params.n_batch),
            ..params
        },
    }
}

impl Model {
    /// For a file that can be nothing but a head.
    pub fn head_kind(&self) -> Option<HeadKind> {
        match &self.architecture()[..] {
            "gemma4-assistant" => Some(HeadKind::Mtp),
            "eagle3" => Some(HeadKind::Eagle),
            "dflash" => Some(HeadKind::DFlash),
            _ => None,
        }
    }

    pub fn is_head_for(&self, target: &Self) -> bool {
        // SAFETY: both models are alive.
        let reads_it = unsafe {
            match self.head_kind() {
                None | Some(HeadKind::Mtp) => {
                    sys::llama_model_n_layer_nextn(self.as_ptr()) > 0
                        && self.embedding_width() == target.embedding_width()
                }
                Some(_) => shim::lw_head_reads_layers_of(self.as_ptr(), target.as_ptr()),
            }
        };
        reads_it && self.vocab().size() == target.vocab().size()
    }

    /// Whether it is a DFlash of one of the later kinds, with which longwick cannot draft.
    pub fn is_later_dflash(&self) -> bool {
        // SAFETY: the model is alive.
        self.head_kind() == Some(HeadKind::DFlash)
            && !unsafe { shim::lw_is_plain_dflash(self.as_ptr()) }
    }
}

impl Drop for Head {
    fn drop(&mut self) {
        // SAFETY: the driver is freed once, before its context.
        unsafe { shim::lw_head_free(self.driver.as_ptr()) }
    }
}
