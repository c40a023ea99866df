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
use crate::models::select;

/// llama.cpp's limit.
const MAX_LAYERS: usize = 512;

/// Where a tensor lies in a checkpoint.
struct Stored {
    shard: Rc<File>,
    /// Of the shard's data, from which the tensor's own offsets count.
    data_offset: usize,
    info: TensorInfo,
}

/// A tensor that the config calls for.
struct Expected {
    from: String,
    to: String,
    shape: Vec<usize>,
    is_rotated: bool,
}

fn expected(config: &Config) -> impl Iterator<Item = Expected> {
    let of = |from: &str, to: &str, rule: &TensorRule| Expected {
        from: format!("{from}{}.weight", rule.from),
        to: format!("{to}{}.weight", rule.to),
        shape: rule.shape.iter().map(|&size| config.size(size)).collect(),
        is_rotated: rule.is_rotated,
    };
    let layers = (0..config.layers).flat_map(move |layer| {
        let rules = config.architecture.layer_tensors.iter();
        rules.map(move |rule| of(&format!("model.layers.{layer}."), &format!("blk.{layer}."), rule))
    });
    let output = of("", "", &TensorRule::new("lm_head", "output", &[Vocab, Width]));
    [of("model.", "", &TensorRule::new("embed_tokens", "token_embd", &[Vocab, Width]))]
        .into_iter()
        .chain(layers)
        .chain([of("model.", "", &TensorRule::new("norm", "output_norm", &[Width]))])
        .chain((!config.ties_output).then_some(output))
}

/// Their names and shapes, without their rows.
pub fn outlines(config: &Config) -> Result<Vec<Tensor<'static>>> {
    let outline = |Expected { to, shape, .. }| {
        let values = shape.iter().try_fold(1usize, |values, &size| values.checked_mul(size));
        ensure!(values.is_some_and(|values| values < 1 << 40), "config.json makes {to} too large");
        Ok(Tensor { name: to, shape, row: Box::new(|_| Ok(Vec::new())) })
    };
    ensure!(config.layers <= MAX_LAYERS, "it has {} layers", config.layers);
    expected(config).map(outline).chain(rope_divisors(config).map(Ok)).collect()
}

pub fn tensors(config: &Config, folder: &Path) -> Result<Vec<Tensor<'static>>> {
    let mut unused = read_headers(folder)?;
    let mut tensors = Vec::new();
    for Expected { from, to, shape, is_rotated } in expected(config) {
        let stored = unused.remove(&from).with_context(|| format!("it lacks {from}"))?;
        ensure!(
            stored.info.shape == shape,
            "{from} has the shape {:?}, but config.json implies {shape:?}",
            stored.info.shape
        );
        tensors.push(convert(to, stored, is_rotated.then_some(config.head_width))?);
    }

    let is_redundant =
        |name: &&String| *name == "lm_head.weight" || name.ends_with("rotary_emb.inv_freq");
    if let Some(extra) = unused.keys().filter(|name| !is_redundant(name)).min() {
        bail!(
            "it has the tensor {extra}, which {} has no place for",
            config.architecture.gguf_name
        );
    }
    tensors.extend(rope_divisors(config));
    Ok(tensors)
}

fn rope_divisors(config: &Config) -> Option<Tensor<'static>> {
    config.rope_divisors().map(|divisors| Tensor {
        name: "rope_freqs.weight".into(),
        shape: vec![divisors.len()],
        row: Box::new(move |_| Ok(divisors.clone())),
    })
}

fn read_headers(folder: &Path) -> Result<HashMap<String, Stored>> {
    let mut all = HashMap::new();
    let names =
        select::safetensors(&select::list(folder)?, &|name| files::read_text(&folder.join(name)))?;
    for name in names.into_iter().filter(|name| select::is_weights(name)) {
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
