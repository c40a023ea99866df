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

use super::recipe::{Expected, Recipe};
use crate::files;
use crate::models::gguf::Tensor;
use crate::models::select;

/// Where a tensor lies in a checkpoint.
struct Stored {
    shard: Rc<File>,
    /// Of the shard's data, from which the tensor's own offsets count.
    data_offset: usize,
    info: TensorInfo,
}

/// Their names and shapes, without their rows.
pub fn outlines(recipe: &Recipe) -> Result<Vec<Tensor<'static>>> {
    let outline = |name: &String, shape: &[usize]| {
        let values = shape.iter().try_fold(1usize, |values, &size| values.checked_mul(size));
        ensure!(
            values.is_some_and(|values| (1..1 << 40).contains(&values)),
            "config.json gives {name} the shape {shape:?}"
        );
        Ok(Tensor { name: name.clone(), shape: shape.into(), row: Box::new(|_| Ok(Vec::new())) })
    };
    let computed = recipe.computed.iter().map(|tensor| outline(&tensor.name, &tensor.shape));
    recipe.tensors.iter().map(|tensor| outline(&tensor.to, &tensor.shape)).chain(computed).collect()
}

pub fn tensors(recipe: &mut Recipe, folder: &Path) -> Result<Vec<Tensor<'static>>> {
    let renamed = |(name, stored): (String, _)| Some(((recipe.rename)(&name)?, stored));
    let mut unused: HashMap<_, _> = read_headers(folder)?.into_iter().filter_map(renamed).collect();
    let mut tensors = Vec::new();
    for Expected { from, to, shape, rotated_head } in &recipe.tensors {
        let stored: Stored = unused.remove(from).with_context(|| format!("it lacks {from}"))?;
        ensure!(
            stored.info.shape == *shape,
            "{from} has the shape {:?}, but config.json implies {shape:?}",
            stored.info.shape
        );
        tensors.push(convert(to.clone(), stored, *rotated_head)?);
    }
    if let Some(extra) = unused.keys().min() {
        bail!("it has the tensor {extra}, which llama.cpp has no place for");
    }
    tensors.append(&mut recipe.computed);
    Ok(tensors)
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
