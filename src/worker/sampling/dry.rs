//! DRY ("don't repeat yourself"): penalises a token that would extend a passage seen before, the
//! more the longer that passage is.

use std::collections::HashSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::shared::protocol::{PromptCell, Sampling, Token};

/// By then the penalty is beyond any logit.
const LONGEST_MATCH: usize = 64;

pub struct Dry {
    multiplier: f32,
    base: f32,
    allowed_length: usize,
    last_n: usize,
    pub breakers: Arc<HashSet<Token>>,
    /// The places up to `indexed`, by how the history ends before them.
    places: FxHashMap<[PromptCell; 2], Vec<u32>>,
    indexed: usize,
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
            places: FxHashMap::default(),
            indexed: 0,
        })
    }

    /// `history` extends that of the last call.
    pub fn penalties(&mut self, history: &[PromptCell]) -> FxHashMap<Token, f32> {
        let shortest = self.allowed_length.max(1);
        // Only a place with the same last tokens can match, so the others are never looked at.
        let key = |end: usize| [history[end - shortest.min(2)], history[end - 1]];
        if history.len() <= shortest {
            return FxHashMap::default();
        }
        let first = history.len().saturating_sub(self.last_n);
        for at in self.indexed.max(first).max(shortest)..history.len() {
            self.places.entry(key(at)).or_default().push(at as u32);
        }
        self.indexed = history.len();

        let breaks =
            |cell: PromptCell| cell.token().is_some_and(|token| self.breakers.contains(&token));
        let ending = history[first..].iter().rev().take_while(|&&cell| !breaks(cell));
        let ending: Vec<_> = ending.take(LONGEST_MATCH).collect();
        let places = self.places.get(&key(history.len())).into_iter().flatten().rev();
        let mut longest = FxHashMap::<Token, usize>::default();
        for at in places.map(|&at| at as usize).take_while(|&at| at >= first) {
            let before = history[first..at].iter().rev();
            let matched = before.zip(&ending).take_while(|(a, b)| a == *b).count();
            if let Some(next) = history[at].token()
                && matched >= shortest
                && !self.breakers.contains(&next)
            {
                let known = longest.entry(next).or_default();
                *known = matched.max(*known);
            }
        }
        let penalty = |(token, matched): (Token, usize)| {
            let excess = (matched - self.allowed_length) as i32;
            (token, (self.multiplier * self.base.powi(excess)).min(1e30))
        };
        longest.into_iter().map(penalty).collect()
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
            let mut dry = Dry {
                breakers: Arc::new(breakers.iter().copied().collect()),
                ..Dry::new(&sampling).unwrap()
            };
            let history = [0, 1, 2, 3, 1, 2, 4, 2, 5, 0, 1, 2].map(PromptCell::from);
            dry.penalties(&history[..5]);
            let found = dry.penalties(&history);
            [0, 1, 2, 3, 4, 5, 6].map(|token| -found.get(&token).unwrap_or(&0.0))
        };
        assert_eq!(penalties(&[]), [0.0, 0.0, 0.0, -2.0, -1.0, 0.0, 0.0]);
        assert_eq!(penalties(&[0, 4]), [0.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.0]);
    }
}
