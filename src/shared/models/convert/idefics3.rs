//! SmolVLM and Idefics3: a Llama, with SigLIP as its projector.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::architecture::check_setting;
use super::llama;
use super::quant::Quant;
use super::recipe::{Expected, Recipe, check_layers};
use crate::shared::files;
use crate::shared::models::gguf::Value;
use crate::shared::models::select::PREPROCESSOR;

#[derive(Deserialize)]
struct Sizes {
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    image_size: u32,
    patch_size: u32,
    layer_norm_eps: f32,
}

#[derive(Deserialize)]
struct Preprocessor {
    image_mean: [f32; 3],
    image_std: [f32; 3],
    size: Edge,
}

#[derive(Deserialize)]
struct Edge {
    longest_edge: u32,
}

/// The model's, and then its projector's.
pub fn recipes(folder: &Path, config: &Json) -> Result<Vec<Recipe>> {
    let mut text = config["text_config"].clone();
    ensure!(text.is_object(), "config.json has no text_config");
    text["tie_word_embeddings"] = json!(config["tie_word_embeddings"] == true);
    let rename = |name: &str| match name.strip_prefix("model.text_model.") {
        Some(rest) => Some(format!("model.{rest}")),
        None => (!name.starts_with("model.")).then(|| name.into()),
    };
    Ok(vec![Recipe { rename, ..llama::recipe(folder, text)? }, projector(folder, config)?])
}

fn projector(folder: &Path, config: &Json) -> Result<Recipe> {
    // What transformers assumes where config.json is silent.
    let mut vision = json!({"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 16, "image_size": 224, "patch_size": 32, "layer_norm_eps": 1e-6});
    crate::shared::report::merge(&mut vision, config["vision_config"].clone());
    check_setting(&vision, "hidden_act", &json!("gelu_pytorch_tanh"))?;
    let sizes = Sizes::deserialize(&vision).context("in its vision_config")?;
    let Preprocessor { image_mean, image_std, size } =
        files::read_json(&folder.join(PREPROCESSOR))?;
    let count =
        |value: &Json| value.as_u64().and_then(|count| u16::try_from(count).ok()).map(u32::from);
    let scale = count(&config["scale_factor"]).unwrap_or(2);
    let text_width = count(&config["text_config"]["hidden_size"])
        .context("its text_config has no hidden_size")?;
    let layers = sizes.num_hidden_layers as usize;
    check_layers(layers)?;

    let general = [
        ("general.architecture", Value::Text("clip".into())),
        ("general.file_type", Value::U32(Quant::F16 as u32)),
        ("clip.projector_type", Value::Text("idefics3".into())),
        ("clip.has_vision_encoder", Value::Bool(true)),
        ("clip.use_gelu", Value::Bool(true)),
        ("clip.vision.embedding_length", Value::U32(sizes.hidden_size)),
        ("clip.vision.feed_forward_length", Value::U32(sizes.intermediate_size)),
        ("clip.vision.block_count", Value::U32(sizes.num_hidden_layers)),
        ("clip.vision.projection_dim", Value::U32(text_width)),
        ("clip.vision.attention.head_count", Value::U32(sizes.num_attention_heads)),
        ("clip.vision.attention.layer_norm_epsilon", Value::F32(sizes.layer_norm_eps)),
        ("clip.vision.image_size", Value::U32(sizes.image_size)),
        ("clip.vision.patch_size", Value::U32(sizes.patch_size)),
        ("clip.vision.image_mean", Value::List(image_mean.map(Value::F32).into())),
        ("clip.vision.image_std", Value::List(image_std.map(Value::F32).into())),
        ("clip.vision.projector.scale_factor", Value::U32(scale)),
        ("clip.vision.preproc_image_size", Value::U32(size.longest_edge)),
    ];
    let metadata = general.map(|(key, value)| (key.into(), value)).into();
    let rename = |name: &str| {
        name.strip_prefix("model.vision_model.")
            .or(name.strip_prefix("model.connector."))
            .map(String::from)
    };
    let tensors = tensors(&sizes, scale as usize, text_width as usize);
    Ok(Recipe { metadata, layers, tensors, computed: Vec::new(), rename })
}

fn tensors(sizes: &Sizes, scale: usize, text_width: usize) -> Vec<Expected> {
    let [width, wide, patch] =
        [sizes.hidden_size, sizes.intermediate_size, sizes.patch_size].map(|size| size as usize);
    let patches = (sizes.image_size as usize).checked_div(patch).unwrap_or(0).pow(2);
    let mut tensors = vec![
        Expected::weight("embeddings.position_embedding", "v.position_embd", &[patches, width]),
        Expected::weight(
            "modality_projection.proj",
            "mm.model.fc",
            &[text_width, width * scale * scale],
        ),
    ];
    tensors.extend(Expected::biased(
        "embeddings.patch_embedding",
        "v.patch_embd",
        &[width, 3, patch, patch],
    ));
    tensors.extend(Expected::biased("post_layernorm", "v.post_ln", &[width]));
    let parts: [(_, _, &[usize]); 8] = [
        ("layer_norm1", "ln1", &[width]),
        ("self_attn.q_proj", "attn_q", &[width, width]),
        ("self_attn.k_proj", "attn_k", &[width, width]),
        ("self_attn.v_proj", "attn_v", &[width, width]),
        ("self_attn.out_proj", "attn_out", &[width, width]),
        ("layer_norm2", "ln2", &[width]),
        ("mlp.fc1", "ffn_up", &[wide, width]),
        ("mlp.fc2", "ffn_down", &[width, wide]),
    ];
    tensors.extend(Expected::layers(
        sizes.num_hidden_layers as usize,
        ("encoder.layers.", "v.blk."),
        &parts,
    ));
    tensors
}
