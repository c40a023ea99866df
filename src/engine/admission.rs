//! Moves sequences between the queue and the context. A full budget delays them; it fails none.

use tracing::{info, warn};

use super::sequence::{Mark, Sequence};
use super::{Engine, scheduler};
use crate::protocol::{Error, ErrorKind, common_prefix, millis};

/// A shorter common prefix is computed twice rather than waited for.
const WORTH_SHARING: usize = 32;
/// Room to reply in that a newcomer must find, so that it is not parked straight away.
const HEADROOM: usize = 256;

impl Engine {
    pub(super) fn admit(&mut self) {
        if self.running.is_empty() && !self.waiting.is_empty() {
            self.memory.slots.return_to_cards();
        }
        while !self.is_full && self.running.len() < self.info.parallel {
            let Some(at) = self.next_in_line() else { return };
            let mut sequence = self.waiting.remove(at);
            let headroom = if self.running.is_empty() { 0 } else { HEADROOM };
            match self.memory.resume(&mut sequence, headroom) {
                Ok(slot) => {
                    if !sequence.was_parked() {
                        sequence.usage.stats.queue_ms = millis(sequence.job.received.elapsed());
                        sequence.usage.stats.resident_requests_at_admission =
                            self.running.len() + 1;
                    }
                    self.running.push((slot, sequence));
                }
                Err(reason) if self.running.is_empty() => self.refuse(&sequence, &reason),
                Err(_) => {
                    self.waiting.insert(at, sequence);
                    self.is_full = true;
                }
            }
        }
    }

    /// Finds a cell for each running sequence's next token, parking sequences if it must.
    pub(super) fn make_room(&mut self) {
        for (slot, sequence) in &self.running {
            self.memory.slots.set_reserved(*slot, Some(sequence.tokens.len()));
        }
        while let Err(reason) = self.memory.fit_reservations() {
            let Some(at) = scheduler::to_park(&self.running_clients()) else { return };
            let (slot, mut sequence) = self.stop_running(at);
            if self.running.is_empty() {
                self.memory.release(slot, &mut sequence);
                return self.refuse(&sequence, &reason);
            }
            info!(
                "request {} is parked at {} tokens: {reason}",
                sequence.job.id,
                sequence.tokens.len()
            );
            self.memory.park(slot, &mut sequence);
            self.waiting.insert(0, sequence);
            self.is_full = true;
        }
    }

    /// Parked sequences go first. One whose prefix is being computed lets others pass.
    fn next_in_line(&mut self) -> Option<usize> {
        let waiting: Vec<_> = self.waiting.iter().map(Sequence::client).collect();
        let mut order = scheduler::admission_order(&waiting, &self.running_clients());
        order.sort_by_key(|&at| !self.waiting[at].was_parked());
        order.into_iter().find(|&at| !self.follows_a_prefill(at))
    }

    /// Whether a running prompt has yet to reach the end of what it shares with this waiting one.
    /// If so, it is asked to stop there for a checkpoint.
    fn follows_a_prefill(&mut self, at: usize) -> bool {
        let follower = &self.waiting[at];
        if !follower.uses_cache() || follower.was_parked() {
            return false;
        }
        let shareable = &follower.tokens[..follower.tokens.len() - 1];
        let prefilling = self
            .running
            .iter_mut()
            .filter(|(_, leader)| leader.uses_cache() && leader.usage.completion_tokens == 0);
        for (slot, leader) in prefilling {
            let length = common_prefix(&leader.tokens, shareable);
            if length > self.memory.slots[*slot].tokens.len()
                && length >= leader.usage.cached_tokens + WORTH_SHARING
            {
                if self.memory.slots.layout().needs_checkpoints() {
                    leader.marks.retain(|mark| mark.length != length);
                    leader.marks.push(Mark { length, shared: true });
                }
                return true;
            }
        }
        false
    }

    fn running_clients(&self) -> Vec<&str> {
        self.running.iter().map(|(_, sequence)| sequence.client()).collect()
    }

    /// For a sequence that does not fit even alone, since another program took the memory.
    fn refuse(&mut self, sequence: &Sequence, reason: &anyhow::Error) {
        let message = format!(
            "no memory for a context of {} tokens just now: {reason}",
            sequence.tokens.len()
        );
        warn!("request {}: {message}", sequence.job.id);
        self.fail(sequence.job.id, Error::new(ErrorKind::Unavailable, message));
    }
}
