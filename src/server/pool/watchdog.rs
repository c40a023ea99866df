//! The server's half of the watchdog: it tells a hung worker from one that is busy.
//!
//! It counts its own ticks and reads no clock, so a laptop's sleep, which stops both processes, is
//! no hang.

use crate::shared::protocol::Heartbeat;

/// A worker that still sends heartbeats gets this many times as long. One pass of a large model on a
/// slow device shows no progress until it ends.
const STALL_FACTOR: u32 = 30;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    Well,
    /// A quarter of its time is up.
    Unresponsive,
    Hung,
}

#[derive(Default)]
pub struct Watchdog {
    silent_ticks: u32,
    stalled_beats: u32,
}

impl Watchdog {
    /// It ticks at the rate of the heartbeats.
    pub fn tick(&mut self) {
        self.silent_ticks += 1;
    }

    /// For any report, since a heartbeat may wait behind others.
    pub fn hear(&mut self) {
        self.silent_ticks = 0;
    }

    pub fn hear_heartbeat(&mut self, heartbeat: &Heartbeat) {
        self.stalled_beats = heartbeat.beats_without_progress;
    }

    pub fn verdict(&self) -> Verdict {
        match self.silent_ticks.max(self.stalled_beats / STALL_FACTOR) {
            Heartbeat::PER_TIMEOUT.. => Verdict::Hung,
            ticks if ticks >= Heartbeat::PER_TIMEOUT / 4 => Verdict::Unresponsive,
            _ => Verdict::Well,
        }
    }

    pub fn is_silent(&self) -> bool {
        self.silent_ticks >= Heartbeat::PER_TIMEOUT / 4
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_a_hang_soon_and_a_stall_much_later() {
        let silent_for = |silent_ticks| Watchdog { silent_ticks, stalled_beats: 0 }.verdict();
        let stalled_for = |stalled_beats| Watchdog { silent_ticks: 1, stalled_beats }.verdict();
        let course = [Verdict::Well, Verdict::Unresponsive, Verdict::Unresponsive, Verdict::Hung];
        assert_eq!([4, 5, 19, 20].map(silent_for), course);
        assert_eq!([149, 150, 599, 600].map(stalled_for), course);
    }
}
