//! How long the devices have computed for this thread.

use std::ops::Sub;
use std::time::{Duration, Instant};

use super::shim;

/// A card's time runs from a launch until the wait for it ends. If that wait finds the card idle
/// already, none of it counts, so no time of the host's can pass for a device's.
#[derive(Debug, Clone, Copy, Default)]
pub struct DeviceTime {
    pub gpu: Duration,
    pub cpu: Duration,
}

impl DeviceTime {
    /// Since the thread began.
    pub fn now() -> Self {
        read().0
    }

    pub fn total(self) -> Duration {
        self.gpu + self.cpu
    }
}

impl Sub for DeviceTime {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self { gpu: self.gpu - earlier.gpu, cpu: self.cpu - earlier.cpu }
    }
}

/// Also returns for how long no device had any work during the call.
pub fn with_idle_time<T>(call: impl FnOnce() -> T) -> (T, Duration) {
    let occupied = || {
        let (counted, pending) = read();
        counted.total() + pending
    };
    let started = Instant::now();
    let before = occupied();
    let result = call();
    (result, started.elapsed().saturating_sub(occupied().saturating_sub(before)))
}

/// With the time since a card was given what has not been waited for yet.
fn read() -> (DeviceTime, Duration) {
    // SAFETY: this only reads counters of the thread's own.
    let times = unsafe { shim::lw_device_times() };
    let micros = |count: i64| Duration::from_micros(count.max(0) as u64);
    (DeviceTime { gpu: micros(times.gpu_us), cpu: micros(times.cpu_us) }, micros(times.pending_us))
}
