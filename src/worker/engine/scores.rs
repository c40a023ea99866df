//! The logprobs of prompts that were scored lately.
//!
//! KV cannot give back the logits of its tokens, so a prompt that is being scored can reuse only as
//! much as it finds the scores of. With these, an evaluation computes its few-shot examples once.
//! The store keeps them too, but only once it has written their blocks.

use std::collections::VecDeque;

use super::sequence::{Generator, Sequence};
use crate::shared::protocol::{Prompt, TokenLogprobs};

/// Of tokens and their alternatives, beside those of the latest prompt.
const MAX_LOGPROBS: usize = 1 << 18;

#[derive(Default)]
pub struct RecentScores(VecDeque<Scored>);

struct Scored {
    prompt: Prompt,
    alternatives: usize,
    /// Of its first tokens.
    scores: Vec<TokenLogprobs>,
}

impl RecentScores {
    /// Takes the scores of a sequence that has ended.
    pub fn remember(&mut self, sequence: &mut Sequence<impl Generator>) {
        let Some(alternatives) = sequence.shared_scoring() else { return };
        let prompt = sequence.history.clone();
        let scores = std::mem::take(&mut sequence.scores);
        // One with the same examples and another question has little more to offer.
        self.0.retain(|older| {
            let common = prompt.common_prefix(&older.prompt).min(scores.len());
            older.alternatives > alternatives || 8 * common < 7 * older.scores.len()
        });
        let mut count = 0;
        self.0.retain(|older| {
            count += older.scores.len() * (1 + older.alternatives);
            count <= MAX_LOGPROBS
        });
        self.0.push_front(Scored { prompt, alternatives, scores });
    }

    /// For the longest start of a waiting sequence that these or the `running` ones have scored.
    pub fn known<'a, G: Generator + 'a>(
        &self,
        sequence: &Sequence<G>,
        running: impl Iterator<Item = &'a Sequence<G>>,
    ) -> Vec<TokenLogprobs> {
        let Some(wanted) = sequence.shared_scoring() else { return Vec::new() };
        let running = running.map(|other| (&other.history, other.shared_scoring(), &other.scores));
        let running: Vec<_> = running.collect();
        let ended =
            self.0.iter().map(|ended| (&ended.prompt, Some(ended.alternatives), &ended.scores));
        let usable =
            ended.chain(running).filter(|&(_, alternatives, _)| alternatives >= Some(wanted));
        let shared = usable.map(|(prompt, _, scores)| {
            &scores[..sequence.history.common_prefix(prompt).min(scores.len())]
        });
        let mut known = shared.max_by_key(|scores| scores.len()).unwrap_or_default().to_vec();
        known.iter_mut().for_each(|score| score.top.truncate(wanted));
        known
    }
}
