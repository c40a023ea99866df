//! `bench perplexity`: how well the model predicts a text, with each type of KV.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use tracing::warn;

use crate::server::pool::Worker;
use crate::shared::progress;
use crate::shared::protocol::{Event, KvType, PromptInput, Request, Settings, Speculate, Token};
use crate::shared::report::{Cell, Table};

/// A token's logprob, and the token that the model would have chosen in its place.
type Score = (f64, Token);

pub async fn run(mut settings: Settings, text: &str, chunk: usize) -> Result<Table> {
    settings =
        Settings { cache: None, logs_requests: false, ..settings }.with_speculation(Speculate::Off);
    let mut rows = Vec::new();
    let mut exact = Vec::new();
    for kv_type in KvType::ALL {
        settings.compute.kv_type = kv_type;
        let worker = Worker::start(settings.clone());
        let scored = score(&worker, text, chunk, kv_type).await;
        worker.stop().await;
        let (scores, bytes_per_token) = match scored {
            Err(error) if kv_type != KvType::F16 => {
                warn!("no figures for {}: {error:#}", kv_type.name());
                continue;
            }
            scored => scored?,
        };
        if exact.is_empty() {
            exact.clone_from(&scores);
        }
        let mean = |term: fn(&Score, &Score) -> f64| {
            scores.iter().zip(&exact).map(|(own, exact)| term(own, exact)).sum::<f64>()
                / scores.len() as f64
        };
        let stats = [
            mean(|own, _| -own.0).exp(),
            100.0 * mean(|own, exact| exact.0 - own.0).exp_m1(),
            mean(|own, exact| (own.0 - exact.0).abs()),
            100.0 * mean(|own, exact| f64::from(own.1 == exact.1)),
        ];
        let counts =
            [Cell::text(kv_type.name()), Cell::Count(bytes_per_token), Cell::count(scores.len())];
        rows.push([&counts[..], &stats.map(Cell::Decimal)].concat());
    }
    let columns = vec![
        "kv_type",
        "kv_bytes_per_token",
        "tokens",
        "perplexity",
        "change_percent",
        "mean_logprob_change",
        "same_choice_percent",
    ];
    Ok(Table { columns, rows })
}

/// Each chunk starts from nothing, so its first token is not scored.
async fn score(
    worker: &Arc<Worker>,
    text: &str,
    chunk: usize,
    kv_type: KvType,
) -> Result<(Vec<Score>, u64)> {
    let tokenize = |text: &str, add_special| worker.tokenize(text.into(), add_special);
    let start = tokenize("", true).await?;
    let tokens = tokenize(text, false).await?;
    ensure!(tokens.len() > 1, "the text has fewer than two tokens");
    let bar = progress::count(kv_type.name(), tokens.len());
    let mut scores = Vec::new();
    for part in tokens.chunks(chunk) {
        let prompt = PromptInput::Tokens([&start, part].concat());
        let request = Request {
            max_tokens: Some(0),
            prompt_logprobs: Some(1),
            cache_prompt: false,
            ..Request::new([prompt])
        };
        let (_, mut events) = worker.generate(rand::random(), request).await?;
        while !events.is_complete() {
            if let Event::Scored { tokens, .. } = events.next().await? {
                bar.inc(tokens.len() as u64);
                scores.extend(tokens.iter().filter_map(|token| {
                    Some((f64::from(token.chosen.logprob), token.top.first()?.token))
                }));
            }
        }
    }
    Ok((scores, worker.ledger().await.context("the worker gave no ledger")?.kv_bytes_per_token))
}
