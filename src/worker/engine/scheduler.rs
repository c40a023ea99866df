//! Every sequence's state, who runs next, and the next batch. It knows no model, disk or clock.
//!
//! ```text
//! Waiting -> Restoring -> Prefilling -> Decoding
//!               ^               |            |
//!               +-- Preempted <-+------------+
//! ```

use super::batch::{self, Demand, Limits, Part};
use super::sequence::{Generator, Sequence};
use crate::shared::protocol::{Namespace, Prompt};
use crate::worker::kv::{Mark, Reuse, SlotId, Snapshot};

/// Room to reply in that a newcomer must find, so that it is not preempted straight away.
const HEADROOM: usize = 256;

enum State {
    /// It has never had a slot.
    Waiting,
    /// It gave up its slot for lack of memory. Without a snapshot, it resumes from the store.
    Preempted(Option<Snapshot>),
    /// The store is looked up, and then read.
    Restoring {
        slot: SlotId,
        is_reading: bool,
        was_preempted: bool,
    },
    Prefilling {
        slot: SlotId,
        computed: usize,
    },
    /// Only the latest token of its reply remains to be computed.
    Decoding {
        slot: SlotId,
    },
}

struct Entry<G> {
    state: State,
    sequence: Box<Sequence<G>>,
}

pub struct Scheduler<G> {
    /// Those with a slot are in order of admission, and the others in the order of the queue.
    entries: Vec<Entry<G>>,
    limits: Limits,
    /// A prefix can be shared only at a checkpoint.
    needs_checkpoints: bool,
    /// The next in line did not fit, and will not until something changes.
    is_full: bool,
    /// That of the last batch.
    group: BatchGroup,
}

/// The sequences that can share a step. An adapter holds for a whole one, and a tile needs its own.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct BatchGroup {
    namespace: Option<Namespace>,
    only: Option<SlotId>,
}

/// The next in line.
pub struct Candidate<'a, G> {
    pub sequence: &'a Sequence<G>,
    pub snapshot: Option<&'a Snapshot>,
    /// The length that it needs room for.
    pub length: usize,
}

/// A place in the queue. It is good until a sequence comes or leaves.
#[derive(Clone, Copy)]
pub struct Position(usize);

impl State {
    fn slot(&self) -> Option<SlotId> {
        match *self {
            Self::Waiting | Self::Preempted(_) => None,
            Self::Restoring { slot, .. }
            | Self::Prefilling { slot, .. }
            | Self::Decoding { slot } => Some(slot),
        }
    }
}

impl<G: Generator> Scheduler<G> {
    pub fn new(limits: Limits, needs_checkpoints: bool) -> Self {
        Self {
            entries: Vec::new(),
            limits,
            needs_checkpoints,
            is_full: false,
            group: BatchGroup::default(),
        }
    }

    pub fn add(&mut self, mut sequence: Sequence<G>) {
        let same_client = self.queued().filter(|other| other.client() == sequence.client()).count();
        let stats = &mut sequence.usage.stats;
        stats.queue_depth_at_submit = self.queued().count() + 1;
        stats.client_queue_depth_at_submit = same_client + 1;
        stats.requested_logical_concurrency = self.limits.parallel;
        self.entries.push(Entry { state: State::Waiting, sequence: Box::new(sequence) });
        self.is_full = false;
    }

    pub fn all(&self) -> impl Iterator<Item = &Sequence<G>> {
        self.entries.iter().map(|entry| &*entry.sequence)
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Sequence<G>> {
        self.entries.iter_mut().map(|entry| &mut *entry.sequence)
    }

    /// Those that wait for a slot, preempted or not.
    pub fn queued(&self) -> impl Iterator<Item = &Sequence<G>> {
        self.entries
            .iter()
            .filter(|entry| entry.state.slot().is_none())
            .map(|entry| &*entry.sequence)
    }

    pub fn preempted(&self) -> impl Iterator<Item = (&Sequence<G>, Option<&Snapshot>)> {
        self.entries.iter().filter_map(|Entry { state, sequence }| match state {
            State::Preempted(snapshot) => Some((&**sequence, snapshot.as_ref())),
            _ => None,
        })
    }

    /// Those that have a slot.
    pub fn running(&self) -> impl Iterator<Item = (SlotId, &Sequence<G>)> {
        self.entries.iter().filter_map(|entry| Some((entry.state.slot()?, &*entry.sequence)))
    }

    pub fn restoring(&self) -> Vec<SlotId> {
        let restoring =
            self.entries.iter().filter(|entry| matches!(entry.state, State::Restoring { .. }));
        restoring.filter_map(|entry| entry.state.slot()).collect()
    }

    /// Whether the next batch has replies in it, and no prompt.
    pub fn only_decodes(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.state, State::Decoding { .. }))
            && !self.has_prefill()
    }

    pub fn has_prefill(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.state, State::Prefilling { .. }))
    }

    pub fn sequence(&self, slot: SlotId) -> &Sequence<G> {
        &self.entries[self.find(slot)].sequence
    }

    pub fn sequence_mut(&mut self, slot: SlotId) -> &mut Sequence<G> {
        let at = self.find(slot);
        &mut self.entries[at].sequence
    }

    /// Preempted sequences go first, then those of the client that has the fewest running. One whose
    /// prefix another is just getting lets the others pass.
    pub fn next_in_line(&mut self) -> Option<Position> {
        let running: Vec<_> = self.running().map(|(_, sequence)| sequence.client()).collect();
        if self.is_full || running.len() >= self.limits.parallel {
            return None;
        }
        let mut line: Vec<_> = (0..self.entries.len()).collect();
        line.retain(|&at| {
            self.entries[at].state.slot().is_none() && !self.entries[at].sequence.is_cancelled()
        });
        line.sort_by_key(|&at| {
            let Entry { state, sequence } = &self.entries[at];
            let share = running.iter().filter(|&&client| client == sequence.client()).count();
            (matches!(state, State::Waiting), share)
        });
        // The replies to one prompt would all get the same answer.
        line.dedup_by_key(|&mut at| {
            let Entry { state, sequence } = &self.entries[at];
            let prompt = sequence.choice / sequence.origin.request.replies;
            (matches!(state, State::Waiting), sequence.origin.id, prompt)
        });
        line.into_iter().find(|&at| !self.waits_for_a_leader(at)).map(Position)
    }

    pub fn queued_mut(&mut self, Position(at): Position) -> &mut Sequence<G> {
        &mut self.entries[at].sequence
    }

    pub fn candidate(&self, Position(at): Position) -> Candidate<'_, G> {
        let headroom = if self.running().next().is_none() { 0 } else { HEADROOM };
        let Entry { state, sequence } = &self.entries[at];
        let snapshot =
            if let State::Preempted(snapshot) = state { snapshot.as_ref() } else { None };
        let length = sequence.limit.min(sequence.history.len() + headroom);
        Candidate { sequence, snapshot, length }
    }

    /// Nobody is admitted until a sequence comes or leaves.
    pub fn mark_full(&mut self) {
        self.is_full = true;
    }

    /// Returns whether it starts for the first time.
    pub fn admit(&mut self, Position(at): Position, slot: SlotId) -> bool {
        let Entry { state, sequence } = self.entries.remove(at);
        let was_preempted = matches!(state, State::Preempted(_));
        let state = State::Restoring { slot, is_reading: false, was_preempted };
        self.entries.push(Entry { state, sequence });
        !was_preempted
    }

    pub fn note_reading(&mut self, slot: SlotId) {
        let at = self.find(slot);
        if let State::Restoring { is_reading, .. } = &mut self.entries[at].state {
            *is_reading = true;
        }
    }

    /// Ends its restore. Returns whether it starts for the first time.
    pub fn start(&mut self, slot: SlotId, computed: usize) -> bool {
        let was_preempted = matches!(
            self.entries[self.find(slot)].state,
            State::Restoring { was_preempted: true, .. }
        );
        self.advance(slot, computed);
        !was_preempted
    }

    /// Its slot now holds this many of its tokens.
    pub fn advance(&mut self, slot: SlotId, computed: usize) {
        let at = self.find(slot);
        let Entry { state, sequence } = &mut self.entries[at];
        let is_decoding = !sequence.reply().is_empty() && computed + 1 == sequence.history.len();
        *state = if is_decoding {
            State::Decoding { slot }
        } else {
            State::Prefilling { slot, computed }
        };
    }

    /// The newest of the client that has the most running.
    pub fn next_to_preempt(&self) -> Option<SlotId> {
        let share = |client| self.running().filter(|(_, other)| other.client() == client).count();
        self.running().max_by_key(|(_, sequence)| share(sequence.client())).map(|(slot, _)| slot)
    }

    /// Puts it at the front of the queue.
    pub fn preempt(&mut self, slot: SlotId, snapshot: Option<Snapshot>) {
        let Entry { state, mut sequence } = self.entries.remove(self.find(slot));
        let has_started = !matches!(state, State::Restoring { was_preempted: false, .. });
        sequence.usage.stats.times_preempted += usize::from(has_started);
        let state = if has_started { State::Preempted(snapshot) } else { State::Waiting };
        self.entries.insert(0, Entry { state, sequence });
        self.is_full = false;
    }

    pub fn remove(&mut self, slot: SlotId) -> Sequence<G> {
        self.is_full = false;
        *self.entries.remove(self.find(slot)).sequence
    }

    /// Returns whether there were any.
    pub fn remove_cancelled_from_queue(&mut self) -> bool {
        let before = self.entries.len();
        self.entries.retain(|entry| entry.state.slot().is_some() || !entry.sequence.is_cancelled());
        self.is_full &= self.entries.len() == before;
        self.entries.len() < before
    }

    /// It has at most `max_tokens`. The groups take turns, and one of a single sequence gets one pass.
    pub fn next_batch(&mut self, mut max_tokens: usize, pass: usize) -> Vec<Part> {
        let ready = self.entries.iter().filter_map(|Entry { state, sequence }| match *state {
            State::Prefilling { slot, computed } => Some((slot, computed, false, sequence)),
            State::Decoding { slot } => Some((slot, sequence.history.len() - 1, true, sequence)),
            _ => None,
        });
        let group_of = |slot, computed: usize, prompt: &Prompt| BatchGroup {
            namespace: prompt.namespace,
            only: (prompt.runs_alone || prompt.cells[computed].is_image()).then_some(slot),
        };
        let groups = ready
            .clone()
            .map(|(slot, computed, _, sequence)| group_of(slot, computed, &sequence.history));
        self.group = groups.min_by_key(|&group| (group <= self.group, group)).unwrap_or_default();
        let (ready, others): (Vec<_>, Vec<_>) =
            ready.partition(|&(slot, computed, _, sequence)| {
                group_of(slot, computed, &sequence.history) == self.group
            });
        let is_tile = ready
            .first()
            .is_some_and(|&(_, computed, _, sequence)| sequence.history.cells[computed].is_image());
        if self.group.only.is_some() {
            max_tokens = max_tokens.min(pass);
        }
        if !is_tile && others.iter().any(|&(_, _, is_decoding, _)| is_decoding) {
            max_tokens = max_tokens.min(ready.len() + self.limits.prefill_beside_decode);
        }
        // Logits are large, so a prompt is scored a few rows at a time.
        let scoring = ready.iter().filter(|(.., sequence)| sequence.is_scoring()).count();
        let scored_at_once = 1 + self.limits.spare_logit_rows / scoring.max(1);
        let demands = ready.iter().map(|&(_, computed, decoding, sequence)| {
            let stride = sequence.next_stop(computed) - computed;
            let stride = if sequence.is_scoring() { stride.min(scored_at_once) } else { stride };
            Demand { pending: sequence.history.len() - computed, stride, decoding }
        });
        let grants = batch::share(
            &demands.collect::<Vec<_>>(),
            max_tokens,
            self.limits.prefill_beside_decode,
        );
        let granted = ready.into_iter().zip(grants).filter(|&(_, grant)| grant > 0);
        let parts = granted.map(|((slot, computed, is_decoding, sequence), grant)| {
            let reaches_end = computed + grant == sequence.history.len();
            let outputs = if sequence.is_scoring() { grant } else { usize::from(reaches_end) };
            let cells = sequence.history.cells[computed..][..grant].to_vec();
            Part { slot, cells, drafted: 0, padding: 0, outputs, is_decoding }
        });
        parts.collect()
    }

    /// A step with prompts in it has taken so long, and the other prompts have waited for it.
    pub fn charge_those_left_out(&mut self, batch: &[Part], millis: f64) {
        for Entry { state, sequence } in &mut self.entries {
            let is_in_it = batch.iter().any(|part| Some(part.slot) == state.slot());
            if !is_in_it && sequence.reply().is_empty() {
                sequence.usage.stats.behind_prompts_ms += millis;
            }
        }
    }

    /// Whether a running sequence has yet to reach the end of what it shares with this waiting one.
    /// If so, it is asked to stop there for a checkpoint.
    fn waits_for_a_leader(&mut self, at: usize) -> bool {
        let Entry { state: State::Waiting, sequence: follower } = &self.entries[at] else {
            return false;
        };
        let leads = |(leader_at, Entry { state, sequence: leader }): (usize, &Entry<G>)| {
            let may_share =
                leader.uses_cache() && follower.uses_cache() && leader.reply().is_empty();
            if !may_share || state.slot().is_none() {
                return None;
            }
            let common = follower.history.common_prefix(&leader.history);
            let gets_scores =
                follower.is_scoring() && leader.shared_scoring() >= follower.shared_scoring();
            let shared = match gets_scores {
                true => follower.history.whole_up_to(common.saturating_sub(1)),
                false => common.min(follower.history.reusable_length()),
            };
            let is_on_its_way = match *state {
                State::Prefilling { computed, .. } => shared > computed,
                // A slow read is waited for only by those that would have to make most of it too.
                State::Restoring { is_reading, .. } => {
                    !is_reading || 2 * shared >= leader.history.len()
                }
                _ => false,
            };
            let is_worth_it = shared >= leader.usage.cached_tokens + Reuse::TRIVIAL;
            (is_on_its_way && is_worth_it).then_some((leader_at, shared))
        };
        let Some((leader, length)) = self.entries.iter().enumerate().find_map(leads) else {
            return false;
        };
        if let Entry { state: State::Prefilling { .. }, sequence } = &mut self.entries[leader]
            && self.needs_checkpoints
        {
            sequence.marks.retain(|mark| mark.length != length);
            sequence.marks.push(Mark { length, shared: true, is_on_grid: false });
        }
        true
    }

    fn find(&self, slot: SlotId) -> usize {
        // From the back, since the queue may be long and a newly admitted sequence goes last.
        let at = self.entries.iter().rposition(|entry| entry.state.slot() == Some(slot));
        at.expect("a slot in use has a sequence")
    }
}
