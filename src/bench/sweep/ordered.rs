//! A sweep that a server has ordered. It has a process of its own, so that it can be stopped at any
//! moment and its crash costs the server nothing. Orders and reports are lines of JSON.

use std::io;

use anyhow::{Context as _, Result};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};

use super::{Frontiers, Options, Run, Sample, Variant};
use crate::shared::protocol::{Settings, Speculate};
use crate::shared::{log, report};

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub settings: Settings,
    pub depth: usize,
    pub gen_tokens: usize,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Frontiers(Vec<usize>),
    Row(Row),
    Failure(String),
}

/// By the names of the sweep's columns.
#[derive(Serialize, Deserialize)]
pub struct Row {
    ctx_tokens: usize,
    prefill_tps: f64,
    gen_tps: f64,
    kvcache_bytes: u64,
}

pub fn run() -> Result<()> {
    let line = io::stdin().lines().next().context("only the server orders sweeps")??;
    let order: Order = serde_json::from_str(&line)?;
    log::name_model(&order.settings.name);
    // The input ends when the server does, however that ends.
    std::thread::spawn(|| {
        io::stdin().lines().next();
        std::process::exit(1);
    });
    measure(order).or_else(|error| send(&Report::Failure(format!("{error:#}"))))
}

fn measure(Order { settings, depth, gen_tokens }: Order) -> Result<()> {
    let options = Options {
        frontiers: Frontiers::UpTo(depth),
        gen_tokens,
        repeat: 1,
        prompt_file: None,
        compare: None,
    };
    let run = Run::plan(Variant::default(), settings.with_speculation(Speculate::Off), &options)?;
    send(&Report::Frontiers(run.frontiers.clone()))?;
    let (mut worker, tokens) = run.load(None, gen_tokens)?;
    for &ctx_tokens in &run.frontiers {
        let sample =
            Sample::take(&mut worker, &tokens, ctx_tokens, gen_tokens, &ProgressBar::hidden())?;
        let prefill_tps = sample.prefill_rate();
        let gen_tps = sample.decode_rate();
        send(&Report::Row(Row {
            ctx_tokens,
            prefill_tps,
            gen_tps,
            kvcache_bytes: sample.prefill.kv_bytes,
        }))?;
    }
    Ok(())
}

fn send(report: &Report) -> Result<()> {
    report::print(&(serde_json::to_string(report)? + "\n"))
}
