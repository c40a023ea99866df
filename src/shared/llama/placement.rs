//! How a model is to be loaded.

use super::Gpu;
use crate::shared::protocol::Loading;

/// Which weights go to which device.
#[derive(Debug, Clone, Default)]
pub struct Placement {
    pub gpus: Vec<Gpu>,
    /// Layers on GPUs, counted from the last. The output is one of them.
    pub gpu_layers: u32,
    /// The experts of this many first layers stay in RAM.
    pub cpu_moe_layers: u32,
    /// Without it, llama.cpp computes the experts that are in RAM in its own way.
    pub expert_caching: Option<ExpertCaching>,
    /// Each GPU's share of the layers.
    pub shares: Vec<f32>,
    pub loading: Loading,
}

#[derive(Debug, Clone, Copy)]
pub struct ExpertCaching {
    /// With a cap that the user has set, it is used whether or not it pays.
    pub most_bytes: Option<u64>,
    /// Of each card.
    pub kept_free_share: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reading {
    Whole,
    /// Reads no weights and allocates nothing: its contexts only tell what they would take.
    DryRun,
}
