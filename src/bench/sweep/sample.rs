//! What one visit to one frontier measures.

use crate::shared::protocol::{ExpertCache, Stats, per_second};

pub struct Sample {
    pub stats: Stats,
    /// The tokens and the milliseconds of each decode step.
    pub steps: Vec<(usize, f64)>,
    pub kv_bytes: u64,
    /// The same, by device.
    pub kv_read: Vec<(String, u64)>,
    /// Before its decode steps, and after them.
    pub expert_cache: Option<(ExpertCache, ExpertCache)>,
}

impl Sample {
    pub fn prefill_rate(&self) -> f64 {
        per_second(self.stats.prefill_tokens, self.stats.prefill_ms)
    }

    pub fn decode_rate(&self, skipped_steps: usize) -> f64 {
        per_second(
            self.decoded(skipped_steps),
            self.steps[skipped_steps..].iter().map(|step| step.1).sum(),
        )
    }

    pub fn expert_hit_share(&self) -> f64 {
        let (before, after) = self.expert_cache.unwrap_or_default();
        (after.hits - before.hits) as f64 / (after.lookups - before.lookups).max(1) as f64
    }

    pub fn decoded(&self, skipped_steps: usize) -> usize {
        self.steps[skipped_steps..].iter().map(|step| step.0).sum()
    }
}
