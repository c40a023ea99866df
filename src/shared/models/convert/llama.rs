//! Llama, and the decoders that differ from it only in their settings or in having experts.

use std::path::Path;

use anyhow::Result;

use super::architecture::Size::{Vocab, Width};
use super::architecture::{ATTENTION, Rows, TensorRule};
use super::config::Config;
use super::dna::Dna;
use super::recipe::{Expected, Layout, Recipe, check_layers};
use super::tokenizer::{self, Vocabulary};
use crate::shared::models::gguf::Tensor;

pub fn recipe(folder: &Path, mut config: serde_json::Value) -> Result<Recipe> {
    let dna = Dna::of(folder)?;
    // The code of a DNA model only adds ways to sample and score single bases.
    if dna.is_some()
        && let Some(settings) = config.as_object_mut()
    {
        settings.remove("auto_map");
    }
    let config = Config::read(folder, config)?;
    check_layers(config.layers)?;
    let mut metadata = config.metadata();
    let vocabulary =
        Vocabulary { size: config.vocab, ends: config.end_tokens.clone(), start: None };
    metadata.extend(match dna {
        Some(dna) => dna.metadata(folder, &vocabulary)?,
        None => tokenizer::metadata(folder, &vocabulary)?,
    });

    let of = |from: &str, to: &str, rule: &TensorRule| {
        let shape: Vec<_> = rule.shape.iter().map(|&size| config.size(size)).collect();
        let plain =
            Expected::weight(&format!("{from}{}", rule.from), &format!("{to}{}", rule.to), &shape);
        // transformers rotates row `i` of a head with row `i + half`, and llama.cpp rotates neighbours.
        let head = config.head_width;
        let interleaved = move |row| row / head * head + row % 2 * (head / 2) + row % head / 2;
        let layout = match rule.rows {
            Rows::All => Layout::Same,
            Rows::Rotated => Layout::Picked(shape[0], Box::new(interleaved)),
            Rows::Half(half) => {
                let each = shape[1];
                Layout::Picked(
                    2 * each,
                    Box::new(move |row| (2 * (row / each) + half) * each + row % each),
                )
            }
        };
        Expected { layout, ..plain }
    };
    let mut tensors =
        vec![of("model.", "", &TensorRule::new("embed_tokens", "token_embd", &[Vocab, Width]))];
    for layer in 0..config.layers {
        let from = format!("model.layers.{layer}.");
        let to = format!("blk.{layer}.");
        tensors.extend(
            ATTENTION
                .iter()
                .chain(config.architecture.feed_forward)
                .map(|rule| of(&from, &to, rule)),
        );
    }
    tensors.push(of("model.", "", &TensorRule::new("norm", "output_norm", &[Width])));
    if !config.ties_output {
        tensors.push(of("", "", &TensorRule::new("lm_head", "output", &[Vocab, Width])));
    }
    let computed = Vec::from_iter(config.rope_divisors().map(|divisors| Tensor {
        is_exact: true,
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
