//! T5's tokenizer.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use base64::prelude::*;
use serde::Deserialize;
use serde_json::Value as Json;

use super::recipe::Metadata;
use super::tokenizer::{Added, prefixed, steps, token_lists, tokens};
use crate::shared::files;
use crate::shared::models::gguf::Value;

#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Json,
    post_processor: Json,
    model: Unigram,
}

#[derive(Deserialize)]
struct Unigram {
    vocab: Vec<(String, f32)>,
    unk_id: u32,
}

pub fn metadata(folder: &Path, size: usize) -> Result<Metadata> {
    let Tokenizer { mut added_tokens, normalizer, post_processor, model } =
        files::read_json(&folder.join("tokenizer.json"))
            .context("it needs a Unigram's tokenizer.json")?;
    // Its words lose the spaces around them anyway.
    added_tokens.iter_mut().for_each(Added::ignore_spaces);
    let ids = model.vocab.iter().map(|(text, _)| text.clone()).zip(0..).collect();
    let tokens = tokens(&ids, &added_tokens, size)?;
    let end = post_processor["single"][1]["SpecialToken"]["id"].as_str();
    let end = end
        .and_then(|end| ids.get(end))
        .context("its tokenizer does not close a text as T5's does")?;
    let score = |id| Value::F32(model.vocab.get(id).map_or(-1e4, |&(_, score): &(_, f32)| score));
    let mut settings = vec![
        ("ggml.model", Value::Text("t5".into())),
        ("ggml.scores", Value::List((0..size).map(score).collect())),
        ("ggml.eos_token_id", Value::U32(*end as u32)),
        ("ggml.unknown_token_id", Value::U32(model.unk_id)),
        ("ggml.add_bos_token", Value::Bool(false)),
        ("ggml.add_eos_token", Value::Bool(true)),
        ("ggml.add_space_prefix", Value::Bool(true)),
        ("ggml.remove_extra_whitespaces", Value::Bool(true)),
    ];
    for step in steps(&normalizer, "normalizers").iter().filter(|step| !step.is_null()) {
        if let Some(map) = step["precompiled_charsmap"].as_str() {
            let bytes =
                BASE64_STANDARD.decode(map).context("its precompiled_charsmap is damaged")?;
            settings.push((
                "ggml.precompiled_charsmap",
                Value::List(bytes.into_iter().map(Value::U8).collect()),
            ));
        } else {
            let trims = step["type"] == "Strip" || step["pattern"]["Regex"] == " {2,}";
            ensure!(trims, "its tokenizer normalises text with {}", step["type"]);
        }
    }
    Ok(prefixed(settings.into_iter().chain(token_lists(&tokens))))
}
