//! A decoder's `config.json` and `generation_config.json`.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::architecture::{Architecture, Size};
use super::recipe::{self, Metadata};
use crate::shared::files;
use crate::shared::models::gguf::Value;

#[derive(Deserialize)]
struct Sizes {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
}

/// Llama 3's stretching of the slow RoPE frequencies.
#[derive(Deserialize)]
struct Stretch {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

pub struct Config {
    pub architecture: &'static Architecture,
    pub vocab: usize,
    width: usize,
    feed_forward: usize,
    experts: usize,
    pub layers: usize,
    heads: usize,
    kv_heads: usize,
    pub head_width: usize,
    pub ties_output: bool,
    pub end_tokens: Vec<u32>,
    context: u32,
    epsilon: f32,
    rope_base: f32,
    stretch: Option<Stretch>,
    generation: Json,
    /// The architecture's own counts and factors.
    more: Vec<(&'static str, f64)>,
}

pub fn generation(folder: &Path) -> Result<Json> {
    files::read_optional_json(&folder.join("generation_config.json"))
}

impl Config {
    pub fn read(folder: &Path, given: Json) -> Result<Self> {
        let given = Map::deserialize(given).context("in config.json")?;
        let architecture = Architecture::of(given.get("model_type").unwrap_or(&Json::Null))?;
        let mut json = (architecture.defaults)();
        given.into_iter().for_each(|(key, value)| json[key] = value);
        (architecture.check)(&json)?;
        // transformers 5 moved these into `rope_parameters`.
        let rope = if json["rope_scaling"].is_null() {
            &json["rope_parameters"]
        } else {
            &json["rope_scaling"]
        };
        let stretch = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
            None | Some("default") if rope["factor"].is_null() => None,
            Some("llama3") if architecture.stretches_rope => {
                Some(Stretch::deserialize(rope).context("in its RoPE scaling")?)
            }
            _ => bail!("it uses the RoPE scaling {rope}"),
        };
        let sizes = Sizes::deserialize(&json).context("in config.json")?;
        let heads = sizes.num_attention_heads;
        let head_width = sizes.head_dim.or(sizes.hidden_size.checked_div(heads)).unwrap_or(0);
        ensure!(head_width > 0 && head_width % 2 == 0, "its heads are {head_width} wide");

        let number = |&(from, to): &(&str, &'static str)| {
            // llama.cpp takes zero to mean that there is none.
            let value = json[from].as_f64().filter(|value| *value > 0.0);
            anyhow::Ok((
                to,
                value.with_context(|| format!("config.json sets {from} to {}", json[from]))?,
            ))
        };
        let more = architecture
            .counts
            .iter()
            .chain(architecture.factors)
            .map(number)
            .collect::<Result<_>>()?;

        let generation = generation(folder)?;
        let ends = [&generation["eos_token_id"], &json["eos_token_id"]];
        let ends = ends
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        Ok(Self {
            architecture,
            vocab: sizes.vocab_size as usize,
            width: sizes.hidden_size as usize,
            feed_forward: sizes.intermediate_size as usize,
            experts: json["num_local_experts"].as_u64().unwrap_or(0) as usize,
            layers: sizes.num_hidden_layers as usize,
            heads: heads as usize,
            kv_heads: sizes.num_key_value_heads.unwrap_or(heads) as usize,
            head_width: head_width as usize,
            ties_output: json["tie_word_embeddings"] == true,
            end_tokens: ends.filter_map(|id| id.as_u64()?.try_into().ok()).collect(),
            context: sizes.max_position_embeddings,
            epsilon: sizes.rms_norm_eps,
            rope_base: rope["rope_theta"]
                .as_f64()
                .or(json["rope_theta"].as_f64())
                .context("its rope_theta is not a number")? as f32,
            stretch,
            generation,
            more,
        })
    }

    pub fn size(&self, size: Size) -> usize {
        match size {
            Size::Vocab => self.vocab,
            Size::Width => self.width,
            Size::FeedForward => self.feed_forward,
            Size::Experts => self.experts,
            Size::Queries => self.heads * self.head_width,
            Size::Keys => self.kv_heads * self.head_width,
        }
    }

    pub fn metadata(&self) -> Metadata {
        let count = |count: usize| Value::U32(count as u32);
        let sizes = [
            ("vocab_size", count(self.vocab)),
            ("context_length", Value::U32(self.context)),
            ("block_count", count(self.layers)),
            ("embedding_length", count(self.width)),
            ("feed_forward_length", count(self.feed_forward)),
            ("attention.head_count", count(self.heads)),
            ("attention.head_count_kv", count(self.kv_heads)),
            ("attention.key_length", count(self.head_width)),
            ("attention.value_length", count(self.head_width)),
            ("attention.layer_norm_rms_epsilon", Value::F32(self.epsilon)),
            ("rope.dimension_count", count(self.head_width)),
            ("rope.freq_base", Value::F32(self.rope_base)),
        ];
        let (counts, factors) = self.more.split_at(self.architecture.counts.len());
        let counts = counts.iter().map(|&(key, value)| (key, Value::U32(value as u32)));
        let factors = factors.iter().map(|&(key, value)| (key, Value::F32(value as f32)));
        let all = sizes.into_iter().chain(counts).chain(factors);
        let mut metadata = recipe::metadata(self.architecture.gguf_name, all);
        let samplers = [
            ("temperature", "general.sampling.temp"),
            ("top_p", "general.sampling.top_p"),
            ("min_p", "general.sampling.min_p"),
            ("repetition_penalty", "general.sampling.penalty_repeat"),
        ];
        metadata.extend(samplers.into_iter().filter_map(|(from, key)| {
            Some((key.into(), Value::F32(self.generation[from].as_f64()? as f32)))
        }));
        metadata.extend(
            self.generation["top_k"]
                .as_i64()
                .map(|top_k| ("general.sampling.top_k".into(), Value::I32(top_k as i32))),
        );
        metadata
    }

    /// What llama.cpp divides each RoPE frequency by.
    pub fn rope_divisors(&self) -> Option<Vec<f32>> {
        let stretch = self.stretch.as_ref()?;
        let divisor = |pair: usize| {
            let wavelength = TAU * self.rope_base.powf(2.0 * pair as f32 / self.head_width as f32);
            let turns = stretch.original_max_position_embeddings / wavelength;
            let kept = (turns - stretch.low_freq_factor)
                / (stretch.high_freq_factor - stretch.low_freq_factor);
            let kept = kept.clamp(0.0, 1.0);
            1.0 / ((1.0 - kept) / stretch.factor + kept)
        };
        Some((0..self.head_width / 2).map(divisor).collect())
    }
}
