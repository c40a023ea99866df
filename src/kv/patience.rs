//! How long to keep asking for memory that a device refuses.

use std::time::{Duration, Instant};

use tracing::warn;

use crate::llama::OutOfMemory;

/// A browser or a desktop takes a card's memory in bursts, which are over well within this.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Patience {
    first_refusal: Option<Instant>,
}

impl Patience {
    /// If `error` is a refusal that is worth another try, pauses and returns true.
    pub fn waits_after(&mut self, error: &anyhow::Error) -> bool {
        if !error.is::<OutOfMemory>() {
            return false;
        }
        let first_refusal = self.first_refusal.get_or_insert_with(|| {
            warn!("waiting up to {LONGEST_WAIT:?} for memory: {error:#}");
            Instant::now()
        });
        std::thread::sleep(PAUSE);
        first_refusal.elapsed() < LONGEST_WAIT
    }
}
