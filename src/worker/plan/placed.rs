//! What a plan asks of a model that has been given a placement.

use anyhow::Result;

use super::models::Assistant;
use crate::shared::llama::{Placement, Shape};
use crate::shared::protocol::{Compute, DeviceUsage};

/// Places the model, with a drafter or without.
pub type Open<'a> = &'a dyn Fn(Option<&Assistant>, &Placement) -> Result<Box<dyn Placed>>;

/// A dry run of its file, or the sizes of its entry in the catalogue.
pub trait Placed {
    fn facts(&self) -> Facts;
    /// What decoding one token reads of the weights.
    fn weights_read(&self) -> Vec<DeviceUsage>;
    /// With a context of this shape, and a draft context for `parallel` sequences. The host is first.
    fn usage(&self, compute: &Compute, shape: Shape, parallel: usize) -> Result<Vec<DeviceUsage>>;
    /// Fails if llama.cpp refuses the settings, whatever the memory.
    fn try_context(&self, compute: &Compute, shape: Shape) -> Result<Trial>;
}

/// They are as `Model` has them, and hold for every placement.
#[derive(Clone, Copy)]
pub struct Facts {
    pub layers: u32,
    pub trained_context: usize,
    pub trained_rope_scale: f32,
    pub max_positions: usize,
    pub short_rope_cells: Option<usize>,
    pub parameters: u64,
    pub queries_per_key: u32,
    pub has_experts: bool,
    pub has_state_per_sequence: bool,
    pub bears_quantised_kv: bool,
    pub bears_several_slots: bool,
}

/// What only a context can tell.
#[derive(Clone, Copy)]
pub struct Trial {
    /// What the devices could compute with, however much memory they had.
    pub max_cells: usize,
    pub unsupported_head: Option<usize>,
    /// For the prompt cache's fingerprint.
    pub state_form: Option<&'static str>,
}
