//! `bench overhead`: the time for which the device stands still, for each token and for each
//! turn. On a GPU a step takes a few milliseconds, so this must be small, whatever the context.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::{Spread, text};
use crate::server::pool::Worker;
use crate::shared::protocol::{
    CacheSettings, Chat, Constraint, Message, PromptInput, Request, Role, Rules, Sampling,
    Settings, Usage, millis,
};
use crate::shared::report::{Cell, Table};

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
    let prompt = worker.tokenize(text, true).await?;
    let mut rows = Vec::new();
    for &depth in depths {
        let turn_ms = warm_turn_ms(&worker, depth, repeat).await?;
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
            let device_ms = |usage: &Usage| usage.stats.decode_phases.device_ms / tokens as f64;
            let busy_share = |usage: &Usage| usage.stats.decode_phases.busy_share();
            let micros = |figure: &dyn Fn(&Usage) -> f64| {
                Cell::Decimal(1e3 * Spread::of(replies.iter().map(figure)).median)
            };
            rows.push(vec![
                Cell::count(depth),
                Cell::text(sampler),
                micros(&device_ms),
                micros(&|usage| usage.stats.mean_inter_token_ms - device_ms(usage)),
                turn_ms.map_or(Cell::Empty, Cell::Decimal),
                micros(&|usage| usage.stats.decode_phases.launch_ms / tokens as f64),
                micros(&|usage| usage.stats.decode_phases.copies_ms / tokens as f64),
                Cell::Decimal(100.0 * Spread::of(replies.iter().map(busy_share)).median),
            ]);
        }
    }
    worker.stop().await;
    let columns = vec![
        "ctx_tokens",
        "sampler",
        "decode_us",
        "outside_us",
        "turn_ms",
        "launch_us",
        "copies_us",
        "busy_percent",
    ];
    Ok(Table { columns, rows })
}

/// For a chat of about `depth` tokens that is all cached but its last message. It is `None` if the
/// context or the template does not take such a chat.
async fn warm_turn_ms(worker: &Arc<Worker>, depth: usize, repeat: usize) -> Result<Option<f64>> {
    const MESSAGE_BYTES: usize = 1000;
    let text = text::prose(depth, 1);
    let tokens = worker.tokenize(text.clone(), false).await?;
    let words: Vec<_> = text.split_inclusive(' ').collect();
    let words_each = MESSAGE_BYTES * words.len() / text.len();
    let message = |(part, role): (&[&str], Role)| Message::new(role, part.concat());
    let parts = words[..words.len() * depth / tokens.len().max(depth)].chunks(words_each);
    let mut messages: Vec<_> =
        parts.zip([Role::User, Role::Assistant].into_iter().cycle()).map(message).collect();
    let mut times = Vec::new();
    for turn in 0..=repeat {
        messages.extend((messages.len() % 2 == 1).then(|| Message::new(Role::Assistant, "Yes.")));
        messages.push(Message::new(Role::User, format!("And then, in part {turn}?")));
        let chat = PromptInput::Chat(Chat { messages: messages.clone(), ..Chat::default() });
        let request = Request { max_tokens: Some(1), ..Request::new([chat]) };
        let started = Instant::now();
        let Ok(usage) = super::finish(worker, request).await else { return Ok(None) };
        times.push(millis(started.elapsed()) - usage.stats.prefill_ms);
    }
    Ok(Some(Spread::of(times.into_iter().skip(1)).median))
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
