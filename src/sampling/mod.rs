//! Picks the next token from a row of logits.
//!
//! The stages run in llama.cpp's order: bias and penalties, DRY, top-k, top-p, min-p, XTC,
//! temperature. Each cut is first turned into a threshold on the logits, so the vocabulary is
//! scanned but not sorted.

mod dry;
pub mod logprobs;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::dry::Dry;
use crate::protocol::{Sampling, Token};

/// Wide enough for the compiler to compare logits in vector registers.
const LANES: usize = 16;

pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repeat_penalty: f32,
    repeat_last_n: usize,
    presence_penalty: f32,
    frequency_penalty: f32,
    dry: Option<Dry>,
    xtc_probability: f32,
    xtc_threshold: f32,
    bias: Vec<(Token, f32)>,
    /// How often each token has been picked, if a penalty needs it.
    picks: HashMap<Token, u32>,
    random: ChaCha8Rng,
    adjusted: Vec<f32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Candidate {
    pub token: Token,
    pub logit: f32,
}

impl Sampler {
    pub fn new(sampling: Sampling, bias: Vec<(Token, f32)>, seed: u64) -> Self {
        let sampling = sampling.or(Sampling::USUAL);
        Self {
            temperature: sampling.temperature.unwrap_or_default(),
            top_k: sampling.top_k.unwrap_or_default(),
            top_p: sampling.top_p.unwrap_or_default(),
            min_p: sampling.min_p.unwrap_or_default(),
            repeat_penalty: sampling.repeat_penalty.unwrap_or_default(),
            repeat_last_n: sampling.repeat_last_n.unwrap_or_default(),
            presence_penalty: sampling.presence_penalty.unwrap_or_default(),
            frequency_penalty: sampling.frequency_penalty.unwrap_or_default(),
            dry: Dry::new(&sampling),
            xtc_probability: sampling.xtc_probability.unwrap_or_default(),
            xtc_threshold: sampling.xtc_threshold.unwrap_or_default(),
            bias,
            picks: HashMap::new(),
            random: ChaCha8Rng::seed_from_u64(seed),
            adjusted: Vec::new(),
        }
    }

    pub fn with_breakers(mut self, breakers: Arc<HashSet<Token>>) -> Self {
        if let Some(dry) = &mut self.dry {
            dry.breakers = breakers;
        }
        self
    }

    /// `history` is the prompt and the reply so far. `None` means that no logit is a finite number.
    pub fn sample(&mut self, logits: &[f32], history: &[Token]) -> Option<Token> {
        let chance = self.random.random::<f32>();
        let excludes_top =
            self.xtc_probability > 0.0 && self.random.random::<f32>() < self.xtc_probability;
        let logits = if self.adjust(logits, history) { &self.adjusted } else { logits };
        self.pick(logits, chance, excludes_top)
    }

    /// Counts a token of the reply towards the penalties.
    pub fn accept(&mut self, token: Token) {
        if self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 {
            *self.picks.entry(token).or_default() += 1;
        }
    }

    /// Fills `adjusted`, unless there is nothing to adjust.
    fn adjust(&mut self, logits: &[f32], history: &[Token]) -> bool {
        if self.bias.is_empty()
            && self.picks.is_empty()
            && self.repeat_penalty == 1.0
            && self.dry.is_none()
        {
            return false;
        }
        logits.clone_into(&mut self.adjusted);
        // Assigned from the original, so that a token that repeats is penalised once.
        let recent = history[history.len().saturating_sub(self.repeat_last_n)..].iter();
        // An image's cells are no tokens.
        for &token in recent.filter(|&&token| token >= 0) {
            let (logit, penalty) = (logits[token as usize], self.repeat_penalty);
            self.adjusted[token as usize] =
                if logit > 0.0 { logit / penalty } else { logit * penalty };
        }
        for (&token, &count) in &self.picks {
            self.adjusted[token as usize] -=
                self.presence_penalty + self.frequency_penalty * count as f32;
        }
        self.dry.iter().for_each(|dry| dry.penalise(&mut self.adjusted, history));
        for &(token, bias) in &self.bias {
            self.adjusted[token as usize] += bias;
        }
        true
    }

    fn pick(&self, logits: &[f32], chance: f32, excludes_top: bool) -> Option<Token> {
        let mut kept = if self.temperature == 0.0 && !excludes_top {
            top(logits, 1)
        } else {
            self.shortlist(logits)
        };
        if excludes_top {
            self.exclude_top_choices(&mut kept);
        }
        let best = kept.first().filter(|best| best.logit.is_finite())?;
        if kept.len() == 1 || self.temperature == 0.0 {
            return Some(best.token);
        }
        let weight = |candidate: &Candidate| {
            f64::from((candidate.logit - best.logit) / self.temperature).exp()
        };
        let mut remaining = f64::from(chance) * kept.iter().map(weight).sum::<f64>();
        let drawn = kept.iter().find(|candidate| {
            remaining -= weight(candidate);
            remaining < 0.0
        });
        Some(drawn.unwrap_or(best).token)
    }

    /// XTC: of the tokens whose probability reaches the threshold, only the least likely stays.
    fn exclude_top_choices(&self, kept: &mut Vec<Candidate>) {
        sort(kept);
        let total = log_sum_exp(&kept.iter().map(|candidate| candidate.logit).collect::<Vec<_>>());
        let likely =
            kept.partition_point(|candidate| (candidate.logit - total).exp() >= self.xtc_threshold);
        kept.drain(..likely.saturating_sub(1));
    }

    /// The tokens that survive the cuts, with the likeliest first.
    fn shortlist(&self, logits: &[f32]) -> Vec<Candidate> {
        let mut kept = top(logits, self.top_k.clamp(1, logits.len()));
        let Some(&best) = kept.first() else { return kept };
        let min_p_floor = best.logit + self.min_p.ln();
        let total = if self.top_k > 0 {
            kept.iter().map(|candidate| (candidate.logit - best.logit).exp()).sum()
        } else if self.top_p < 1.0 {
            let total = (log_sum_exp(logits) - best.logit).exp();
            // Tokens below this cannot reach the nucleus even if the whole vocabulary is there.
            let floor =
                best.logit + ((1.0 - self.top_p) * total / logits.len() as f32).ln().min(0.0);
            kept = at_least(logits, floor.max(min_p_floor)).collect();
            sort(&mut kept);
            total
        } else {
            kept.extend(at_least(logits, min_p_floor).filter(|other| other.token != best.token));
            f32::INFINITY
        };
        let mut mass = 0.0;
        let survives = |candidate: &&Candidate| {
            let in_nucleus = self.top_p >= 1.0 || mass < self.top_p * total;
            mass += (candidate.logit - best.logit).exp();
            in_nucleus && candidate.logit >= min_p_floor
        };
        kept.truncate(kept.iter().take_while(survives).count().max(1));
        kept
    }
}

/// The `count` largest logits, largest first, and the lower token first among equals.
pub fn top(logits: &[f32], count: usize) -> Vec<Candidate> {
    let mut kept = Vec::with_capacity(2 * count + LANES);
    let mut floor = f32::NEG_INFINITY;
    for (chunk, values) in logits.chunks(LANES).enumerate() {
        if !values.iter().fold(false, |any, &logit| any | (logit > floor)) {
            continue;
        }
        let candidates =
            ((chunk * LANES) as Token..).zip(values).filter(|&(_, &logit)| logit > floor);
        kept.extend(candidates.map(|(token, &logit)| Candidate { token, logit }));
        if kept.len() >= 2 * count {
            sort(&mut kept);
            kept.truncate(count);
            floor = kept.last().map_or(f32::INFINITY, |last| last.logit);
        }
    }
    sort(&mut kept);
    kept.truncate(count);
    kept
}

pub fn likeliest(logits: &[f32]) -> Token {
    top(logits, 1).first().map_or(0, |best| best.token)
}

/// Subtracting this from a logit gives its logprob.
pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    max + logits.iter().map(|&logit| f64::from((logit - max).exp())).sum::<f64>().ln() as f32
}

fn at_least(logits: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let all = (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit });
    all.filter(move |candidate| candidate.logit >= floor)
}

fn sort(candidates: &mut [Candidate]) {
    candidates.sort_unstable_by(|a, b| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token)));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn uncut() -> Sampling {
        let (temperature, top_p, min_p) = (Some(1.0), Some(1.0), Some(0.0));
        Sampling { temperature, top_k: Some(0), top_p, min_p, ..Sampling::default() }
    }

    /// The cuts as they are defined, by sorting everything.
    fn naive_shortlist(logits: &[f32], top_k: usize, top_p: f32, min_p: f32) -> Vec<Token> {
        let mut all: Vec<_> = at_least(logits, f32::NEG_INFINITY).collect();
        sort(&mut all);
        all.truncate(if top_k == 0 { logits.len() } else { top_k });
        let weights: Vec<_> =
            all.iter().map(|candidate| (candidate.logit - all[0].logit).exp()).collect();
        let share_before = |at| weights[..at].iter().sum::<f32>() / weights.iter().sum::<f32>();
        let kept = |&at: &usize| {
            at == 0 || ((top_p == 1.0 || share_before(at) < top_p) && weights[at] >= min_p)
        };
        (0..all.len()).filter(kept).map(|at| all[at].token).collect()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn thresholds_keep_what_sorting_keeps(
            logits in prop::collection::vec(-8.0..8.0f32, 1..200),
            top_k in prop::sample::select(vec![0, 0, 1, 3, 40, 1000]),
            top_p in prop::sample::select(vec![0.0, 0.3, 0.9, 1.0]),
            min_p in prop::sample::select(vec![0.0, 0.05, 1.0]),
        ) {
            let sampling = Sampling { top_k: Some(top_k), top_p: Some(top_p), min_p: Some(min_p), ..uncut() };
            let kept = Sampler::new(sampling, vec![], 0).shortlist(&logits);
            let mut kept: Vec<_> = kept.iter().map(|candidate| candidate.token).collect();
            let mut expected = naive_shortlist(&logits, top_k, top_p, min_p);
            kept.sort_unstable();
            expected.sort_unstable();
            prop_assert_eq!(kept, expected);
        }
    }

    #[test]
    fn draws_follow_the_tempered_distribution() {
        let mut sampler = Sampler::new(Sampling { temperature: Some(0.5), ..uncut() }, vec![], 1);
        let logits = [1.0f32, 3.0, 2.0].map(f32::ln);
        let mut counts = [0i32; 3];
        for _ in 0..14_000 {
            counts[sampler.sample(&logits, &[]).unwrap() as usize] += 1;
        }
        let off_by =
            counts.iter().zip([1000, 9000, 4000]).map(|(count, expected)| (count - expected).abs());
        assert!(off_by.max() < Some(200), "{counts:?}");
    }

    #[test]
    fn penalties_and_bias_move_the_greedy_choice() {
        let greedy = Sampling { temperature: Some(0.0), ..Sampling::default() };
        let picks = |sampling, bias| {
            let mut sampler = Sampler::new(sampling, bias, 0);
            [0; 4].map(|_| {
                sampler
                    .sample(&[3.0, 2.5, 0.0], &[0, 0])
                    .inspect(|&token| sampler.accept(token))
                    .unwrap()
            })
        };
        assert_eq!(picks(greedy, vec![(2, 4.0)]), [2; 4]);
        assert_eq!(picks(Sampling { repeat_penalty: Some(1.15), ..greedy }, vec![]), [0; 4]);
        assert_eq!(picks(Sampling { repeat_penalty: Some(1.3), ..greedy }, vec![]), [1; 4]);
        assert_eq!(picks(Sampling { presence_penalty: Some(1.0), ..greedy }, vec![]), [0, 1, 0, 0]);
        assert_eq!(
            picks(Sampling { frequency_penalty: Some(1.0), ..greedy }, vec![]),
            [0, 1, 0, 1]
        );
    }

    #[test]
    fn xtc_leaves_the_least_likely_of_the_top_choices() {
        let pick = |threshold| {
            let xtc =
                Sampling { xtc_probability: Some(1.0), xtc_threshold: Some(threshold), ..uncut() };
            Sampler::new(Sampling { temperature: Some(0.0), ..xtc }, vec![], 0)
                .sample(&[0.3f32, 0.5, 0.05, 0.15].map(f32::ln), &[])
        };
        assert_eq!([0.1, 0.2, 0.6].map(pick), [3, 0, 1].map(Some));
    }

    #[test]
    fn logits_that_are_not_numbers_give_no_token() {
        for sampling in [uncut(), Sampling::default()] {
            assert_eq!(Sampler::new(sampling, vec![], 0).sample(&[f32::NAN; 40], &[]), None);
        }
    }
}
