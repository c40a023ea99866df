//! Chooses which of a conversation's checkpoints to give up, since each may be hundreds of MiB.

use std::collections::HashMap;

use super::file::Record;
use super::key::Key;
use super::lookup::StoredPrefix;

/// They may take as many bytes as the conversation's rows do, or this many if that is more.
const MIN_ALLOWANCE: u64 = 256 << 20;
const MIN_KEPT: usize = 5;
const MAX_KEPT: usize = 24;
/// The next turn resumes from one of these.
const LATEST_KEPT: usize = 3;

/// The checkpoints that remain lie densest near the end, where edits are. Those of a `window` share
/// entries, and an entry goes when none that remains needs it.
pub fn surplus(prefix: &StoredPrefix, window: usize) -> Vec<Record> {
    let Some(latest) = prefix.checkpoints.last().map(|last| last.end) else { return Vec::new() };
    // These may be the first parts of a checkpoint whose others are still to be written.
    let is_recent = |entry: &Record| entry.end + window > latest;
    let parts = |last: &Record| prefix.checkpoint_at(last.end, window);
    let mut kept: Vec<_> = prefix.checkpoints.iter().filter_map(parts).collect();
    let needed = |kept: &[Vec<Record>]| -> HashMap<Key, u64> {
        let recent = prefix.checkpoints.iter().filter(|entry| is_recent(entry));
        kept.iter().flatten().chain(recent).map(|entry| (entry.key, entry.bytes)).collect()
    };
    let allowance = prefix.bytes().max(MIN_ALLOWANCE);
    while kept.len() > MAX_KEPT
        || (kept.len() > MIN_KEPT && needed(&kept).values().sum::<u64>() > allowance)
    {
        let last = |at: usize| kept[at].last().expect("a checkpoint has an entry");
        // The work that losing it adds, against the work that an edit there costs anyway.
        let loss = |at: usize| {
            let before = at.checked_sub(1).map_or(0, |before| last(before).end);
            (last(at + 1).end - before) as f64 / (latest - before) as f64
        };
        let spare = (0..kept.len() - LATEST_KEPT)
            .filter(|&at| !last(at).shared && last(at).hits < 2 && !is_recent(last(at)))
            .min_by(|&a, &b| loss(a).total_cmp(&loss(b)));
        match spare {
            Some(at) => _ = kept.remove(at),
            None => break,
        }
    }
    let needed = needed(&kept);
    prefix.checkpoints.iter().filter(|entry| !needed.contains_key(&entry.key)).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::cache::file::Kind;

    const MIB: u64 = 1 << 20;

    /// What is left of 200 turns of 500 tokens, the first of which is shared.
    fn after_a_long_chat(window: usize, turn_bytes: u64, checkpoint_bytes: u64) -> StoredPrefix {
        let mut prefix = StoredPrefix::default();
        for end in (500..=100_000_usize).step_by(500) {
            let key = Key::of(&[&end.to_le_bytes()]);
            let shared = end == 500;
            let (kind, start) =
                if window > 0 { (Kind::Window, end - 500) } else { (Kind::Checkpoint, end) };
            let entry = Record {
                key,
                kind,
                parent: None,
                start,
                end,
                bytes: checkpoint_bytes,
                shared,
                hits: 0,
            };
            prefix.blocks.push(Record { kind: Kind::Block, bytes: turn_bytes, ..entry });
            prefix.checkpoints.push(entry);
            let dropped = surplus(&prefix, window);
            prefix.checkpoints.retain(|entry| !dropped.contains(entry));
        }
        prefix
    }

    fn ends(prefix: &StoredPrefix, window: usize) -> Vec<usize> {
        let ends = prefix.checkpoints.iter().map(|entry| entry.end);
        ends.filter(|&end| prefix.checkpoint_at(end, window).is_some()).collect()
    }

    #[test]
    fn a_long_chat_keeps_its_shared_start_its_latest_turns_and_some_between() {
        let ends = ends(&after_a_long_chat(0, MIB, MIB), 0);
        assert_eq!(ends.len(), MAX_KEPT);
        assert_eq!((ends[0], &ends[MAX_KEPT - 3..]), (500, &[99_000, 99_500, 100_000][..]));
        assert!(ends.windows(2).all(|pair| pair[1] - pair[0] <= 35_000), "{ends:?}");
    }

    #[test]
    fn large_checkpoints_take_no_more_than_the_rows_do() {
        let kept = |turn_bytes| after_a_long_chat(0, turn_bytes, 150 * MIB).checkpoints.len();
        assert_eq!([kept(0), kept(8 * MIB), kept(32 * MIB)], [MIN_KEPT, 10, MAX_KEPT]);
    }

    #[test]
    fn the_first_rows_of_a_window_wait_for_the_rest() {
        let mut prefix = after_a_long_chat(1024, 16 * MIB, 160 * MIB);
        let last = prefix.checkpoints[prefix.checkpoints.len() - 1];
        let first_rows = Record { key: Key([0; 16]), start: 110_000, end: 110_500, ..last };
        prefix.checkpoints.push(first_rows);
        assert!(!surplus(&prefix, 1024).contains(&first_rows));
    }

    #[test]
    fn a_window_keeps_every_row_of_the_checkpoints_that_remain_and_no_other() {
        let prefix = after_a_long_chat(1024, 16 * MIB, 160 * MIB);
        let ends = ends(&prefix, 1024);
        assert!(
            ends.len() >= MIN_KEPT && ends[0] == 500 && ends.ends_with(&[99_000, 99_500, 100_000])
        );
        assert!(prefix.checkpoints.iter().map(|entry| entry.bytes).sum::<u64>() <= prefix.bytes());
        let is_needed =
            |entry: &Record| ends.iter().any(|&end| (entry.end..entry.end + 1024).contains(&end));
        assert!(prefix.checkpoints.iter().all(is_needed));
    }
}
