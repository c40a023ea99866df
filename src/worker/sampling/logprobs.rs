//! The model's own logprobs, before any sampler.

use super::log_sum_exp;
use crate::shared::llama::Vocab;
use crate::shared::protocol::{Candidate, Logprob, Token, TokenLogprobs};

/// OpenAI's stand-in for minus infinity, which JSON lacks.
const IMPOSSIBLE: f32 = -9999.0;

pub fn of(logits: &[f32], chosen: Token, alternatives: usize, vocab: &Vocab) -> TokenLogprobs {
    let total = log_sum_exp(logits);
    let describe = |token: Token| Logprob {
        token,
        bytes: vocab.spelling(token),
        logprob: (logits[token as usize] - total).max(IMPOSSIBLE),
    };
    let top =
        Candidate::top(logits, alternatives).into_iter().map(|candidate| describe(candidate.token));
    let rank = 1 + logits.iter().filter(|&&logit| logit > logits[chosen as usize]).count();
    TokenLogprobs { chosen: describe(chosen), rank, top: top.collect() }
}

/// Nothing predicts a prompt's first token.
pub fn of_first(token: Token, vocab: &Vocab) -> TokenLogprobs {
    TokenLogprobs {
        chosen: Logprob { token, bytes: vocab.spelling(token), logprob: 0.0 },
        rank: 0,
        top: Vec::new(),
    }
}
