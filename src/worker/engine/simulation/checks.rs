//! What must hold after every step, and a count of what the steps have met with.

use std::collections::BTreeMap;

use crate::shared::llama::{Layout, Shape};
use crate::shared::protocol::{Ledger, SequenceState};
use crate::worker::kv::fake::{ROW_BYTES, STATE_BYTES};

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    counts: BTreeMap<&'static str, u64>,
    pub history: u64,
}

impl Tally {
    pub fn count(&mut self, what: &'static str, more: impl TryInto<u64>) {
        *self.counts.entry(what).or_default() += more.try_into().unwrap_or(0);
    }

    pub fn of(&self, what: &str) -> u64 {
        self.counts.get(what).copied().unwrap_or(0)
    }

    pub fn add(&mut self, other: &Self) {
        other.counts.iter().for_each(|(what, &count)| self.count(what, count));
    }

    /// A simulation that never preempts or restores would pass whatever those do.
    pub fn assert_covers_everything(&self) {
        let expected = [
            "replies",
            "reused from memory",
            "reused from disk",
            "corrupt entries",
            "preemptions",
            "accepted drafts",
            "rejected drafts",
            "cancellations",
            "crashes",
            "failures",
            "retries",
            "steps in RAM",
            "faulted devices",
            "tokens written during a step",
            "steps beside downloads",
        ];
        for what in expected {
            assert!(self.of(what) > 0, "there were no {what}");
        }
    }
}

/// `unfinished` is how many sequences the engine has been given and has not let go of.
pub fn assert_adds_up(ledger: &Ledger, layout: Layout, budget: Shape, unfinished: usize) {
    let with = |state| ledger.sequences.iter().filter(move |sequence| sequence.state == state);
    let live: Vec<_> = with(SequenceState::Running).chain(with(SequenceState::Idle)).collect();
    assert_eq!(with(SequenceState::Running).count() + ledger.waiting_sequences, unfinished);
    assert!(with(SequenceState::Preempted).count() <= ledger.waiting_sequences);
    assert!(
        with(SequenceState::Preempted).map(|preempted| preempted.kv_bytes).sum::<u64>()
            <= ledger.host_state_bytes
    );

    assert!(live.len() <= ledger.allocated_slots && ledger.allocated_slots <= budget.sequences);
    assert!(ledger.kv_allocated_tokens <= budget.cells);
    assert!(ledger.kv_used_bytes <= ledger.kv_allocated_bytes, "{ledger:?}");
    assert_eq!(
        ledger.devices.iter().map(|device| device.kv_bytes).sum::<u64>(),
        ledger.kv_allocated_bytes
    );
    if layout.has_rows() {
        // The context's own count of bytes against the manager's count of tokens.
        let state_bytes = u64::from(layout.needs_checkpoints()) * STATE_BYTES;
        let row_bytes = live.iter().map(|sequence| sequence.tokens as u64 * ROW_BYTES);
        assert!(
            live.iter().map(|sequence| sequence.kv_bytes - state_bytes).eq(row_bytes.clone()),
            "{ledger:?}"
        );
        // No cell is lost: each belongs to one sequence, or is shared by several.
        let used = ledger.kv_used_bytes - state_bytes * live.len() as u64;
        assert!(
            (row_bytes.clone().max().unwrap_or(0)..=row_bytes.sum()).contains(&used),
            "{ledger:?}"
        );
    }
}
