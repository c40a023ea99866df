//! Divides the time of a step among the host, the devices and the copies.

use std::time::{Duration, Instant};

use crate::shared::llama::{DeviceTime, with_idle_time};
use crate::shared::protocol::{Phases, millis};

pub struct Stopwatch {
    started: Instant,
    devices: DeviceTime,
    launching: Duration,
    copying: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self {
            started: Instant::now(),
            devices: DeviceTime::now(),
            launching: Duration::ZERO,
            copying: Duration::ZERO,
        }
    }

    /// For work on the KV while no step is under way.
    pub fn copying<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = work();
        self.copying += started.elapsed();
        result
    }

    pub fn launching<T>(&mut self, launch: impl FnOnce() -> T) -> T {
        let (result, idle) = with_idle_time(launch);
        self.launching += idle;
        result
    }

    /// The phases since it started, and it starts anew. All that is nothing else is the host's.
    pub fn lap(&mut self) -> Phases {
        let ended = std::mem::replace(self, Self::start());
        let devices = self.devices - ended.devices;
        let host = (self.started - ended.started).saturating_sub(devices.total() + ended.copying);
        Phases {
            host_ms: millis(host),
            launch_ms: millis(ended.launching.min(host)),
            device_ms: millis(devices.total()),
            gpu_ms: millis(devices.gpu),
            copies_ms: millis(ended.copying),
        }
    }
}
