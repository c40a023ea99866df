//! BERT's tokenizer.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use super::recipe::Metadata;
use super::tokenizer::{Added, Kind, prefixed, token_lists, tokens};
use crate::shared::files;
use crate::shared::models::gguf::Value;

#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Json,
    pre_tokenizer: Json,
    post_processor: Json,
    model: Pieces,
}

#[derive(Deserialize)]
struct Pieces {
    vocab: HashMap<String, usize>,
    unk_token: String,
    continuing_subword_prefix: String,
}

pub fn metadata(folder: &Path, size: usize) -> Result<Metadata> {
    let Tokenizer { added_tokens, normalizer, pre_tokenizer, post_processor, model } =
        files::read_json(&folder.join("tokenizer.json"))
            .context("its tokenizer is not WordPiece")?;
    let is_usual = normalizer["type"] == "BertNormalizer"
        && ["clean_text", "handle_chinese_chars"].iter().all(|&step| normalizer[step] == true)
        && pre_tokenizer["type"] == "BertPreTokenizer";
    ensure!(is_usual, "its tokenizer does not split text as BERT's does");
    let id = |text: Option<&str>| {
        let id = text.and_then(|text| model.vocab.get(text));
        id.map(|&id| Value::U32(id as u32))
            .context("its tokenizer lacks a token for a text's start, its end or an unknown word")
    };
    let around = |at: usize, key: &str| {
        post_processor["single"][at]["SpecialToken"]["id"]
            .as_str()
            .or(post_processor[key][0].as_str())
    };

    // llama.cpp marks the pieces that begin a word, and not those that go on with one.
    let mut tokens = tokens(&model.vocab, &added_tokens, size)?;
    for (text, _) in tokens.iter_mut().filter(|(_, kind)| matches!(kind, Kind::Normal)) {
        let rest =
            text.strip_prefix(&model.continuing_subword_prefix).filter(|rest| !rest.is_empty());
        *text = rest.map_or_else(|| format!("\u{2581}{text}"), String::from);
    }
    let is_lowered = normalizer["lowercase"] == true;
    let settings = [
        ("ggml.model", Value::Text("bert".into())),
        ("ggml.bos_token_id", id(around(0, "cls"))?),
        ("ggml.seperator_token_id", id(around(2, "sep"))?),
        ("ggml.unknown_token_id", id(Some(&model.unk_token))?),
        ("ggml.normalizer.lowercase", Value::Bool(is_lowered)),
        (
            "ggml.normalizer.strip_accents",
            Value::Bool(normalizer["strip_accents"].as_bool().unwrap_or(is_lowered)),
        ),
    ];
    Ok(prefixed(settings.into_iter().chain(token_lists(&tokens))))
}
