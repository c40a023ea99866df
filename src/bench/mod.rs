//! Measurements. Those of a model send requests to a worker, as the server does.

pub mod agent;
pub mod bandwidth;
pub mod cache;
pub mod calls;
pub mod client;
pub mod concurrency;
pub mod fasta;
pub mod overhead;
pub mod perplexity;
mod plot;
pub mod replay;
pub mod requests;
pub mod speculation;
pub mod sweep;
pub mod text;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::server::pool::{ReplyStream, Worker};
use crate::shared::protocol::{Request, Settings, StreamEvent, Usage};
use crate::shared::report::{self, Cell, Format, Table};
use crate::shared::{device, llama};

/// Repeated measurements of one figure.
#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// `values` must not be empty.
    pub fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }
}

/// The items with their places, in reverse on every other repeat, so that a drift favours none.
pub fn alternating<T>(items: &[T], repeat: usize) -> Vec<(usize, &T)> {
    let mut order: Vec<_> = items.iter().enumerate().collect();
    if repeat % 2 == 1 {
        order.reverse();
    }
    order
}

/// The median, the lowest and the highest of the ratios of paired rates.
fn speedup_cells(rates: &[f64], baseline: &[f64]) -> [Cell; 3] {
    if rates.is_empty() || baseline.is_empty() {
        return [Cell::Empty, Cell::Empty, Cell::Empty];
    }
    let ratios = Spread::of(rates.iter().zip(baseline).map(|(rate, baseline)| rate / baseline));
    [ratios.median, ratios.min, ratios.max].map(Cell::Decimal)
}

/// As it is typed on the command line.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or_else(String::new, |value| value.get_name().to_owned())
}

/// For a cache that is deleted afterwards, on the same disk as the real one.
pub fn scratch_folder(beside: &Path) -> Result<tempfile::TempDir> {
    std::fs::create_dir_all(beside)?;
    Ok(tempfile::Builder::new().prefix("bench-").tempdir_in(beside)?)
}

/// Runs a request of one choice to its end.
async fn finish(worker: &Arc<Worker>, request: Request) -> Result<Usage> {
    last_of(worker.generate(rand::random(), request).await?.1).await
}

async fn last_of<T: StreamEvent>(mut events: ReplyStream<T>) -> Result<Usage> {
    loop {
        if let Some(usage) = events.next().await?.final_usage() {
            return Ok(usage.clone());
        }
    }
}

/// As JSON, the table becomes the `rows` of `report`.
pub fn print(table: &Table, mut report: Value, format: Format) -> Result<()> {
    if format != Format::Json {
        return table.print(format);
    }
    report["rows"] = table.json();
    report::print_json(&report)
}

/// What a reader needs to compare one JSON report with another.
pub fn describe_run(model: &str, settings: &Settings) -> Value {
    // On a GPU, a size that nobody has given depends on the placement.
    let gpus = llama::gpus();
    let compute = &settings.compute;
    let size = |size: usize, is_given: bool| (is_given || gpus.is_empty()).then_some(size);
    json!({
        "model": model,
        "machine": {
            "os": device::os_name(),
            "cpu": device::cpu_name(),
            "ram_bytes": device::ram().total_bytes,
            "gpus": gpus,
        },
        "build": {
            "version": env!("CARGO_PKG_VERSION"),
            "llama_cpp_2": llama::BINDINGS_VERSION,
            "features": llama::features(),
        },
        "settings": {
            "ctx_size": settings.ctx_size,
            "threads": compute.threads,
            "batch_size": size(compute.batch_size, settings.given.batch),
            "ubatch_size": size(compute.ubatch_size, settings.given.ubatch),
            "flash_attn": compute.flash_attention,
            "kv_type": compute.kv_type,
            "kv_tier": compute.kv_tier,
            "parallel": settings.parallel,
            "rope_scaling": compute.rope_scaling,
            "speculate": settings.speculation.mode,
            "gpu_layers": settings.gpu_layers,
            "n_cpu_moe": settings.cpu_moe_layers,
            "expert_cache": settings.expert_cache_bytes,
            "tensor_split": settings.tensor_split,
        },
    })
}
