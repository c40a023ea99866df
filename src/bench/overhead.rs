//! `bench overhead`: the time for each token that is spent outside llama.cpp's decode. On a GPU a
//! step takes a few milliseconds, so this must be small, and must not grow with the context.

use std::path::Path;

use anyhow::Result;

use super::{Spread, text};
use crate::pool::Worker;
use crate::protocol::{CacheSettings, Prompt, Request, Sampling, Settings, Usage};
use crate::report::{Cell, Table};

pub async fn run(
    settings: Settings,
    beside: &Path,
    depths: &[usize],
    tokens: usize,
    repeat: usize,
) -> Result<Table> {
    let folder = super::scratch_folder(beside)?;
    let cache =
        settings.cache.clone().map(|cache| CacheSettings { folder: folder.path().into(), ..cache });
    let worker = Worker::start(Settings { cache, logs_requests: false, ..settings });
    let text = text::prose(depths.iter().copied().max().unwrap_or(0), 0);
    let prompt = worker.tokenize(Prompt::Text { text, add_special: true }).await?;
    let mut rows = Vec::new();
    for &depth in depths {
        for (sampler, temperature) in [("greedy", Some(0.0)), ("default", None)] {
            let request = Request {
                max_tokens: Some(tokens + 1),
                sampling: Sampling { temperature, ..Sampling::default() },
                ignore_eos: true,
                ..Request::new([Prompt::Tokens(prompt[..depth].to_vec())])
            };
            let mut replies = Vec::new();
            for _ in 0..repeat {
                replies.push(super::finish(&worker, request.clone()).await?);
            }
            let device_ms = |usage: &Usage| usage.figures.device_ms / tokens as f64;
            let micros = |figure: &dyn Fn(&Usage) -> f64| {
                Cell::Decimal(1e3 * Spread::of(replies.iter().map(figure)).median)
            };
            rows.push(vec![
                Cell::count(depth),
                Cell::text(sampler),
                micros(&device_ms),
                micros(&|usage| usage.figures.mean_inter_token_ms - device_ms(usage)),
            ]);
        }
    }
    worker.stop().await;
    Ok(Table { columns: vec!["ctx_tokens", "sampler", "decode_us", "outside_us"], rows })
}
