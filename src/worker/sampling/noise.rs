//! The randomness of a draw, as a function of the seed, the position and the token.
//!
//! Each token runs a race, in a time that is exponential with its weight as the rate, and the first
//! to finish is drawn (the Gumbel trick). A drafter that runs the same race with its own weights
//! tends to have the same winner.

use crate::shared::protocol::{Candidate, Token};

#[derive(Clone, Copy)]
pub struct Noise(u64);

impl Noise {
    pub fn at(seed: u64, position: usize) -> Self {
        Self(mix(mix(seed) ^ position as u64))
    }

    /// Between zero and one, for a decision that is not about a token.
    pub fn chance(self) -> f64 {
        self.uniform(-1)
    }

    /// The likeliest candidate must be the first.
    pub fn draw(self, candidates: &[Candidate], temperature: f32) -> Token {
        let mut winner = (f64::INFINITY, candidates[0].token);
        for &Candidate { token, logit } in candidates {
            let weight = f64::from((logit - candidates[0].logit) / temperature).exp();
            let uniform = self.uniform(token);
            // The time is at least `uniform / weight`, which spares most of a vocabulary its logarithm.
            if uniform < winner.0 * weight {
                let time = -(-uniform).ln_1p() / weight;
                winner = if time < winner.0 { (time, token) } else { winner };
            }
        }
        winner.1
    }

    fn uniform(self, token: Token) -> f64 {
        (mix(self.0 ^ token as u64) >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}
