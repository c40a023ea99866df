//! Random files that go with a tiny model: LoRA adapters, and projectors.

use std::path::Path;

use super::Tiny;
use super::gguf::{self, Tensor, Value};
use super::models::random_row;

const RANK: usize = 4;
const ADAPTED: &str = "blk.1.attn_output.weight";
const VISION_WIDTH: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    /// An image is 16 cells, which all see each other.
    Gemma,
    /// An image has a cell for each 8 by 8 pixels, with M-RoPE.
    Qwen,
}

pub fn write_adapter(model: &Tiny, seed: u64, path: &Path) {
    let halves =
        [("lora_a", vec![RANK, model.heads * model.head]), ("lora_b", vec![model.width, RANK])];
    write_halves(model, seed, ADAPTED, halves, path);
}

pub fn write_experts_adapter(model: &Tiny, path: &Path) {
    let experts = model.experts.0;
    let halves = [
        ("lora_a", vec![experts, RANK, model.width]),
        ("lora_b", vec![experts, model.feed_forward, RANK]),
    ];
    write_halves(model, 1, "blk.1.ffn_up_exps.weight", halves, path);
}

fn write_halves(
    model: &Tiny,
    seed: u64,
    adapted: &str,
    halves: [(&str, Vec<usize>); 2],
    path: &Path,
) {
    let texts = [
        ("general.architecture", model.architecture),
        ("general.type", "adapter"),
        ("adapter.type", "lora"),
    ];
    let metadata = texts.map(|(key, text)| (key.into(), Value::Text(text.into())));
    let tensors = halves.map(|(half, shape)| random(seed, &format!("{adapted}.{half}"), &shape));
    gguf::write(path, &metadata, &tensors).unwrap();
}

/// What `write_adapter`'s adapter adds to a row of a tensor.
pub fn change(seed: u64, name: &str, row: usize, width: usize) -> Vec<f32> {
    let mut sum = vec![0.0; width];
    let weights = random_row(seed, &format!("{name}.lora_b"), row, RANK).into_iter().enumerate();
    for (at, weight) in weights.filter(|_| name == ADAPTED) {
        let direction = random_row(seed, &format!("{name}.lora_a"), at, width);
        sum.iter_mut().zip(direction).for_each(|(sum, value)| *sum += weight * value);
    }
    sum
}

pub fn write_projector(model: &Tiny, sight: Sight, path: &Path) {
    let width = VISION_WIDTH;
    let count = |count: usize| Value::U32(count as u32);
    let kind = if sight == Sight::Gemma { "gemma3" } else { "qwen2vl_merger" };
    let halves = || Value::List([0.5; 3].map(Value::F32).into());
    let metadata = [
        ("general.architecture", Value::Text("clip".into())),
        ("clip.projector_type", Value::Text(kind.into())),
        ("clip.has_vision_encoder", Value::Bool(true)),
        ("clip.vision.embedding_length", count(width)),
        ("clip.vision.feed_forward_length", count(2 * width)),
        ("clip.vision.block_count", count(1)),
        ("clip.vision.projection_dim", count(model.width)),
        ("clip.vision.attention.head_count", count(1)),
        ("clip.vision.attention.layer_norm_epsilon", Value::F32(1e-6)),
        ("clip.vision.image_size", count(64)),
        ("clip.vision.patch_size", count(4)),
        ("clip.vision.image_mean", halves()),
        ("clip.vision.image_std", halves()),
    ];
    let mut shapes = vec![
        ("v.patch_embd.weight", vec![width, 3, 4, 4]),
        ("v.blk.0.ln1.weight", vec![width]),
        ("v.blk.0.ln2.weight", vec![width]),
        ("v.blk.0.ffn_up.weight", vec![2 * width, width]),
        ("v.blk.0.ffn_down.weight", vec![width, 2 * width]),
    ];
    let attention = ["q", "k", "v", "out"].map(|part| format!("v.blk.0.attn_{part}"));
    let attention = attention.map(|name| [format!("{name}.weight"), format!("{name}.bias")]);
    shapes.extend(
        attention
            .iter()
            .flat_map(|[weight, bias]| [(&**weight, vec![width, width]), (bias, vec![width])]),
    );
    shapes.extend(match sight {
        Sight::Gemma => vec![
            ("v.position_embd.weight", vec![256, width]),
            ("mm.soft_emb_norm.weight", vec![width]),
            ("mm.input_projection.weight", vec![width, model.width]),
        ],
        Sight::Qwen => vec![
            ("v.patch_embd.weight.1", vec![width, 3, 4, 4]),
            ("mm.0.weight", vec![4 * width, 4 * width]),
            ("mm.0.bias", vec![4 * width]),
            ("mm.2.weight", vec![model.width, 4 * width]),
            ("mm.2.bias", vec![model.width]),
        ],
    });
    let tensors: Vec<_> = shapes.iter().map(|(name, shape)| random(0, name, shape)).collect();
    gguf::write(path, &metadata.map(|(key, value)| (key.into(), value)), &tensors).unwrap();
}

fn random(seed: u64, name: &str, shape: &[usize]) -> Tensor<'static> {
    let key = name.to_owned();
    let width = shape[shape.len() - 1];
    Tensor {
        is_exact: false,
        name: name.into(),
        shape: shape.into(),
        row: Box::new(move |row| Ok(random_row(seed, &key, row, width))),
    }
}
