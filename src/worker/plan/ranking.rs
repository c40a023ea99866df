//! Which of the catalogue's models suits a machine best.

use anyhow::Result;

use super::{AGENT_CONTEXT, AtDepth, Budget, MIN_CONTEXT, Plan};
use crate::shared::models::{Entry, Sizes};
use crate::shared::protocol::Settings;

/// A coding agent works in this much without summarising its history all the time.
const AMPLE_CONTEXT: usize = 2 * AGENT_CONTEXT;
/// In tokens a second. Above these, a better model counts for more than a faster one.
const AMPLE_DECODE_RATE: f64 = 30.0;
const AMPLE_PREFILL_RATE: f64 = 300.0;

pub struct Ranked<'a> {
    pub entry: &'a Entry,
    pub sizes: &'a Sizes,
    /// `None` if it does not fit, or was not trained for the context that is asked for.
    pub run: Option<Run>,
}

pub struct Run {
    pub context_tokens: usize,
    /// The models are compared at one depth, as far as their contexts reach it.
    pub depth: usize,
    pub speed: AtDepth,
}

/// The best first. `entries` go from the least capable model to the most, which decides among those
/// that fit, call tools, have an ample context and are fast enough.
pub fn rank<'a>(
    entries: &'a [Entry],
    settings: &Settings,
    budget: &Budget,
) -> Result<Vec<Ranked<'a>>> {
    let mut ranking = Vec::new();
    for entry in entries.iter().rev() {
        let Some(sizes) = &entry.sizes else { continue };
        let plan = Plan::of_sizes(sizes, settings, budget.clone())?;
        let context_tokens = plan.context_tokens;
        let depth = context_tokens.min(AGENT_CONTEXT);
        let run = Run { context_tokens, depth, speed: plan.at_depth(depth)? };
        let fits = plan.check().is_ok() && context_tokens <= plan.trained_context();
        ranking.push(Ranked { entry, sizes, run: fits.then_some(run) });
    }
    ranking.sort_by_key(|ranked| std::cmp::Reverse(ranked.merits()));
    Ok(ranking)
}

impl Ranked<'_> {
    /// In the order of their weight.
    fn merits(&self) -> Option<(bool, bool, bool, u64)> {
        let Run { context_tokens, speed, .. } = self.run.as_ref()?;
        let pace =
            (speed.decode_rate / AMPLE_DECODE_RATE).min(speed.prefill_rate / AMPLE_PREFILL_RATE);
        let percent = (100.0 * pace.min(1.0)) as u64;
        Some((
            *context_tokens >= MIN_CONTEXT,
            self.entry.tools,
            *context_tokens >= AMPLE_CONTEXT,
            percent,
        ))
    }
}
