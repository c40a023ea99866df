//! Whisper, as a GGUF of our own: its tensors have the names that T5's have.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::architecture::check_settings;
use super::config::generation;
use super::recipe::{self, Expected, LayerPart, Recipe, check_layers};
use super::tokenizer;
use crate::shared::llama::WHISPER;
use crate::shared::models::gguf::Value;

#[derive(Deserialize)]
struct Sizes {
    vocab_size: u32,
    d_model: u32,
    num_mel_bins: u32,
    encoder_ffn_dim: u32,
    encoder_attention_heads: u32,
    encoder_layers: u32,
    decoder_layers: u32,
    max_source_positions: u32,
    max_target_positions: u32,
}

pub fn recipe(folder: &Path, config: &Json) -> Result<Recipe> {
    let usual = json!({"activation_function": "gelu", "scale_embedding": false, "tie_word_embeddings": true,
        "decoder_ffn_dim": config["encoder_ffn_dim"], "decoder_attention_heads": config["encoder_attention_heads"]});
    check_settings(config, usual)?;
    let sizes = Sizes::deserialize(config).context("in config.json")?;
    let layers = sizes.encoder_layers.max(sizes.decoder_layers) as usize;
    check_layers(layers)?;
    let settings = [
        ("context_length", Value::U32(sizes.max_target_positions)),
        ("embedding_length", Value::U32(sizes.d_model)),
        ("attention.head_count", Value::U32(sizes.encoder_attention_heads)),
    ];
    let mut metadata = recipe::metadata(WHISPER, settings);
    let [texts, _] =
        tokenizer::token_lists(&tokenizer::byte_tokens(folder, sizes.vocab_size as usize)?);
    let generation = generation(folder)?;
    let suppressed = generation.get("suppress_tokens").or(config.get("suppress_tokens"));
    let suppressed = suppressed
        .map(Option::<Vec<i32>>::deserialize)
        .transpose()
        .context("in its suppress_tokens")?;
    let suppressed =
        suppressed.flatten().map(|ids| Value::List(ids.into_iter().map(Value::I32).collect()));
    metadata.extend(tokenizer::prefixed(
        [texts].into_iter().chain(suppressed.map(|ids| ("ggml.suppress_tokens", ids))),
    ));
    ensure!(sizes.max_source_positions <= 1500, "its windows are longer than 30 seconds");
    let rename =
        |name: &str| (name != "proj_out.weight").then(|| name.trim_start_matches("model.").into());
    Ok(Recipe { metadata, layers, tensors: tensors(&sizes), computed: Vec::new(), rename })
}

fn tensors(sizes: &Sizes) -> Vec<Expected> {
    let [width, wide, mels] =
        [sizes.d_model, sizes.encoder_ffn_dim, sizes.num_mel_bins].map(|size| size as usize);
    let vector = &[width][..];
    let square = &[width, width][..];
    let parts: [LayerPart; 13] = [
        ("final_layer_norm", "ffn_norm", vector),
        ("fc1", "ffn_up", &[wide, width]),
        ("fc2", "ffn_down", &[width, wide]),
        ("self_attn_layer_norm", "attn_norm", vector),
        ("self_attn.q_proj", "attn_q", square),
        ("self_attn.k_proj", "attn_k", square),
        ("self_attn.v_proj", "attn_v", square),
        ("self_attn.out_proj", "attn_o", square),
        ("encoder_attn_layer_norm", "cross_attn_norm", vector),
        ("encoder_attn.q_proj", "cross_attn_q", square),
        ("encoder_attn.k_proj", "cross_attn_k", square),
        ("encoder_attn.v_proj", "cross_attn_v", square),
        ("encoder_attn.out_proj", "cross_attn_o", square),
    ];
    let of_encoder: Vec<_> =
        parts.into_iter().filter(|part| !part.1.starts_with("cross")).collect();
    let mut tensors = Expected::layers(
        sizes.encoder_layers as usize,
        ("encoder.layers.", "enc.blk."),
        &of_encoder,
    );
    tensors.extend(Expected::layers(
        sizes.decoder_layers as usize,
        ("decoder.layers.", "dec.blk."),
        &parts,
    ));
    tensors.retain(|tensor| !tensor.to.ends_with("attn_k.bias"));
    let others: [LayerPart; 4] = [
        ("encoder.conv1", "enc.conv_1", &[width, mels, 3]),
        ("encoder.conv2", "enc.conv_2", &[width, width, 3]),
        ("encoder.layer_norm", "enc.output_norm", vector),
        ("decoder.layer_norm", "dec.output_norm", vector),
    ];
    tensors
        .extend(others.into_iter().flat_map(|(from, to, shape)| Expected::biased(from, to, shape)));
    let tables = [
        ("encoder.embed_positions", "enc.position_embd", sizes.max_source_positions),
        ("decoder.embed_positions", "dec.position_embd", sizes.max_target_positions),
        ("decoder.embed_tokens", "token_embd", sizes.vocab_size),
    ];
    tensors
        .extend(tables.map(|(from, to, rows)| Expected::weight(from, to, &[rows as usize, width])));
    tensors
}
