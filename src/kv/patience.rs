//! How often to ask again for memory that a device refuses.

use std::time::Duration;

use tracing::warn;

use crate::llama::OutOfMemory;

/// It counts refusals and reads no clock. Whoever asks again pauses first.
#[derive(Default)]
pub struct Patience {
    refusals: u32,
}

impl Patience {
    pub const PAUSE: Duration = Duration::from_millis(20);
    /// A browser or a desktop takes a card's memory in bursts, which are over well within this.
    const LONGEST_WAIT: Duration = Duration::from_secs(30);

    /// Whether `error` is a refusal that is worth another try.
    pub fn allows_retry(&mut self, error: &anyhow::Error) -> bool {
        if !error.is::<OutOfMemory>() {
            return false;
        }
        if self.refusals == 0 {
            warn!("waiting up to {:?} for memory: {error:#}", Self::LONGEST_WAIT);
        }
        self.refusals += 1;
        Self::PAUSE * self.refusals < Self::LONGEST_WAIT
    }
}
