//! The changes that wait to be written. Lookups see them, so nothing has to wait for the disk.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;

use super::file::{Header, Kind, Record};
use super::key::Key;
use super::lookup::Tree;
use super::removals::Removals;
use super::storage::Change;
use crate::shared::protocol::{Payload, PromptCell};

/// What a change weighs beside its payload, so that empty ones cannot pile up for ever.
const OVERHEAD_BYTES: usize = 2048;
/// How many times its usual size the queue may reach, for state that would otherwise be lost.
const LAST_CHANCE_FACTOR: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Urgency {
    /// The state stays in the context, so it can be offered again.
    Routine,
    /// So can this, but it takes in the checkpoints that are too large to write at every turn.
    Due,
    LastChance,
}

pub struct WriteQueue {
    capacity: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The first stays here while it is being written.
    changes: VecDeque<Arc<Change>>,
    bytes: usize,
    total_bytes: u64,
    finished: u64,
    /// The last entry could not be stored.
    is_losing: bool,
    is_room_wanted: bool,
}

impl WriteQueue {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, state: Mutex::default(), changed: Condvar::new() }
    }

    /// For an entry, the caller has asked for room. Any other change can be lost, and is if there is none.
    pub fn push(&self, change: Change) {
        if matches!(change, Change::Put(..)) || self.has_room(Urgency::LastChance) {
            let mut state = self.state();
            state.bytes += weight(&change);
            state.total_bytes += (weight(&change) - OVERHEAD_BYTES) as u64;
            state.changes.push_back(Arc::new(change));
            self.changed.notify_all();
        }
    }

    pub fn has_room(&self, urgency: Urgency) -> bool {
        let factor = if urgency == Urgency::LastChance { LAST_CHANCE_FACTOR } else { 1 };
        let mut state = self.state();
        let has_room = state.bytes < self.capacity * factor;
        state.is_room_wanted |= !has_room;
        has_room
    }

    /// For a caller that has turned something away itself, and wants to hear of the next write.
    pub fn wish_for_room(&self) {
        self.state().is_room_wanted = true;
    }

    /// Whether something was turned away, for which there now is room.
    pub fn take_wish_for_room(&self) -> bool {
        let mut state = self.state();
        state.bytes < self.capacity && std::mem::take(&mut state.is_room_wanted)
    }

    pub fn bytes(&self) -> usize {
        self.state().bytes
    }

    /// Of all that it has been handed.
    pub fn total_bytes(&self) -> u64 {
        self.state().total_bytes
    }

    pub fn is_losing_entries(&self) -> bool {
        self.state().is_losing
    }

    /// Waits until all is written. Returns false if one change takes longer than `patience`.
    pub fn flush(&self, patience: Duration) -> bool {
        let mut state = self.state();
        while !state.changes.is_empty() {
            let before = state.finished;
            let waited =
                self.changed.wait_timeout_while(state, patience, |now| now.finished == before);
            state = waited.expect("nothing panics while holding the queue").0;
            if state.finished == before {
                return false;
            }
        }
        true
    }

    /// Returns whether there is one.
    pub fn wait_for_change(&self, patience: Duration) -> bool {
        let waited =
            self.changed.wait_timeout_while(self.state(), patience, |it| it.changes.is_empty());
        waited.is_ok_and(|(state, _)| !state.changes.is_empty())
    }

    pub(super) fn first(&self) -> Option<Arc<Change>> {
        self.state().changes.front().cloned()
    }

    pub(super) fn finish_first(&self, is_stored: bool) {
        let mut state = self.state();
        let change = state.changes.pop_front().expect("the writer has just had it");
        state.bytes -= weight(&change);
        state.finished += 1;
        if matches!(*change, Change::Put(..)) {
            state.is_losing = !is_stored;
        }
        self.changed.notify_all();
    }

    /// Taken before a view of the store, so that an entry which is just moving there is in either.
    pub(super) fn unwritten(&self, removals: &Removals) -> Unwritten {
        let changes = self.state().changes.clone();
        let entries = changes.iter().filter_map(|change| match &**change {
            Change::Put(header, payload) if !removals.cover(&header.label) => {
                Some((header.clone(), payload.clone()))
            }
            _ => None,
        });
        let entries: Vec<_> = entries.collect();
        let places =
            entries.iter().enumerate().map(|(at, (header, _))| (header.key(), at)).collect();
        Unwritten { entries, places }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while holding the queue")
    }
}

fn weight(change: &Change) -> usize {
    match change {
        Change::Put(_, payload) => OVERHEAD_BYTES + payload.len(),
        Change::Note(_, value, _) => OVERHEAD_BYTES + value.len(),
        Change::Scores(scores) => OVERHEAD_BYTES + scores.bytes(),
        _ => OVERHEAD_BYTES,
    }
}

/// The entries that were in the queue at one moment.
pub(super) struct Unwritten {
    entries: Vec<(Header, Payload)>,
    places: HashMap<Key, usize>,
}

impl Unwritten {
    /// The store may have more of a window than the queue does, under the same key.
    pub fn payload(&self, entry: &Record) -> Option<Payload> {
        let (header, payload) = &self.entries[*self.places.get(&entry.key)?];
        (header.start <= entry.start).then(|| payload.clone())
    }
}

/// The store as it will be.
pub(super) struct Overlay<'a>(pub &'a Unwritten, pub &'a dyn Tree);

impl Tree for Overlay<'_> {
    fn get(&self, key: Key) -> Result<Option<Record>> {
        let Self(unwritten, stored) = self;
        let queued = unwritten.places.get(&key).map(|&at| record(&unwritten.entries[at]));
        Ok(stored.get(key)?.or(queued))
    }

    fn checkpoints(&self, block: Key, up_to: usize) -> Result<Vec<Record>> {
        let Self(unwritten, stored) = self;
        let mut all = stored.checkpoints(block, up_to)?;
        let queued = unwritten.entries.iter().filter(|(header, _)| {
            header.kind != Kind::Block && header.parent == Some(block) && header.end <= up_to
        });
        all.extend(queued.map(record));
        all.sort_by_key(|checkpoint| (checkpoint.end, checkpoint.start));
        all.dedup_by_key(|checkpoint| checkpoint.key);
        Ok(all)
    }

    fn neighbours(
        &self,
        anchor: Key,
        tokens: &[PromptCell],
    ) -> Result<Vec<(Key, Vec<PromptCell>)>> {
        let Self(unwritten, stored) = self;
        let mut all = stored.neighbours(anchor, tokens)?;
        let headers = unwritten.entries.iter().map(|(header, _)| header);
        let queued = headers.filter(|header| header.kind == Kind::Block && header.anchor == anchor);
        all.extend(queued.map(|header| (header.key(), header.tokens.clone())));
        Ok(all)
    }
}

fn record((header, payload): &(Header, Payload)) -> Record {
    header.record(payload.len() as u64)
}
