//! `bench speculation`: plain against assisted decoding.
//!
//! Each run has a new worker and `cache_prompt` off, so nothing drafts from an earlier reply.

mod cases;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use futures_util::future::try_join_all;
use tracing::info;

pub use self::cases::Case;
use self::cases::Kind;
use super::{Spread, alternating, name, speedup_cells, text};
use crate::server::pool::Worker;
use crate::shared::protocol::{
    Constraint, Defaults, PromptInput, Request, Sampling, Settings, Speculate, Transcribe, Usage,
};
use crate::shared::report::{Cell, Table};
use crate::worker::plan::Assistant;

pub struct Options<'a> {
    /// If there are none, all that suit the model.
    pub cases: &'a [Case],
    pub audio: Option<&'a Path>,
    pub clients: usize,
    /// Of a system prompt, which puts the case that deep.
    pub words: usize,
    pub gen_tokens: usize,
    pub repeat: usize,
}

/// One row for each placement, drafter and case.
pub async fn run(placements: &[Settings], options: &Options<'_>) -> Result<Table> {
    let mut rows = Vec::new();
    let kind = Kind::of(&placements[0])?;
    let cases = if options.cases.is_empty() { kind.cases() } else { options.cases.into() };
    if let Some(&case) = cases.iter().find(|case| !kind.cases().contains(case)) {
        bail!("the case {} does not suit this model", name(case));
    }
    ensure!(
        options.audio.is_some() == (kind == Kind::Whisper),
        "a Whisper needs --audio FILE, and no other model takes it"
    );
    options.audio.map(File::open).transpose().context("cannot read the file of --audio")?;
    for settings in placements {
        let modes = [&[Speculate::Off][..], &drafters(settings, kind)?].concat();
        let mut runs = BTreeMap::<_, Vec<Vec<Usage>>>::new();
        for repeat in 0..options.repeat {
            for (at, &mode) in alternating(&modes, repeat) {
                info!("run {} of {}, with --speculate {}", repeat + 1, options.repeat, name(mode));
                let worker = Worker::start(
                    Settings { cache: None, logs_requests: false, ..settings.clone() }
                        .with_speculation(mode),
                );
                let warm_up = Options { words: 0, gen_tokens: 8, ..*options };
                generate(&worker, kind, Case::Open, 0, &warm_up).await?;
                for &case in &cases {
                    let replies = (0..options.clients).map(|client| {
                        generate(&worker, kind, case, (repeat + client) as u64, options)
                    });
                    runs.entry((at, case)).or_default().push(try_join_all(replies).await?);
                }
                worker.stop().await;
            }
        }
        let layers = match settings.gpu_layers {
            None => "auto".into(),
            Some(u32::MAX) => "all".into(),
            Some(layers) => layers.to_string(),
        };
        for (&(at, case), assisted) in runs.iter().filter(|((at, _), _)| *at > 0) {
            let names = [layers.clone(), name(modes[at]), name(case)].map(Cell::Text);
            rows.push([&names[..], &compare(&runs[&(0, case)], assisted)].concat());
        }
    }
    let columns = vec![
        "gpu_layers",
        "drafter",
        "case",
        "tokens",
        "plain_ms",
        "assisted_ms",
        "speedup",
        "lowest",
        "highest",
        "draft_tokens",
        "acceptance",
    ];
    Ok(Table { columns, rows })
}

/// The one that `--speculate` names, or else each that this model has, and then all together.
fn drafters(settings: &Settings, kind: Kind) -> Result<Vec<Speculate>> {
    let assistant = match kind {
        Kind::T5 | Kind::Whisper => settings.speculation.draft.clone().map(Assistant::Draft),
        Kind::Chat | Kind::Base => Assistant::choose(settings)?,
    };
    Ok(match (settings.speculation.mode, assistant) {
        (Speculate::Auto, None) => vec![Speculate::Lookup],
        (Speculate::Auto, Some(Assistant::Draft(_))) => {
            vec![Speculate::Lookup, Speculate::Draft, Speculate::Auto]
        }
        (Speculate::Auto, Some(_)) => vec![Speculate::Lookup, Speculate::Mtp, Speculate::Auto],
        (mode, _) => vec![mode],
    })
}

async fn generate(
    worker: &Arc<Worker>,
    kind: Kind,
    case: Case,
    seed: u64,
    options: &Options<'_>,
) -> Result<Usage> {
    let Options { words, gen_tokens, audio, .. } = *options;
    if let Some(file) = audio {
        let request = Transcribe { file: file.into(), ..Transcribe::default() };
        return super::last_of(worker.transcribe(rand::random(), request).await?).await;
    }
    let (mut prompt, rules) = case.task(seed);
    let system = (words > 0).then(|| text::prose(words, seed));
    if let Some(text) = case.opening(kind, seed) {
        let text = system.iter().fold(text, |text, before| format!("{before}\n\n{text}"));
        prompt = PromptInput::Text { text, add_special: true };
    }
    Defaults { system, ..Defaults::default() }.fill_prompt(&mut prompt);
    let request = Request {
        max_tokens: Some(gen_tokens),
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        cache_prompt: false,
        constraint: rules.map(|rules| Constraint { rules, field: "the case".into() }),
        ..Request::new([prompt])
    };
    super::finish(worker, request).await
}

fn compare(plain: &[Vec<Usage>], assisted: &[Vec<Usage>]) -> [Cell; 8] {
    let token_ms = |replies: &Vec<Usage>| {
        let gaps = |usage: &Usage| usage.completion_tokens.saturating_sub(1) as f64;
        let waited: f64 =
            replies.iter().map(|usage| usage.stats.mean_inter_token_ms * gaps(usage)).sum();
        waited / replies.iter().map(gaps).sum::<f64>()
    };
    let total = |count: fn(&Usage) -> usize| assisted.iter().flatten().map(count).sum::<usize>();
    let drafted = total(|usage| usage.draft_tokens);
    let accepted = total(|usage| usage.draft_tokens_accepted);
    let rates =
        |runs: &[Vec<Usage>]| runs.iter().map(|run| token_ms(run).recip()).collect::<Vec<_>>();
    let [speedup, lowest, highest] = speedup_cells(&rates(assisted), &rates(plain));
    [
        Cell::count(total(|usage| usage.completion_tokens)),
        Cell::Decimal(Spread::of(plain.iter().map(token_ms)).median),
        Cell::Decimal(Spread::of(assisted.iter().map(token_ms)).median),
        speedup,
        lowest,
        highest,
        Cell::count(drafted),
        if drafted == 0 { Cell::Empty } else { Cell::Decimal(accepted as f64 / drafted as f64) },
    ]
}
