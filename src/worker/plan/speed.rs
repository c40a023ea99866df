//! Rough estimates of speed, by which placements are compared. Memory limits decoding, since each
//! token reads the weights that it uses and all of the KV. Arithmetic and the link limit a prefill.

use super::budget::Budget;
use super::placed::Facts;
use crate::shared::protocol::{DeviceUsage, HOST};

/// What decoding reaches on a middling card, in unified memory, and in two channels of RAM.
const CARD_BYTES_PER_SECOND: f64 = 300e9;
const UNIFIED_BYTES_PER_SECOND: f64 = 120e9;
const RAM_BYTES_PER_SECOND: f64 = 40e9;
const LINK_BYTES_PER_SECOND: f64 = 12e9;
/// In products with weights. Attention reaches half of it.
const CARD_OPERATIONS_PER_SECOND: f64 = 30e12;
const UNIFIED_OPERATIONS_PER_SECOND: f64 = 5e12;
const CPU_OPERATIONS_PER_SECOND: f64 = 0.5e12;
/// A layer whose experts are in RAM has the card wait for the host.
const SECONDS_AT_A_ROUTER: f64 = 50e-6;

/// A model as it is placed, with a context of some depth.
pub struct Estimate<'a> {
    pub facts: Facts,
    pub weights_read: Vec<DeviceUsage>,
    pub usage: &'a [DeviceUsage],
    pub budget: &'a Budget,
    pub layers_with_experts_in_ram: u32,
    pub expert_cache_bytes: u64,
}

impl Estimate<'_> {
    pub fn decode_rate(&self) -> f64 {
        let seconds = |device: &str, bytes: f64| {
            bytes
                / self.on(
                    device,
                    [CARD_BYTES_PER_SECOND, UNIFIED_BYTES_PER_SECOND, RAM_BYTES_PER_SECOND],
                )
        };
        // About what the routing of real models gives.
        let hit_share = 1.0 - (1.0 - self.cached_share()).powi(5);
        let weights = |read: &DeviceUsage| {
            let hits = read.cacheable_bytes as f64 * hit_share;
            seconds(&read.name, read.weights_bytes as f64 - hits) + hits / CARD_BYTES_PER_SECOND
        };
        let reading: f64 = self.weights_read.iter().map(weights).sum();
        let kv: f64 =
            self.usage.iter().map(|device| seconds(&device.name, device.kv_bytes as f64)).sum();
        (reading + kv + f64::from(self.layers_with_experts_in_ram) * SECONDS_AT_A_ROUTER).recip()
    }

    /// Of the tokens that come at this depth. `kv_values` is how many each of them attends to.
    pub fn prefill_rate(&self, pass_tokens: usize, kv_values: u64) -> f64 {
        let weights = |devices: &[DeviceUsage]| {
            devices.iter().map(|device| device.weights_bytes as f64).sum::<f64>()
        };
        let used_share = weights(&self.weights_read) / weights(self.usage);
        let products = 2.0 * self.facts.parameters as f64 * used_share;
        let attention = 2.0 * kv_values as f64 * f64::from(self.facts.queries_per_key);
        // A GPU takes over the large batches of weights that are in RAM.
        let fastest = self.usage.last().map_or(HOST, |device| &device.name);
        let rates =
            [CARD_OPERATIONS_PER_SECOND, UNIFIED_OPERATIONS_PER_SECOND, CPU_OPERATIONS_PER_SECOND];
        let computing = (products + 2.0 * attention) / self.on(fastest, rates);
        let sent = match fastest {
            HOST => 0,
            _ => self.usage[0].weights_bytes.saturating_sub(self.expert_cache_bytes),
        };
        let sending = sent as f64 / LINK_BYTES_PER_SECOND / pass_tokens as f64;
        let overlaps = self.cached_share() > 0.0;
        if overlaps { computing.max(sending) } else { computing + sending }.recip()
    }

    fn cached_share(&self) -> f64 {
        let cacheable: u64 = self.usage.iter().map(|device| device.cacheable_bytes).sum();
        self.expert_cache_bytes as f64 / cacheable.max(1) as f64
    }

    fn on(&self, device: &str, [card, unified, cpu]: [f64; 3]) -> f64 {
        match self.budget.gpu(device) {
            Some(gpu) if gpu.is_unified => unified,
            Some(_) => card,
            None => cpu,
        }
    }
}
