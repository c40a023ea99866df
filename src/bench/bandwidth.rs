//! The memory bandwidth of each device, against which a speed of decoding can be judged.

use std::collections::BTreeMap;

use anyhow::Result;
use tracing::warn;

use crate::shared::protocol::HOST;
use crate::shared::report::{Cell, Table};
use crate::shared::{device, llama};

/// Several times any cache, so that it is the memory that is measured.
const BLOCK_BYTES: u64 = 512 << 20;
/// Vulkan promises no more of one buffer to a shader than this, and some drivers give no more.
const MIN_VULKAN_BLOCK_BYTES: u64 = 128 << 20;

/// Bytes a second, by the device's name.
#[derive(serde::Serialize)]
pub struct Bandwidths(BTreeMap<String, u64>);

impl Bandwidths {
    /// A device that cannot be measured is left out.
    pub fn measure(threads: usize) -> Self {
        let measured = measure_each(threads).filter_map(|(name, _, rate)| {
            Some((name, rate.inspect_err(|error| warn!("{error:#}")).ok()?))
        });
        Self(measured.collect())
    }

    pub fn seconds_for(&self, device: &str, bytes: u64) -> Option<f64> {
        Some(bytes as f64 / *self.0.get(device)? as f64)
    }
}

pub fn run(threads: usize) -> Result<Table> {
    let row = |(name, description, rate): (_, _, Result<u64>)| {
        Ok(vec![Cell::Text(name), Cell::Text(description), Cell::Bytes(rate?)])
    };
    Ok(Table {
        columns: vec!["name", "description", "bytes_per_second"],
        rows: measure_each(threads).map(row).collect::<Result<_>>()?,
    })
}

/// Each device's name, description and bytes a second.
fn measure_each(threads: usize) -> impl Iterator<Item = (String, String, Result<u64>)> {
    let host = (HOST.to_owned(), device::cpu_name(), device::ram().free_bytes);
    let gpus = llama::gpus().into_iter().map(|gpu| (gpu.name, gpu.description, gpu.free_bytes));
    [host].into_iter().chain(gpus).map(move |(name, description, free_bytes)| {
        let measure =
            |bytes: u64| llama::measure_bandwidth(&name, bytes.min(free_bytes / 4), threads);
        let rate = measure(BLOCK_BYTES).or_else(|_| measure(MIN_VULKAN_BLOCK_BYTES));
        (name, description, rate.map(|rate| rate as u64))
    })
}
