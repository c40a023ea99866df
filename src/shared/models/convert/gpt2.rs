//! GPT-2, and two of its kin that llama.cpp computes under other names: OPT and CodeGen.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::architecture::check_settings;
use super::recipe::{self, Expected, Layout, Metadata, Recipe, check_layers};
use super::tokenizer::{self, Vocabulary};
use crate::shared::models::gguf::{Tensor, Value};

/// By GPT-2's names and by OPT's.
#[derive(Deserialize)]
struct Sizes {
    vocab_size: u32,
    #[serde(alias = "hidden_size")]
    n_embd: u32,
    #[serde(alias = "ffn_dim")]
    n_inner: Option<u32>,
    #[serde(alias = "num_hidden_layers")]
    n_layer: u32,
    #[serde(alias = "num_attention_heads")]
    n_head: u32,
    #[serde(alias = "max_position_embeddings")]
    n_positions: u32,
    layer_norm_epsilon: Option<f32>,
}

impl Sizes {
    fn read(config: &Json) -> Result<Self> {
        let sizes = Self::deserialize(config).context("in config.json")?;
        check_layers(sizes.n_layer as usize)?;
        ensure!(
            sizes.n_head > 0 && sizes.n_embd.is_multiple_of(sizes.n_head),
            "it has {} heads",
            sizes.n_head
        );
        Ok(sizes)
    }

    /// The vocabulary, the width, that of the feed-forward part, the layers and the positions.
    fn counts(&self) -> [usize; 5] {
        let wide = self.n_inner.unwrap_or(self.n_embd.saturating_mul(4));
        [self.vocab_size, self.n_embd, wide, self.n_layer, self.n_positions]
            .map(|count| count as usize)
    }

    fn metadata(&self, architecture: &str, folder: &Path, config: &Json) -> Result<Metadata> {
        let settings = [
            ("context_length", Value::U32(self.n_positions)),
            ("block_count", Value::U32(self.n_layer)),
            ("embedding_length", Value::U32(self.n_embd)),
            ("feed_forward_length", Value::U32(self.counts()[2] as u32)),
            ("attention.head_count", Value::U32(self.n_head)),
            ("attention.layer_norm_epsilon", Value::F32(self.layer_norm_epsilon.unwrap_or(1e-5))),
        ];
        let id = |key| {
            config[key]
                .as_u64()
                .and_then(|id| id.try_into().ok())
                .filter(|&id| id < self.vocab_size)
        };
        let vocabulary = Vocabulary {
            size: self.vocab_size as usize,
            ends: Vec::from_iter(id("eos_token_id")),
            start: id("bos_token_id"),
        };
        let mut metadata = recipe::metadata(architecture, settings);
        metadata.extend(tokenizer::metadata(folder, &vocabulary)?);
        Ok(metadata)
    }
}

pub fn gpt2(folder: &Path, config: &Json) -> Result<Recipe> {
    let usual = json!({"activation_function": "gelu_new", "scale_attn_weights": true,
        "scale_attn_by_inverse_layer_idx": false, "add_cross_attention": false, "tie_word_embeddings": true});
    check_settings(config, usual)?;
    let sizes = Sizes::read(config)?;
    let [vocab, width, wide, layers, positions] = sizes.counts();
    let mut tensors = Expected::layers(
        layers,
        ("h.", "blk."),
        &[
            ("ln_1", "attn_norm", &[width]),
            ("attn.c_attn", "attn_qkv", &[3 * width, width]),
            ("attn.c_proj", "attn_output", &[width, width]),
            ("ln_2", "ffn_norm", &[width]),
            ("mlp.c_fc", "ffn_up", &[wide, width]),
            ("mlp.c_proj", "ffn_down", &[width, wide]),
        ],
    );
    let matrices = tensors.iter_mut().filter(|tensor| tensor.shape.len() == 2);
    matrices.for_each(|matrix| matrix.layout = Layout::Transposed);
    // It is the output too, where a few of GPT-2's activations are in the hundreds.
    tensors.push(Expected {
        is_exact: true,
        ..Expected::weight("wte", "token_embd", &[vocab, width])
    });
    tensors.push(Expected::weight("wpe", "position_embd", &[positions, width]));
    tensors.extend(Expected::biased("ln_f", "output_norm", &[width]));
    let metadata = sizes.metadata("gpt2", folder, config)?;
    Ok(Recipe { metadata, layers, tensors, computed: Vec::new(), rename: without_output })
}

/// It is GPT-2 with a ReLU, which llama.cpp's graph has no place for. A GELU of a large multiple,
/// divided again, differs from one by 0.003 at most.
pub fn opt(folder: &Path, config: &Json) -> Result<Recipe> {
    const SHARPNESS: f32 = 64.0;
    /// Its table of positions begins with rows that no token uses.
    const UNUSED_POSITIONS: usize = 2;
    let usual = json!({"activation_function": "relu", "do_layer_norm_before": true, "enable_bias": true,
        "layer_norm_elementwise_affine": true, "_remove_final_layer_norm": false,
        "word_embed_proj_dim": config["hidden_size"], "tie_word_embeddings": true});
    check_settings(config, usual)?;
    let sizes = Sizes::read(config)?;
    let [vocab, width, wide, layers, positions] = sizes.counts();
    let mut tensors = Expected::layers(
        layers,
        ("layers.", "blk."),
        &[
            ("self_attn_layer_norm", "attn_norm", &[width]),
            ("self_attn.q_proj", "attn_qkv", &[3 * width, width]),
            ("self_attn.out_proj", "attn_output", &[width, width]),
            ("final_layer_norm", "ffn_norm", &[width]),
            ("fc1", "ffn_up", &[wide, width]),
            ("fc2", "ffn_down", &[width, wide]),
        ],
    );
    for tensor in &mut tensors {
        match tensor.to.split('.').nth(2) {
            Some("attn_qkv") => {
                let others = ["k_proj", "v_proj"].map(|part| tensor.from.replace("q_proj", part));
                tensor.layout = Layout::Stacked(others.into());
            }
            Some("ffn_up") => tensor.factor = SHARPNESS,
            Some("ffn_down") if !tensor.is_bias() => tensor.factor = SHARPNESS.recip(),
            _ => {}
        }
    }
    tensors.push(Expected::weight("embed_tokens", "token_embd", &[vocab, width]));
    tensors.push(Expected {
        layout: Layout::Picked(
            positions + UNUSED_POSITIONS,
            Box::new(|row| row + UNUSED_POSITIONS),
        ),
        ..Expected::weight("embed_positions", "position_embd", &[positions, width])
    });
    tensors.extend(Expected::biased("final_layer_norm", "output_norm", &[width]));
    let metadata = sizes.metadata("gpt2", folder, config)?;
    Ok(Recipe { metadata, layers, tensors, computed: Vec::new(), rename: without_output })
}

/// It is Phi-2, without biases in its attention.
pub fn codegen(folder: &Path, config: &Json) -> Result<Recipe> {
    let usual = json!({"activation_function": "gelu_new", "scale_attn_weights": true, "tie_word_embeddings": false});
    check_settings(config, usual)?;
    let sizes = Sizes::read(config)?;
    let [vocab, width, wide, layers, _] = sizes.counts();
    let head = width / sizes.n_head as usize;
    let turned = config["rotary_dim"].as_u64().unwrap_or(64) as usize;
    ensure!(
        sizes.n_head.is_multiple_of(4),
        "it has {} heads, which four shards cannot share",
        sizes.n_head
    );
    ensure!((2..=head).contains(&turned) && turned.is_multiple_of(2), "its rotary_dim is {turned}");
    let mut tensors = Expected::layers(
        layers,
        ("h.", "blk."),
        &[
            ("ln_1", "attn_norm", &[width]),
            ("attn.qkv_proj", "attn_qkv", &[3 * width, width]),
            ("attn.out_proj", "attn_output", &[width, width]),
            ("mlp.fc_in", "ffn_up", &[wide, width]),
            ("mlp.fc_out", "ffn_down", &[width, wide]),
        ],
    );
    let zeros = |bias: Expected| {
        let length = bias.shape[0];
        Tensor {
            name: bias.to,
            shape: bias.shape,
            is_exact: true,
            row: Box::new(move |_| Ok(vec![0.0; length])),
        }
    };
    let computed = tensors
        .extract_if(.., |tensor| tensor.is_bias() && tensor.from.contains(".attn."))
        .map(zeros)
        .collect();
    for fused in tensors.iter_mut().filter(|tensor| tensor.to.contains("attn_qkv")) {
        fused.layout =
            Layout::Picked(3 * width, Box::new(move |row| codegen_row(row, width, head, turned)));
    }
    tensors.push(Expected::weight("wte", "token_embd", &[vocab, width]));
    tensors.extend(Expected::biased("ln_f", "output_norm", &[width]));
    tensors.extend(Expected::biased("lm_head", "output", &[vocab, width]));
    let mut metadata = sizes.metadata("phi2", folder, config)?;
    metadata.push(("phi2.rope.dimension_count".into(), Value::U32(turned as u32)));
    Ok(Recipe { metadata, layers, tensors, computed, rename: used })
}

/// The GGUF has all queries, then all keys, then all values. CodeGen has four shards, each with its
/// queries, values and keys; and it turns neighbours together where Phi-2 turns the two halves of a
/// head's first `turned` rows.
fn codegen_row(row: usize, width: usize, head: usize, turned: usize) -> usize {
    let part = row / width;
    let row = row % width;
    let shard = width / 4;
    let place = row % head;
    let half = turned / 2;
    let row = if part < 2 && place < turned {
        row - place + 2 * (place % half) + place / half
    } else {
        row
    };
    (row / shard * 3 + [0, 2, 1][part]) * shard + row % shard
}

/// Older checkpoints hold their masks too.
fn used(name: &str) -> Option<String> {
    let name = ["transformer.", "model.", "decoder."]
        .iter()
        .fold(name, |name, part| name.trim_start_matches(part));
    let is_mask =
        [".attn.bias", ".masked_bias", ".causal_mask"].iter().any(|mask| name.ends_with(mask));
    (!is_mask).then(|| name.into())
}

fn without_output(name: &str) -> Option<String> {
    used(name).filter(|name| name != "lm_head.weight")
}
