//! `tune`: tries one change of settings at a time, and keeps those that beat the noise.

mod stored;
mod trial;

use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::info;

pub use self::stored::Tuning;
use self::trial::Rig;
use crate::bench::{Spread, alternating};
use crate::cache::Store;
use crate::llama::Reading;
use crate::plan::{Budget, Models, Plan};
use crate::protocol::{Compute, FlashAttention, KvType, Settings};
use crate::report::{Cell, Table};

/// A change must win every one of this many pairs, which chance does once in 32 times.
const PAIRS: usize = 5;
const MIN_GAIN: f64 = 1.02;

pub struct Options {
    pub time: Duration,
    pub depth: usize,
    /// What flags have fixed.
    pub given: Tuning,
    pub may_orphan_cache: bool,
}

/// `settings` are the untuned ones; `before` is what `serve` has used so far.
pub fn run(settings: &Settings, before: Tuning, options: &Options) -> Result<(Tuning, Table)> {
    let deadline = Instant::now() + options.time;
    let plan = Plan::new(settings, Budget::here(settings)?)?;
    plan.check()?;
    let model = Models::open(&settings.weights[0], None, plan.placement(), Reading::Whole)?.target;
    anyhow::ensure!(
        model.generates(),
        "this model makes embeddings, and there is nothing to tune for that"
    );

    // Flash attention sets the layout of the KV, so what is cached fits only one choice of it.
    let is_cached = settings
        .cache
        .as_ref()
        .is_some_and(|cache| Store::new(&cache.folder, cache.bytes).holds(&settings.weights[0]));
    let must_keep_layout = is_cached && !options.may_orphan_cache;
    let mut best = Tuning {
        flash_attention: before.flash_attention.filter(|_| must_keep_layout),
        ..Tuning::default()
    };
    let compute = |tuning: Tuning| options.given.or(tuning).apply(plan.compute());
    let depth = options.depth.min(plan.context_tokens / 2);
    let mut rig =
        Rig::new(model, &compute(best), depth, plan.max_shape.sequences.min(8), options.time)?;
    info!("tuning at a depth of {} tokens", rig.depth);

    let mut rows = Vec::new();
    for (setting, value, change) in candidates(plan.compute(), options.given, rig.prefill) {
        let mut row = vec![Cell::text(setting), Cell::Text(value)];
        let verdict = match () {
            () if must_keep_layout && change.flash_attention.is_some() => {
                "not tried: a change would orphan the stored cache; see --orphan-cache".into()
            }
            () if Instant::now() > deadline => "not tried: out of time".into(),
            () => match contest(&mut rig, &compute(best), &compute(change.or(best))) {
                Err(error) => format!("failed: {error:#}"),
                Ok((gains, wins)) => {
                    row.extend(gains.map(Cell::Decimal));
                    best = if wins { change.or(best) } else { best };
                    String::from(if wins { "kept" } else { "not kept" })
                }
            },
        };
        info!("--{setting}: {verdict}");
        row.resize(6, Cell::Empty);
        row.push(Cell::Text(verdict));
        rows.push(row);
    }
    Ok((
        best,
        Table {
            columns: vec!["setting", "value", "decode", "prefill", "batched", "overall", "verdict"],
            rows,
        },
    ))
}

/// With the most promising first.
fn candidates(now: &Compute, given: Tuning, prefill: usize) -> Vec<(&'static str, String, Tuning)> {
    let none = Tuning::default();
    let mut candidates = Vec::new();
    if given.flash_attention.is_none() && now.kv_type == KvType::F16 {
        candidates.push((
            "flash-attn",
            "off".into(),
            Tuning { flash_attention: Some(FlashAttention::Off), ..none },
        ));
    }
    let mut counts = vec![
        std::thread::available_parallelism().map_or(1, usize::from),
        now.threads - 1,
        now.threads * 3 / 4,
        now.threads / 2,
    ];
    counts.dedup();
    for threads in counts
        .into_iter()
        .filter(|&threads| given.threads.is_none() && threads > 0 && threads != now.threads)
    {
        candidates.push((
            "threads",
            threads.to_string(),
            Tuning { threads: Some(threads), ..none },
        ));
    }
    // Sizes that the trial's prefill does not fill cannot be told apart.
    let differs = |&size: &usize| {
        given.ubatch_size.is_none()
            && size.min(prefill) != now.ubatch_size.min(prefill)
            && size <= prefill
    };
    for size in [1024, 2048, 256, 128].into_iter().filter(differs) {
        candidates.push((
            "ubatch-size",
            size.to_string(),
            Tuning { ubatch_size: Some(size), ..none },
        ));
    }
    candidates
}

/// The challenger's median gain in each kind of work and overall, and whether it has won.
fn contest(rig: &mut Rig, holder: &Compute, challenger: &Compute) -> Result<([f64; 4], bool)> {
    let mut pairs: Vec<[f64; 4]> = Vec::new();
    while pairs.len() < PAIRS && pairs.iter().all(|gains| gains[3] > 1.0) {
        let mut rates = [[0.0; 3]; 2];
        for (at, compute) in alternating(&[holder, challenger], pairs.len()) {
            rates[at] = rig.measure(compute)?;
        }
        let [decode, prefill, batched] = [0, 1, 2].map(|work| rates[1][work] / rates[0][work]);
        pairs.push([decode, prefill, batched, (decode * prefill * batched).cbrt()]);
    }
    let spreads = [0, 1, 2, 3].map(|work| Spread::of(pairs.iter().map(|gains| gains[work])));
    Ok((spreads.map(|spread| spread.median), spreads[3].min > 1.0 && spreads[3].median > MIN_GAIN))
}
