//! What a file's header says of its model. Reading it touches no weights and no device.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use super::gguf::{Gguf, Listed};
use super::{Precision, whisper_cpp};

pub const EVO2: &str = "evo2";
pub const WHISPER: &str = "whisper";
/// By `general.file_type`: the mixtures, which no one tensor's type names.
const MIXTURES: [(u32, &str); 12] = [
    (11, "Q3_K_S"),
    (12, "Q3_K_M"),
    (13, "Q3_K_L"),
    (14, "Q4_K_S"),
    (15, "Q4_K_M"),
    (16, "Q5_K_S"),
    (17, "Q5_K_M"),
    (21, "Q2_K_S"),
    (22, "IQ3_XS"),
    (27, "IQ3_M"),
    (28, "IQ2_S"),
    (29, "IQ2_M"),
];
const INFILL_PREFIXES: [&str; 5] =
    ["<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<PRE>"];

#[derive(Debug, Default)]
pub struct Header {
    pub architecture: String,
    pub parameters: u64,
    pub quantization: String,
    pub trained_context_tokens: usize,
    pub embedding_width: usize,
    pub chat_template: String,
    pub generates: bool,
    pub embeds: bool,
    pub ranks: bool,
    pub infills: bool,
    /// Ollama publishes some families in layouts of its own, which llama.cpp does not read.
    pub has_ollamas_layout: bool,
}

impl Header {
    /// `parts` is a file, or the parts of a split one in order.
    pub fn read(parts: &[PathBuf]) -> Result<Self> {
        const RANK_POOLING: u32 = 4;
        let first = parts.first().context("a model has a file")?;
        if let Some(file) = whisper_cpp::read(first)? {
            return Ok(Self {
                architecture: WHISPER.into(),
                trained_context_tokens: file.context,
                embedding_width: file.width,
                ..Self::of_tensors(&file.tensors)
            });
        }
        let files = parts.iter().map(|part| Gguf::open(part)).collect::<Result<Vec<_>>>()?;
        let first = &files[0];
        let tensors = Vec::from_iter(files.iter().flat_map(Gguf::tensors));
        let architecture = first.text("general.architecture").unwrap_or_default();
        let setting = |key: &str| first.number(&format!("{architecture}.{key}"));
        let mixture =
            MIXTURES.iter().find(|(id, _)| Some(*id) == first.number("general.file_type"));
        let Self { parameters, quantization, .. } = Self::of_tensors(&tensors);
        let pooling = setting("pooling_type").unwrap_or(0);
        let has_decoder = setting("attention.causal") != Some(0) && pooling == 0;
        let has_classifier = tensors.iter().any(|tensor| tensor.name.starts_with("cls."));
        let ranks = !has_decoder && (pooling == RANK_POOLING || (pooling == 0 && has_classifier));
        Ok(Self {
            parameters,
            ranks,
            has_ollamas_layout: has_ollamas_layout(first, &architecture, &tensors),
            quantization: mixture.map_or(quantization, |(_, name)| (*name).into()),
            trained_context_tokens: setting("context_length").unwrap_or(0) as usize,
            embedding_width: setting("embedding_length").unwrap_or(0) as usize,
            chat_template: first.text("tokenizer.chat_template").unwrap_or_default(),
            generates: has_decoder && architecture != WHISPER,
            embeds: !has_decoder && pooling != RANK_POOLING,
            infills: first.number("tokenizer.ggml.fim_pre_token_id").is_some()
                || first
                    .texts("tokenizer.ggml.tokens")
                    .any(|token| INFILL_PREFIXES.contains(&&*token)),
            architecture,
        })
    }

    pub fn transcribes(&self) -> bool {
        self.architecture == WHISPER
    }

    fn of_tensors(tensors: &[Listed]) -> Self {
        let mut weights = std::collections::BTreeMap::<u32, u64>::new();
        for Listed { kind, shape, .. } in tensors {
            *weights.entry(*kind).or_default() += shape.iter().product::<usize>() as u64;
        }
        let commonest = weights.iter().max_by_key(|(_, count)| **count);
        let commonest = commonest.and_then(|(&kind, _)| Precision::with_id(kind));
        Self {
            parameters: weights.values().sum(),
            quantization: commonest.map(Precision::name).unwrap_or_default(),
            ..Self::default()
        }
    }
}

fn has_ollamas_layout(file: &Gguf, architecture: &str, tensors: &[Listed]) -> bool {
    const OWN_NAMES: [&str; 8] = [
        "deepseekocr",
        "glm4moelite",
        "glmocr",
        "gptoss",
        "mllama",
        "nemotron_h_omni",
        "olmo3",
        "qwen25vl",
    ];
    // llama.cpp keeps what sees and hears in a projector's file, and a head among the layers.
    const OTHER_PARTS: [&str; 5] = ["a.", "mm.", "model.", "mtp.", "v."];
    let is_foreign = |tensor: &Listed| OTHER_PARTS.iter().any(|part| tensor.name.starts_with(part));
    OWN_NAMES.contains(&architecture)
        || tensors.iter().any(is_foreign)
        || file.number(&format!("{architecture}.vision.block_count")).is_some()
        || (architecture == "gemma3"
            && file.fraction("gemma3.attention.layer_norm_rms_epsilon").is_none())
}

pub fn has_whole_header(path: &Path) -> bool {
    Gguf::open(path).is_ok()
}
