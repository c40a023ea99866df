//! A sweep's results as a table, as JSON and as a plot.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::Run;
use super::sample::Sample;
use super::series::{self, Row, Series};
use crate::bench::bandwidth::Bandwidths;
use crate::bench::{Spread, describe_run};
use crate::shared::report::{self, Cell, Format, Table};

/// Exactly those of ds4-bench, so that its plots and tables compare.
const COLUMNS: [&str; 9] = [
    "ctx_tokens",
    "prefill_tokens",
    "prefill_tps",
    "gen_tokens",
    "gen_tps",
    "gen_first_ms",
    "gen_steady_tokens",
    "gen_steady_tps",
    "kvcache_bytes",
];

pub struct Sweep {
    pub(super) runs: Vec<Run>,
    pub(super) earlier: Vec<Series>,
}

#[derive(serde::Serialize)]
struct Rates {
    prefill_tps: Spread,
    gen_tps: Spread,
    gen_first_ms: Spread,
    gen_steady_tps: Spread,
}

impl Rates {
    fn of(samples: &[Sample]) -> Self {
        let spread = |figure: fn(&Sample) -> f64| Spread::of(samples.iter().map(figure));
        Self {
            prefill_tps: spread(Sample::prefill_rate),
            gen_tps: spread(Sample::decode_rate),
            gen_first_ms: spread(Sample::first_step_ms),
            gen_steady_tps: spread(Sample::steady_rate),
        }
    }
}

impl Sweep {
    pub fn print(&self, model: &str, format: Format) -> Result<()> {
        let table = self.table(format);
        if format != Format::Json {
            return table.print(format);
        }
        let first = &self.runs[0];
        let mut report = describe_run(model, &first.settings);
        report["settings"]["gen_tokens"] = json!(first.samples[0][0].decoded());
        report["settings"]["repeat"] = json!(first.samples[0].len());
        for (varied, _) in first.variant.cells() {
            report["settings"][varied] = Value::Null;
        }
        let bandwidths = Bandwidths::measure(first.settings.compute.threads);
        report["machine"]["bytes_per_second"] = json!(bandwidths);
        let has_one_kv_type = first.variant.kv_type.is_none();
        report["kv_fit"] = if has_one_kv_type { kv_fit(&first.series().rows) } else { Value::Null };
        report["rows"] = table.json();
        for (at, (run, _, samples)) in self.visits().enumerate() {
            let share = |sample: &Sample| run.bandwidth_share(sample, &bandwidths);
            let shares: Option<Vec<_>> = samples.iter().map(share).collect();
            report["rows"][at]["bandwidth_share"] =
                json!(shares.map(|shares| Spread::of(shares.into_iter()).median));
            report["rows"][at]["spread"] = json!(Rates::of(samples));
            report["rows"][at]["phases"] = phases(samples);
        }
        report::print_json(&report)
    }

    pub fn plot(&self, model: &str, path: &Path) -> Result<()> {
        let source = if self.earlier.is_empty() { "" } else { "this run" };
        let named = |run: &Run| Series { source: source.into(), ..run.series() };
        let own: Vec<_> = self.runs.iter().map(named).collect();
        series::draw(own.iter().chain(&self.earlier), &format!("{model}: context sweep"), path)
    }

    /// By frontier, so that the variants stand side by side.
    fn visits(&self) -> impl Iterator<Item = (&Run, usize, &[Sample])> {
        let mut visits = Vec::new();
        for run in &self.runs {
            let frontiers = run.frontiers.iter().zip(&run.samples);
            visits.extend(frontiers.map(|(&frontier, samples)| (run, frontier, &samples[..])));
        }
        visits.sort_by_key(|&(_, frontier, _)| frontier);
        visits.into_iter()
    }

    fn table(&self, format: Format) -> Table {
        // The CSV keeps its columns, so that it can be compared with in turn.
        let has_ratios = format != Format::Csv && !self.earlier.is_empty();
        let has_experts = format != Format::Csv
            && self.visits().any(|(.., samples)| samples[0].expert_cache.is_some());
        let row = |(run, frontier, samples): (&Run, usize, &[Sample])| {
            let first = &samples[0];
            let rates = Rates::of(samples);
            let mut row = vec![
                Cell::count(frontier),
                Cell::count(first.prefill.prefill_tokens),
                Cell::Decimal(rates.prefill_tps.median),
                Cell::count(first.decoded()),
                Cell::Decimal(rates.gen_tps.median),
                Cell::Decimal(rates.gen_first_ms.median),
                Cell::count(first.steady_tokens()),
                Cell::Decimal(rates.gen_steady_tps.median),
                Cell::Count(first.prefill.kv_bytes),
            ];
            row.extend(run.variant.cells().into_iter().map(|(_, cell)| cell));
            if has_experts {
                row.push(Cell::Bytes(first.expert_cache.map_or(0, |(_, after)| after.bytes)));
                row.push(Cell::Decimal(
                    Spread::of(samples.iter().map(Sample::expert_hit_share)).median,
                ));
            }
            if has_ratios {
                let ratios = |before: &Row| {
                    [
                        rates.prefill_tps.median / before.prefill_tps,
                        rates.gen_tps.median / before.gen_tps,
                    ]
                };
                let ratios = self.counterpart(run, frontier).map(ratios);
                row.extend(
                    ratios.map_or([Cell::Empty, Cell::Empty], |ratios| ratios.map(Cell::Decimal)),
                );
            }
            row
        };
        let mut columns = Vec::from(COLUMNS);
        columns.extend(self.runs[0].variant.cells().into_iter().map(|(column, _)| column));
        if has_experts {
            columns.extend(["expert_cache_bytes", "expert_hit_share"]);
        }
        if has_ratios {
            columns.extend(["prefill_ratio", "gen_ratio"]);
        }
        Table { columns, rows: self.visits().map(row).collect() }
    }

    /// In the earlier sweep: of the same variant, or of its only one.
    fn counterpart(&self, run: &Run, frontier: usize) -> Option<&Row> {
        let is_like = |series: &&Series| series.variant == run.variant || self.earlier.len() == 1;
        self.earlier.iter().find(is_like)?.rows.iter().find(|row| row.ctx_tokens == frontier)
    }
}

impl Run {
    fn series(&self) -> Series {
        let row = |(&ctx_tokens, samples): (&usize, &Vec<Sample>)| Row {
            ctx_tokens,
            prefill_tps: Rates::of(samples).prefill_tps.median,
            gen_tps: Rates::of(samples).gen_tps.median,
            kvcache_bytes: samples[0].prefill.kv_bytes as f64,
            ..Row::default()
        };
        let rows = self.frontiers.iter().zip(&self.samples).map(row).collect();
        Series { source: String::new(), variant: self.variant, rows }
    }

    /// How much of a decode step it would take just to read its weights and the KV once. That has
    /// no meaning where the card and the CPU read experts at the same time.
    fn bandwidth_share(&self, sample: &Sample, bandwidths: &Bandwidths) -> Option<f64> {
        if sample.expert_cache.is_some() {
            return None;
        }
        let seconds = |(device, bytes): &(String, u64)| bandwidths.seconds_for(device, *bytes);
        let reading: f64 =
            self.weights_read.iter().chain(&sample.kv_read).map(seconds).sum::<Option<_>>()?;
        Some(reading * 1e3 * sample.decode_steps() as f64 / sample.decode_ms())
    }
}

/// Of the run whose decoding took the median time, so that they add up.
fn phases(samples: &[Sample]) -> Value {
    let mut runs: Vec<_> = samples.iter().collect();
    runs.sort_by(|a, b| a.decode_ms().total_cmp(&b.decode_ms()));
    let median = runs[runs.len() / 2];
    json!({
        "queue_ms": median.prefill.queue_ms,
        "prefill": median.prefill.prefill_phases,
        "decode": median.decode_phases(),
    })
}

/// The least-squares line through the KV sizes. One frontier gives none.
fn kv_fit(rows: &[Row]) -> Value {
    if rows.len() < 2 {
        return Value::Null;
    }
    let mean = |term: &dyn Fn(f64, f64) -> f64| {
        let terms = rows.iter().map(|row| term(row.ctx_tokens as f64, row.kvcache_bytes));
        terms.sum::<f64>() / rows.len() as f64
    };
    let tokens = mean(&|x, _| x);
    let bytes = mean(&|_, y| y);
    let slope = mean(&|x, y| (x - tokens) * (y - bytes)) / mean(&|x, _| (x - tokens).powi(2));
    json!({"fixed_bytes": (bytes - slope * tokens).round(), "bytes_per_token": slope})
}
