//! What a family of models says of one checkpoint: all that its GGUF holds, but for the weights' values.

use crate::models::gguf::{Tensor, Value};

pub type Metadata = Vec<(String, Value)>;

pub struct Recipe {
    pub metadata: Metadata,
    pub layers: usize,
    pub tensors: Vec<Expected>,
    /// Those that come from the config, and not from the checkpoint.
    pub computed: Vec<Tensor<'static>>,
    /// A checkpoint's name for a tensor as `tensors` has it, or `None` if the model does not use it.
    pub rename: fn(&str) -> Option<String>,
}

/// A tensor's name in the checkpoint and in the GGUF.
pub struct Expected {
    pub from: String,
    pub to: String,
    pub shape: Vec<usize>,
    /// The width of a head, if RoPE turns what the tensor gives, so that its rows change their order.
    pub rotated_head: Option<usize>,
}

impl Expected {
    pub fn weight(from: &str, to: &str, shape: &[usize]) -> Self {
        let (from, to) = (format!("{from}.weight"), format!("{to}.weight"));
        Self { from, to, shape: shape.into(), rotated_head: None }
    }

    /// A weight, and a bias for each of its rows.
    pub fn biased(from: &str, to: &str, shape: &[usize]) -> [Self; 2] {
        let (bias_from, bias_to) = (format!("{from}.bias"), format!("{to}.bias"));
        [
            Self::weight(from, to, shape),
            Self { from: bias_from, to: bias_to, shape: vec![shape[0]], rotated_head: None },
        ]
    }
}

/// llama.cpp's limit, which also keeps a config from asking for endless tensors.
pub fn check_layers(layers: usize) -> anyhow::Result<()> {
    anyhow::ensure!(layers <= 512, "it has {layers} layers");
    Ok(())
}
