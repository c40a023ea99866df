//! Decides whether one choice of settings is better than another, on a noisy machine.

use anyhow::Result;

use crate::bench::{Spread, alternating};

/// The challenger must win every one of this many pairs, which chance does once in 128 times.
const PAIRS: usize = 7;
const MIN_GAIN: f64 = 1.03;
/// No gain in one kind of work makes up for falling below this in another.
const MAX_LOSS: f64 = 0.97;

/// The challenger's median gains.
pub struct Outcome {
    pub each: Vec<f64>,
    /// Of their geometric mean.
    pub overall: f64,
    pub wins: bool,
}

/// `sides` are the holder and the challenger. `measure` gives a rate for each kind of work.
pub fn contest<T>(
    sides: [&T; 2],
    mut measure: impl FnMut(&T) -> Result<Vec<f64>>,
) -> Result<Outcome> {
    let mean = |gains: &Vec<f64>| gains.iter().product::<f64>().powf((gains.len() as f64).recip());
    let mut pairs: Vec<Vec<f64>> = Vec::new();
    while pairs.len() < PAIRS && pairs.iter().all(|gains| mean(gains) > 1.0) {
        let mut rates = [Vec::new(), Vec::new()];
        for (at, side) in alternating(&sides, pairs.len()) {
            rates[at] = measure(side)?;
        }
        pairs.push(rates[1].iter().zip(&rates[0]).map(|(rate, held)| rate / held).collect());
    }
    let median = |work: usize| Spread::of(pairs.iter().map(|gains| gains[work])).median;
    let each: Vec<_> = (0..pairs[0].len()).map(median).collect();
    let overall = Spread::of(pairs.iter().map(mean));
    let wins =
        overall.min > 1.0 && overall.median > MIN_GAIN && each.iter().all(|&gain| gain > MAX_LOSS);
    Ok(Outcome { each, overall: overall.median, wins })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Out of 200 contests, in which each rate swings by a tenth.
    fn wins(gains: [f64; 6]) -> usize {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut noisy =
            |rates: &[f64; 6]| Ok(rates.map(|rate| rate * random.random_range(0.9..1.1)).into());
        (0..200).filter(|_| contest([&[1.0; 6], &gains], &mut noisy).unwrap().wins).count()
    }

    #[test]
    fn a_change_is_kept_only_if_it_beats_the_noise_and_loses_nowhere() {
        assert_eq!(wins([1.3; 6]), 200);
        assert!(wins([1.0; 6]) <= 2);
        assert_eq!(wins([1.5, 1.0, 1.9, 1.0, 0.8, 1.0]), 0);
    }
}
