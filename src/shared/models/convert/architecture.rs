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
    /// More of config.json's numbers, each with its key in the GGUF.
    pub counts: &'static [(&'static str, &'static str)],
    pub factors: &'static [(&'static str, &'static str)],
    pub feed_forward: &'static [TensorRule],
}

/// A tensor's name in the checkpoint and in the GGUF, without `.weight`, and its shape.
pub struct TensorRule {
    pub from: &'static str,
    pub to: &'static str,
    pub shape: &'static [Size],
    pub rows: Rows,
}

/// Which of the checkpoint's rows a tensor has.
#[derive(Clone, Copy)]
pub enum Rows {
    All,
    /// RoPE turns what it gives, so they change their order.
    Rotated,
    /// Of each expert's, the first half or the second.
    Half(usize),
}

#[derive(Clone, Copy)]
pub enum Size {
    Vocab,
    Width,
    FeedForward,
    Experts,
    /// Of all query heads together.
    Queries,
    /// Of all key heads together, and likewise of all value heads.
    Keys,
}

const ARCHITECTURES: [Architecture; 3] = [
    Architecture {
        model_type: "llama",
        gguf_name: "llama",
        defaults: || json!({"tie_word_embeddings": false, "rope_theta": 10_000.0}),
        check: check_llama,
        stretches_rope: true,
        counts: &[],
        factors: &[],
        feed_forward: DENSE,
    },
    Architecture {
        model_type: "smollm3",
        gguf_name: "smollm3",
        defaults: || json!({"tie_word_embeddings": true, "rope_theta": 2_000_000.0, "num_key_value_heads": 4}),
        check: check_smollm3,
        stretches_rope: false,
        counts: &[],
        factors: &[],
        feed_forward: DENSE,
    },
    Architecture {
        model_type: "granitemoe",
        gguf_name: "granitemoe",
        defaults: || {
            json!({"tie_word_embeddings": false, "rope_theta": 10_000.0, "num_local_experts": 8,
                "num_experts_per_tok": 2, "attention_multiplier": 1.0, "embedding_multiplier": 1.0,
                "residual_multiplier": 1.0, "logits_scaling": 1.0})
        },
        check: check_granite,
        stretches_rope: false,
        counts: &[
            ("num_local_experts", "expert_count"),
            ("num_experts_per_tok", "expert_used_count"),
        ],
        factors: &[
            ("attention_multiplier", "attention.scale"),
            ("embedding_multiplier", "embedding_scale"),
            ("residual_multiplier", "residual_scale"),
            ("logits_scaling", "logit_scale"),
        ],
        feed_forward: GRANITE_EXPERTS,
    },
];

pub const ATTENTION: &[TensorRule] = {
    use Size::{Keys, Queries, Width};
    &[
        TensorRule::new("input_layernorm", "attn_norm", &[Width]),
        TensorRule::new("self_attn.q_proj", "attn_q", &[Queries, Width]).with(Rows::Rotated),
        TensorRule::new("self_attn.k_proj", "attn_k", &[Keys, Width]).with(Rows::Rotated),
        TensorRule::new("self_attn.v_proj", "attn_v", &[Keys, Width]),
        TensorRule::new("self_attn.o_proj", "attn_output", &[Width, Queries]),
        TensorRule::new("post_attention_layernorm", "ffn_norm", &[Width]),
    ]
};

const DENSE: &[TensorRule] = {
    use Size::{FeedForward, Width};
    &[
        TensorRule::new("mlp.gate_proj", "ffn_gate", &[FeedForward, Width]),
        TensorRule::new("mlp.up_proj", "ffn_up", &[FeedForward, Width]),
        TensorRule::new("mlp.down_proj", "ffn_down", &[Width, FeedForward]),
    ]
};

const GRANITE_EXPERTS: &[TensorRule] = {
    use Size::{Experts, FeedForward, Width};
    const FUSED: &str = "block_sparse_moe.input_linear";
    &[
        TensorRule::new("block_sparse_moe.router.layer", "ffn_gate_inp", &[Experts, Width]),
        TensorRule::new(FUSED, "ffn_gate_exps", &[Experts, FeedForward, Width]).with(Rows::Half(0)),
        TensorRule::new(FUSED, "ffn_up_exps", &[Experts, FeedForward, Width]).with(Rows::Half(1)),
        TensorRule::new(
            "block_sparse_moe.output_linear",
            "ffn_down_exps",
            &[Experts, Width, FeedForward],
        ),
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
        Self { from, to, shape, rows: Rows::All }
    }

    const fn with(self, rows: Rows) -> Self {
        Self { rows, ..self }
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

/// llama.cpp aborts on a count of experts that it cannot have.
fn check_granite(config: &Json) -> Result<()> {
    check_llama(config)?;
    let [all, used] =
        ["num_local_experts", "num_experts_per_tok"].map(|key| config[key].as_u64().unwrap_or(0));
    ensure!(
        (2..=512).contains(&all) && (1..=all).contains(&used),
        "it uses {used} of {all} experts"
    );
    Ok(())
}

/// No family converts if it is quantised, or has code of its own.
pub fn check_settings(config: &Json, mut usual: Json) -> Result<()> {
    crate::shared::report::merge(
        &mut usual,
        json!({"quantization_config": null, "auto_map": null}),
    );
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
