//! How often to ask again for memory that a device refuses.

use std::time::{Duration, Instant};

use tracing::warn;

use crate::shared::llama::OutOfMemory;

/// Whoever asks again pauses first. It counts those pauses too, so it runs out in a simulation that
/// makes none.
#[derive(Default)]
pub struct Patience {
    first_refusal: Option<Instant>,
    refusals: u32,
}

impl Patience {
    pub const PAUSE: Duration = Duration::from_millis(20);
    /// A browser or a desktop takes a card's memory in bursts, which are over well within this.
    const LONGEST_WAIT: Duration = Duration::from_secs(30);

    /// Counts `error` if it is a refusal of memory, and returns whether to try again.
    pub fn count_refusal(&mut self, error: &anyhow::Error) -> bool {
        if !error.is::<OutOfMemory>() {
            return false;
        }
        let first_refusal = self.first_refusal.get_or_insert_with(|| {
            warn!("waiting up to {:?} for memory: {error:#}", Self::LONGEST_WAIT);
            Instant::now()
        });
        self.refusals += 1;
        first_refusal.elapsed().max(Self::PAUSE * self.refusals) < Self::LONGEST_WAIT
    }
}

/// What a decoder may be refused memory for.
#[derive(Clone, Copy)]
pub enum Need {
    /// More cells, for a sequence that is alone.
    Growth,
    ComputeBuffers,
    /// A kernel's scratch. The refused step's sequences start over, and get as far again, so this
    /// wait ends only with a reply.
    Step,
}

/// All of a decoder's waiting for memory. Each need has its own clock, since one that is met must
/// not prolong the wait for another.
#[derive(Default)]
pub struct Waits([Patience; 3]);

impl Waits {
    /// As `Patience::count_refusal`. A wait that has run out is over.
    pub fn count_refusal(&mut self, need: Need, error: &anyhow::Error) -> bool {
        let goes_on = self.0[need as usize].count_refusal(error);
        if !goes_on {
            self.end(need);
        }
        goes_on
    }

    /// True for the one refusal with which the pauses have come to so many seconds.
    pub fn has_lasted(&self, need: Need, seconds: u64) -> bool {
        Patience::PAUSE * self.0[need as usize].refusals == Duration::from_secs(seconds)
    }

    pub fn end(&mut self, need: Need) {
        self.0[need as usize] = Patience::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_attempts_use_it_up_too() {
        let refusal = OutOfMemory("refused".into()).into();
        let mut patience = Patience::default();
        assert!(patience.count_refusal(&refusal));
        patience.first_refusal = Some(Instant::now() - Patience::LONGEST_WAIT);
        assert!(!patience.count_refusal(&refusal));
    }
}
