//! `bench requests`: streamed requests of several sizes, and an agent's turns.

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Value, json};
use tracing::info;

use super::client::{Answer, Failure, Target, nonce};
use super::{Spread, alternating, name, speedup_cells, text};
use crate::shared::report::{self, Cell, Format, Table};

const AGENT_TURNS: usize = 6;
const AGENT_WORDS_A_TURN: usize = 96;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Case {
    MixedShort,
    MixedMedium,
    MixedLong,
    RepetitiveShort,
    Agent,
}

pub struct Options {
    pub cases: Vec<Case>,
    pub repeat: usize,
    pub gen_tokens: usize,
}

/// Called half-way through the agent's turns.
pub type Restart<'a> = &'a dyn Fn(&Target) -> Result<()>;

/// One case on one target: an answer for each turn.
struct Run {
    nonce: String,
    turns: Result<Vec<Answer>, Failure>,
}

pub struct Report {
    options: Options,
    targets: Vec<Target>,
    /// By case, then target, then repeat.
    runs: Vec<Vec<Vec<Run>>>,
}

impl Case {
    fn words(self) -> usize {
        match self {
            Self::MixedShort | Self::RepetitiveShort => 256,
            Self::MixedMedium => 2048,
            Self::MixedLong => 8192,
            Self::Agent => 1536,
        }
    }
}

pub fn run(targets: Vec<Target>, options: Options, restart: Option<Restart>) -> Result<Report> {
    let mut runs = Vec::new();
    for &case in &options.cases {
        let mut by_target: Vec<Vec<Run>> = targets.iter().map(|_| Vec::new()).collect();
        for repeat in 0..options.repeat {
            info!("{}, run {} of {}", name(case), repeat + 1, options.repeat);
            let nonce = nonce();
            for (at, target) in alternating(&targets, repeat) {
                _ = target.warm_up();
                let turns = match case {
                    Case::Agent => {
                        converse(target, &nonce, repeat as u64, options.gen_tokens, restart)?
                    }
                    _ => target
                        .ask(question(case, &nonce, repeat as u64), options.gen_tokens)
                        .map(|answer| vec![answer]),
                };
                by_target[at].push(Run { nonce: nonce.clone(), turns });
            }
        }
        runs.push(by_target);
    }
    Ok(Report { options, targets, runs })
}

/// `cache_prompt` is off, so that no reply is drafted from an earlier one.
fn question(case: Case, nonce: &str, seed: u64) -> Value {
    let (text, order) = match case {
        Case::RepetitiveShort => (
            format!("{}\n", text::prose(16, seed)).repeat(case.words() / 16),
            "Repeat these lines, and keep going.",
        ),
        _ => (text::prose(case.words(), seed), "Write a long story about the people in this log."),
    };
    json!({"messages": [{"role": "user", "content": format!("[{nonce}]\n{text}\n\n{order}")}], "cache_prompt": false})
}

fn converse(
    target: &Target,
    nonce: &str,
    seed: u64,
    tokens: usize,
    restart: Option<Restart>,
) -> Result<Result<Vec<Answer>, Failure>> {
    let system =
        format!("[{nonce}] You keep this log.\n\n{}", text::prose(Case::Agent.words(), seed));
    let mut messages = vec![json!({"role": "system", "content": system})];
    let mut answers = Vec::new();
    for turn in 0..AGENT_TURNS {
        if turn == AGENT_TURNS / 2
            && let Some(restart) = restart
        {
            restart(target)?;
            _ = target.warm_up();
        }
        let news = text::prose(AGENT_WORDS_A_TURN, (seed + 1) << 8 | turn as u64);
        messages.push(json!({"role": "user", "content": format!("{news}\n\nWhat should be done next, and why?")}));
        match target.ask(json!({"messages": messages}), tokens) {
            Ok(answer) => answers.push(answer),
            Err(failure) => return Ok(Err(failure)),
        }
        messages.push(json!({"role": "assistant", "content": answers[turn].response_text}));
    }
    Ok(Ok(answers))
}

impl Report {
    pub fn print(&self, format: Format) -> Result<()> {
        if format != Format::Json {
            return self.summary().print(format);
        }
        report::print_json(&json!({
            "model": self.targets[0].model,
            "base_url": self.targets[0].base_url,
            "stream": true,
            "cases": self.options.cases.iter().copied().map(name).collect::<Value>(),
            "repeats": self.options.repeat,
            "rows": self.each().flat_map(|(case, target, runs, _)| runs.iter().flat_map(move |run| rows(case, target, run))).collect::<Value>(),
            "summary": self.summary().json(),
        }))
    }

    /// Each case and target, with its runs and those of the first target.
    fn each(&self) -> impl Iterator<Item = (Case, &Target, &[Run], &[Run])> {
        self.options.cases.iter().zip(&self.runs).flat_map(|(&case, runs)| {
            self.targets
                .iter()
                .zip(runs)
                .map(move |(target, own)| (case, target, &own[..], &runs[0][..]))
        })
    }

    /// Medians over the runs. An agent's figures are sums over its turns.
    fn summary(&self) -> Table {
        let totals = |runs: &[Run], figure: fn(&Answer) -> f64| -> Result<Vec<f64>, Failure> {
            runs.iter().map(|run| Ok(run.turns.as_ref()?.iter().map(figure).sum())).collect()
        };
        let row = |(case, target, runs, first): (Case, &Target, &[Run], &[Run])| {
            let median = |figure| {
                totals(runs, figure).map_or(Cell::Empty, |totals| {
                    Cell::Decimal(Spread::of(totals.into_iter()).median)
                })
            };
            let rates = |runs| {
                totals(runs, |answer| answer.wall_s)
                    .map(|walls| walls.into_iter().map(f64::recip).collect::<Vec<_>>())
            };
            let labels =
                [name(case), target.name.clone(), rates(runs).err().unwrap_or("ok".into())]
                    .map(Cell::Text);
            let stats = [
                median(|answer| answer.count("prompt_tokens")),
                median(|answer| answer.count("completion_tokens")),
                median(|answer| answer.ttft_s),
                median(|answer| answer.wall_s),
            ];
            [
                &labels[..],
                &stats,
                &speedup_cells(&rates(runs).unwrap_or_default(), &rates(first).unwrap_or_default()),
            ]
            .concat()
        };
        let columns = vec![
            "case",
            "target",
            "status",
            "prompt_tokens",
            "completion_tokens",
            "ttft_s",
            "wall_s",
            "speedup",
            "lowest",
            "highest",
        ];
        Table { columns, rows: self.each().map(row).collect() }
    }
}

fn rows(case: Case, target: &Target, run: &Run) -> Vec<Value> {
    let row = |mut row: Value, status: &str, turn: usize| {
        let style = name(case).split('-').next().map(String::from);
        crate::shared::report::merge(
            &mut row,
            json!({"case": name(case), "style": style, "words": case.words(), "nonce": run.nonce,
            "turn": turn, "status": status, "model": target.model, "base_url": target.base_url}),
        );
        row
    };
    match &run.turns {
        Ok(answers) => {
            answers.iter().zip(1..).map(|(answer, turn)| row(json!(answer), "ok", turn)).collect()
        }
        Err(failure) => vec![row(json!({}), failure, 0)],
    }
}
