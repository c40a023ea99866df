//! `bench speculation`: plain against assisted decoding.
//!
//! Each run has a new worker and `cache_prompt` off, so nothing drafts from an earlier reply.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use clap::ValueEnum;
use tracing::info;

use super::{Spread, text};
use crate::kv::Assistant;
use crate::pool::Worker;
use crate::protocol::{
    Chat, Command, Event, Message, Prompt, Request, Role, Sampling, Settings, Speculate, Usage,
};
use crate::report::{Cell, Table};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Case {
    /// Free prose
    Open,
    Summary,
    /// Renames a variable in a function
    CodeEdit,
    /// Copies a list exactly
    Repetitive,
    /// Copies a list without its numbers
    ListEdit,
}

pub struct Options<'a> {
    pub cases: &'a [Case],
    pub clients: usize,
    pub gen_tokens: usize,
    pub repeat: usize,
}

const TOPICS: [&str; 8] = [
    "a lighthouse keeper",
    "the first winter on Mars",
    "a lost dog",
    "an old piano",
    "a mountain village",
    "a forgotten library",
    "two rival bakers",
    "a night train",
];

const CODE: &str = r#"def summarise(items, limit):
    total = 0
    largest = None
    skipped = []
    for item in items:
        if item.price is None or item.quantity <= 0:
            skipped.append(item.name)
            continue
        cost = item.price * item.quantity
        total += cost
        if largest is None or cost > largest.price * largest.quantity:
            largest = item
    if total > limit:
        raise ValueError(f"the order costs {total}, which is over {limit}")
    return {"total": total, "largest": largest, "skipped": skipped}
"#;

impl Case {
    /// The edits are shown once first, since a small model follows an example better than an order.
    fn turns(self, seed: u64) -> Vec<String> {
        let list = |count, seed, numbered: bool| {
            let line = |(at, line)| {
                if numbered { format!("{}. {line}\n", at + 1) } else { format!("{line}\n") }
            };
            text::sentences(seed).take(count).enumerate().map(line).collect::<String>()
        };
        let copy = |order: &str, numbered| {
            let ask = |count, seed| format!("{order}\n\n{}", list(count, seed, true));
            vec![ask(3, !seed), list(3, !seed, numbered).trim().into(), ask(14, seed)]
        };
        match self {
            Self::Open => {
                vec![format!("Write a long story about {}.", TOPICS[seed as usize % TOPICS.len()])]
            }
            Self::Summary => {
                vec![format!("{}\n\nSummarise this log in one paragraph.", text::prose(200, seed))]
            }
            Self::CodeEdit => vec![format!(
                "Rename `total` to `amount`, and repeat the whole function:\n\n```python\n{CODE}```"
            )],
            Self::Repetitive => copy("Copy this list exactly.", true),
            Self::ListEdit => copy("Copy this list without the numbers.", false),
        }
    }

    fn prompt(self, seed: u64) -> Prompt {
        let roles = [Role::User, Role::Assistant].into_iter().cycle();
        let messages = roles.zip(self.turns(seed)).map(|(role, text)| Message::new(role, text));
        Prompt::Chat(Chat { messages: messages.collect(), ..Chat::default() })
    }
}

/// One row for each placement, drafter and case.
pub async fn run(placements: &[Settings], options: &Options<'_>) -> Result<Table> {
    let mut rows = Vec::new();
    for settings in placements {
        let modes = [&[Speculate::Off][..], &drafters(settings)?].concat();
        let mut runs = BTreeMap::<_, Vec<Vec<Usage>>>::new();
        for repeat in 0..options.repeat {
            let mut order: Vec<_> = modes.iter().copied().enumerate().collect();
            if repeat % 2 == 1 {
                order.reverse();
            }
            for (at, mode) in order {
                info!("run {} of {}, with --speculate {}", repeat + 1, options.repeat, name(mode));
                let worker = Worker::start(
                    Settings { cache: None, logs_requests: false, ..settings.clone() }
                        .with_speculation(mode),
                );
                generate(&worker, vec![Case::Open.prompt(0)], 8).await?;
                for &case in options.cases {
                    let prompts =
                        (0..options.clients).map(|client| case.prompt((repeat + client) as u64));
                    runs.entry((at, case))
                        .or_default()
                        .push(generate(&worker, prompts.collect(), options.gen_tokens).await?);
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
fn drafters(settings: &Settings) -> Result<Vec<Speculate>> {
    Ok(match (settings.speculation.mode, Assistant::choose(settings)?) {
        (Speculate::Auto, None) => vec![Speculate::Lookup],
        (Speculate::Auto, Some(Assistant::Draft(_))) => {
            vec![Speculate::Lookup, Speculate::Draft, Speculate::Auto]
        }
        (Speculate::Auto, Some(_)) => vec![Speculate::Lookup, Speculate::Mtp, Speculate::Auto],
        (mode, _) => vec![mode],
    })
}

async fn generate(worker: &Arc<Worker>, prompts: Vec<Prompt>, tokens: usize) -> Result<Vec<Usage>> {
    let request = Request {
        max_tokens: Some(tokens),
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        cache_prompt: false,
        prompts,
        ..Request::new(Prompt::Tokens(Vec::new()))
    };
    let mut events = worker.send(Command::Generate(Box::new(request))).await?;
    let mut usages = Vec::new();
    while !events.is_complete() {
        if let Event::Finished { usage, .. } = events.next().await? {
            usages.push(*usage);
        }
    }
    Ok(usages)
}

fn compare(plain: &[Vec<Usage>], assisted: &[Vec<Usage>]) -> [Cell; 8] {
    let token_ms = |replies: &Vec<Usage>| {
        let gaps = |usage: &Usage| usage.completion_tokens.saturating_sub(1) as f64;
        let waited: f64 =
            replies.iter().map(|usage| usage.figures.mean_inter_token_ms * gaps(usage)).sum();
        waited / replies.iter().map(gaps).sum::<f64>()
    };
    let total = |count: fn(&Usage) -> usize| assisted.iter().flatten().map(count).sum::<usize>();
    let (drafted, accepted) =
        (total(|usage| usage.draft_tokens), total(|usage| usage.draft_tokens_accepted));
    let speedup = Spread::of(
        plain.iter().zip(assisted).map(|(plain, assisted)| token_ms(plain) / token_ms(assisted)),
    );
    [
        Cell::count(total(|usage| usage.completion_tokens)),
        Cell::Decimal(Spread::of(plain.iter().map(token_ms)).median),
        Cell::Decimal(Spread::of(assisted.iter().map(token_ms)).median),
        Cell::Decimal(speedup.median),
        Cell::Decimal(speedup.min),
        Cell::Decimal(speedup.max),
        Cell::count(drafted),
        if drafted == 0 { Cell::Empty } else { Cell::Decimal(accepted as f64 / drafted as f64) },
    ]
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map_or_else(String::new, |value| value.get_name().to_owned())
}
