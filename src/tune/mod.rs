//! `tune`: tries one change of settings at a time, and keeps those that beat the noise.

mod contest;
mod stored;
mod trial;

use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::info;

use self::contest::{Outcome, contest};
pub use self::stored::Tuning;
use self::trial::{Rig, SHALLOW};
use crate::shared::cache::Store;
use crate::shared::llama::Reading;
use crate::shared::protocol::{Compute, FlashAttention, KvType, Settings};
use crate::shared::report::{Cell, Table};
use crate::worker::plan::{Budget, Models, Plan};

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
    // Asked first, since computing pins this thread to the performance cores.
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let plan = Plan::new(settings, Budget::here(settings)?)?;
    plan.check()?;
    let model = Models::open(settings, None, plan.placement(), Reading::Whole)?.target;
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
    info!("tuning at depths of {} and {} tokens", SHALLOW.min(rig.depth), rig.depth);

    let mut rows = Vec::new();
    for (setting, value, change) in candidates(plan.compute(), options.given, cpus, rig.prefill) {
        let holder = compute(best);
        let challenger = compute(change.or(best));
        let mut gains = vec![Cell::Empty; 7];
        let verdict = match () {
            () if must_keep_layout && change.flash_attention.is_some() => {
                "not tried: a change would orphan the stored cache; see --orphan-cache".into()
            }
            () if Instant::now() > deadline => "not tried: out of time".into(),
            () => match contest([&holder, &challenger], |compute| rig.measure(compute)) {
                Err(error) => format!("failed: {error:#}"),
                Ok(Outcome { each, overall, wins }) => {
                    gains = [&each[..3], &[overall], &each[3..]]
                        .concat()
                        .into_iter()
                        .map(Cell::Decimal)
                        .collect();
                    best = if wins { change.or(best) } else { best };
                    String::from(if wins { "kept" } else { "not kept" })
                }
            },
        };
        info!("--{setting} {value}: {verdict}");
        gains.insert(4, Cell::Text(verdict));
        rows.push([vec![Cell::text(setting), Cell::Text(value)], gains].concat());
    }
    let deep = ["setting", "value", "decode", "prefill", "batched", "overall", "verdict"];
    let shallow = ["shallow_decode", "shallow_prefill", "shallow_batched"];
    Ok((best, Table { columns: [&deep[..], &shallow].concat(), rows }))
}

/// With the most promising first. Going without flash attention comes last, since it must
/// compute the deep context anew.
fn candidates(
    now: &Compute,
    given: Tuning,
    cpus: usize,
    prefill: usize,
) -> Vec<(&'static str, String, Tuning)> {
    let none = Tuning::default();
    let mut candidates = Vec::new();
    let mut counts = vec![cpus, now.threads - 1, now.threads * 3 / 4, now.threads / 2];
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
    if given.flash_attention.is_none() && now.kv_type == KvType::F16 {
        candidates.push((
            "flash-attn",
            "off".into(),
            Tuning { flash_attention: Some(FlashAttention::Off), ..none },
        ));
    }
    candidates
}
