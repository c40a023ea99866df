//! The memory bandwidth of each device, against which a speed of decoding can be judged.

use anyhow::Result;

use crate::protocol::HOST;
use crate::report::{Cell, Table};
use crate::{device, llama};

/// Several times any cache, so that it is the memory that is measured.
const BLOCK_BYTES: u64 = 512 << 20;
/// Vulkan promises no more of one buffer to a shader than this, and some drivers give no more.
const MIN_VULKAN_BLOCK_BYTES: u64 = 128 << 20;

pub fn run(threads: usize) -> Result<Table> {
    let host = (HOST.to_owned(), device::cpu_name(), device::ram().free_bytes);
    let gpus = llama::gpus().into_iter().map(|gpu| (gpu.name, gpu.description, gpu.free_bytes));
    let row = |(name, description, free_bytes): (String, String, u64)| {
        let measure =
            |bytes: u64| llama::measure_bandwidth(&name, bytes.min(free_bytes / 4), threads);
        let rate = measure(BLOCK_BYTES).or_else(|_| measure(MIN_VULKAN_BLOCK_BYTES))?;
        Ok(vec![Cell::Text(name), Cell::Text(description), Cell::Bytes(rate as u64)])
    };
    Ok(Table {
        columns: vec!["name", "description", "bytes_per_second"],
        rows: [host].into_iter().chain(gpus).map(row).collect::<Result<_>>()?,
    })
}
