//! The precisions that a model can be converted to.

use anyhow::{Context as _, Result};

use crate::shared::models::gguf::{Storage, Tensor};

const Q4_0: Storage = Storage { id: 2, block_values: 32, block_bytes: 18 };
const Q5_0: Storage = Storage { id: 6, block_values: 32, block_bytes: 22 };
const Q8_0: Storage = Storage { id: 8, block_values: 32, block_bytes: 34 };
const Q4_K: Storage = Storage { id: 12, block_values: 256, block_bytes: 144 };
const Q6_K: Storage = Storage { id: 14, block_values: 256, block_bytes: 210 };

/// The values are GGUF's `general.file_type`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Quant {
    F16 = 1,
    Q4_0 = 2,
    Q8_0 = 7,
    Q4KM = 15,
}

impl Quant {
    pub fn parse(tag: &str) -> Result<Self> {
        [Self::F16, Self::Q8_0, Self::Q4_0, Self::Q4KM]
            .into_iter()
            .find(|quant| quant.name().eq_ignore_ascii_case(tag))
            .with_context(|| format!("a model converts to f16, q8_0, q4_0 or q4_k_m, not to {tag}"))
    }

    /// The type that llama.cpp's quantiser gives a tensor, for a plan that is made before it runs.
    pub(super) fn storage(self, tensor: &Tensor, all: &[Tensor], layers: usize) -> Storage {
        let has_own_output = all.iter().any(|other| other.name == "output.weight");
        let output = if has_own_output { "output.weight" } else { "token_embd.weight" };
        let eighth = layers / 8;
        let is_sensitive = match tensor.name.split('.').collect::<Vec<_>>()[..] {
            ["blk", layer, "attn_v" | "ffn_down" | "ffn_down_exps", _] => {
                layer.parse().is_ok_and(|layer: usize| {
                    layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2
                })
            }
            _ => false,
        };
        let wanted: &[Storage] = match self {
            Self::F16 => &[],
            Self::Q8_0 => &[Q8_0],
            _ if tensor.name == output => &[Q6_K, Q8_0],
            Self::Q4_0 => &[Q4_0],
            Self::Q4KM if is_sensitive => &[Q6_K, Q8_0],
            Self::Q4KM => &[Q4_K, Q5_0],
        };
        let fits = |storage: &&Storage| {
            tensor.may_be_rounded() && tensor.width().is_multiple_of(storage.block_values)
        };
        wanted.iter().find(fits).copied().unwrap_or_else(|| tensor.storage())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q4_0 => "q4_0",
            Self::Q8_0 => "q8_0",
            Self::Q4KM => "q4_k_m",
        }
    }
}
