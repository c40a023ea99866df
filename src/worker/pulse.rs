//! The worker's half of the watchdog: a heartbeat that says whether its threads are getting on.
//!
//! It counts beats and reads no clock, so a laptop's sleep is no stall.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::ledgers::Ledgers;
use super::outbox::Outbox;
use crate::shared::llama;
use crate::shared::protocol::{Heartbeat, Report};

/// Rises when a thread takes up a piece of work and when it ends it, so it is odd in between.
#[derive(Clone, Default)]
pub struct Pulse(Arc<AtomicU64>);

pub struct Working<'a>(&'a Pulse);

#[derive(Clone, Default)]
pub struct Pulses(Arc<Mutex<Vec<Watched>>>);

struct Watched {
    pulse: Pulse,
    /// Rises while one piece of work gets on.
    progress: fn() -> u64,
    last_seen: (u64, u64),
    beats_unchanged: u32,
}

impl Pulse {
    /// The work lasts until the result is dropped.
    pub fn work(&self) -> Working<'_> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Working(self)
    }
}

impl Drop for Working<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl Pulses {
    /// A long batch is no stall while ggml gets on with it.
    pub fn add_engine(&self) -> Pulse {
        self.add_with(llama::operations_done)
    }

    pub fn add(&self) -> Pulse {
        self.add_with(|| 0)
    }

    /// Sends heartbeats for good, from a thread of their own.
    pub fn beat(&self, hang_timeout: Duration, outbox: Outbox, ledgers: Ledgers) {
        let pulses = self.clone();
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(hang_timeout / Heartbeat::PER_TIMEOUT);
                let beats_without_progress = pulses.take();
                let ledger = ledgers.latest().map(Box::new);
                outbox.send(&Report::Heartbeat(Heartbeat { beats_without_progress, ledger }));
            }
        });
    }

    fn add_with(&self, progress: fn() -> u64) -> Pulse {
        let pulse = Pulse::default();
        self.lock().push(Watched {
            pulse: pulse.clone(),
            progress,
            last_seen: (0, 0),
            beats_unchanged: 0,
        });
        pulse
    }

    /// Counts a beat, and returns for how many the most stalled thread has been so.
    fn take(&self) -> u32 {
        let look = |watched: &mut Watched| {
            let now = (watched.pulse.0.load(Ordering::Relaxed), (watched.progress)());
            let is_stalled =
                std::mem::replace(&mut watched.last_seen, now) == now && now.0 % 2 == 1;
            watched.beats_unchanged = if is_stalled { watched.beats_unchanged + 1 } else { 0 };
            watched.beats_unchanged
        };
        self.lock().iter_mut().map(look).max().unwrap_or(0)
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Watched>> {
        self.0.lock().expect("nothing panics while holding the pulses")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_that_gets_no_further_is_a_stall() {
        static OPERATIONS: AtomicU64 = AtomicU64::new(0);
        let pulses = Pulses::default();
        let pulse = pulses.add_with(|| OPERATIONS.load(Ordering::Relaxed));
        let beats = || [0; 3].map(|_| pulses.take());
        assert_eq!(beats(), [0, 0, 0]);
        let working = pulse.work();
        assert_eq!(beats(), [0, 1, 2]);
        OPERATIONS.fetch_add(1, Ordering::Relaxed);
        assert_eq!(beats(), [0, 1, 2]);
        drop(working);
        assert_eq!(beats(), [0, 0, 0]);
    }
}
