//! Llama, and the decoders that differ from it only in their settings.

use std::path::Path;

use anyhow::Result;

use super::architecture::Size::{Vocab, Width};
use super::architecture::TensorRule;
use super::config::Config;
use super::recipe::{Expected, Recipe, check_layers};
use super::tokenizer;
use crate::models::gguf::Tensor;

pub fn recipe(folder: &Path, config: serde_json::Value) -> Result<Recipe> {
    let config = Config::read(folder, config)?;
    check_layers(config.layers)?;
    let mut metadata = config.metadata();
    metadata.extend(tokenizer::metadata(folder, &config)?);

    let of = |from: &str, to: &str, rule: &TensorRule| {
        let shape: Vec<_> = rule.shape.iter().map(|&size| config.size(size)).collect();
        let plain =
            Expected::weight(&format!("{from}{}", rule.from), &format!("{to}{}", rule.to), &shape);
        Expected { rotated_head: rule.is_rotated.then_some(config.head_width), ..plain }
    };
    let mut tensors =
        vec![of("model.", "", &TensorRule::new("embed_tokens", "token_embd", &[Vocab, Width]))];
    for layer in 0..config.layers {
        let (from, to) = (format!("model.layers.{layer}."), format!("blk.{layer}."));
        tensors.extend(config.architecture.layer_tensors.iter().map(|rule| of(&from, &to, rule)));
    }
    tensors.push(of("model.", "", &TensorRule::new("norm", "output_norm", &[Width])));
    if !config.ties_output {
        tensors.push(of("", "", &TensorRule::new("lm_head", "output", &[Vocab, Width])));
    }
    let computed = Vec::from_iter(config.rope_divisors().map(|divisors| Tensor {
        name: "rope_freqs.weight".into(),
        shape: vec![divisors.len()],
        row: Box::new(move |_| Ok(divisors.clone())),
    }));
    let rename = if config.ties_output { without_output } else { used };
    Ok(Recipe { metadata, layers: config.layers, tensors, computed, rename })
}

fn used(name: &str) -> Option<String> {
    (!name.ends_with("rotary_emb.inv_freq")).then(|| name.into())
}

fn without_output(name: &str) -> Option<String> {
    used(name).filter(|name| name != "lm_head.weight")
}
