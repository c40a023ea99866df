//! `bench overhead`: the time for each token that is spent outside llama.cpp's decode. On a GPU a
//! step takes a few milliseconds, so this must be small, and must not grow with the context.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::{Spread, text};
use crate::pool::Worker;
use crate::protocol::{
    CacheSettings, Constraint, PromptInput, Request, Rules, Sampling, Settings, Usage,
};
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
    let prompt = worker.tokenize(PromptInput::Text { text, add_special: true }).await?;
    let mut rows = Vec::new();
    for &depth in depths {
        let samplers = [
            ("greedy", Some(0.0), None),
            ("default", None, None),
            ("schema", None, Some(records(tokens))),
        ];
        for (sampler, temperature, constraint) in samplers {
            let request = Request {
                max_tokens: Some(tokens + 1),
                sampling: Sampling { temperature, ..Sampling::default() },
                ignore_eos: true,
                constraint,
                ..Request::new([PromptInput::Tokens(prompt[..depth].to_vec())])
            };
            let mut replies = Vec::new();
            for _ in 0..repeat {
                replies.push(super::finish(&worker, request.clone()).await?);
            }
            let device_ms = |usage: &Usage| usage.stats.device_ms / tokens as f64;
            let micros = |figure: &dyn Fn(&Usage) -> f64| {
                Cell::Decimal(1e3 * Spread::of(replies.iter().map(figure)).median)
            };
            rows.push(vec![
                Cell::count(depth),
                Cell::text(sampler),
                micros(&device_ms),
                micros(&|usage| usage.stats.mean_inter_token_ms - device_ms(usage)),
            ]);
        }
    }
    worker.stop().await;
    Ok(Table { columns: vec!["ctx_tokens", "sampler", "decode_us", "outside_us"], rows })
}

/// A list that outlasts `tokens`. The prompt asks for no JSON, so the model must often be corrected.
fn records(tokens: usize) -> Constraint {
    let fields = json!({
        "note": {"type": "string", "maxLength": 80},
        "day": {"type": "string", "format": "date"},
        "count": {"type": "integer", "minimum": 0, "maximum": 999},
        "state": {"enum": ["open", "closed"]},
    });
    let record = json!({"type": "object", "properties": fields, "required": ["note", "day", "count", "state"]});
    let schema = json!({"type": "array", "items": record, "minItems": tokens / 16 + 1});
    Constraint { rules: Rules::Schema(schema), field: "the benchmark's schema".into() }
}
