//! Sweeps as lines to draw and to compare with: this one, or saved ones of ours or ds4-bench's.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;
use serde::Deserialize;

use super::Variant;
use crate::bench::plot::{self, Line, Panel};
use crate::shared::files;
use crate::shared::protocol::{FlashAttention, KvType};

pub struct Series {
    /// Where it comes from.
    pub source: String,
    pub variant: Variant,
    pub rows: Vec<Row>,
}

#[derive(Default, Deserialize)]
pub struct Row {
    pub ctx_tokens: usize,
    pub prefill_tps: f64,
    pub gen_tps: f64,
    /// ds4-bench prints 0 in its last row.
    #[serde(default)]
    pub kvcache_bytes: f64,
    pub kv_type: Option<KvType>,
    pub ubatch_size: Option<usize>,
    pub flash_attn: Option<FlashAttention>,
}

#[derive(Deserialize)]
struct Report {
    rows: Vec<Row>,
}

impl Series {
    /// One for each variant in a sweep's CSV or JSON.
    pub fn read(path: &Path) -> Result<Vec<Self>> {
        let rows = parse(&files::read_text(path)?.to_lowercase())
            .with_context(|| format!("{} is not the CSV or the JSON of a sweep", path.display()))?;
        let are_sound = rows
            .iter()
            .all(|row| [row.prefill_tps, row.gen_tps, row.kvcache_bytes].into_iter().all(is_rate));
        ensure!(
            are_sound && !rows.is_empty(),
            "{} has no rows, or a figure that is out of range",
            path.display()
        );
        let mut series: Vec<Self> = Vec::new();
        for row in rows {
            let Row { kv_type, ubatch_size, flash_attn, .. } = row;
            let variant = Variant { kv_type, ubatch_size, flash_attn };
            match series.iter_mut().find(|series| series.variant == variant) {
                Some(series) => series.rows.push(row),
                None => series.push(Self {
                    source: path.display().to_string(),
                    variant,
                    rows: vec![row],
                }),
            }
        }
        series.iter_mut().for_each(|series| series.rows.sort_by_key(|row| row.ctx_tokens));
        Ok(series)
    }

    fn line(&self, figure: fn(&Row) -> f64) -> Line {
        let points = self.rows.iter().map(|row| (row.ctx_tokens as f64, figure(row)));
        Line {
            name: format!("{} {}", self.source, self.variant).trim().into(),
            points: points.filter(|&(_, value)| value > 0.0).collect(),
        }
    }
}

fn parse(text: &str) -> Result<Vec<Row>> {
    if text.trim_start().starts_with('{') {
        return Ok(serde_json::from_str::<Report>(text)?.rows);
    }
    // A spreadsheet or a page may have put a title above the table, and rules and notes in and below it.
    let mut lines =
        text.lines().map(str::trim_end).zip(1..).skip_while(|(line, _)| {
            !["ctx_tokens", "gen_tps"].iter().all(|name| line.contains(name))
        });
    let (header, _) = lines.next().context("no line names the columns ctx_tokens and gen_tps")?;
    let delimiter =
        *b"|\t;".iter().find(|&&mark| header.contains(char::from(mark))).unwrap_or(&b',');
    let is_row = |(line, _): &(&str, usize)| {
        line.contains(char::from(delimiter)) && line.contains(|c: char| c.is_ascii_digit())
    };
    let (rows, numbers): (Vec<_>, Vec<_>) = lines.filter(is_row).unzip();
    let table = [header].into_iter().chain(rows).collect::<Vec<_>>().join("\n");
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .trim(csv::Trim::All)
        .flexible(true)
        .from_reader(table.as_bytes());
    let columns = reader.headers()?.clone();
    let row = |(record, number): (csv::Result<csv::StringRecord>, usize)| {
        let record = record?;
        let cells: csv::StringRecord =
            (0..columns.len()).map(|at| plain_number(record.get(at).unwrap_or_default())).collect();
        // The reader does not say which cell it refuses, so each is read alone.
        for (column, cell) in columns.iter().zip(&cells) {
            ensure!(
                is_sound(column, cell),
                "line {number} has `{cell:.40}` in the column {column}"
            );
        }
        cells.deserialize(Some(&columns)).with_context(|| format!("in line {number}"))
    };
    reader.records().zip(numbers).map(row).collect()
}

fn is_sound(column: &str, cell: &str) -> bool {
    let is_count = cell.parse::<usize>().is_ok();
    match column {
        "ctx_tokens" => is_count,
        "prefill_tps" | "gen_tps" | "kvcache_bytes" => cell.parse().is_ok_and(is_rate),
        "ubatch_size" => cell.is_empty() || is_count,
        "kv_type" => cell.is_empty() || KvType::from_str(cell, false).is_ok(),
        "flash_attn" => ["", "auto", "on", "off"].contains(&cell),
        _ => true,
    }
}

fn is_rate(value: f64) -> bool {
    (0.0..1e18).contains(&value)
}

/// Without a decimal comma, or the unit that our own tables give to bytes.
fn plain_number(cell: &str) -> String {
    // 1,234 could be either, and is left to be refused.
    let is_decimal = cell.split_once(',').is_some_and(|(_, digits)| digits.len() != 3);
    let cell = if is_decimal { cell.replace(',', ".") } else { cell.into() };
    cell.parse::<bytesize::ByteSize>()
        .ok()
        .filter(|_| cell.ends_with('b'))
        .map_or(cell, |size| size.0.to_string())
}

pub fn draw<'a>(
    series: impl Iterator<Item = &'a Series> + Clone,
    title: &str,
    path: &Path,
) -> Result<()> {
    let panel = |title, figure| Panel {
        title,
        lines: series.clone().map(|series| series.line(figure)).collect(),
    };
    let panels = [
        panel("prefill, tokens/s", |row| row.prefill_tps),
        panel("decode, tokens/s", |row| row.gen_tps),
        panel("KV, MiB", |row| row.kvcache_bytes / f64::from(1 << 20)),
    ];
    plot::write(path, title, "context, tokens", &panels)
}
