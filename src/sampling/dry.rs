//! DRY ("don't repeat yourself"): penalises a token that would extend a passage seen before, the
//! more the longer that passage is.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::protocol::{Sampling, Token};

/// By then the penalty is beyond any logit.
const LONGEST_MATCH: usize = 64;

pub struct Dry {
    multiplier: f32,
    base: f32,
    allowed_length: usize,
    last_n: usize,
    pub breakers: Arc<HashSet<Token>>,
}

impl Dry {
    /// `None` if it is off.
    pub fn new(sampling: &Sampling) -> Option<Self> {
        Some(Self {
            multiplier: sampling.dry_multiplier.filter(|&multiplier| multiplier > 0.0)?,
            base: sampling.dry_base.unwrap_or_default(),
            allowed_length: sampling.dry_allowed_length.unwrap_or_default(),
            last_n: sampling.dry_penalty_last_n.unwrap_or(usize::MAX),
            breakers: Arc::default(),
        })
    }

    pub fn penalise(&self, logits: &mut [f32], history: &[Token]) {
        let history = &history[history.len().saturating_sub(self.last_n)..];
        let ending = history.iter().rev().take_while(|token| !self.breakers.contains(token));
        let ending: Vec<_> = ending.take(LONGEST_MATCH).collect();
        let mut longest = HashMap::<Token, usize>::new();
        for (at, &next) in history.iter().enumerate() {
            let matched =
                history[..at].iter().rev().zip(&ending).take_while(|(a, b)| a == *b).count();
            if next >= 0 && matched >= self.allowed_length.max(1) && !self.breakers.contains(&next)
            {
                longest
                    .entry(next)
                    .and_modify(|known| *known = matched.max(*known))
                    .or_insert(matched);
            }
        }
        for (token, matched) in longest {
            let penalty = self.multiplier * self.base.powi((matched - self.allowed_length) as i32);
            logits[token as usize] -= penalty.min(1e30);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_penalty_grows_with_the_passage_and_stops_at_a_breaker() {
        let penalties = |breakers: &[Token]| {
            let sampling =
                Sampling { dry_multiplier: Some(1.0), dry_base: Some(2.0), ..Sampling::USUAL };
            let dry = Dry {
                breakers: Arc::new(breakers.iter().copied().collect()),
                ..Dry::new(&sampling).unwrap()
            };
            let mut logits = [0.0; 7];
            dry.penalise(&mut logits, &[0, 1, 2, 3, 1, 2, 4, 2, 5, 0, 1, 2]);
            logits
        };
        assert_eq!(penalties(&[]), [0.0, 0.0, 0.0, -2.0, -1.0, 0.0, 0.0]);
        assert_eq!(penalties(&[0, 4]), [0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0]);
    }
}
