//! How a drafter picks its tokens.

use super::cuts::Cuts;
use super::noise::Noise;
use crate::shared::protocol::{Candidate, Token};

/// Picks from a drafter's logits as a reply's sampler will from the model's, with the same noise. So
/// the more alike the two rows are, the more often it picks the same. The default one is greedy.
#[derive(Clone, Copy, Default)]
pub struct Guesser {
    pub(super) temperature: f32,
    pub(super) cuts: Cuts,
    pub(super) seed: u64,
}

impl Guesser {
    /// From a drafter's likeliest tokens, for the one that has `position` others before it.
    pub fn pick(self, likeliest: Vec<Candidate>, position: usize) -> Token {
        match likeliest.iter().copied().min_by(Candidate::order) {
            None => 0,
            Some(best) if self.temperature == 0.0 => best.token,
            Some(_) => Noise::at(self.seed, position)
                .draw(&self.cuts.survivors_among(likeliest), self.temperature),
        }
    }
}
