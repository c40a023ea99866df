//! The precisions that a model can be converted to.

use anyhow::{Context as _, Result};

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
            .with_context(|| {
                format!("safetensors convert to f16, q8_0, q4_0 or q4_k_m, not to {tag}")
            })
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
