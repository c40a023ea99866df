//! Cuts a window's reply at its timestamps.

use std::ops::Range;

use super::{RATE, TICK};
use crate::shared::protocol::Token;

/// A segment's samples, and its text.
type Cut<'a> = (Range<usize>, &'a [Token]);

/// The segments of a window of `length` samples, and how many samples the
/// reply has dealt with. Speech that the window's end cuts off is left for the next window.
pub fn cut(reply: &[Token], timestamps: Token, length: usize) -> (Vec<Cut<'_>>, usize) {
    let mut segments = Vec::new();
    let mut start = 0;
    let mut first = 0;
    for (at, &token) in reply.iter().enumerate().filter(|(_, token)| **token >= timestamps) {
        let time = ((token - timestamps) as usize * TICK).clamp(start, length);
        segments.extend((first < at).then(|| (start..time, &reply[first..at])));
        start = time;
        first = at + 1;
    }
    let ends_with_segment =
        matches!(*reply, [.., before, last] if before < timestamps && last >= timestamps);
    // The next window must begin well after this one, or a recording could take for ever.
    match segments.last().map(|(samples, _)| samples.end).filter(|&end| end >= RATE) {
        Some(end) if !ends_with_segment => (segments, end),
        _ => {
            segments.extend((first < reply.len()).then(|| (start..length, &reply[first..])));
            (segments, length)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens from 1000 on are timestamps, and times are in their steps.
    fn times(reply: &[Token]) -> (Vec<(usize, usize, usize)>, usize) {
        let (segments, done) = cut(reply, 1000, 1500 * TICK);
        let short = |(samples, text): Cut| (samples.start / TICK, samples.end / TICK, text.len());
        (segments.into_iter().map(short).collect(), done / TICK)
    }

    #[test]
    fn what_is_unfinished_is_left_for_the_next_window_unless_that_would_get_nowhere() {
        assert_eq!(times(&[1, 2]), (vec![(0, 1500, 2)], 1500));
        assert_eq!(
            times(&[1010, 1, 1200, 1250, 2, 3, 1400]),
            (vec![(10, 200, 1), (250, 400, 2)], 1500)
        );
        assert_eq!(times(&[1000, 1, 1200, 1250]), (vec![(0, 200, 1)], 200));
        assert_eq!(times(&[1000, 1, 1200, 1250, 2]), (vec![(0, 200, 1)], 200));
        assert_eq!(times(&[1000, 1, 1002, 1002, 2]), (vec![(0, 2, 1), (2, 1500, 1)], 1500));
    }
}
