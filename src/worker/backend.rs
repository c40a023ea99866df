//! The kinds of work that a model does, and the loop that gives each its turns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::outbox::Outbox;
use super::pulse::Pulse;
use crate::engine::Pace;
use crate::kv::Patience;

/// So that a backend notices when what it waits for is overdue.
const LONGEST_SLEEP: Duration = Duration::from_secs(2);

/// One kind of work. It has an inbox of its own, which `Intake` fills, and knows no other kind.
pub trait Backend {
    /// Does a bounded piece of its work, and waits for nothing. An error ends the worker.
    fn step(&mut self, outbox: &Outbox) -> Result<Pace>;
    /// Gives back the memory that it does not need while it is idle.
    fn shrink(&mut self);
    /// Ends its requests, since the worker is about to leave.
    fn fail_all(&mut self, outbox: &Outbox);
}

/// Tells the engine's thread to save and leave.
#[derive(Clone)]
pub struct Stop {
    is_requested: Arc<AtomicBool>,
    engine: Thread,
    deadline: Duration,
}

impl Stop {
    pub fn of_this_thread(deadline: Duration) -> Self {
        Self { is_requested: Arc::default(), engine: thread::current(), deadline }
    }

    /// Ends the process if that takes too long, since there may be no server left to do so.
    pub fn request(&self) -> ! {
        self.is_requested.store(true, Ordering::Relaxed);
        self.engine.unpark();
        thread::sleep(self.deadline);
        std::process::exit(1)
    }
}

/// Whoever has something for a backend unparks this thread.
pub fn run(
    backends: &mut [Box<dyn Backend>],
    outbox: &Outbox,
    stop: &Stop,
    pulse: &Pulse,
    shrink_after: Duration,
) -> Result<()> {
    let mut retry_at: Vec<Option<Instant>> = vec![None; backends.len()];
    let mut shrink_at: Option<Instant> = None;
    while !stop.is_requested.load(Ordering::Relaxed) {
        let (working, now, mut is_busy) = (pulse.work(), Instant::now(), false);
        if shrink_at.take_if(|at| *at <= now).is_some() {
            backends.iter_mut().for_each(|backend| backend.shrink());
        }
        for (backend, retry_at) in backends.iter_mut().zip(&mut retry_at) {
            if retry_at.is_none_or(|at| at <= now) {
                let pace = backend.step(outbox)?;
                *retry_at = (pace == Pace::Retry).then(|| Instant::now() + Patience::PAUSE);
                is_busy |= pace == Pace::Busy;
            }
        }
        drop(working);
        if is_busy {
            shrink_at = Instant::now().checked_add(shrink_after);
            continue;
        }
        let due = retry_at
            .iter()
            .chain([&shrink_at])
            .flatten()
            .fold(now + LONGEST_SLEEP, |a, &b| a.min(b));
        thread::park_timeout(due.saturating_duration_since(Instant::now()));
    }
    Ok(())
}
