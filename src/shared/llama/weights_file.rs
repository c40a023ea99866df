//! The file of an encoder-decoder, whose graphs are our own: a GGUF, or one of whisper.cpp's.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};

use super::gguf::{Gguf, Listed};
use super::{Precision, WHISPER, whisper_cpp};
use crate::shared::protocol::Token;

const T5: &str = "t5";
const WHISPER_EPSILON: f32 = 1e-5;

pub struct WeightsFile {
    pub path: PathBuf,
    pub is_whisper: bool,
    pub heads: usize,
    pub epsilon: f32,
    pub trained_context: usize,
    /// What T5's decoder starts from.
    pub start_token: Token,
    /// Whisper's, as their bytes.
    pub tokens: Vec<Vec<u8>>,
    /// Those that it must not produce, if the file says.
    pub suppressed: Option<Vec<Token>>,
    pub tensors: HashMap<String, Stored>,
}

#[derive(Clone)]
pub struct Stored {
    pub precision: Precision,
    /// The innermost first, and without any size of one.
    pub shape: Vec<usize>,
    file: Arc<File>,
    offset: u64,
    row_bytes: usize,
}

impl WeightsFile {
    /// `None` for any other model, and for a file that llama.cpp is left to refuse.
    pub fn open(parts: &[PathBuf]) -> Result<Option<Self>> {
        let path = parts[0].clone();
        if let Some(contents) = whisper_cpp::read(&path)? {
            return Ok(Some(Self {
                is_whisper: true,
                heads: contents.heads,
                epsilon: WHISPER_EPSILON,
                trained_context: contents.context,
                start_token: 0,
                tokens: contents.tokens,
                suppressed: None,
                tensors: locate(&path, contents.tensors)?,
                path,
            }));
        }
        let Ok(first) = Gguf::open(&path) else { return Ok(None) };
        let architecture = first.text("general.architecture").unwrap_or_default();
        if ![T5, WHISPER].contains(&&*architecture) {
            return Ok(None);
        }
        let mut tensors = locate(&path, first.tensors())?;
        for part in &parts[1..] {
            tensors.extend(locate(part, Gguf::open(part)?.tensors())?);
        }
        let setting = |key: &str| first.number(&format!("{architecture}.{key}")).unwrap_or(0);
        let is_whisper = architecture == WHISPER;
        let tokens = first.texts("tokenizer.ggml.tokens").filter(|_| is_whisper);
        Ok(Some(Self {
            path,
            is_whisper,
            heads: setting("attention.head_count") as usize,
            epsilon: first
                .fraction("t5.attention.layer_norm_rms_epsilon")
                .unwrap_or(WHISPER_EPSILON),
            trained_context: setting("context_length") as usize,
            start_token: setting("decoder_start_token_id") as Token,
            tokens: tokens.map(|token| token.chars().map(byte_of).collect()).collect(),
            suppressed: first.integers("tokenizer.ggml.suppress_tokens"),
            tensors,
        }))
    }

    pub fn architecture(&self) -> &'static str {
        if self.is_whisper { WHISPER } else { T5 }
    }

    pub fn parameters(&self) -> u64 {
        self.tensors.values().map(|tensor| tensor.shape.iter().product::<usize>() as u64).sum()
    }
}

impl Stored {
    pub fn read(&self) -> Result<Vec<u8>> {
        self.read_at(0, self.row_bytes * self.rows())
    }

    pub fn row(&self, index: usize) -> Result<Vec<f32>> {
        ensure!(index < self.rows(), "a table of {} rows lacks row {index}", self.rows());
        Ok(self.precision.widen(&self.read_at(index * self.row_bytes, self.row_bytes)?))
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    fn read_at(&self, offset: usize, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        let read = self.file.read_exact_at(&mut bytes, self.offset + offset as u64);
        read.map(|()| bytes).context("cannot read the model's file")
    }
}

fn locate(path: &Path, listed: Vec<Listed>) -> Result<HashMap<String, Stored>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let length = file.metadata()?.len();
    let file = Arc::new(file);
    let locate = |Listed { name, kind, mut shape, offset }| {
        shape.retain(|&size| size != 1);
        let precision = Precision::with_id(kind).filter(|_| !shape.contains(&0))?;
        let row_bytes = precision.row_bytes(shape.first().copied().unwrap_or(1))?;
        let stored = Stored { precision, shape, file: Arc::clone(&file), offset, row_bytes };
        let end = offset.checked_add((row_bytes * stored.rows()) as u64)?;
        (end <= length).then_some((name, stored))
    };
    let all: Option<_> = listed.into_iter().map(locate).collect();
    all.with_context(|| format!("{} is damaged or incomplete", path.display()))
}

/// GPT-2's vocabularies spell the bytes that do not print with the letters from U+0100 on.
fn byte_of(letter: char) -> u8 {
    let mut unprintable = (0..=32).chain(127..=160).chain([173]);
    u8::try_from(letter).ok().or_else(|| unprintable.nth(letter as usize - 256)).unwrap_or(b'?')
}
