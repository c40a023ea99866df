//! A softmax that is taken a tile at a time.
//!
//! A query's *tally* holds the sum of its weighted values, the sum of its weights by lane, and the
//! *level* that both are relative to: a weight is two to the power of its score less the level.
//! Levels are whole numbers, so moving a tally to another is exact.

use std::f32::consts::LOG2_E;

use super::vector::{LOWEST_POWER, Vector};
use super::{LINE, TILE};

/// Below any score, yet finite, so that a hidden cell's weight is zero and not NaN.
const EMPTY_LEVEL: f32 = -1e30;
/// By how much a score may pass the level before that is raised.
const HEADROOM: f32 = 8.0;
/// Two to the power of a fraction, within 2e-7, from the highest term to the lowest.
const EXP2_TERMS: [f32; 6] =
    [1.867_13e-3, 9.017_03e-3, 5.579_991_3e-2, 0.240_164_45, 0.693_151_3, 1.0];

/// The floats in a tally of values of this width.
pub const fn tally_size(width: usize) -> usize {
    width + 2 * LINE
}

/// Its sums, of values and then of weights, and its level.
#[inline(always)]
fn parts(tally: &mut [f32]) -> (&mut [f32], &mut f32) {
    let (sums, rest) = tally.split_at_mut(tally.len() - LINE);
    (sums, &mut rest[0])
}

pub fn clear(tallies: &mut [f32], width: usize) {
    tallies.fill(0.0);
    tallies.chunks_exact_mut(tally_size(width)).for_each(|tally| *parts(tally).1 = EMPTY_LEVEL);
}

/// What queries are multiplied by, so that their scores are in the unit that `weigh` takes.
pub fn query_scale(scale: f32, soft_cap: Option<f32>) -> f32 {
    scale * LOG2_E * soft_cap.map_or(1.0, |cap| 2.0 / cap)
}

/// A tile's scores, for queries that come in runs of one token each.
pub struct Scores<'a> {
    pub scores: &'a mut [[f32; TILE]],
    /// Each token's mask, or nothing if those are all zero.
    pub masks: &'a [[f32; TILE]],
    pub soft_cap: Option<f32>,
}

/// Turns the scores into weights, and counts those in the queries' tallies.
///
/// # Safety
/// The CPU has `V`.
#[inline(always)]
pub unsafe fn weigh<V: Vector>(Scores { scores, masks, soft_cap }: Scores, tallies: &mut [f32]) {
    if let Some(cap) = soft_cap {
        for scores in scores.as_flattened_mut().chunks_exact_mut(V::LANES) {
            let grown = exp2(V::splat(60.0).min(V::load(scores.as_ptr())));
            let one = V::splat(1.0);
            let tanh = grown.sub(one).div(grown.add(one));
            tanh.mul(V::splat(cap * LOG2_E)).store(scores.as_mut_ptr());
        }
    }
    let queries_per_token = scores.len() / masks.len().max(1);
    for (queries, mask) in scores.chunks_exact_mut(queries_per_token).zip(masks) {
        for scores in queries {
            scores.iter_mut().zip(mask).for_each(|(score, mask)| *score += mask * LOG2_E);
        }
    }
    let size = tallies.len() / scores.len();
    for (scores, tally) in scores.iter_mut().zip(tallies.chunks_exact_mut(size)) {
        let (sums, level) = parts(tally);
        let scores = scores.as_mut_ptr();
        let mut highest = V::load(scores);
        for part in 1..TILE / V::LANES {
            highest = highest.max(V::load(scores.add(part * V::LANES)));
        }
        let highest = highest.largest_lane();
        if highest > *level + HEADROOM {
            raise(sums, level, highest.ceil());
        }
        let weights = sums.last_chunk_mut::<LINE>().expect("a tally has weights").as_mut_ptr();
        let mut total = V::load(weights);
        let level = V::splat(*level);
        for part in 0..TILE / V::LANES {
            let weight = exp2(V::load(scores.add(part * V::LANES)).sub(level));
            weight.store(scores.add(part * V::LANES));
            total = total.add(weight);
        }
        total.store(weights);
    }
}

/// Adds to each of `totals` the tally of the same query over later cells.
#[inline(always)]
pub fn merge(totals: &mut [f32], later: &[f32], width: usize) {
    let size = tally_size(width);
    for (total, later) in totals.chunks_exact_mut(size).zip(later.chunks_exact(size)) {
        let (sums, level) = parts(total);
        let later_level = later[size - LINE];
        let higher = level.max(later_level);
        let factors = (two_to(*level - higher), two_to(later_level - higher));
        for (sum, later) in sums.iter_mut().zip(later) {
            *sum = *sum * factors.0 + later * factors.1;
        }
        *level = higher;
    }
}

/// Writes the mean of the values. It is zero for a query that sees no cell.
pub fn finish(tally: &mut [f32], sink: Option<f32>, output: &mut [f32]) {
    let (sums, level) = parts(tally);
    let (values, weights) = sums.split_at(output.len());
    let sunk = sink.map_or(0.0, |score| (score * LOG2_E - *level).exp2());
    let total = weights.iter().sum::<f32>() + sunk;
    let share = if total == 0.0 { 0.0 } else { total.recip() };
    output.iter_mut().zip(values).for_each(|(output, value)| *output = value * share);
}

#[inline(always)]
fn raise(sums: &mut [f32], level: &mut f32, to: f32) {
    if *level != EMPTY_LEVEL {
        let factor = two_to(*level - to);
        sums.iter_mut().for_each(|sum| *sum *= factor);
    }
    *level = to;
}

/// For a whole power of zero or less.
#[inline(always)]
fn two_to(power: f32) -> f32 {
    if power < LOWEST_POWER { 0.0 } else { f32::from_bits(((power as i32 + 127) as u32) << 23) }
}

#[inline(always)]
unsafe fn exp2<V: Vector>(power: V) -> V {
    let whole = power.floor();
    let fraction = power.sub(whole);
    let mut sum = V::splat(EXP2_TERMS[0]);
    for &term in &EXP2_TERMS[1..] {
        sum = sum.mul_add(fraction, V::splat(term));
    }
    sum.times_two_to(whole)
}
