//! Maps the tensors of a checkpoint to llama.cpp's names and row order.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context as _, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use super::architecture::Size::{Vocab, Width};
use super::architecture::TensorRule;
use super::config::Config;
use crate::files;
use crate::models::gguf::Tensor;
use crate::models::{list_files, select};

/// Where a tensor lies in a checkpoint.
struct Stored {
    shard: Rc<File>,
    /// Of the shard's data, from which the tensor's own offsets count.
    data_offset: usize,
    info: TensorInfo,
}

pub fn tensors(config: &Config, folder: &Path) -> Result<Vec<Tensor<'static>>> {
    let mut unused = read_headers(folder)?;
    let mut tensors = Vec::new();
    let mut take = |from: &str, to: &str, rule: &TensorRule| {
        let name = format!("{from}{}.weight", rule.from);
        let stored = unused.remove(&name).with_context(|| format!("it lacks {name}"))?;
        let shape: Vec<_> = rule.shape.iter().map(|&size| config.size(size)).collect();
        ensure!(
            stored.info.shape == shape,
            "{name} has the shape {:?}, but config.json implies {shape:?}",
            stored.info.shape
        );
        let rotated_head = rule.is_rotated.then_some(config.head_width);
        tensors.push(convert(format!("{to}{}.weight", rule.to), stored, rotated_head)?);
        Ok(())
    };

    take("model.", "", &TensorRule::new("embed_tokens", "token_embd", &[Vocab, Width]))?;
    for layer in 0..config.layers {
        for rule in config.architecture.layer_tensors {
            take(&format!("model.layers.{layer}."), &format!("blk.{layer}."), rule)?;
        }
    }
    take("model.", "", &TensorRule::new("norm", "output_norm", &[Width]))?;
    if !config.ties_output {
        take("", "", &TensorRule::new("lm_head", "output", &[Vocab, Width]))?;
    }

    let is_redundant =
        |name: &&String| *name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq");
    if let Some(extra) = unused.keys().filter(|name| !is_redundant(name)).min() {
        bail!(
            "it has the tensor {extra}, which {} has no place for",
            config.architecture.gguf_name
        );
    }
    tensors.extend(config.rope_divisors().map(|divisors| Tensor {
        name: "rope_freqs.weight".into(),
        shape: vec![divisors.len()],
        row: Box::new(move |_| Ok(divisors.clone())),
    }));
    Ok(tensors)
}

fn read_headers(folder: &Path) -> Result<HashMap<String, Stored>> {
    let mut all = HashMap::new();
    for name in select::safetensors(&list_files(folder)?) {
        let path = folder.join(&name);
        let opened = File::open(&path).and_then(|shard| Ok((Rc::new(shard), files::map(&path)?)));
        let (shard, bytes) = opened.with_context(|| format!("cannot read {name}"))?;
        let (header_bytes, header) =
            SafeTensors::read_metadata(&bytes).with_context(|| format!("{name} is damaged"))?;
        let data_offset = size_of::<u64>() + header_bytes;
        all.extend(header.tensors().into_iter().map(|(name, info)| {
            (name, Stored { shard: Rc::clone(&shard), data_offset, info: info.clone() })
        }));
    }
    Ok(all)
}

/// transformers rotates row `i` of a head with row `i + half`, and llama.cpp rotates neighbours.
/// So with a `rotated_head` width, the two halves of each head are interleaved.
fn convert(name: String, stored: Stored, rotated_head: Option<usize>) -> Result<Tensor<'static>> {
    let Stored { shard, data_offset, info: TensorInfo { dtype, shape, data_offsets } } = stored;
    let widen: fn(&[u8]) -> Vec<f32> = match dtype {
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
    let row_bytes = shape[shape.len() - 1] * dtype.bitsize() / 8;
    // Read and not mapped, since mapped pages would count as this process's memory until the end.
    let row = move |row: usize| {
        let source = rotated_head
            .map_or(row, |head| row / head * head + row % 2 * (head / 2) + row % head / 2);
        let mut bytes = vec![0; row_bytes];
        shard.read_exact_at(
            &mut bytes,
            (data_offset + data_offsets.0 + source * row_bytes) as u64,
        )?;
        Ok(widen(&bytes))
    };
    Ok(Tensor { name, shape, row: Box::new(row) })
}
