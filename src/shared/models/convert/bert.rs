//! BERT, as an embedder of sentence-transformers or as a cross-encoder.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::architecture::check_settings;
use super::quant::Quant;
use super::recipe::{Expected, Recipe, check_layers};
use super::wordpiece;
use crate::shared::files;
use crate::shared::models::gguf::Value;
use crate::shared::models::select::{MODULES, POOLING};

#[derive(Deserialize)]
struct Sizes {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    max_position_embeddings: u32,
    type_vocab_size: u32,
    layer_norm_eps: f32,
}

/// The values are llama.cpp's.
#[derive(Clone, Copy, PartialEq)]
enum Pooling {
    Mean = 1,
    First = 2,
    Last = 3,
    Rank = 4,
}

pub fn recipe(folder: &Path, config: &Json) -> Result<Recipe> {
    let usual =
        json!({"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": false});
    check_settings(config, usual)?;
    let sizes = Sizes::deserialize(config).context("in config.json")?;
    let pooling = pooling(folder, config)?;
    let layers = sizes.num_hidden_layers as usize;
    check_layers(layers)?;
    let settings = [
        ("general.architecture", Value::Text("bert".into())),
        ("general.file_type", Value::U32(Quant::F16 as u32)),
        ("bert.context_length", Value::U32(sizes.max_position_embeddings)),
        ("bert.block_count", Value::U32(sizes.num_hidden_layers)),
        ("bert.embedding_length", Value::U32(sizes.hidden_size)),
        ("bert.feed_forward_length", Value::U32(sizes.intermediate_size)),
        ("bert.attention.head_count", Value::U32(sizes.num_attention_heads)),
        ("bert.attention.layer_norm_epsilon", Value::F32(sizes.layer_norm_eps)),
        ("bert.attention.causal", Value::Bool(false)),
        ("bert.pooling_type", Value::U32(pooling as u32)),
        ("tokenizer.ggml.token_type_count", Value::U32(sizes.type_vocab_size)),
    ];
    let mut metadata = Vec::from(settings.map(|(key, value)| (key.into(), value)));
    metadata.extend(wordpiece::metadata(folder, sizes.vocab_size as usize)?);
    let tensors = tensors(&sizes, pooling);
    let ranks = pooling == Pooling::Rank;
    Ok(Recipe {
        metadata,
        layers,
        tensors,
        computed: Vec::new(),
        rename: if ranks { used } else { without_heads },
    })
}

fn tensors(sizes: &Sizes, pooling: Pooling) -> Vec<Expected> {
    let width = sizes.hidden_size as usize;
    let wide = sizes.intermediate_size as usize;
    let tables = [
        ("word", "token_embd", sizes.vocab_size),
        ("token_type", "token_types", sizes.type_vocab_size),
        ("position", "position_embd", sizes.max_position_embeddings),
    ];
    let table = |(from, to, rows)| {
        Expected::weight(&format!("embeddings.{from}_embeddings"), to, &[rows as usize, width])
    };
    let mut tensors = Vec::from(tables.map(table));
    tensors.extend(Expected::biased("embeddings.LayerNorm", "token_embd_norm", &[width]));
    let parts: [(_, _, &[usize]); 8] = [
        ("attention.self.query", "attn_q", &[width, width]),
        ("attention.self.key", "attn_k", &[width, width]),
        ("attention.self.value", "attn_v", &[width, width]),
        ("attention.output.dense", "attn_output", &[width, width]),
        ("attention.output.LayerNorm", "attn_output_norm", &[width]),
        ("intermediate.dense", "ffn_up", &[wide, width]),
        ("output.dense", "ffn_down", &[width, wide]),
        ("output.LayerNorm", "layer_output_norm", &[width]),
    ];
    tensors.extend(Expected::layers(
        sizes.num_hidden_layers as usize,
        ("encoder.layer.", "blk."),
        &parts,
    ));
    if pooling == Pooling::Rank {
        tensors.extend(Expected::biased("pooler.dense", "cls", &[width, width]));
        tensors.extend(Expected::biased("classifier", "cls.output", &[1, width]));
    }
    tensors
}

/// Without files of its own, sentence-transformers takes the mean.
fn pooling(folder: &Path, config: &Json) -> Result<Pooling> {
    if config["architectures"][0] == "BertForSequenceClassification" {
        let labels = config["id2label"].as_object().map_or(2, |labels| labels.len());
        ensure!(labels == 1, "it sorts texts into {labels} classes, and gives no single score");
        return Ok(Pooling::Rank);
    }
    let read = |name| {
        Some(folder.join(name))
            .filter(|file| file.exists())
            .map(|file| files::read_json::<Json>(&file))
            .transpose()
    };
    for module in read(MODULES)?.iter().filter_map(Json::as_array).flatten() {
        let kind =
            module["type"].as_str().unwrap_or_default().rsplit('.').next().unwrap_or_default();
        ensure!(
            ["Transformer", "Pooling", "Normalize"].contains(&kind),
            "it has a {kind} module after its layers"
        );
    }
    let Some(Json::Object(settings)) = read(POOLING)? else { return Ok(Pooling::Mean) };
    let switched_on = settings
        .iter()
        .filter(|(_, is_on)| **is_on == true)
        .filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    let modes: Vec<_> =
        switched_on.chain(settings.get("pooling_mode").and_then(Json::as_str)).collect();
    Ok(match modes[..] {
        ["mean" | "mean_tokens"] => Pooling::Mean,
        ["cls" | "cls_token"] => Pooling::First,
        ["lasttoken"] => Pooling::Last,
        _ => bail!("it pools by {modes:?}"),
    })
}

fn used(name: &str) -> Option<String> {
    let name =
        name.trim_start_matches("bert.").replace(".gamma", ".weight").replace(".beta", ".bias");
    (!name.ends_with("position_ids")).then_some(name)
}

/// Those that it was pretrained with.
fn without_heads(name: &str) -> Option<String> {
    used(name).filter(|name| !name.starts_with("pooler.") && !name.starts_with("cls."))
}
