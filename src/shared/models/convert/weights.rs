//! Maps the tensors of a checkpoint to llama.cpp's names and row order.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use half::{bf16, f16};
use pytorch_reader::DType;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use super::pytorch;
use super::recipe::{Expected, Layout, Recipe};
use crate::shared::files;
use crate::shared::models::gguf::Tensor;
use crate::shared::models::select;

type Rows = Box<dyn Fn(usize) -> io::Result<Vec<f32>>>;

/// Where a tensor lies in a checkpoint.
enum Stored {
    /// With the offset of the shard's data, from which the tensor's own offsets count.
    InShard(Rc<File>, usize, TensorInfo),
    Pickled(pytorch_reader::Tensor),
}

/// Their names and shapes, without their rows.
pub fn outlines(recipe: &Recipe) -> Result<Vec<Tensor<'static>>> {
    let outline = |name: &String, shape: &[usize], is_exact| {
        let values = shape.iter().try_fold(1usize, |values, &size| values.checked_mul(size));
        ensure!(
            values.is_some_and(|values| (1..1 << 40).contains(&values)),
            "config.json gives {name} the shape {shape:?}"
        );
        Ok(Tensor {
            name: name.clone(),
            shape: shape.into(),
            is_exact,
            row: Box::new(|_| Ok(Vec::new())),
        })
    };
    let computed =
        recipe.computed.iter().map(|tensor| outline(&tensor.name, &tensor.shape, tensor.is_exact));
    recipe
        .tensors
        .iter()
        .map(|tensor| outline(&tensor.to, &tensor.shape, tensor.is_exact))
        .chain(computed)
        .collect()
}

pub fn tensors(recipe: &mut Recipe, origin: &Path) -> Result<Vec<Tensor<'static>>> {
    let renamed = |(name, stored): (String, _)| Some(((recipe.rename)(&name)?, stored));
    let pickled = |(name, tensor)| (name, Stored::Pickled(tensor));
    let (stored, implied_by) = match pytorch::is_pytorch(origin) {
        true => (pytorch::tensors(origin)?.into_iter().map(pickled).collect(), "its size"),
        false => (read_headers(origin)?, "config.json"),
    };
    let all: HashMap<_, _> = stored.into_iter().filter_map(renamed).collect();
    let mut unused = BTreeSet::from_iter(all.keys());
    let mut tensors = Vec::new();
    for Expected { from, to, shape, layout, factor, is_exact } in
        std::mem::take(&mut recipe.tensors)
    {
        let mut find = |name: &String, shape: &[usize]| {
            let stored: &Stored = all.get(name).with_context(|| format!("it lacks {name}"))?;
            let own = stored.shape();
            ensure!(
                own == shape,
                "{name} has the shape {own:?}, but {implied_by} implies {shape:?}"
            );
            unused.remove(name);
            stored.rows().map_err(|kind| anyhow!("{name} is stored as {kind}"))
        };
        let with_rows = |rows: usize| {
            let mut own = shape.clone();
            own[shape.len().saturating_sub(2)] = rows;
            own
        };
        let mut row: Rows = match layout {
            Layout::Tied(other) if !all.contains_key(&from) => find(&other.into(), &shape)?,
            Layout::Same | Layout::Tied(_) => find(&from, &shape)?,
            Layout::Transposed => {
                transposed(find(&from, &[shape[1], shape[0]])?, shape[1], shape[0])
            }
            Layout::Picked(rows, source) => {
                let stored = find(&from, &with_rows(rows))?;
                Box::new(move |row| stored(source(row)))
            }
            Layout::Rearranged(own, value) => {
                let rows = 0..own[..own.len() - 1].iter().product();
                let all = rows.map(find(&from, &own)?).collect::<io::Result<Vec<_>>>()?.concat();
                let columns = shape[1];
                Box::new(move |row| Ok((0..columns).map(|at| value(&all, row, at)).collect()))
            }
            Layout::Stacked(others) => {
                let each = shape[0] / (1 + others.len());
                let parts =
                    [&from].into_iter().chain(&others).map(|name| find(name, &with_rows(each)));
                stacked(parts.collect::<Result<_>>()?, (shape.len() > 1).then_some(each))
            }
        };
        if factor != 1.0 {
            row =
                Box::new(move |at| Ok(row(at)?.into_iter().map(|value| value * factor).collect()));
        }
        tensors.push(Tensor { name: to, shape, is_exact, row });
    }
    if let Some(extra) = unused.first() {
        bail!("it has the tensor {extra}, which llama.cpp has no place for");
    }
    tensors.append(&mut recipe.computed);
    Ok(tensors)
}

/// The matrix is held in memory from its first column to its last.
fn transposed(stored: Rows, rows: usize, columns: usize) -> Rows {
    let held = RefCell::new(Vec::new());
    Box::new(move |column| {
        let mut held = held.borrow_mut();
        if held.is_empty() {
            *held = (0..rows).map(&stored).collect::<io::Result<_>>()?;
        }
        let values = held.iter().map(|row| row[column]).collect();
        if column + 1 == columns {
            held.clear();
        }
        Ok(values)
    })
}

/// Parts that have no count of rows are vectors, and make one row together.
fn stacked(parts: Vec<Rows>, rows_each: Option<usize>) -> Rows {
    Box::new(move |row| match rows_each {
        Some(each) => parts[row / each](row % each),
        None => Ok(parts.iter().map(|part| part(0)).collect::<io::Result<Vec<_>>>()?.concat()),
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
            (name, Stored::InShard(Rc::clone(&shard), data_offset, info.clone()))
        }));
    }
    Ok(all)
}

impl Stored {
    fn shape(&self) -> &[usize] {
        match self {
            Self::InShard(.., info) => &info.shape,
            Self::Pickled(tensor) => tensor.shape(),
        }
    }

    /// Unless its values are floats, the error is their type.
    fn rows(&self) -> Result<Rows, String> {
        let dtype = match self {
            Self::InShard(.., info) => info.dtype,
            Self::Pickled(tensor) => match tensor.dtype() {
                DType::BF16 => Dtype::BF16,
                DType::F16 => Dtype::F16,
                DType::F32 => Dtype::F32,
                other => return Err(format!("{other:?}")),
            },
        };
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
            other => return Err(format!("{other:?}")),
        };
        let row_bytes = self.shape().last().unwrap_or(&1) * dtype.bitsize() / 8;
        Ok(match self {
            Self::InShard(shard, data_offset, info) => {
                let shard = Rc::clone(shard);
                let start = data_offset + info.data_offsets.0;
                // Read and not mapped, since mapped pages would count as this process's memory until the end.
                Box::new(move |row| {
                    let mut bytes = vec![0; row_bytes];
                    shard.read_exact_at(&mut bytes, (start + row * row_bytes) as u64)?;
                    Ok(widen(&bytes))
                })
            }
            Self::Pickled(tensor) => pickled_rows(tensor.clone(), row_bytes, widen),
        })
    }
}

/// The tensor is held in memory until each of its rows has been asked for.
fn pickled_rows(
    tensor: pytorch_reader::Tensor,
    row_bytes: usize,
    widen: fn(&[u8]) -> Vec<f32>,
) -> Rows {
    let held = RefCell::new((Vec::new(), 0));
    Box::new(move |row| {
        let (bytes, rows_left) = &mut *held.borrow_mut();
        if *rows_left == 0 {
            let damaged = |error| io::Error::other(format!("it is damaged: {error}"));
            *bytes = tensor.read().map_err(damaged)?;
            *rows_left = bytes.len() / row_bytes;
        }
        let values = widen(&bytes[row * row_bytes..][..row_bytes]);
        *rows_left -= 1;
        if *rows_left == 0 {
            *bytes = Vec::new();
        }
        Ok(values)
    })
}
