//! Loaded weights.

use std::path::Path;

use anyhow::{Context as _, Result};
use llama_cpp_2::model::LlamaModel;
use llama_cpp_sys_2 as sys;

use super::attachments::{Adapter, TakenExperts};
use super::dna::{Dna, KMER_LENGTH_KEY};
use super::{EVO2, Placement, Projector, Reading, Vocab, loading, shim};
use crate::shared::protocol::{DeviceUsage, Token};

/// The usual `Model::spare_logit_rows`.
pub const SPARE_LOGIT_ROWS: usize = 64;

pub struct Model {
    // They are dropped before the weights that they point to.
    pub(super) adapters: Vec<Adapter>,
    pub(super) experts: Option<TakenExperts>,
    pub(super) projector: Option<Projector>,
    /// With its compute buffers.
    pub(super) projector_usage: Option<DeviceUsage>,
    weights: LlamaModel,
    reading: Reading,
    has_own_head: bool,
    side_head: Option<Box<Model>>,
    dna: Option<Dna>,
}

impl Model {
    /// Without `with_head`, an MTP head in the file is left unread.
    pub fn open(
        path: &Path,
        placement: &Placement,
        reading: Reading,
        with_head: bool,
    ) -> Result<Self> {
        let weights = loading::load(path, placement, reading, with_head)
            .with_context(|| format!("cannot load {}", path.display()))?;
        let model = Self {
            adapters: Vec::new(),
            experts: None,
            projector: None,
            projector_usage: None,
            weights,
            reading,
            has_own_head: with_head,
            side_head: None,
            dna: None,
        };
        Ok(model.with_dna())
    }

    fn with_dna(self) -> Self {
        if self.is_evo2() {
            return Self { dna: Some(Dna::Bytes), ..self };
        }
        let vocab = self.vocab();
        let texts = || (0..vocab.size() as Token).map(|token| vocab.text(token).into()).collect();
        Self { dna: Dna::of(&self.tokenizer_kind(), self.metadata(KMER_LENGTH_KEY), texts), ..self }
    }

    pub(super) fn as_ptr(&self) -> *mut sys::llama_model {
        const { assert!(size_of::<LlamaModel>() == size_of::<*mut sys::llama_model>()) };
        // SAFETY: in the pinned release `LlamaModel` is a transparent wrapper of this pointer.
        unsafe { std::mem::transmute_copy(&self.weights) }
    }

    pub(super) fn reading(&self) -> Reading {
        self.reading
    }

    pub fn vocab(&self) -> Vocab<'_> {
        Vocab(self.weights.vocab(), self.dna.as_ref())
    }

    /// A scalar from the GGUF's metadata.
    pub fn metadata<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.weights.meta_val_str(key).ok()?.parse().ok()
    }

    pub fn trained_context(&self) -> usize {
        self.weights.n_ctx_train() as usize
    }

    /// By how much its RoPE has been stretched to reach `trained_context`.
    pub fn trained_rope_scale(&self) -> f32 {
        // Some files state YaRN's factor, but the context that they had before it.
        let original = self.setting::<f32>("rope.scaling.original_context_length");
        let scale = original.map(|original| self.trained_context() as f32 / original);
        scale
            .or(self.setting("rope.scaling.factor"))
            .filter(|scale| scale.is_normal())
            .unwrap_or(1.0)
    }

    /// How many layers can be placed, the output included.
    pub fn layers(&self) -> u32 {
        // SAFETY: the model is alive.
        self.weights.n_layer() + unsafe { sys::llama_model_n_layer_nextn(self.as_ptr()) } as u32 + 1
    }

    pub fn architecture(&self) -> String {
        self.metadata("general.architecture").unwrap_or_default()
    }

    pub(super) fn is_evo2(&self) -> bool {
        self.architecture() == EVO2
    }

    /// Rows of logits in a step beyond one for each sequence, for drafts and for scoring a prompt.
    /// Evo2's are short, and it scores whole genes.
    pub fn spare_logit_rows(&self) -> usize {
        if self.is_evo2() { 512 } else { SPARE_LOGIT_ROWS }
    }

    /// A scalar from the metadata of the model's architecture.
    pub(super) fn setting<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.metadata(&format!("{}.{key}", self.architecture()))
    }

    pub fn has_experts(&self) -> bool {
        self.setting::<u32>("expert_count") > Some(1)
    }

    pub(super) fn pooling(&self) -> Option<sys::llama_pooling_type> {
        self.setting("pooling_type").filter(|&pooling| pooling > 0)
    }

    pub(super) fn classifier(&self) -> shim::lw_classifier {
        // SAFETY: the model is alive.
        unsafe { shim::lw_classifier_of(self.as_ptr()) }
    }

    /// Those with RoBERTa's tokenizer may have the rows for them, but were trained without.
    pub(super) fn has_segments(&self) -> bool {
        self.classifier().has_segments && self.tokenizer_kind() == "bert"
    }

    pub fn tokenizer_kind(&self) -> String {
        self.metadata("tokenizer.ggml.model").unwrap_or_default()
    }

    /// Many rerankers' files name no pooling, and show what they are only by their head.
    pub fn ranks(&self) -> bool {
        let shim::lw_classifier { has_pooler, has_output, .. } = self.classifier();
        (has_pooler || has_output)
            && !self.generates()
            && (self.pooling().is_none() || !self.embeds())
    }

    pub fn embeds(&self) -> bool {
        self.pooling() != Some(sys::LLAMA_POOLING_TYPE_RANK)
    }

    /// llama.cpp turns a Qwen3 reranker's logits for yes and no into the chance of a yes.
    pub fn scores_are_chances(&self) -> bool {
        ["qwen3", "qwen3vl"].contains(&self.architecture().as_str())
    }

    /// llama.cpp's own converter drops it from a BERT cross-encoder, whose scores are then wrong.
    pub fn lacks_pooler(&self) -> bool {
        self.ranks() && self.architecture() == "bert" && !self.classifier().has_pooler
    }

    pub(super) fn input_width(&self) -> usize {
        // SAFETY: the model is alive.
        unsafe { sys::llama_model_n_embd_inp(self.as_ptr()) as usize }
    }

    /// False for a model that is made for embedding.
    pub fn generates(&self) -> bool {
        // SAFETY: the model is alive.
        let is_diffusion = unsafe { sys::llama_model_is_diffusion(self.as_ptr()) };
        !is_diffusion && self.pooling().is_none() && self.is_causal()
    }

    /// Whether each token sees only those before it.
    pub fn is_causal(&self) -> bool {
        // SAFETY: the model is alive.
        let is_masked = unsafe { shim::lw_is_causal(self.as_ptr()) };
        is_masked && !self.has_encoder()
    }

    pub fn has_encoder(&self) -> bool {
        // SAFETY: the model is alive.
        unsafe { sys::llama_model_has_encoder(self.as_ptr()) }
    }

    pub fn embedding_width(&self) -> usize {
        // SAFETY: the model is alive.
        unsafe { sys::llama_model_n_embd_out(self.as_ptr()) as usize }
    }

    pub fn parameters(&self) -> u64 {
        self.weights.n_params()
    }

    /// How many heads of queries share one of keys.
    pub fn queries_per_key(&self) -> u32 {
        (self.weights.n_head() / self.weights.n_head_kv().max(1)).max(1)
    }

    /// Gemma 4's keys and values have outliers, which even eight bits spoil.
    pub fn bears_quantised_kv(&self) -> bool {
        !self.architecture().starts_with("gemma4")
    }

    /// With more than one slot, llama.cpp gives up MiniMax M3's sparse attention, which it was trained with.
    pub fn bears_several_slots(&self) -> bool {
        self.architecture() != "minimax-m3"
    }

    pub fn is_quantised(&self) -> bool {
        self.weights.size() < self.parameters() * 3 / 2
    }

    /// Whether each sequence costs memory even while it is empty.
    pub fn has_state_per_sequence(&self) -> bool {
        self.window() > 0 || self.has_recurrent_state()
    }

    pub(super) fn has_recurrent_state(&self) -> bool {
        self.weights.is_recurrent() || self.weights.is_hybrid()
    }

    pub fn shares_vocabulary_with(&self, other: &Self) -> bool {
        // SAFETY: both models are alive.
        unsafe { shim::lw_vocabularies_match(self.as_ptr(), other.as_ptr()) }
    }

    /// Every context of this model then has the head beside it.
    pub fn attach_head(&mut self, head: Self) {
        self.side_head = Some(Box::new(head));
    }

    pub(super) fn has_own_head(&self) -> bool {
        self.has_own_head
    }

    pub(super) fn head(&self) -> Option<&Self> {
        self.side_head.as_deref().or(self.has_own_head.then_some(self))
    }

    /// A LongRoPE model rotates its keys differently in any context with more cells than this.
    pub fn short_rope_cells(&self) -> Option<usize> {
        // SAFETY: the model is alive.
        Some(unsafe { shim::lw_short_rope_cells(self.as_ptr()) } as usize)
            .filter(|&cells| cells > 0)
    }

    /// A model such as GPT-2 has a row of weights for each position, and so none beyond this many.
    pub fn max_positions(&self) -> usize {
        // SAFETY: the model is alive.
        match unsafe { shim::lw_learned_positions(self.as_ptr()) } {
            0 => usize::MAX,
            positions => positions as usize,
        }
    }

    /// The width of the sliding window, or zero.
    pub fn window(&self) -> usize {
        // SAFETY: the model is alive.
        unsafe { sys::llama_model_n_swa(self.as_ptr()) as usize }
    }
}
