//! Picks the next token from a row of logits.
//!
//! The stages run in llama.cpp's order: bias and penalties, DRY, top-k, top-p, min-p, XTC,
//! temperature. Where a card's shortlist is sure to give the same token, the whole row is not
//! fetched.

mod cuts;
mod dry;
mod guesser;
pub mod logprobs;
mod noise;
mod penalties;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::f32::consts::{LN_2, LOG2_E};
use std::sync::Arc;

use self::cuts::Cuts;
pub use self::guesser::Guesser;
use self::noise::Noise;
use self::penalties::Penalties;
use crate::shared::protocol::{Candidate, Logits, PromptCell, Sampling, Token};

/// Wide enough for the compiler to compare logits in vector registers.
const LANES: usize = 16;

pub struct Sampler {
    temperature: f32,
    cuts: Cuts,
    xtc_probability: f32,
    xtc_threshold: f32,
    penalties: Penalties,
    seed: u64,
    adjusted: Vec<f32>,
}

impl Sampler {
    pub fn new(sampling: Sampling, bias: Vec<(Token, f32)>, seed: u64) -> Self {
        let sampling = sampling.or(Sampling::USUAL);
        Self {
            temperature: sampling.temperature.unwrap_or_default(),
            cuts: Cuts {
                top_k: sampling.top_k.unwrap_or_default(),
                top_p: sampling.top_p.unwrap_or_default(),
                min_p: sampling.min_p.unwrap_or_default(),
            },
            xtc_probability: sampling.xtc_probability.unwrap_or_default(),
            xtc_threshold: sampling.xtc_threshold.unwrap_or_default(),
            penalties: Penalties::new(&sampling, bias),
            seed,
            adjusted: Vec::new(),
        }
    }

    pub fn with_breakers(mut self, breakers: Arc<HashSet<Token>>) -> Self {
        self.penalties.set_breakers(breakers);
        self
    }

    /// Whether a shortlist is of no use to it, whatever is on that.
    pub fn needs_all_logits(&self) -> bool {
        let weighs_all = self.temperature != 0.0 && self.cuts.weigh_all();
        weighs_all || !self.penalties.only_lower()
    }

    /// `history` is the prompt and the reply so far, and extends that of the last call. `None`
    /// means that no logit is a finite number.
    pub fn sample(&mut self, logits: &Logits, history: &[PromptCell]) -> Option<Token> {
        self.penalties.follow(history);
        self.sample_at(logits, history.len())
    }

    fn sample_at(&mut self, logits: &Logits, position: usize) -> Option<Token> {
        let noise = Noise::at(self.seed, position);
        let excludes_top = noise.chance() < f64::from(self.xtc_probability);
        let is_greedy = self.temperature == 0.0 && !excludes_top;
        let mut kept =
            self.survivors_of_shortlist(logits.shortlist(), is_greedy).unwrap_or_else(|| {
                let is_adjusted = self.penalties.adjust_all(logits.all(), &mut self.adjusted);
                let all = if is_adjusted { &self.adjusted } else { logits.all() };
                if is_greedy { Candidate::top(all, 1) } else { self.cuts.survivors(all) }
            });
        if excludes_top {
            self.exclude_top_choices(&mut kept);
        }
        let best = kept.first().filter(|best| best.logit.is_finite())?;
        Some(if self.temperature == 0.0 { best.token } else { noise.draw(&kept, self.temperature) })
    }

    /// Counts a token of the reply towards the penalties.
    pub fn accept(&mut self, token: Token) {
        self.penalties.accept(token);
    }

    /// Without its penalties, which a drafter would have to take back.
    pub fn guesser(&self) -> Guesser {
        Guesser { temperature: self.temperature, cuts: self.cuts, seed: self.seed }
    }

    /// XTC: of the tokens whose probability reaches the threshold, only the least likely stays.
    fn exclude_top_choices(&self, kept: &mut Vec<Candidate>) {
        Candidate::sort(kept);
        let total = log_sum_exp(&kept.iter().map(|candidate| candidate.logit).collect::<Vec<_>>());
        let likely =
            kept.partition_point(|candidate| (candidate.logit - total).exp() >= self.xtc_threshold);
        kept.drain(..likely.saturating_sub(1));
    }

    /// What the cuts leave of the whole row, unless a token that is not on the shortlist may be among that.
    fn survivors_of_shortlist(
        &self,
        shortlist: &[Candidate],
        is_greedy: bool,
    ) -> Option<Vec<Candidate>> {
        let floor = shortlist.iter().map(|candidate| candidate.logit).reduce(f32::min)?;
        if !self.penalties.only_lower() {
            return None;
        }
        let adjusted = shortlist.iter().map(|&candidate| self.penalties.adjust(candidate));
        let sure: Vec<_> = adjusted.filter(|candidate| candidate.logit > floor).collect();
        let best = sure.iter().copied().min_by(Candidate::order)?;
        if is_greedy { Some(vec![best]) } else { self.cuts.survivors_above(floor, sure) }
    }
}

pub fn likeliest(logits: &[f32]) -> Token {
    Candidate::top(logits, 1).first().map_or(0, |best| best.token)
}

/// Subtracting this from a logit gives its logprob.
pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let highest = fold_lanes(logits, f32::NEG_INFINITY, |a, b| if b > a { b } else { a });
    let max = highest.into_iter().fold(f32::NEG_INFINITY, f32::max);
    // Short sums keep single precision from losing the small terms.
    let sums = logits
        .chunks(16 * LANES)
        .flat_map(|part| fold_lanes(part, 0.0, |sum, logit| sum + exp_of_negative(logit - max)));
    max + sums.map(f64::from).sum::<f64>().ln() as f32
}

/// Folds every `LANES`th logit into each lane, which the compiler can do in vector registers.
fn fold_lanes(logits: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let mut lanes = [start; LANES];
    let (whole, rest) = logits.as_chunks::<LANES>();
    let mut add = |values: &[f32]| {
        lanes.iter_mut().zip(values).for_each(|(lane, &logit)| *lane = fold(*lane, logit));
    };
    whole.iter().for_each(|values| add(values));
    add(rest);
    lanes
}

/// Within 4e-6 of `exp`, which is a call for each logit. Below -80 it gives next to nothing.
fn exp_of_negative(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = if x < -80.0 { -80.0 } else { x };
    let rounded = x * LOG2_E + ROUNDER;
    let rest = x - (rounded - ROUNDER) * LN_2;
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    power_of_two * TAYLOR[1..].iter().fold(TAYLOR[0], |sum, term| sum * rest + term)
}
