//! A sweep's results as a table, as JSON and as a plot.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::earlier::{Earlier, Row};
use super::sample::Sample;
use crate::bench::plot::{self, Line, Panel};
use crate::bench::{Spread, describe_run};
use crate::protocol::Settings;
use crate::report::{self, Cell, Format, Table};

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
    pub(super) settings: Settings,
    pub(super) frontiers: Vec<usize>,
    /// For each frontier, one from each repeat.
    pub(super) samples: Vec<Vec<Sample>>,
    pub(super) earlier: Option<Earlier>,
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
            gen_tps: spread(|sample| sample.decode_rate(0)),
            gen_first_ms: spread(|sample| sample.steps[0].1),
            gen_steady_tps: spread(|sample| sample.decode_rate(1)),
        }
    }
}

impl Sweep {
    pub fn print(&self, model: &str, format: Format) -> Result<()> {
        let mut table = self.table();
        // The CSV keeps its nine columns, so that it can be compared with in turn.
        if let Some(earlier) = self.earlier.as_ref().filter(|_| format != Format::Csv) {
            table.columns.extend(["prefill_ratio", "gen_ratio"]);
            for ((row, &frontier), samples) in
                table.rows.iter_mut().zip(&self.frontiers).zip(&self.samples)
            {
                let (now, before) = (
                    Rates::of(samples),
                    earlier.rows.iter().find(|row| row.ctx_tokens == frontier),
                );
                let ratios = before.map(|before| {
                    [
                        now.prefill_tps.median / before.prefill_tps,
                        now.gen_tps.median / before.gen_tps,
                    ]
                });
                row.extend(
                    ratios.map_or([Cell::Empty, Cell::Empty], |ratios| ratios.map(Cell::Decimal)),
                );
            }
        }
        if format != Format::Json {
            return table.print(format);
        }
        let mut report = describe_run(model, &self.settings);
        report["settings"]["gen_tokens"] = json!(self.samples[0][0].decoded(0));
        report["settings"]["repeat"] = json!(self.samples[0].len());
        report["kv_fit"] = self.kv_fit();
        report["rows"] = table.json();
        for (at, samples) in self.samples.iter().enumerate() {
            report["rows"][at]["spread"] = json!(Rates::of(samples));
        }
        report::print_json(&report)
    }

    pub fn plot(&self, model: &str, path: &Path) -> Result<()> {
        const MIB: f64 = (1 << 20) as f64;
        let panel = |title, figure, before: fn(&Row) -> f64| {
            let earlier = self.earlier.iter().map(|earlier| {
                let points = earlier.rows.iter().map(|row| (row.ctx_tokens as f64, before(row)));
                Line {
                    name: earlier.name.clone(),
                    points: points.filter(|&(_, value)| value > 0.0).collect(),
                }
            });
            Panel {
                title,
                lines: [Line { name: "this run".into(), points: self.points(figure) }]
                    .into_iter()
                    .chain(earlier)
                    .collect(),
            }
        };
        let panels = [
            panel(
                "prefill, tokens/s",
                |samples| Rates::of(samples).prefill_tps.median,
                |row| row.prefill_tps,
            ),
            panel(
                "decode, tokens/s",
                |samples| Rates::of(samples).gen_tps.median,
                |row| row.gen_tps,
            ),
            panel(
                "KV, MiB",
                |samples| samples[0].kv_bytes as f64 / MIB,
                |row| row.kvcache_bytes / MIB,
            ),
        ];
        plot::write(path, &format!("{model}: context sweep"), "context, tokens", &panels)
    }

    fn table(&self) -> Table {
        let row = |(&frontier, samples): (&usize, &Vec<Sample>)| {
            let (first, rates) = (&samples[0], Rates::of(samples));
            vec![
                Cell::count(frontier),
                Cell::count(first.prefill_tokens),
                Cell::Decimal(rates.prefill_tps.median),
                Cell::count(first.decoded(0)),
                Cell::Decimal(rates.gen_tps.median),
                Cell::Decimal(rates.gen_first_ms.median),
                Cell::count(first.decoded(1)),
                Cell::Decimal(rates.gen_steady_tps.median),
                Cell::Count(first.kv_bytes),
            ]
        };
        Table {
            columns: COLUMNS.into(),
            rows: self.frontiers.iter().zip(&self.samples).map(row).collect(),
        }
    }

    fn points(&self, figure: fn(&[Sample]) -> f64) -> Vec<(f64, f64)> {
        self.frontiers
            .iter()
            .zip(&self.samples)
            .map(|(&frontier, samples)| (frontier as f64, figure(samples)))
            .collect()
    }

    /// The least-squares line through the KV sizes. One frontier gives none.
    fn kv_fit(&self) -> Value {
        let points = self.points(|samples| samples[0].kv_bytes as f64);
        if points.len() < 2 {
            return Value::Null;
        }
        let mean = |term: &dyn Fn(f64, f64) -> f64| {
            points.iter().map(|&(x, y)| term(x, y)).sum::<f64>() / points.len() as f64
        };
        let (tokens, bytes) = (mean(&|x, _| x), mean(&|_, y| y));
        let slope = mean(&|x, y| (x - tokens) * (y - bytes)) / mean(&|x, _| (x - tokens).powi(2));
        json!({"fixed_bytes": (bytes - slope * tokens).round(), "bytes_per_token": slope})
    }
}
