//! What changes a token's logit before any cut: the penalties for repetition, and the bias.

use std::collections::HashSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::dry::Dry;
use crate::shared::protocol::{Candidate, PromptCell, Sampling, Token};

pub struct Penalties {
    repeat: f32,
    repeat_last_n: usize,
    presence: f32,
    frequency: f32,
    dry: Option<Dry>,
    bias: FxHashMap<Token, f32>,
    /// How often each token has been picked, if a penalty needs it.
    picks: FxHashMap<Token, u32>,
    /// How often each token is among the last of the history that has been `followed`.
    recent: FxHashMap<Token, u32>,
    followed: usize,
    dry_penalties: FxHashMap<Token, f32>,
    only_lower: bool,
}

impl Penalties {
    pub fn new(sampling: &Sampling, biases: Vec<(Token, f32)>) -> Self {
        let mut bias = FxHashMap::default();
        biases.into_iter().for_each(|(token, more)| *bias.entry(token).or_default() += more);
        let repeat = sampling.repeat_penalty.unwrap_or_default();
        let presence = sampling.presence_penalty.unwrap_or_default();
        let frequency = sampling.frequency_penalty.unwrap_or_default();
        let raises_some = bias.values().any(|&bias: &f32| bias > 0.0)
            || sampling.dry_base.is_some_and(|base| base < 0.0);
        Self {
            only_lower: repeat >= 1.0 && presence >= 0.0 && frequency >= 0.0 && !raises_some,
            repeat,
            repeat_last_n: sampling.repeat_last_n.unwrap_or_default(),
            presence,
            frequency,
            dry: Dry::new(sampling),
            bias,
            picks: FxHashMap::default(),
            recent: FxHashMap::default(),
            followed: 0,
            dry_penalties: FxHashMap::default(),
        }
    }

    pub fn set_breakers(&mut self, breakers: Arc<HashSet<Token>>) {
        if let Some(dry) = &mut self.dry {
            dry.breakers = breakers;
        }
    }

    /// Whether no token ever gains by them.
    pub fn only_lower(&self) -> bool {
        self.only_lower
    }

    pub fn accept(&mut self, token: Token) {
        if self.presence != 0.0 || self.frequency != 0.0 {
            *self.picks.entry(token).or_default() += 1;
        }
    }

    /// Readies them for the token after `history`, which extends that of the last call.
    pub fn follow(&mut self, history: &[PromptCell]) {
        if let Some(dry) = &mut self.dry {
            self.dry_penalties = dry.penalties(history);
        }
        if self.repeat == 1.0 {
            return;
        }
        let first = |length: usize| length.saturating_sub(self.repeat_last_n);
        for token in PromptCell::text_of(&history[self.followed.max(first(history.len()))..]) {
            *self.recent.entry(token).or_default() += 1;
        }
        for token in PromptCell::text_of(
            &history[first(self.followed)..first(history.len()).min(self.followed)],
        ) {
            let count = self.recent.entry(token).or_insert(1);
            *count -= 1;
            if *count == 0 {
                self.recent.remove(&token);
            }
        }
        self.followed = history.len();
    }

    pub fn adjust(&self, Candidate { token, mut logit }: Candidate) -> Candidate {
        if self.recent.contains_key(&token) {
            logit = if logit > 0.0 { logit / self.repeat } else { logit * self.repeat };
        }
        if let Some(&count) = self.picks.get(&token) {
            logit -= self.presence + self.frequency * count as f32;
        }
        logit -= self.dry_penalties.get(&token).unwrap_or(&0.0);
        Candidate { token, logit: logit + self.bias.get(&token).unwrap_or(&0.0) }
    }

    /// Fills `adjusted`, unless there is nothing to adjust. Returns whether it did.
    pub fn adjust_all(&self, logits: &[f32], adjusted: &mut Vec<f32>) -> bool {
        let counted = self.recent.keys().chain(self.picks.keys());
        let affected = counted.chain(self.dry_penalties.keys()).chain(self.bias.keys());
        let mut affected = affected.copied().peekable();
        if affected.peek().is_none() {
            return false;
        }
        logits.clone_into(adjusted);
        for token in affected {
            let logit = logits[token as usize];
            adjusted[token as usize] = self.adjust(Candidate { token, logit }).logit;
        }
        true
    }
}
