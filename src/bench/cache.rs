//! `bench cache`: the time to the first token of a prompt that is new, live, on disk, and on disk
//! after a restart. It uses real workers, and a cache of its own that it deletes afterwards.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use tracing::info;

use super::plot::{self, Line, Panel};
use super::{Spread, describe_run, text};
use crate::server::pool::Worker;
use crate::shared::protocol::{CacheSettings, PromptInput, Request, Settings, Token, millis};
use crate::shared::report::{self, Cell, Format, Table};

const COLUMNS: [&str; 7] = [
    "prompt_tokens",
    "cold_ms",
    "live_ms",
    "disk_ms",
    "restart_ms",
    "restart_cached_tokens",
    "restart_speedup",
];

pub struct Report {
    settings: Settings,
    /// For each length, one trial from each repeat.
    lengths: Vec<(usize, Vec<Trial>)>,
}

struct Trial {
    /// Cold, live, from disk, after a restart.
    times_ms: [f64; 4],
    restart_cached: usize,
}

pub async fn run(
    settings: Settings,
    beside: &Path,
    lengths: &[usize],
    repeat: usize,
) -> Result<Report> {
    let folder = super::scratch_folder(beside)?;
    let cache = Some(CacheSettings { folder: folder.path().to_owned(), bytes: u64::MAX });
    // With one slot, any other prompt pushes the measured one out to the disk.
    let settings = Settings { cache, parallel: Some(1), logs_requests: false, ..settings };
    let mut worker = Worker::start(settings.clone());
    let context = worker.ready().await?.context_tokens;
    ensure!(
        lengths.iter().all(|&length| length < context),
        "a prompt must be shorter than the context of {context} tokens"
    );

    let mut report =
        Report { settings, lengths: lengths.iter().map(|&length| (length, Vec::new())).collect() };
    let mut seeds = 0..;
    for _ in 0..repeat {
        for ((length, trials), seed) in report.lengths.iter_mut().zip(&mut seeds) {
            let (prompt, other) = (
                prompt(&worker, *length, 2 * seed).await?,
                prompt(&worker, 8, 2 * seed + 1).await?,
            );
            first_token(&worker, &other).await?;
            let (cold, _) = first_token(&worker, &prompt).await?;
            let (live, _) = first_token(&worker, &prompt).await?;
            first_token(&worker, &other).await?;
            let (disk, _) = first_token(&worker, &prompt).await?;
            worker.stop().await;
            worker = Worker::start(report.settings.clone());
            worker.ready().await?;
            let (restart, restart_cached) = first_token(&worker, &prompt).await?;
            info!("{length} tokens: {cold:.0} ms cold, {restart:.0} ms after a restart");
            trials.push(Trial { times_ms: [cold, live, disk, restart], restart_cached });
        }
    }
    worker.stop().await;
    Ok(report)
}

/// Opens with its seed, so that it shares next to nothing with any other.
async fn prompt(worker: &Arc<Worker>, length: usize, seed: u64) -> Result<Vec<Token>> {
    let text = format!("{seed}. {}", text::prose(length, seed));
    let mut tokens = worker.tokenize(text, true).await?;
    tokens.truncate(length);
    Ok(tokens)
}

/// The wait as the server sees it, and how many tokens were cached.
async fn first_token(worker: &Arc<Worker>, prompt: &[Token]) -> Result<(f64, usize)> {
    let request =
        Request { max_tokens: Some(1), ..Request::new([PromptInput::Tokens(prompt.to_vec())]) };
    let started = Instant::now();
    let usage = super::finish(worker, request).await?;
    Ok((millis(started.elapsed()), usage.cached_tokens))
}

fn spreads(trials: &[Trial]) -> [Spread; 4] {
    [0, 1, 2, 3].map(|case| Spread::of(trials.iter().map(|trial| trial.times_ms[case])))
}

impl Report {
    pub fn print(&self, model: &str, format: Format) -> Result<()> {
        let row = |(length, trials): &(usize, Vec<Trial>)| {
            let times = spreads(trials).map(|spread| spread.median);
            let cached = trials.iter().map(|trial| trial.restart_cached).min().unwrap_or(0);
            [
                &[Cell::count(*length)][..],
                &times.map(Cell::Decimal),
                &[Cell::count(cached), Cell::Decimal(times[0] / times[3])],
            ]
            .concat()
        };
        let table = Table { columns: COLUMNS.into(), rows: self.lengths.iter().map(row).collect() };
        if format != Format::Json {
            return table.print(format);
        }
        let mut report = describe_run(model, &self.settings);
        report["rows"] = table.json();
        for (at, (_, trials)) in self.lengths.iter().enumerate() {
            report["rows"][at]["spread"] = COLUMNS[1..]
                .iter()
                .zip(spreads(trials))
                .map(|(&name, spread)| (name, json!(spread)))
                .collect();
        }
        report::print_json(&report)
    }

    pub fn plot(&self, model: &str, path: &Path) -> Result<()> {
        let titles = ["cold, ms", "live, ms", "from disk, ms", "after a restart, ms"];
        let panel = |(case, title): (usize, &'static str)| {
            let points = self
                .lengths
                .iter()
                .map(|(length, trials)| (*length as f64, spreads(trials)[case].median));
            Panel { title, lines: vec![Line { name: model.into(), points: points.collect() }] }
        };
        let panels: Vec<_> = titles.into_iter().enumerate().map(panel).collect();
        plot::write(path, &format!("{model}: time to first token"), "prompt, tokens", &panels)
    }
}
