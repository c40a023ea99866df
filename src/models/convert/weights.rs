//! Maps the tensors of a Llama checkpoint to llama.cpp's names and row order.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::config::Config;
use crate::files;
use crate::models::gguf::Tensor;
use crate::models::{list_files, select};

pub fn map(folder: &Path) -> Result<Vec<(String, Mmap)>> {
    let map = |name: String| {
        Ok((
            name.clone(),
            files::map(&folder.join(&name)).with_context(|| format!("cannot read {name}"))?,
        ))
    };
    select::safetensors(&list_files(folder)?).into_iter().map(map).collect()
}

pub fn tensors<'a>(config: &Config, shards: &'a [(String, Mmap)]) -> Result<Vec<Tensor<'a>>> {
    let mut unused = HashMap::new();
    for (name, bytes) in shards {
        unused.extend(
            SafeTensors::deserialize(bytes)
                .with_context(|| format!("{name} is damaged"))?
                .tensors(),
        );
    }
    let &Config { vocab, width, feed_forward, head_width, .. } = config;
    let (queries, keys) = (config.heads * head_width, config.kv_heads * head_width);
    let mut tensors = Vec::new();
    let mut take = |from: &str, to: &str, shape: &[usize]| {
        let view = unused
            .remove(&format!("{from}.weight"))
            .with_context(|| format!("it lacks {from}.weight"))?;
        ensure!(
            view.shape() == shape,
            "{from} has the shape {:?}, but config.json implies {shape:?}",
            view.shape()
        );
        let rotated = to.ends_with("attn_q") || to.ends_with("attn_k");
        tensors.push(convert(format!("{to}.weight"), view, rotated.then_some(head_width))?);
        Ok(())
    };

    take("model.embed_tokens", "token_embd", &[vocab, width])?;
    for layer in 0..config.layers {
        let parts: [(&str, &str, &[usize]); 9] = [
            ("input_layernorm", "attn_norm", &[width]),
            ("self_attn.q_proj", "attn_q", &[queries, width]),
            ("self_attn.k_proj", "attn_k", &[keys, width]),
            ("self_attn.v_proj", "attn_v", &[keys, width]),
            ("self_attn.o_proj", "attn_output", &[width, queries]),
            ("post_attention_layernorm", "ffn_norm", &[width]),
            ("mlp.gate_proj", "ffn_gate", &[feed_forward, width]),
            ("mlp.up_proj", "ffn_up", &[feed_forward, width]),
            ("mlp.down_proj", "ffn_down", &[width, feed_forward]),
        ];
        for (from, to, shape) in parts {
            take(&format!("model.layers.{layer}.{from}"), &format!("blk.{layer}.{to}"), shape)?;
        }
    }
    take("model.norm", "output_norm", &[width])?;
    if !config.ties_output {
        take("lm_head", "output", &[vocab, width])?;
    }

    let is_redundant =
        |name: &&String| *name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq");
    if let Some(extra) = unused.keys().filter(|name| !is_redundant(name)).min() {
        bail!("it has the tensor {extra}, which Llama has no place for");
    }
    tensors.extend(config.rope_divisors().map(|divisors| Tensor {
        name: "rope_freqs.weight".into(),
        shape: vec![divisors.len()],
        row: Box::new(move |_| divisors.clone()),
    }));
    Ok(tensors)
}

/// transformers rotates row `i` of a head with row `i + half`, and llama.cpp rotates neighbours.
/// So with a `rotated_head` width, the two halves of each head are interleaved.
fn convert(name: String, view: TensorView<'_>, rotated_head: Option<usize>) -> Result<Tensor<'_>> {
    let read: fn(&[u8]) -> Vec<f32> = match view.dtype() {
        Dtype::BF16 => |row| {
            row.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect()
        },
        Dtype::F16 => |row| {
            row.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect()
        },
        Dtype::F32 => {
            |row| row.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
        }
        other => bail!("{name} is stored as {other:?}"),
    };
    let (shape, data) = (view.shape().to_vec(), view.data());
    let row_bytes = shape[shape.len() - 1] * view.dtype().bitsize() / 8;
    let row = move |row: usize| {
        let source = rotated_head
            .map_or(row, |head| row / head * head + row % 2 * (head / 2) + row % head / 2);
        read(&data[source * row_bytes..][..row_bytes])
    };
    Ok(Tensor { name, shape, row: Box::new(row) })
}
