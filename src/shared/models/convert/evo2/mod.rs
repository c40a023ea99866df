//! Evo2, from the file that its publishers' engine reads. `llama/shim/evo2.h` describes the network.

mod published;
mod sizes;

use std::path::Path;

use anyhow::Result;

pub use self::published::{Published, check_converted_rope};
use self::sizes::{HEAD, Layer, MEDIUM_TAPS, SHORT_TAPS, Sizes, VOCABULARY};
use super::recipe::{self, Expected, Layout, Metadata, Recipe};
use super::tokenizer::{self, Kind};
use crate::shared::kernels::filters::POLES;
use crate::shared::llama::EVO2;
use crate::shared::models::gguf::Value;

const FIRST_TAPS: usize = 3;
/// The first two tokens, spelled so that llama.cpp knows them. The others are bytes, or unused.
const CONTROLS: [&str; 2] = ["<|endoftext|>", "<pad>"];

pub fn recipe(file: &Path) -> Result<Recipe> {
    let sizes = Sizes::of(file)?;
    let rope = published::rope_of(file, &sizes)?;
    let count = |count: usize| Value::U32(count as u32);
    let settings = [
        ("context_length", Value::U32(rope.trained_context)),
        ("embedding_length", count(sizes.width)),
        ("feed_forward_length", count(sizes.inner)),
        ("block_count", count(sizes.layers.len())),
        ("attention.head_count", count(sizes.width / HEAD)),
        ("rope.freq_base", Value::F32(rope.base)),
        ("rope.scaling.factor", Value::F32(rope.scale)),
    ];
    // As its publishers sample.
    let sampling = [
        ("temp", Value::F32(1.0)),
        ("top_k", Value::I32(4)),
        ("top_p", Value::F32(1.0)),
        ("min_p", Value::F32(0.0)),
    ];
    let mut metadata = recipe::metadata(EVO2, settings);
    metadata.extend(sampling.map(|(key, value)| (format!("general.sampling.{key}"), value)));
    metadata.extend(vocabulary());

    let mut tensors = vec![
        Expected::weight("embedding_layer", "token_embd", &[VOCABULARY, sizes.width]),
        norm("norm", "output_norm", sizes.width),
    ];
    for (at, &kind) in sizes.layers.iter().enumerate() {
        tensors.extend(layer(&sizes, kind).into_iter().map(|tensor| Expected {
            from: format!("blocks.{at}.{}", tensor.from),
            to: format!("blk.{at}.{}", tensor.to),
            ..tensor
        }));
    }
    Ok(Recipe { metadata, layers: sizes.layers.len(), tensors, computed: Vec::new(), rename })
}

/// Fails if only the user can know how the file's RoPE is scaled.
pub fn check_rope_is_known(file: &Path) -> Result<()> {
    published::check_rope_is_known(file, &Sizes::of(file)?)
}

/// The output is tied to the embeddings, and the rest of these are tables or FP8's scales.
fn rename(name: &str) -> Option<String> {
    let is_unused = name == "unembed.weight"
        || name.contains("._extra_state")
        || [".rotary_emb.inv_freq", ".filter.t"].iter().any(|end| name.ends_with(end));
    (!is_unused).then(|| name.into())
}

/// The names lack the layer's prefix.
fn layer(&Sizes { width, inner, .. }: &Sizes, kind: Layer) -> Vec<Expected> {
    // The file has the three parts of a projection in turns: by head, or by channel.
    let (input, output, turn) = match kind {
        Layer::Attention => ("inner_mha_cls.Wqkv", "inner_mha_cls.out_proj", HEAD),
        _ => ("projections", "out_filter_dense", 1),
    };
    let source = move |row: usize| (row % width / turn * 3 + row / width) * turn + row % turn;
    let mut tensors = vec![
        norm("pre_norm", "attn_norm", width),
        Expected {
            layout: Layout::Picked(3 * width, Box::new(source)),
            ..Expected::weight(input, "attn_qkv", &[3 * width, width])
        },
        norm("post_norm", "ffn_norm", width),
        Expected::weight("mlp.l1", "ffn_gate", &[inner, width]),
        Expected::weight("mlp.l2", "ffn_up", &[inner, width]),
        Expected::weight("mlp.l3", "ffn_down", &[width, inner]),
    ];
    tensors.extend(Expected::biased(output, "attn_output", &[width, width]));
    if kind != Layer::Attention {
        let tap = move |all: &[f32], tap, channel| all[source(channel) * FIRST_TAPS + tap];
        let stored = vec![3 * width, 1, FIRST_TAPS];
        let layout = Layout::Rearranged(stored, Box::new(tap));
        tensors.push(filter("short_filter_weight", "first", &[FIRST_TAPS, 3 * width], layout));
    }
    tensors.extend(second_filter(width, kind));
    tensors
}

/// The GGUF has a row for each tap or pole, with a value for each channel.
fn second_filter(width: usize, kind: Layer) -> Vec<Expected> {
    let taps = |groups: usize, count: usize, is_flipped: bool| {
        let tap = move |all: &[f32], row: usize, channel: usize| {
            all[channel / (width / groups) * count + if is_flipped { count - 1 - row } else { row }]
        };
        let layout = Layout::Rearranged(vec![groups, 1, count], Box::new(tap));
        filter("h", "second", &[count, width], layout)
    };
    let by_pole = |from, to, stored: &[usize], change: fn(f32) -> f32| {
        let value = move |all: &[f32], pole, channel: usize| change(all[channel * POLES + pole]);
        filter(from, to, &[POLES, width], Layout::Rearranged(stored.into(), Box::new(value)))
    };
    let skip = filter("D", "skip", &[width], Layout::Same);
    match kind {
        Layer::Attention => Vec::new(),
        Layer::Short { groups } => vec![taps(groups, SHORT_TAPS, false)],
        Layer::Medium { groups } => vec![taps(groups, MEDIUM_TAPS, true), skip],
        Layer::Long => vec![
            by_pole("log_poles", "poles", &[width, POLES, 1], f32::exp),
            by_pole("log_poles", "log_poles", &[width, POLES, 1], |value| value),
            by_pole("residues", "residues", &[width, POLES], |value| value),
            skip,
        ],
    }
}

fn filter(from: &str, to: &str, shape: &[usize], layout: Layout) -> Expected {
    let from = format!("filter.{from}");
    Expected { from, to: format!("ssm_d.filter_{to}"), layout, ..Expected::weight("", "", shape) }
}

fn norm(from: &str, to: &str, width: usize) -> Expected {
    Expected { from: format!("{from}.scale"), ..Expected::weight(from, to, &[width]) }
}

/// `llama/dna.rs` cuts a text. llama.cpp only spells the tokens, from GPT-2's alphabet of bytes.
fn vocabulary() -> Metadata {
    let mut stand_ins = '\u{100}'..;
    let mut spelled = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte).to_string(),
        _ => stand_ins.next().into_iter().collect(),
    };
    let mut tokens = Vec::from_iter((0..=u8::MAX).map(|byte| (spelled(byte), Kind::Normal)));
    tokens.splice(..CONTROLS.len(), CONTROLS.map(|text| (text.into(), Kind::Control)));
    tokens.extend((tokens.len()..VOCABULARY).map(|id| (format!("[PAD{id}]"), Kind::Unused)));
    let settings = [
        ("ggml.model", Value::Text("gpt2".into())),
        ("ggml.pre", Value::Text("gpt-2".into())),
        ("ggml.merges", Value::List(Vec::new())),
        ("ggml.add_bos_token", Value::Bool(false)),
        ("ggml.bos_token_id", Value::U32(0)),
        ("ggml.eos_token_id", Value::U32(0)),
        ("ggml.padding_token_id", Value::U32(1)),
    ];
    tokenizer::prefixed(settings.into_iter().chain(tokenizer::token_lists(&tokens)))
}
