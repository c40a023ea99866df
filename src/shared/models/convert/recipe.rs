//! What a family of models says of one checkpoint: all that its GGUF holds, but for the weights' values.

use anyhow::{Result, ensure};

use super::quant::Quant;
use crate::shared::models::gguf::{Tensor, Value};

pub type Metadata = Vec<(String, Value)>;
/// A part of each layer: its name in the checkpoint and in the GGUF, and its shape.
pub type LayerPart<'a> = (&'a str, &'a str, &'a [usize]);

pub struct Recipe {
    pub metadata: Metadata,
    pub layers: usize,
    pub tensors: Vec<Expected>,
    /// Those that come from the config, and not from the checkpoint.
    pub computed: Vec<Tensor<'static>>,
    /// A checkpoint's name for a tensor as `tensors` has it, or `None` if the model does not use it.
    pub rename: fn(&str) -> Option<String>,
}

/// A tensor's name in the checkpoint and in the GGUF, and its shape in the GGUF.
pub struct Expected {
    pub from: String,
    pub to: String,
    pub shape: Vec<usize>,
    pub layout: Layout,
    /// Every value is multiplied by it.
    pub factor: f32,
    /// It keeps single precision unless the model is quantised.
    pub is_exact: bool,
}

/// How the checkpoint has a tensor.
pub enum Layout {
    Same,
    /// The same, or else as this other tensor, to which it is tied.
    Tied(&'static str),
    Transposed,
    /// With so many rows in each matrix, of which the function says which is each of the GGUF's.
    Picked(usize, Box<dyn Fn(usize) -> usize>),
    /// In equal parts, of which these follow the first.
    Stacked(Vec<String>),
    /// It is small, and has this shape. From all its values, the function gives that of a row and a
    /// column in the GGUF.
    Rearranged(Vec<usize>, Rearrangement),
}

pub type Rearrangement = Box<dyn Fn(&[f32], usize, usize) -> f32>;

impl Recipe {
    /// llama.cpp's quantiser knows neither Whisper nor Evo2, so those are quantised as they are written.
    pub fn is_quantised_here(&self) -> bool {
        let is_foreign = |name: &str| name.starts_with("dec.") || name.contains(".filter_");
        self.tensors.iter().any(|tensor| is_foreign(&tensor.to))
    }
}

impl Expected {
    pub fn weight(from: &str, to: &str, shape: &[usize]) -> Self {
        Self::named("weight", from, to, shape)
    }

    /// A weight, and a bias for each of its rows.
    pub fn biased(from: &str, to: &str, shape: &[usize]) -> [Self; 2] {
        [Self::weight(from, to, shape), Self::named("bias", from, to, &shape[..1])]
    }

    /// The parts of every layer, with their biases. A layer's number follows each prefix.
    pub fn layers(count: usize, (from, to): (&str, &str), parts: &[LayerPart]) -> Vec<Self> {
        let of_layer = |layer| {
            parts.iter().flat_map(move |(own, gguf, shape)| {
                Self::biased(&format!("{from}{layer}.{own}"), &format!("{to}{layer}.{gguf}"), shape)
            })
        };
        (0..count).flat_map(of_layer).collect()
    }

    pub fn is_bias(&self) -> bool {
        self.to.ends_with(".bias")
    }

    fn named(kind: &str, from: &str, to: &str, shape: &[usize]) -> Self {
        let from = format!("{from}.{kind}");
        let to = format!("{to}.{kind}");
        Self { from, to, shape: shape.into(), layout: Layout::Same, factor: 1.0, is_exact: false }
    }
}

/// The keys that open a GGUF, and then the architecture's own.
pub fn metadata<'a>(
    architecture: &str,
    settings: impl IntoIterator<Item = (&'a str, Value)>,
) -> Metadata {
    let general = [
        ("general.architecture".into(), Value::Text(architecture.into())),
        ("general.file_type".into(), Value::U32(Quant::F16 as u32)),
    ];
    let own = settings.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value));
    general.into_iter().chain(own).collect()
}

/// llama.cpp's limit, which also keeps a config from asking for endless tensors.
pub fn check_layers(layers: usize) -> Result<()> {
    ensure!(layers <= 512, "it has {layers} layers");
    Ok(())
}
