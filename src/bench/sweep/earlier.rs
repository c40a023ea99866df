//! An earlier sweep's CSV, ours or ds4-bench's, to compare with.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;

use crate::files;

pub struct Earlier {
    pub name: String,
    pub rows: Vec<Row>,
}

#[derive(Deserialize)]
pub struct Row {
    pub ctx_tokens: usize,
    pub prefill_tps: f64,
    pub gen_tps: f64,
    /// ds4-bench prints 0 in its last row.
    #[serde(default)]
    pub kvcache_bytes: f64,
}

impl Earlier {
    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?.to_lowercase();
        let mut reader =
            csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(text.as_bytes());
        let rows: Result<Vec<Row>, _> = reader.deserialize().collect();
        let rows = rows.with_context(|| format!("{} is not the CSV of a sweep", path.display()))?;
        let is_rate = |value: f64| (0.0..1e18).contains(&value);
        let are_sound = rows
            .iter()
            .all(|row| [row.prefill_tps, row.gen_tps, row.kvcache_bytes].into_iter().all(is_rate));
        ensure!(
            are_sound && !rows.is_empty(),
            "{} has no rows, or a figure that is out of range",
            path.display()
        );
        Ok(Self { name: path.file_name().unwrap_or_default().to_string_lossy().into(), rows })
    }
}
