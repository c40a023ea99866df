//! What self-attention adds to its scores, by where the query and the key are.

use std::ops::Range;

/// T5 tells distances apart ever less finely, and not at all from here on.
const FARTHEST: f64 = 128.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// Every token sees every other.
    Encoder,
    /// A token sees none after it.
    Decoder,
}

/// By head, query and key. `table` is T5's, by bucket and head; without one, all heads are alike.
pub fn bias(side: Side, queries: Range<usize>, table: Option<&[Vec<f32>]>) -> Vec<f32> {
    let keys = queries.end;
    let mut bias = Vec::new();
    for head in 0..table.map_or(1, |table| table[0].len()) {
        // From the key that lies farthest back to the one that lies farthest on.
        let by_offset: Vec<_> = (1 - keys as isize..keys as isize)
            .map(|offset| match table {
                _ if side == Side::Decoder && offset > 0 => f32::NEG_INFINITY,
                Some(table) => table[bucket(side, offset, table.len())][head],
                None => 0.0,
            })
            .collect();
        queries.clone().for_each(|query| bias.extend(&by_offset[keys - 1 - query..][..keys]));
    }
    bias
}

/// Half of a direction's buckets each have one distance, and the others share the rest.
fn bucket(side: Side, offset: isize, buckets: usize) -> usize {
    let own = if side == Side::Encoder { buckets / 2 } else { buckets };
    let distance = offset.unsigned_abs();
    let exact = own / 2;
    let share = (distance as f64 / exact as f64).log2() / (FARTHEST / exact as f64).log2();
    let within =
        if distance < exact { distance } else { exact + (share * (own - exact) as f64) as usize };
    within.min(own - 1) + if offset > 0 { own } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_those_of_transformers() {
        let offsets = [0, -7, -8, -11, -12, -16, -63, -64, -91, -500];
        assert_eq!(
            offsets.map(|at| bucket(Side::Encoder, at, 32)),
            [0, 7, 8, 8, 9, 10, 13, 14, 15, 15]
        );
        assert_eq!(
            offsets.map(|at| bucket(Side::Decoder, at, 32)),
            [0, 7, 8, 11, 12, 16, 26, 26, 29, 31]
        );
        assert_eq!([1, 32].map(|at| bucket(Side::Encoder, at, 32)), [17, 28]);
    }
}
