//! A model's weights on their device, and the tables that stay in its file.

use std::collections::HashMap;

use anyhow::Result;

use super::sizes::{Family, Sizes};
use crate::shared::llama::{Device, Precision, Reading, Stored, Tensor, Tensors, WeightsFile};
use crate::shared::protocol::Token;

pub struct Weights {
    pub sizes: Sizes,
    pub epsilon: f32,
    pub device: Device,
    tensors: Tensors,
    indexes: HashMap<String, usize>,
    embeddings: Stored,
    /// Whisper's, of the reply.
    positions: Option<Stored>,
    /// T5's, of the encoder and of the decoder: by bucket and head.
    pub distance_biases: Option<[Vec<Vec<f32>>; 2]>,
}

impl Weights {
    pub fn load(file: &WeightsFile, device: Device, reading: Reading) -> Result<Self> {
        let sizes = Sizes::of(file)?;
        let stored = |name: &str| &file.tensors[name];
        let shapes = sizes.tensors();
        // ggml adds only in single precision.
        let precision = |name: &str| match stored(name) {
            added if added.shape.len() == 1 || name.contains("position_embd") => Precision::F32,
            matrix => matrix.precision,
        };
        let described = shapes.iter().map(|(name, shape)| (precision(name), &shape[..]));
        let tensors = Tensors::new(device, described, reading)?;
        if reading == Reading::Whole {
            for (index, (name, _)) in shapes.iter().enumerate() {
                let own = stored(name).precision;
                let mut bytes = stored(name).read()?;
                if own != precision(name) {
                    bytes = Precision::F32.narrow(&own.widen(&bytes));
                }
                tensors.set(index, &bytes);
            }
        }
        let biases = |side: &str| {
            let table = stored(&format!("{side}.blk.0.attn_rel_b.weight"));
            (0..table.rows()).map(|bucket| table.row(bucket)).collect::<Result<_>>()
        };
        let is_t5 = matches!(sizes.family, Family::T5 { .. });
        Ok(Self {
            sizes,
            epsilon: file.epsilon,
            device,
            tensors,
            indexes: shapes.into_iter().map(|(name, _)| name).zip(0..).collect(),
            embeddings: stored("token_embd.weight").clone(),
            positions: (!is_t5).then(|| stored("dec.position_embd.weight").clone()),
            distance_biases: if is_t5 { Some([biases("enc")?, biases("dec")?]) } else { None },
        })
    }

    pub fn bytes(&self) -> u64 {
        self.tensors.bytes
    }

    pub fn get(&self, name: &str) -> Option<Tensor<'_>> {
        self.indexes.get(name).map(|&index| self.tensors.get(index))
    }

    /// A row for each token, of which the first is at position `start`.
    pub fn embed(&self, tokens: &[Token], start: usize) -> Result<Vec<f32>> {
        let mut rows = Vec::new();
        for (&token, position) in tokens.iter().zip(start..) {
            let mut row = self.embeddings.row(token as usize)?;
            if let Some(positions) = &self.positions {
                row.iter_mut().zip(positions.row(position)?).for_each(|(sum, more)| *sum += more);
            }
            rows.append(&mut row);
        }
        Ok(rows)
    }
}
