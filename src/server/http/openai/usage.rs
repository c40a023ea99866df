//! The `usage` and `timings` of a completion.

use serde::Serialize;

use crate::shared::protocol::{Stats, Usage, per_second};

#[derive(Serialize)]
pub struct Report {
    usage: Counts,
    pub timings: Timings,
}

#[derive(Serialize)]
struct Counts {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
    cached_tokens: usize,
    prompt_tokens_per_second: f64,
    completion_tokens_per_second: f64,
    draft_tokens: usize,
    draft_tokens_accepted: usize,
    longwick: Stats,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Clone, Serialize)]
pub struct CompletionDetails {
    pub reasoning_tokens: usize,
}

/// As llama-server has them.
#[derive(Clone, Serialize)]
pub struct Timings {
    cache_n: usize,
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_token_ms: f64,
    prompt_per_second: f64,
    predicted_n: usize,
    predicted_ms: f64,
    predicted_per_token_ms: f64,
    predicted_per_second: f64,
    draft_n: usize,
    draft_n_accepted: usize,
    cache_restore_ms: f64,
    cache_snapshot_ms: f64,
    cache_disk_enqueue_ms: f64,
}

/// `choices` come prompt by prompt, `replies` for each. A prompt counts once, by its first reply;
/// `usage.longwick` describes the first choice.
pub fn report(choices: &[Usage], replies: usize) -> Report {
    let prompts = || choices.iter().step_by(replies);
    let prompt_tokens: usize = prompts().map(|usage| usage.prompt_tokens).sum();
    let cached_tokens: usize = prompts().map(|usage| usage.cached_tokens).sum();
    let completion_tokens: usize = choices.iter().map(|usage| usage.completion_tokens).sum();
    let reasoning_tokens: usize = choices.iter().map(|usage| usage.reasoning_tokens).sum();
    let drafted: usize = choices.iter().map(|usage| usage.draft_tokens).sum();
    let accepted: usize = choices.iter().map(|usage| usage.draft_tokens_accepted).sum();
    let computed = prompt_tokens - cached_tokens;

    // Choices run in the same steps, so their times overlap rather than add up.
    let longest = |time: fn(&Usage) -> f64| choices.iter().map(time).fold(0.0, f64::max);
    let prompt_ms = longest(|usage| usage.stats.prefill_ms);
    let predicted_ms = longest(|usage| usage.stats.decode_ms);
    let each = |millis: f64, tokens: usize| millis / tokens.max(1) as f64;
    let stats = &choices[0].stats;
    Report {
        usage: Counts {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: CompletionDetails { reasoning_tokens },
            cached_tokens,
            prompt_tokens_per_second: per_second(computed, prompt_ms),
            completion_tokens_per_second: per_second(completion_tokens, predicted_ms),
            draft_tokens: drafted,
            draft_tokens_accepted: accepted,
            longwick: stats.clone(),
        },
        timings: Timings {
            cache_n: cached_tokens,
            prompt_n: computed,
            prompt_ms,
            prompt_per_token_ms: each(prompt_ms, computed),
            prompt_per_second: per_second(computed, prompt_ms),
            predicted_n: completion_tokens,
            predicted_ms,
            predicted_per_token_ms: each(predicted_ms, completion_tokens),
            predicted_per_second: per_second(completion_tokens, predicted_ms),
            draft_n: drafted,
            draft_n_accepted: accepted,
            cache_restore_ms: stats.cache_restore_ms,
            cache_snapshot_ms: stats.cache_snapshot_ms,
            cache_disk_enqueue_ms: stats.cache_disk_enqueue_ms,
        },
    }
}
