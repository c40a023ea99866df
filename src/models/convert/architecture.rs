//! The decoders of Llama's kind that convert. A new one is a row of `ARCHITECTURES`.

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value as Json, json};

pub struct Architecture {
    /// Its name in config.json.
    pub model_type: &'static str,
    /// Its name in llama.cpp.
    pub gguf_name: &'static str,
    /// What transformers assumes where config.json is silent.
    pub defaults: fn() -> Json,
    /// Refuses the settings that llama.cpp's graph for it would ignore.
    pub check: fn(&Json) -> Result<()>,
    /// Whether that graph takes Llama 3's stretched RoPE frequencies.
    pub stretches_rope: bool,
    pub layer_tensors: &'static [TensorRule],
}

/// A tensor's name in the checkpoint and in the GGUF, without `.weight`, and its shape.
pub struct TensorRule {
    pub from: &'static str,
    pub to: &'static str,
    pub shape: &'static [Size],
    /// RoPE turns what it gives, so its rows change their order.
    pub is_rotated: bool,
}

#[derive(Clone, Copy)]
pub enum Size {
    Vocab,
    Width,
    FeedForward,
    /// Of all query heads together.
    Queries,
    /// Of all key heads together, and likewise of all value heads.
    Keys,
}

const ARCHITECTURES: [Architecture; 2] = [
    Architecture {
        model_type: "llama",
        gguf_name: "llama",
        defaults: || json!({"tie_word_embeddings": false, "rope_theta": 10_000.0}),
        check: check_llama,
        stretches_rope: true,
        layer_tensors: LLAMA_LAYER,
    },
    Architecture {
        model_type: "smollm3",
        gguf_name: "smollm3",
        defaults: || json!({"tie_word_embeddings": true, "rope_theta": 2_000_000.0, "num_key_value_heads": 4}),
        check: check_smollm3,
        stretches_rope: false,
        layer_tensors: LLAMA_LAYER,
    },
];

const LLAMA_LAYER: &[TensorRule] = {
    use Size::{FeedForward, Keys, Queries, Width};
    &[
        TensorRule::new("input_layernorm", "attn_norm", &[Width]),
        TensorRule::new("self_attn.q_proj", "attn_q", &[Queries, Width]).rotated(),
        TensorRule::new("self_attn.k_proj", "attn_k", &[Keys, Width]).rotated(),
        TensorRule::new("self_attn.v_proj", "attn_v", &[Keys, Width]),
        TensorRule::new("self_attn.o_proj", "attn_output", &[Width, Queries]),
        TensorRule::new("post_attention_layernorm", "ffn_norm", &[Width]),
        TensorRule::new("mlp.gate_proj", "ffn_gate", &[FeedForward, Width]),
        TensorRule::new("mlp.up_proj", "ffn_up", &[FeedForward, Width]),
        TensorRule::new("mlp.down_proj", "ffn_down", &[Width, FeedForward]),
    ]
};

impl Architecture {
    pub fn of(model_type: &Json) -> Result<&'static Self> {
        ARCHITECTURES.iter().find(|known| model_type == known.model_type).with_context(|| {
            let known = ARCHITECTURES.map(|known| known.model_type).join(", ");
            format!(
                "its model_type is {model_type}, and only these convert: {known}, bert, codegen, gpt2, idefics3, opt, t5, whisper"
            )
        })
    }
}

impl TensorRule {
    pub const fn new(from: &'static str, to: &'static str, shape: &'static [Size]) -> Self {
        Self { from, to, shape, is_rotated: false }
    }

    const fn rotated(self) -> Self {
        Self { is_rotated: true, ..self }
    }
}

fn check_llama(config: &Json) -> Result<()> {
    let usual = json!({"hidden_act": "silu", "attention_bias": false, "mlp_bias": false,
        "rope_interleaved": false, "partial_rotary_factor": 1.0, "sliding_window": null});
    check_settings(config, usual)
}

/// Llama, but for every fourth layer, which has no RoPE. llama.cpp has that number compiled in.
fn check_smollm3(config: &Json) -> Result<()> {
    const INTERVAL: usize = 4;
    check_llama(config)?;
    let Some(layers) = config["no_rope_layers"].as_array() else {
        return check_setting(config, "no_rope_layer_interval", &json!(INTERVAL));
    };
    // Despite its name, the list has 1 for a layer with RoPE.
    let usual = (1..=layers.len()).map(|layer| u8::from(layer % INTERVAL != 0));
    check_setting(config, "no_rope_layers", &usual.collect())
}

/// No family converts if it is quantised, or has code of its own.
pub fn check_settings(config: &Json, mut usual: Json) -> Result<()> {
    crate::report::merge(&mut usual, json!({"quantization_config": null, "auto_map": null}));
    usual
        .as_object()
        .into_iter()
        .flatten()
        .try_for_each(|(key, usual)| check_setting(config, key, usual))
}

pub fn check_setting(config: &Json, key: &str, usual: &Json) -> Result<()> {
    let given = &config[key];
    ensure!(given.is_null() || given == usual, "config.json sets {key} to {given}");
    Ok(())
}
