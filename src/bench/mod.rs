//! Measurements. They drive the same engine that serves.

pub mod cache;
mod plot;
pub mod speculation;
pub mod sweep;
mod text;

use anyhow::Result;
use serde_json::{Value, json};

use crate::protocol::Settings;
use crate::report::{self, Format, Table};
use crate::{device, llama};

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
    json!({
        "model": model,
        "machine": {
            "os": device::os_name(),
            "cpu": device::cpu_name(),
            "ram_bytes": device::ram().total_bytes,
            "gpus": llama::gpus(),
        },
        "build": {
            "version": env!("CARGO_PKG_VERSION"),
            "llama_cpp_2": llama::BINDINGS_VERSION,
            "features": llama::features(),
        },
        "settings": {
            "ctx_size": settings.ctx_size,
            "threads": settings.compute.threads,
            "batch_size": settings.compute.batch_size,
            "ubatch_size": settings.compute.ubatch_size,
            "flash_attn": settings.compute.flash_attention,
            "kv_type": settings.compute.kv_type,
            "rope_scaling": settings.compute.rope_scaling,
            "speculate": settings.speculation.mode,
            "gpu_layers": settings.gpu_layers,
            "n_cpu_moe": settings.cpu_moe_layers,
            "tensor_split": settings.tensor_split,
        },
    })
}
