//! The kinds of work that a model does, and the loop that gives each its turns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::info;

use super::machine::Machine;
use super::outbox::Outbox;
use super::pulse::Pulse;
use crate::worker::engine::Pace;
use crate::worker::kv::Patience;

/// So that a backend notices when what it waits for is overdue.
const LONGEST_SLEEP: Duration = Duration::from_secs(2);
const LONG_PAUSE: Duration = Duration::from_secs(60);

/// One kind of work. It has an inbox of its own, which `Intake` fills, and knows no other kind.
pub trait Backend {
    /// Does a bounded piece of its work, and waits for nothing. An error ends the worker.
    fn step(&mut self, outbox: &Outbox) -> Result<Pace>;
    /// If it is idle, gives back what memory it can. Returns whether there was any.
    fn shrink(&mut self) -> bool;
    /// For another model: the same, but only what costs least to give. It may be asked again.
    fn give_way(&mut self) -> bool {
        self.shrink()
    }
    /// For a long pause: does what can be done without making the next request much slower.
    fn rest(&mut self);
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
    machine: &Machine,
    shrink_after: Option<Duration>,
) -> Result<()> {
    let mut retry_at: Vec<Option<Instant>> = vec![None; backends.len()];
    let mut idle_since = Instant::now();
    let mut shrink_at = None;
    let mut rest_at = None;
    while !stop.is_requested.load(Ordering::Relaxed) {
        let working = pulse.work();
        let now = Instant::now();
        let mut is_busy = false;
        let is_due = |at: &mut Option<Instant>| at.take_if(|at| *at <= now).is_some();
        let wishes = machine.take_wishes();
        if !wishes.is_empty() {
            let has_given =
                backends.iter_mut().fold(false, |any, backend| backend.give_way() | any);
            wishes.into_iter().for_each(|id| outbox.reply(id, Ok(has_given)));
        }
        if is_due(&mut shrink_at) {
            shrink(backends);
        }
        if is_due(&mut rest_at) {
            backends.iter_mut().for_each(|backend| backend.rest());
        }
        for (backend, retry_at) in backends.iter_mut().zip(&mut retry_at) {
            if retry_at.is_none_or(|at| at <= now) {
                let pace = backend.step(outbox)?;
                *retry_at = (pace == Pace::Retry).then(|| Instant::now() + Patience::PAUSE);
                is_busy |= pace == Pace::Busy;
            }
        }
        if is_busy {
            idle_since = Instant::now();
            shrink_at = shrink_after.and_then(|after| idle_since.checked_add(after));
            rest_at = Some(idle_since + LONG_PAUSE);
            continue;
        }
        if machine.is_short_after(idle_since.elapsed()) && shrink(backends) {
            info!(
                "gave back the memory of idle conversations, since another program seems to want it"
            );
        }
        drop(working);
        let due = retry_at
            .iter()
            .chain([&shrink_at])
            .flatten()
            .fold(now + LONGEST_SLEEP, |a, &b| a.min(b));
        thread::park_timeout(due.saturating_duration_since(Instant::now()));
    }
    Ok(())
}

fn shrink(backends: &mut [Box<dyn Backend>]) -> bool {
    backends.iter_mut().fold(false, |has_shrunk, backend| backend.shrink() | has_shrunk)
}
