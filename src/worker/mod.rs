//! The worker process, which runs one model. Its standard input is a socket to the server.
//!
//! ```text
//! commands -> intake threads -> the engine's thread (backends) -> outbox -> server
//!                               fetch threads ^   v writer thread
//! ```

mod backend;
pub mod chat;
mod commands;
mod decoder;
mod embedded;
mod encoder;
pub mod engine;
mod generator;
mod intake;
pub mod kv;
mod ledgers;
mod load;
mod machine;
pub mod networks;
mod outbox;
pub mod plan;
mod pulse;
pub mod sampling;
mod seq2seq;
pub mod speculate;
pub mod speech;
mod weights;

use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result};
use tracing::warn;

use self::backend::{Backend, Stop};
use self::commands::Commands;
pub use self::embedded::EmbeddedWorker;
use self::intake::Reception;
use self::load::{Loaded, NeedsRoom, load, patiently};
use self::machine::Machine;
use self::outbox::Outbox;
use self::pulse::Pulses;
use self::weights::Weights;
use crate::shared::cache::{PromptCache, Store};
use crate::shared::llama::WeightsFile;
use crate::shared::protocol::{ModelInfo, Report, Settings};
use crate::shared::{llama, log, signals};

/// At the end, a write that takes longer than this is taken to be stuck.
const LONGEST_WRITE: Duration = Duration::from_secs(5);

/// A model of any kind that is ready to serve.
struct Started {
    info: ModelInfo,
    reception: Reception,
    backends: Vec<Box<dyn Backend>>,
    cache: Option<Arc<PromptCache>>,
}

pub fn run() -> Result<()> {
    // Started as /proc/self/exe, it would show as `exe` in top.
    #[cfg(target_os = "linux")]
    std::fs::write("/proc/self/comm", "longwick").ok();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut lines = BufReader::new(socket.try_clone()?).lines().map_while(Result::ok);
    let settings: Settings =
        serde_json::from_str(&lines.next().context("only the server starts workers")?)?;
    log::name_model(&settings.name);

    let weights = Arc::new(Weights::watch(&settings.weights));
    let pulses = Pulses::default();
    let outbox = Outbox::open(socket, Arc::clone(&weights));
    report_crashes(&outbox);
    let machine = Machine::new(&settings, &outbox);
    pulses.beat(settings.hang_timeout, outbox.clone(), machine.ledgers.clone());
    let served = start(&settings, &machine, Arc::clone(&weights)).and_then(|started| {
        let cache = if started.cache.is_some() { settings.cache.as_ref() } else { None };
        weights.learn_hashes(cache.map(|cache| Store::new(&cache.folder, cache.bytes)).as_ref());
        serve(started, &settings, lines, &outbox, &pulses, &machine)
    });
    match served {
        Ok(()) => {}
        Err(error) if error.is::<NeedsRoom>() => outbox.send(&Report::NeedsRoom),
        Err(error) => outbox.send(&Report::Fatal(format!("{error:#}"))),
    }
    outbox.flush();
    Ok(())
}

fn start(settings: &Settings, machine: &Machine, weights: Arc<Weights>) -> Result<Started> {
    if let Some(file) = WeightsFile::open(&settings.weights)? {
        return patiently(|| seq2seq::load(&file, settings, machine));
    }
    let Loaded { intake, decoder, encoder, cache } =
        load(settings, machine, move || weights.are_unchanged())?;
    let mut backends: Vec<Box<dyn Backend>> = vec![Box::new(encoder)];
    backends.extend(decoder.map(|decoder| Box::new(decoder) as _));
    Ok(Started {
        info: intake.info.clone(),
        reception: Reception::Text(Box::new(intake)),
        backends,
        cache,
    })
}

/// This thread becomes the engine's.
fn serve(
    started: Started,
    settings: &Settings,
    lines: impl Iterator<Item = String> + Send + 'static,
    outbox: &Outbox,
    pulses: &Pulses,
    machine: &Machine,
) -> Result<()> {
    let Started { info, reception, mut backends, cache } = started;
    let stop = Stop::of_this_thread(settings.shutdown_deadline());
    // A service manager signals every process of the service, not just the server.
    let signalled = stop.clone();
    signals::on_termination(move || signalled.request())?;
    if !settings.logs_requests {
        log::quieten();
    }
    outbox.send(&Report::Ready(Box::new(info)));
    let commands =
        Commands::new(reception, outbox.clone(), machine.clone(), pulses.clone(), cache.clone());
    let closed = stop.clone();
    thread::spawn(move || {
        commands.read(lines);
        closed.request();
    });

    backend::run(
        &mut backends,
        outbox,
        &stop,
        &pulses.add_engine(),
        machine,
        settings.shrink_after,
    )?;

    // Each round hands the queue what it had no room for in the round before.
    backends.iter_mut().for_each(|backend| backend.fail_all(outbox));
    loop {
        backends.iter_mut().try_for_each(|backend| backend.step(outbox).map(drop))?;
        let Some(cache) = cache.as_ref().filter(|cache| cache.queue.bytes() > 0) else {
            return Ok(());
        };
        if !cache.queue.flush(LONGEST_WRITE) {
            warn!(
                "the latest prompts go unsaved: the cache's disk is stuck, or another process holds its lock"
            );
            return Ok(());
        }
    }
}

/// A panic on any thread ends the worker, which is quicker than waiting for the watchdog.
fn report_crashes(outbox: &Outbox) {
    let last_words = |outbox: Outbox| {
        move |reason: &str| {
            outbox.send(&Report::Fatal(reason.replace('\n', " ")));
            outbox.flush();
        }
    };
    llama::on_abort(last_words(outbox.clone()));
    let report = last_words(outbox.clone());
    std::panic::set_hook(Box::new(move |panic| {
        if !speech::is_reading_thread() {
            report(&panic.to_string());
            std::process::abort();
        }
    }));
}
