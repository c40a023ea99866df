//! A model's sizes, and the tensors that they imply.

use anyhow::{Context as _, Result, ensure};

use crate::shared::llama::WeightsFile;

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    pub vocab: usize,
    pub width: usize,
    /// Of all heads together.
    pub attention_width: usize,
    pub heads: usize,
    pub feed_forward: usize,
    pub encoder_layers: usize,
    pub decoder_layers: usize,
    pub family: Family,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Family {
    /// It has biases, and a table of positions for each side.
    Whisper { mels: usize, source_positions: usize, reply_positions: usize },
    /// It adds to each score of attention by how far apart the two tokens are.
    T5 { buckets: usize, is_gated: bool, ties_output: bool },
}

/// By name, with the innermost size first.
pub type Shapes = Vec<(String, Vec<usize>)>;

impl Family {
    pub fn takes_input_of(self, other: Self) -> bool {
        self == other || matches!((self, other), (Self::T5 { .. }, Self::T5 { .. }))
    }
}

impl Sizes {
    /// Checks that the file has every tensor, in its right shape.
    pub fn of(file: &WeightsFile) -> Result<Self> {
        Self::read(file).with_context(|| format!("cannot load {}", file.path.display()))
    }

    /// The bands of sound that it hears, if it is Whisper.
    pub fn mels(&self) -> Option<usize> {
        if let Family::Whisper { mels, .. } = self.family { Some(mels) } else { None }
    }

    pub(super) fn output_name(&self) -> &'static str {
        match self.family {
            Family::T5 { ties_output: false, .. } => "output.weight",
            _ => "token_embd.weight",
        }
    }

    /// Those that a device computes with.
    pub(super) fn tensors(&self) -> Shapes {
        let Self { width, attention_width, feed_forward, .. } = *self;
        let mut parts: Shapes =
            vec![("enc.output_norm".into(), vec![width]), ("dec.output_norm".into(), vec![width])];
        for (side, layers) in [("enc", self.encoder_layers), ("dec", self.decoder_layers)] {
            for layer in 0..layers {
                let mut add = |name: &str, shape: &[usize]| {
                    parts.push((format!("{side}.blk.{layer}.{name}"), shape.into()))
                };
                for kind in ["attn"].into_iter().chain((side == "dec").then_some("cross_attn")) {
                    add(&format!("{kind}_norm"), &[width]);
                    for part in ["q", "k", "v"] {
                        add(&format!("{kind}_{part}"), &[width, attention_width]);
                    }
                    add(&format!("{kind}_o"), &[attention_width, width]);
                }
                add("ffn_norm", &[width]);
                add("ffn_up", &[width, feed_forward]);
                add("ffn_down", &[feed_forward, width]);
                if let Family::T5 { is_gated: true, .. } = self.family {
                    add("ffn_gate", &[width, feed_forward]);
                }
            }
        }
        let mut tensors = vec![(self.output_name().to_owned(), vec![width, self.vocab])];
        if let Family::Whisper { mels, source_positions, .. } = self.family {
            parts.push(("enc.conv_1".into(), vec![3, mels, width]));
            parts.push(("enc.conv_2".into(), vec![3, width, width]));
            let biased = parts.iter().filter(|(name, _)| !name.ends_with("attn_k"));
            tensors.extend(
                biased.map(|(name, shape)| (format!("{name}.bias"), vec![shape[shape.len() - 1]])),
            );
            tensors.push(("enc.position_embd.weight".into(), vec![width, source_positions]));
        }
        tensors.extend(parts.into_iter().map(|(name, shape)| (name + ".weight", shape)));
        tensors
    }

    /// Those of which a step needs a few rows, which are read from the file.
    fn tables(&self) -> Shapes {
        let table = |name: &str, width, rows| (format!("{name}.weight"), vec![width, rows]);
        let mut tables = match self.family {
            Family::Whisper { reply_positions, .. } => {
                vec![table("dec.position_embd", self.width, reply_positions)]
            }
            Family::T5 { buckets, .. } => ["enc.blk.0.attn_rel_b", "dec.blk.0.attn_rel_b"]
                .map(|name| table(name, self.heads, buckets))
                .into(),
        };
        tables.push(table("token_embd", self.width, self.vocab));
        tables
    }

    fn read(file: &WeightsFile) -> Result<Self> {
        let has = |name: &str| file.tensors.contains_key(&format!("{name}.weight"));
        let size = |name: &str, dimension: usize| {
            let stored = file.tensors.get(&format!("{name}.weight"));
            let size = stored.and_then(|stored| stored.shape.get(dimension).copied());
            size.with_context(|| format!("it has no usable {name}.weight"))
        };
        let layers = |side| (0..).take_while(|at| has(&format!("{side}.blk.{at}.attn_q"))).count();
        let family = match file.is_whisper {
            true => Family::Whisper {
                mels: size("enc.conv_1", 1)?,
                source_positions: size("enc.position_embd", 1)?,
                reply_positions: size("dec.position_embd", 1)?,
            },
            false => Family::T5 {
                buckets: size("enc.blk.0.attn_rel_b", 1)?,
                is_gated: has("enc.blk.0.ffn_gate"),
                ties_output: !has("output"),
            },
        };
        let sizes = Self {
            vocab: size("token_embd", 1)?,
            width: size("token_embd", 0)?,
            attention_width: size("dec.blk.0.attn_q", 1)?,
            heads: file.heads,
            feed_forward: size("enc.blk.0.ffn_up", 1)?,
            encoder_layers: layers("enc"),
            decoder_layers: layers("dec"),
            family,
        };
        ensure!(sizes.attention_width.is_multiple_of(sizes.heads), "it has {} heads", sizes.heads);
        ensure!(!has("enc.blk.1.attn_rel_b"), "each of its layers has its own bias, as in UMT5");
        ensure!((0..sizes.vocab as i32).contains(&file.start_token), "it lacks its first token");
        for (name, shape) in [sizes.tensors(), sizes.tables()].concat() {
            let stored = file.tensors.get(&name).with_context(|| format!("it lacks {name}"))?;
            ensure!(
                stored.shape == shape,
                "{name} has the shape {:?}, not {shape:?}",
                stored.shape
            );
        }
        Ok(sizes)
    }
}
