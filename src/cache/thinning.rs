//! Chooses which of a conversation's checkpoints to give up, since each may be hundreds of MiB.

use super::file::Record;

const MAX_KEPT: usize = 10;
/// The next turn resumes from one of these.
const LATEST_KEPT: usize = 3;

/// `checkpoints` rise by position. Those that remain lie densest near the end, where edits are.
pub fn surplus(mut checkpoints: Vec<Record>) -> Vec<Record> {
    let mut dropped = Vec::new();
    while checkpoints.len() > MAX_KEPT {
        let latest = checkpoints[checkpoints.len() - 1].end;
        // The work that losing it adds, against the work that an edit there costs anyway.
        let loss = |at: usize| {
            let before = at.checked_sub(1).map_or(0, |before| checkpoints[before].end);
            let after = checkpoints[at + 1].end;
            (after - before) as f64 / (latest - before) as f64
        };
        let spare = (0..checkpoints.len() - LATEST_KEPT)
            .filter(|&at| !checkpoints[at].shared && checkpoints[at].hits < 2)
            .min_by(|&a, &b| loss(a).total_cmp(&loss(b)));
        match spare {
            Some(at) => dropped.push(checkpoints.remove(at)),
            None => break,
        }
    }
    dropped
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::key::Key;

    #[test]
    fn a_long_chat_keeps_its_shared_start_its_latest_turns_and_some_between() {
        let mut kept: Vec<Record> = Vec::new();
        for end in (100..=10_000).step_by(100) {
            let (key, shared) = (Key([0; 16]), end == 100);
            kept.push(Record {
                key,
                parent: None,
                start: end,
                end,
                stored_tokens: 0,
                bytes: 1,
                shared,
                hits: 0,
            });
            let dropped = surplus(kept.clone());
            kept.retain(|record| !dropped.contains(record));
        }
        let ends: Vec<_> = kept.iter().map(|record| record.end).collect();
        assert_eq!(ends.len(), MAX_KEPT);
        assert_eq!((ends[0], &ends[7..]), (100, &[9800, 9900, 10_000][..]));
        assert!(ends.windows(2).all(|pair| pair[1] - pair[0] <= 6000), "{ends:?}");
    }
}
