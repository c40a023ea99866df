//! Maps the tensors of a checkpoint to llama.cpp's names and row order.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context as _, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use super::recipe::{Expected, Layout, Recipe};
use crate::shared::files;
use crate::shared::models::gguf::Tensor;
use crate::shared::models::select;

type Rows = Box<dyn Fn(usize) -> io::Result<Vec<f32>>>;

/// Where a tensor lies in a checkpoint.
struct Stored {
    shard: Rc<File>,
    /// Of the shard's data, from which the tensor's own offsets count.
    data_offset: usize,
    info: TensorInfo,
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

pub fn tensors(recipe: &mut Recipe, folder: &Path) -> Result<Vec<Tensor<'static>>> {
    let renamed = |(name, stored): (String, _)| Some(((recipe.rename)(&name)?, stored));
    let all: HashMap<_, _> = read_headers(folder)?.into_iter().filter_map(renamed).collect();
    let mut unused = BTreeSet::from_iter(all.keys());
    let mut tensors = Vec::new();
    for Expected { from, to, shape, layout, factor, is_exact } in
        std::mem::take(&mut recipe.tensors)
    {
        let mut find = |name: &String, shape: &[usize]| {
            let stored: &Stored = all.get(name).with_context(|| format!("it lacks {name}"))?;
            let own = &stored.info.shape;
            ensure!(
                own == shape,
                "{name} has the shape {own:?}, but config.json implies {shape:?}"
            );
            unused.remove(name);
            stored.rows().with_context(|| format!("{name} is stored as {:?}", stored.info.dtype))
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
            (name, Stored { shard: Rc::clone(&shard), data_offset, info: info.clone() })
        }));
    }
    Ok(all)
}

impl Stored {
    /// `None` unless its values are floats.
    fn rows(&self) -> Option<Rows> {
        let TensorInfo { dtype, ref shape, data_offsets } = self.info;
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
            _ => return None,
        };
        let row_bytes = shape[shape.len() - 1] * dtype.bitsize() / 8;
        let shard = Rc::clone(&self.shard);
        let start = self.data_offset + data_offsets.0;
        // Read and not mapped, since mapped pages would count as this process's memory until the end.
        Some(Box::new(move |row| {
            let mut bytes = vec![0; row_bytes];
            shard.read_exact_at(&mut bytes, (start + row * row_bytes) as u64)?;
            Ok(widen(&bytes))
        }))
    }
}
