//! A rough estimate of the speed of decoding, by which placements are compared. Each token reads
//! the weights that it uses and all of the KV, and memory is what limits it.

use super::budget::Budget;
use crate::protocol::DeviceUsage;

/// What decoding reaches on a middling card, in unified memory, and in two channels of RAM.
const CARD_BYTES_PER_SECOND: f64 = 300e9;
const UNIFIED_BYTES_PER_SECOND: f64 = 120e9;
const RAM_BYTES_PER_SECOND: f64 = 40e9;

/// `weights_read` are those of one token, and `usage` has the KV at the depth in question.
pub fn tokens_per_second(
    weights_read: &[DeviceUsage],
    usage: &[DeviceUsage],
    budget: &Budget,
) -> f64 {
    let seconds = |device: &str, bytes: u64| {
        let bandwidth = match budget.gpu(device) {
            Some(gpu) if gpu.is_unified => UNIFIED_BYTES_PER_SECOND,
            Some(_) => CARD_BYTES_PER_SECOND,
            None => RAM_BYTES_PER_SECOND,
        };
        bytes as f64 / bandwidth
    };
    let weights = weights_read.iter().map(|device| seconds(&device.name, device.weights_bytes));
    let kv = usage.iter().map(|device| seconds(&device.name, device.kv_bytes));
    weights.chain(kv).sum::<f64>().recip()
}
