//! whisper.cpp's own model files, such as `ggml-base.bin`, which are older than GGUF.
//!
//! A file is eleven numbers, the mel filters, the tokens, and then each tensor with its values.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};

use super::Precision;
use super::gguf::Listed;

const MAGIC: &[u8] = b"lmgg";
/// Far beyond any real size, count or length, and small enough that no product of three overflows.
const LARGEST_NUMBER: usize = 1 << 20;
/// Turns its names of tensors into those that T5's GGUFs have, in this order.
const RENAMINGS: [(&str, &str); 16] = [
    ("decoder.token_embedding", "token_embd"),
    ("encoder.", "enc."),
    ("decoder.", "dec."),
    ("blocks.", "blk."),
    ("positional_embedding", "position_embd.weight"),
    ("attn.query", "attn_q"),
    ("attn.key", "attn_k"),
    ("attn.value", "attn_v"),
    ("attn.out", "attn_o"),
    ("attn_ln", "attn_norm"),
    ("mlp_ln", "ffn_norm"),
    ("mlp.0", "ffn_up"),
    ("mlp.2", "ffn_down"),
    ("ln_post", "output_norm"),
    (".ln.", ".output_norm."),
    ("enc.conv", "enc.conv_"),
];

pub(super) struct Contents {
    pub context: usize,
    pub width: usize,
    pub heads: usize,
    /// Those of text, as their bytes.
    pub tokens: Vec<Vec<u8>>,
    pub tensors: Vec<Listed>,
}

struct Reader(BufReader<File>);

/// `None` if it is a file of another kind, or cannot be opened.
pub(super) fn read(path: &Path) -> Result<Option<Contents>> {
    let Ok(mut file) = File::open(path).map(|file| Reader(BufReader::new(file))) else {
        return Ok(None);
    };
    if !file.bytes(MAGIC.len()).is_ok_and(|magic| magic == MAGIC) {
        return Ok(None);
    }
    let damaged = || format!("{} is damaged, or is not a model of whisper.cpp", path.display());
    file.contents().map(Some).with_context(damaged)
}

impl Reader {
    fn contents(&mut self) -> Result<Contents> {
        /// The type of most weights is stored with the version of the quantiser, times this.
        const VERSION_FACTOR: usize = 1000;
        let [_, _, _, encoder_heads, _, context, width, heads, _, _, kind] = self.numbers()?;
        ensure!(encoder_heads == heads, "its encoder and its decoder differ in their heads");
        ensure!(
            kind % VERSION_FACTOR <= 1 || kind / VERSION_FACTOR == 2,
            "it was quantised in a form that ggml no longer reads"
        );
        let [mels, frequencies] = self.numbers()?;
        self.0.seek_relative((mels * frequencies * size_of::<f32>()) as i64)?;
        let [count] = self.numbers()?;
        let token = |_| self.numbers().and_then(|[length]| self.bytes(length));
        let tokens = (0..count).map(token).collect::<Result<_>>()?;
        let mut tensors = Vec::new();
        while !self.0.fill_buf()?.is_empty() {
            tensors.push(self.tensor()?);
        }
        Ok(Contents { context, width, heads, tokens, tensors })
    }

    fn tensor(&mut self) -> Result<Listed> {
        let [dimensions, name_bytes, kind] = self.numbers()?;
        ensure!((1..=3).contains(&dimensions), "a tensor has {dimensions} dimensions");
        let size = |_| self.numbers().map(|[size]| size);
        let shape: Vec<_> = (0..dimensions).map(size).collect::<Result<_>>()?;
        let name = String::from_utf8(self.bytes(name_bytes)?)?;
        let row_bytes = Precision::with_id(kind as u32).and_then(|kind| kind.row_bytes(shape[0]));
        let row_bytes = row_bytes.with_context(|| format!("{name:.80} has an unknown type"))?;
        let offset = self.0.stream_position()?;
        self.0.seek_relative((row_bytes * shape[1..].iter().product::<usize>()) as i64)?;
        let name = RENAMINGS.iter().fold(name, |name, (from, to)| name.replace(from, to));
        Ok(Listed { name, kind: kind as u32, shape, offset })
    }

    fn numbers<const N: usize>(&mut self) -> Result<[usize; N]> {
        let bytes = self.bytes(4 * N)?;
        let numbers =
            std::array::from_fn(|at| u32::from_le_bytes(bytes.as_chunks().0[at]) as usize);
        ensure!(numbers.iter().all(|&number| number <= LARGEST_NUMBER), "a size is absurd");
        Ok(numbers)
    }

    fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).context("it ends early")?;
        Ok(bytes)
    }
}
