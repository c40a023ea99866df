//! `bench concurrency`: throughput and latency as more prompts run at once.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};
use tracing::info;

use super::client::{Answer, Failure, Target, nonce};
use super::plot::{self, Line, Panel};
use super::{Spread, alternating, fasta, speedup_cells, text};
use crate::shared::report::{Cell, Table};

const DNA_TAG: &str = "<dna>";

pub struct Options {
    pub levels: Vec<usize>,
    pub prompts: Prompts,
    pub gen_tokens: usize,
    pub repeat: usize,
    /// The target that the others are compared with.
    pub baseline: usize,
}

pub enum Prompts {
    /// Of so many words.
    Chat(usize),
    Text(String),
    /// Clients take them in turn.
    Dna(Vec<String>),
}

/// All the prompts of one level, sent together.
struct Round {
    wall_s: f64,
    answers: Vec<Answer>,
}

pub struct Report {
    options: Options,
    targets: Vec<Target>,
    /// By target, then level: a round for each repeat.
    rounds: Vec<Vec<Result<Vec<Round>, Failure>>>,
}

pub fn run(targets: Vec<Target>, options: Options) -> Report {
    let mut rounds: Vec<Vec<Result<Vec<Round>, Failure>>> =
        targets.iter().map(|_| Vec::new()).collect();
    // Carbon reads DNA only after this tag, and its vocabulary has it as one token.
    let needs_tag = |target: &Target| {
        matches!(options.prompts, Prompts::Dna(_)) && target.count_tokens(DNA_TAG) == Some(1)
    };
    let openings: Vec<_> =
        targets.iter().map(|target| if needs_tag(target) { DNA_TAG } else { "" }).collect();
    for (step, &level) in options.levels.iter().enumerate() {
        for own in &mut rounds {
            own.push(if own.last().is_some_and(Result::is_err) {
                Err("skipped".into())
            } else {
                Ok(Vec::new())
            });
        }
        for repeat in 0..options.repeat {
            info!("{level} at once, run {} of {}", repeat + 1, options.repeat);
            for (at, target) in alternating(&targets, repeat) {
                let seeds = (repeat * level..).take(level);
                let bodies: Vec<_> =
                    seeds.map(|seed| body(&options.prompts, openings[at], seed)).collect();
                if let Ok(so_far) = &mut rounds[at][step] {
                    match round(target, &bodies, options.gen_tokens) {
                        Ok(round) => so_far.push(round),
                        Err(failure) => rounds[at][step] = Err(failure),
                    }
                }
            }
        }
    }
    Report { options, targets, rounds }
}

fn body(prompts: &Prompts, opening: &str, seed: usize) -> Value {
    let mut body = match prompts {
        Prompts::Chat(words) => {
            let prose = text::prose(*words, seed as u64);
            let question = format!("[{}] {prose}\n\nWrite a long story about this.", nonce());
            json!({"messages": [{"role": "user", "content": question}]})
        }
        Prompts::Text(prompt) => json!({"prompt": prompt}),
        Prompts::Dna(all) => json!({"prompt": format!("{opening}{}", all[seed % all.len()])}),
    };
    crate::shared::report::merge(&mut body, json!({"ignore_eos": true, "cache_prompt": false}));
    body
}

fn round(target: &Target, bodies: &[Value], tokens: usize) -> Result<Round, Failure> {
    target.warm_up()?;
    let started = Instant::now();
    let answers = std::thread::scope(|scope| {
        let clients: Vec<_> =
            bodies.iter().map(|body| scope.spawn(|| target.ask(body.clone(), tokens))).collect();
        clients
            .into_iter()
            .map(|client| client.join().expect("a client does not panic"))
            .collect::<Result<_, _>>()
    })?;
    Ok(Round { wall_s: started.elapsed().as_secs_f64(), answers })
}

fn rates(rounds: &[Round], amount: fn(&Answer) -> f64) -> Vec<f64> {
    rounds
        .iter()
        .map(|round| round.answers.iter().map(amount).sum::<f64>() / round.wall_s)
        .collect()
}

fn generated(answer: &Answer) -> f64 {
    answer.count("completion_tokens")
}

fn median_rate(rounds: &[Round], amount: fn(&Answer) -> f64) -> f64 {
    Spread::of(rates(rounds, amount).into_iter()).median
}

/// By the nearest rank.
fn percentile(rounds: &[Round], share: f64, figure: fn(&Answer) -> f64) -> f64 {
    let mut values: Vec<_> = rounds.iter().flat_map(|round| &round.answers).map(figure).collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share).ceil() as usize - 1]
}

impl Report {
    pub fn table(&self) -> Table {
        let mut columns = vec![
            "model",
            "concurrency",
            "status",
            "tokens",
            "tokens_per_s",
            "chars_per_s",
            "prompt_tokens_per_s",
            "ttft_p50_s",
            "latency_p50_s",
            "latency_p95_s",
            "latency_p99_s",
            "speedup",
            "lowest",
            "highest",
        ];
        let is_dna = matches!(self.options.prompts, Prompts::Dna(_));
        // Beside the tokens a second.
        let bases_at =
            if is_dna { columns.iter().position(|&name| name == "chars_per_s") } else { None };
        bases_at.inspect(|&at| columns.insert(at, "base_pairs_per_s"));
        let mut rows = Vec::new();
        for (step, &level) in self.options.levels.iter().enumerate() {
            let baseline = rates(
                self.rounds[self.options.baseline][step].as_deref().unwrap_or_default(),
                generated,
            );
            for (target, rounds) in self.targets.iter().zip(&self.rounds) {
                let status = rounds[step].as_ref().err().map_or("ok", String::as_str);
                let mut row =
                    vec![Cell::text(&target.name), Cell::count(level), Cell::text(status)];
                if let Ok(rounds) = &rounds[step] {
                    row.push(Cell::Count(
                        rounds[0].answers.iter().map(generated).sum::<f64>() as u64
                    ));
                    row.extend(
                        [
                            median_rate(rounds, generated),
                            median_rate(rounds, |answer| {
                                answer.response_text.chars().count() as f64
                            }),
                            median_rate(rounds, |answer| answer.count("prompt_tokens")),
                            percentile(rounds, 0.5, |answer| answer.ttft_s),
                        ]
                        .map(Cell::Decimal),
                    );
                    row.extend([0.5, 0.95, 0.99].map(|share| {
                        Cell::Decimal(percentile(rounds, share, |answer| answer.wall_s))
                    }));
                    row.extend(speedup_cells(&rates(rounds, generated), &baseline));
                    let bases = |answer: &Answer| fasta::count_bases(&answer.response_text) as f64;
                    bases_at
                        .inspect(|&at| row.insert(at, Cell::Decimal(median_rate(rounds, bases))));
                }
                row.resize(columns.len(), Cell::Empty);
                rows.push(row);
            }
        }
        Table { columns, rows }
    }

    pub fn plot(&self, path: &Path) -> Result<()> {
        let panel = |title, figure: fn(&[Round]) -> f64| {
            let line = |(target, rounds): (&Target, &Vec<Result<Vec<Round>, Failure>>)| {
                let measured =
                    self.options.levels.iter().zip(rounds).filter_map(|(&level, rounds)| {
                        Some((level as f64, figure(rounds.as_ref().ok()?)))
                    });
                Line { name: target.name.clone(), points: measured.collect() }
            };
            Panel { title, lines: self.targets.iter().zip(&self.rounds).map(line).collect() }
        };
        let panels = [
            panel("generated, tokens/s", |rounds| median_rate(rounds, generated)),
            panel("latency (p95), s", |rounds| percentile(rounds, 0.95, |answer| answer.wall_s)),
        ];
        plot::write(path, "Concurrent prompts", "prompts at once", &panels)
    }
}
