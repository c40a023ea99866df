//! Writes GGUF files, version 3, a row at a time.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

use half::f16;
use half::vec::HalfFloatVecExt;

const ALIGNMENT: u64 = 32;

pub enum Value {
    U8(u8),
    #[allow(dead_code, reason = "only the tests write split files")]
    U16(u16),
    U32(u32),
    #[allow(dead_code, reason = "only the tests' models have any")]
    U64(u64),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    /// All of one kind.
    List(Vec<Value>),
}

pub struct Tensor<'a> {
    pub name: String,
    /// Outermost first, as in safetensors.
    pub shape: Vec<usize>,
    /// Half precision would cost it too much.
    pub is_exact: bool,
    pub row: Box<dyn Fn(usize) -> io::Result<Vec<f32>> + 'a>,
}

/// One of ggml's types.
#[derive(Clone, Copy)]
pub struct Storage {
    pub id: u32,
    pub block_values: usize,
    pub block_bytes: usize,
}

impl Tensor<'_> {
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// llama.cpp needs norms, routers, convolution kernels and tables that it adds in full precision.
    pub fn may_be_rounded(&self) -> bool {
        let marks =
            [".filter_", "gate_inp", "token_types", "position_embd", "cls.output", "attn_rel_b"];
        self.shape.len() > 1
            && self.width() >= 32
            && !marks.iter().any(|mark| self.name.contains(mark))
    }

    fn is_half(&self) -> bool {
        self.may_be_rounded() && !self.is_exact
    }

    /// As `write` stores it.
    pub fn storage(&self) -> Storage {
        let block_bytes = if self.is_half() { 2 } else { 4 };
        Storage { id: self.is_half().into(), block_values: 1, block_bytes }
    }

    /// A row as `write` stores it.
    pub fn encode(&self, row: &[f32]) -> io::Result<Vec<u8>> {
        if !self.is_half() {
            return Ok(row.iter().flat_map(|value| value.to_le_bytes()).collect());
        }
        let halves = Vec::<f16>::from_f32_slice(row);
        if !halves.iter().all(|half| half.is_finite()) {
            return Err(io::Error::other(format!("{} has values that f16 cannot hold", self.name)));
        }
        Ok(halves.iter().flat_map(|half| half.to_le_bytes()).collect())
    }
}

/// All that comes before the tensors' data, and the size of that data.
pub fn header(
    metadata: &[(String, Value)],
    tensors: &[Tensor],
    storage: impl Fn(&Tensor) -> Storage,
) -> (Vec<u8>, u64) {
    let mut header = [&b"GGUF"[..], &3u32.to_le_bytes()].concat();
    header.extend(
        [tensors.len(), metadata.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()),
    );
    for (key, value) in metadata {
        put_text(&mut header, key);
        header.extend(value.kind().to_le_bytes());
        value.put(&mut header);
    }
    let mut offset = 0u64;
    for tensor in tensors {
        put_text(&mut header, &tensor.name);
        header.extend((tensor.shape.len() as u32).to_le_bytes());
        header.extend(tensor.shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        let Storage { id, block_values, block_bytes } = storage(tensor);
        header.extend(id.to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset +=
            ((tensor.values() / block_values * block_bytes) as u64).next_multiple_of(ALIGNMENT);
    }

    header.resize(header.len().next_multiple_of(ALIGNMENT as usize), 0);
    (header, offset)
}

pub fn write(path: &Path, metadata: &[(String, Value)], tensors: &[Tensor]) -> io::Result<()> {
    write_encoded(
        path,
        metadata,
        tensors,
        |tensor| tensor.storage(),
        |tensor, row| tensor.encode(row),
    )
}

/// `encode` gives a row in its tensor's `storage`.
pub fn write_encoded(
    path: &Path,
    metadata: &[(String, Value)],
    tensors: &[Tensor],
    storage: impl Fn(&Tensor) -> Storage,
    encode: impl Fn(&Tensor, &[f32]) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 20, File::create(path)?);
    out.write_all(&header(metadata, tensors, storage).0)?;
    for tensor in tensors {
        for index in 0..tensor.values() / tensor.width() {
            out.write_all(&encode(tensor, &(tensor.row)(index)?)?)?;
        }
        pad(&mut out)?;
    }
    out.flush()
}

impl Value {
    fn kind(&self) -> u32 {
        match self {
            Self::U8(_) => 0,
            Self::U16(_) => 2,
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::Text(_) => 8,
            Self::List(_) => 9,
            Self::U64(_) => 10,
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::U8(value) => out.push(*value),
            Self::U16(value) => out.extend(value.to_le_bytes()),
            Self::U32(value) => out.extend(value.to_le_bytes()),
            Self::U64(value) => out.extend(value.to_le_bytes()),
            Self::I32(value) => out.extend(value.to_le_bytes()),
            Self::F32(value) => out.extend(value.to_le_bytes()),
            Self::Bool(value) => out.push(u8::from(*value)),
            Self::Text(text) => put_text(out, text),
            Self::List(items) => {
                out.extend(
                    items.first().unwrap_or(&Self::Text(String::new())).kind().to_le_bytes(),
                );
                out.extend((items.len() as u64).to_le_bytes());
                items.iter().for_each(|item| item.put(out));
            }
        }
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

fn pad(out: &mut BufWriter<File>) -> io::Result<()> {
    let position = out.stream_position()?;
    out.write_all(&vec![0; (position.next_multiple_of(ALIGNMENT) - position) as usize])
}
