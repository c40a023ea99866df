//! T5 and Flan-T5, as llama.cpp has them.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::architecture::check_settings;
use super::recipe::{self, Expected, Layout, Recipe, check_layers};
use super::unigram;
use crate::shared::models::gguf::Value;

#[derive(Deserialize)]
struct Sizes {
    vocab_size: u32,
    d_model: u32,
    d_kv: u32,
    d_ff: u32,
    num_heads: u32,
    num_layers: u32,
    num_decoder_layers: Option<u32>,
    relative_attention_num_buckets: u32,
    layer_norm_epsilon: f32,
    n_positions: Option<u32>,
    decoder_start_token_id: Option<u32>,
}

pub fn recipe(folder: &Path, config: &Json) -> Result<Recipe> {
    check_settings(config, json!({"relative_attention_max_distance": 128}))?;
    let is_gated = match config["feed_forward_proj"].as_str() {
        None | Some("relu") => false,
        Some("gated-gelu") => true,
        Some(other) => bail!("its feed_forward_proj is {other}"),
    };
    let sizes = Sizes::deserialize(config).context("in config.json")?;
    let layers = [sizes.num_layers, sizes.num_decoder_layers.unwrap_or(sizes.num_layers)];
    layers.iter().try_for_each(|&layers| check_layers(layers as usize))?;
    let settings = [
        ("context_length", Value::U32(sizes.n_positions.unwrap_or(512))),
        ("block_count", Value::U32(layers[0])),
        ("decoder_block_count", Value::U32(layers[1])),
        ("embedding_length", Value::U32(sizes.d_model)),
        ("feed_forward_length", Value::U32(sizes.d_ff)),
        ("attention.head_count", Value::U32(sizes.num_heads)),
        ("attention.key_length", Value::U32(sizes.d_kv)),
        ("attention.value_length", Value::U32(sizes.d_kv)),
        ("attention.layer_norm_rms_epsilon", Value::F32(sizes.layer_norm_epsilon)),
        ("attention.relative_buckets_count", Value::U32(sizes.relative_attention_num_buckets)),
        ("decoder_start_token_id", Value::U32(sizes.decoder_start_token_id.unwrap_or(0))),
    ];
    let mut metadata = recipe::metadata("t5", settings);
    metadata.extend(unigram::metadata(folder, sizes.vocab_size as usize)?);

    let table = [sizes.vocab_size as usize, sizes.d_model as usize];
    let mut tensors = vec![Expected::weight("shared", "token_embd", &table)];
    // The first T5 scales its last state down, and then reads it with its embeddings. A file shows
    // that by having no output of its own.
    let scales =
        config["scale_decoder_outputs"].as_bool().unwrap_or(config["tie_word_embeddings"] != false);
    if !scales {
        let output = Expected::weight("lm_head", "output", &table);
        tensors.push(Expected { layout: Layout::Tied("shared.weight"), ..output });
    }
    tensors.extend(side(&sizes, ("encoder", "enc"), layers[0], is_gated));
    tensors.extend(side(&sizes, ("decoder", "dec"), layers[1], is_gated));
    let rename =
        if scales { |name: &str| used(name).filter(|name| name != "lm_head.weight") } else { used };
    Ok(Recipe { metadata, layers: layers[0] as usize, tensors, computed: Vec::new(), rename })
}

fn side(sizes: &Sizes, (from, to): (&str, &str), layers: u32, is_gated: bool) -> Vec<Expected> {
    let [width, wide, heads, buckets] =
        [sizes.d_model, sizes.d_ff, sizes.num_heads, sizes.relative_attention_num_buckets]
            .map(|size| size as usize);
    let inner = heads * sizes.d_kv as usize;
    let mut parts = Vec::new();
    let attentions = [("SelfAttention", "attn"), ("EncDecAttention", "cross_attn")];
    let attentions = &attentions[..if to == "dec" { 2 } else { 1 }];
    for (at, (own, gguf)) in attentions.iter().enumerate() {
        parts.push((format!("{at}.layer_norm"), format!("{gguf}_norm"), vec![width]));
        for (part, shape) in [
            ("q", [inner, width]),
            ("k", [inner, width]),
            ("v", [inner, width]),
            ("o", [width, inner]),
        ] {
            parts.push((format!("{at}.{own}.{part}"), format!("{gguf}_{part}"), shape.into()));
        }
    }
    let last = attentions.len();
    parts.push((format!("{last}.layer_norm"), "ffn_norm".into(), vec![width]));
    parts.push((format!("{last}.DenseReluDense.wo"), "ffn_down".into(), vec![width, wide]));
    for (own, gguf) in
        if is_gated { &[("wi_0", "gate"), ("wi_1", "up")][..] } else { &[("wi", "up")] }
    {
        parts.push((
            format!("{last}.DenseReluDense.{own}"),
            format!("ffn_{gguf}"),
            vec![wide, width],
        ));
    }
    let mut tensors = vec![
        Expected::weight(
            &format!("{from}.final_layer_norm"),
            &format!("{to}.output_norm"),
            &[width],
        ),
        Expected::weight(
            &format!("{from}.block.0.layer.0.SelfAttention.relative_attention_bias"),
            &format!("{to}.blk.0.attn_rel_b"),
            &[buckets, heads],
        ),
    ];
    for layer in 0..layers {
        tensors.extend(parts.iter().map(|(own, gguf, shape)| {
            Expected::weight(
                &format!("{from}.block.{layer}.layer.{own}"),
                &format!("{to}.blk.{layer}.{gguf}"),
                shape,
            )
        }));
    }
    tensors
}

/// Each side may have a copy of the embeddings, and the first T5 has a bias that nothing reads.
fn used(name: &str) -> Option<String> {
    match name {
        "encoder.embed_tokens.weight" | "decoder.embed_tokens.weight" => {
            Some("shared.weight".into())
        }
        _ if name.contains("EncDecAttention.relative_attention_bias") => None,
        _ => Some(name.into()),
    }
}
