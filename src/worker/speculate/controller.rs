//! Chooses the drafts that give the most tokens a second. Acceptance alone would mislead: a draft
//! that is always right is still a loss if making and checking it costs more than plain steps.

use super::costs::Curve;
use super::drafter::Bounds;

/// A gain smaller than this is within the error of the measurements.
pub const MIN_GAIN: f64 = 1.04;
/// A drafter that always has a draft has so many steps to repay a change of width.
const STEADY_STEPS: f64 = 16.0;

/// The chance of an event, weighted towards the latest trials.
#[derive(Debug, Clone, Copy)]
pub struct Odds {
    hits: f64,
    trials: f64,
}

/// What one drafter can propose in this step.
pub struct Offer {
    /// For each sequence and each place in its draft, the chance that the draft is right so far.
    pub chances: Vec<Vec<f64>>,
    /// The time to draft one place further, for all sequences together.
    pub pass_ms: f64,
    /// That is the time for any number of places.
    pub is_one_pass: bool,
    /// The next step may well have no such draft, so this one has to pay for its change of width.
    pub is_sporadic: bool,
}

#[derive(Debug, PartialEq)]
pub struct Choice {
    pub lengths: Vec<usize>,
    /// The expected rate, against that of a plain step.
    pub gain: f64,
    /// Its guesses only test the drafter, and join no step.
    pub is_probe: bool,
}

impl Offer {
    /// Of tokens that are at hand now, but may not be at the next step.
    pub fn found(chances: Vec<Vec<f64>>) -> Self {
        Self { chances, pass_ms: 0.0, is_one_pass: false, is_sporadic: true }
    }

    /// Up to `length` tokens for each sequence, with no claim that it pays.
    pub fn take(&self, length: usize) -> Choice {
        let lengths = self.chances.iter().map(|chances| chances.len().min(length)).collect();
        Choice { lengths, gain: 1.0, is_probe: false }
    }
}

impl Odds {
    pub fn new(prior: f64) -> Self {
        const PRIOR_TRIALS: f64 = 4.0;
        Self { hits: prior * PRIOR_TRIALS, trials: PRIOR_TRIALS }
    }

    pub fn learn(&mut self, is_hit: bool) {
        const MEMORY: f64 = 0.98;
        self.hits = self.hits * MEMORY + f64::from(is_hit);
        self.trials = self.trials * MEMORY + 1.0;
    }

    pub fn chance(self) -> f64 {
        self.hits / self.trials
    }
}

/// The best lengths within the bounds, if any beat a plain step.
pub fn choose(offer: &Offer, curve: &Curve, bounds: Bounds) -> Option<Choice> {
    let sequences = offer.chances.len();
    let mut candidates: Vec<(usize, f64)> = (offer.chances.iter().enumerate())
        .flat_map(|(sequence, chances)| chances.iter().map(move |&chance| (sequence, chance)))
        .collect();
    // Chances fall along a draft, so the likeliest tokens are always the starts of drafts.
    candidates.sort_by(|a, b| b.1.total_cmp(&a.1));

    let plain_rate = sequences as f64 / curve.millis(sequences);
    let mut lengths = vec![0; sequences];
    let mut passes = 0;
    let mut tokens = sequences as f64;
    let mut best: Option<Choice> = None;
    for (sequence, chance) in candidates {
        lengths[sequence] += 1;
        let width = bounds.width(&lengths);
        if width > sequences + bounds.room {
            break;
        }
        passes = if offer.is_one_pass { 1 } else { lengths[sequence].max(passes) };
        tokens += chance;
        let steps_to_repay = if offer.is_sporadic { 1.0 } else { STEADY_STEPS };
        let step_ms = match curve.padded(width) {
            Some(padded) => curve.millis(padded),
            None => curve.millis(width) + curve.detour_ms(width) / steps_to_repay,
        };
        let millis = step_ms + offer.pass_ms * passes as f64;
        let gain = tokens / millis / plain_rate;
        if gain > best.as_ref().map_or(MIN_GAIN, |best| best.gain) {
            best = Some(Choice { lengths: lengths.clone(), gain, is_probe: false });
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::speculate::costs::{Costs, StepTime};

    const BOUNDS: Bounds = Bounds { room: 64, depth: 100, even_up_to: None };

    /// Runs steps that cost 10 ms and `token_ms` a token, and returns the lengths that it settles on.
    fn settled(token_ms: f64, pass_ms: f64, acceptances: &[f64]) -> Vec<usize> {
        let chances = |&acceptance: &f64| (1..=8).map(|place| acceptance.powi(place)).collect();
        let offer = Offer {
            chances: acceptances.iter().map(chances).collect(),
            pass_ms,
            is_one_pass: false,
            is_sporadic: false,
        };
        let mut costs = Costs::default();
        let sequences = acceptances.len();
        let mut lengths = Vec::new();
        for _ in 0..20 {
            let choice =
                costs.curve(100, sequences).and_then(|curve| choose(&offer, &curve, BOUNDS));
            lengths = choice.map_or(vec![0; sequences], |choice| choice.lengths);
            let width = sequences + lengths.iter().sum::<usize>();
            costs.record(100, width, StepTime::whole(10.0 + token_ms * width as f64));
        }
        lengths
    }

    #[test]
    fn the_length_follows_the_cost_of_a_wider_step() {
        assert_eq!(
            [0.1, 3.0, 50.0].map(|token_ms| settled(token_ms, 0.0, &[0.7])),
            [[8], [2], [0]]
        );
    }

    #[test]
    fn a_doubtful_guess_is_not_worth_a_new_graph_but_a_long_copy_is() {
        let drafted = |launches: [f64; 3], chance: f64| {
            let mut costs = Costs::default();
            for launch_ms in launches {
                costs.record(100, 1, StepTime { millis: 7.0 + launch_ms, launch_ms });
            }
            let chances = vec![(1..=16).map(|place| chance.powi(place)).collect()];
            let offer = Offer::found(chances);
            choose(&offer, &costs.curve(100, 1).unwrap(), BOUNDS)
                .map_or(0, |choice| choice.lengths[0])
        };
        let on_a_card = [3.0, 6.0, 0.1];
        assert!(drafted([0.1; 3], 0.5) > 0);
        assert_eq!([0.5, 0.98].map(|chance| drafted(on_a_card, chance)), [0, 16]);
    }

    #[test]
    fn a_drafter_as_slow_as_its_target_is_not_used_however_right_it_is() {
        assert_eq!(settled(1.0, 11.0, &[1.0]), [0]);
        assert_eq!(settled(1.0, 1.0, &[1.0]), [8]);
    }

    #[test]
    fn in_a_busy_batch_only_likely_drafts_are_worth_their_place() {
        assert_eq!(settled(3.0, 0.0, &[0.5]), [1]);
        assert_eq!(settled(3.0, 0.0, &[0.5; 8]), [0; 8]);
        assert_eq!(settled(3.0, 0.0, &[0.5, 0.99, 0.5, 0.5]), [0, 8, 0, 0]);
    }
}
