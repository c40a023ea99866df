//! The worker process. Its standard input is a socket to the server that carries a line of JSON
//! for each message: the settings, then commands one way and reports the other.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};

use super::intake::Intake;
use super::load::NeedsRoom;
use super::{Engine, Job};
use crate::protocol::{Command, Event, Report, RequestId, Settings, Token};
use crate::{llama, signals};

/// What the other threads ask of the engine's.
enum Work {
    Submit(Vec<Job>),
    Embed(RequestId, Vec<Vec<Token>>),
    Cancel(RequestId),
    Ledger(RequestId),
    Stop,
}

#[derive(Clone)]
struct Outbox(Arc<Mutex<UnixStream>>);

impl Outbox {
    /// A server that has gone is noticed by the reading thread.
    fn send(&self, reports: impl IntoIterator<Item = Report>) {
        let mut lines = Vec::new();
        for report in reports {
            serde_json::to_writer(&mut lines, &report).expect("a report is plain data");
            lines.push(b'\n');
        }
        _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(&lines);
    }

    fn send_events(&self, events: impl IntoIterator<Item = (RequestId, Event)>) {
        self.send(events.into_iter().map(|(id, event)| Report::Event(id, event)));
    }
}

pub fn run() -> Result<()> {
    // Started as /proc/self/exe, it would show as `exe` in top.
    #[cfg(target_os = "linux")]
    std::fs::write("/proc/self/comm", "longwick").ok();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let outbox = Outbox(Arc::new(Mutex::new(socket.try_clone()?)));
    let mut lines = BufReader::new(socket).lines().map_while(Result::ok);
    let settings: Settings =
        serde_json::from_str(&lines.next().context("only the server starts workers")?)?;
    report_crashes(&outbox);

    let loaded =
        Engine::load(&settings).and_then(|engine| Ok((Intake::new(&engine, &settings)?, engine)));
    let (intake, mut engine) = match loaded {
        Ok(loaded) => loaded,
        Err(error) => {
            outbox.send([if error.is::<NeedsRoom>() {
                Report::NeedsRoom
            } else {
                Report::Fatal(format!("{error:#}"))
            }]);
            return Ok(());
        }
    };

    let (sender, work) = mpsc::channel();
    // A service manager signals every process of the service, not just the server.
    let stop = sender.clone();
    signals::on_termination(move || _ = stop.send(Work::Stop))?;
    outbox.send([Report::Ready(Box::new(intake.info.clone()))]);
    let replies = outbox.clone();
    // llama.cpp follows a schema's references by recursion. This is ample for the largest one allowed.
    let reader = thread::Builder::new().stack_size(256 << 20);
    reader.spawn(move || read_commands(lines, &intake, &sender, &replies))?;
    serve(&mut engine, &work, &outbox, settings.shrink_after);
    outbox.send_events(engine.shut_down());
    Ok(())
}

/// A panic on any thread ends the worker, since the server restarts a dead one but not a stuck one.
fn report_crashes(outbox: &Outbox) {
    let (on_abort, on_panic) = (outbox.clone(), outbox.clone());
    llama::on_abort(move |reason| on_abort.send([Report::Fatal(reason.to_owned())]));
    std::panic::set_hook(Box::new(move |panic| {
        on_panic.send([Report::Fatal(panic.to_string().replace('\n', " "))]);
        std::process::abort();
    }));
}

fn read_commands(
    lines: impl Iterator<Item = String>,
    intake: &Intake,
    work: &Sender<Work>,
    outbox: &Outbox,
) {
    for line in lines {
        let (id, command) = serde_json::from_str(&line).expect("the server is this same program");
        let answer = |event: Result<Event, _>| {
            outbox.send_events([(id, event.unwrap_or_else(Event::Failed))])
        };
        match command {
            Command::Generate(request) => match intake.jobs(id, *request) {
                Ok(jobs) => {
                    let first_replies =
                        jobs.iter().filter(|job| job.choice % job.request.replies == 0);
                    answer(Ok(Event::Accepted(
                        first_replies.map(|job| job.prompt.tokens.clone()).collect(),
                    )));
                    _ = work.send(Work::Submit(jobs));
                }
                Err(error) => answer(Err(error)),
            },
            Command::Embed { texts, truncates } => match intake.texts(&texts, truncates) {
                Ok(texts) => _ = work.send(Work::Embed(id, texts)),
                Err(error) => answer(Err(error)),
            },
            Command::Cancel => _ = work.send(Work::Cancel(id)),
            Command::Ledger => _ = work.send(Work::Ledger(id)),
            Command::Tokenize(prompt) => answer(
                intake
                    .encoder
                    .encode(&prompt, None, usize::MAX)
                    .map(|encoded| Event::Tokens(encoded.tokens)),
            ),
            Command::Detokenize(tokens) => answer(intake.encoder.decode(&tokens).map(Event::Text)),
        }
    }
    _ = work.send(Work::Stop);
}

/// Takes in all the work that has arrived between any two steps.
fn serve(engine: &mut Engine, work: &Receiver<Work>, outbox: &Outbox, shrink_after: Duration) {
    let mut shrink_at: Option<Instant> = None;
    loop {
        let patience = match shrink_at {
            _ if engine.has_work() => Duration::ZERO,
            Some(at) => at.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        };
        match work.recv_timeout(patience) {
            Ok(Work::Submit(jobs)) => jobs.into_iter().for_each(|job| engine.submit(job)),
            Ok(Work::Embed(id, texts)) => engine.embeddings.submit(id, texts),
            Ok(Work::Cancel(id)) => engine.cancel(id),
            Ok(Work::Ledger(id)) => {
                outbox.send_events([(id, Event::Ledger(Box::new(engine.ledger())))])
            }
            Ok(Work::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) if engine.has_work() => {
                outbox.send_events(engine.step());
                shrink_at = Instant::now().checked_add(shrink_after);
            }
            Err(RecvTimeoutError::Timeout) => {
                engine.shrink();
                shrink_at = None;
            }
        }
        if !engine.has_work() {
            engine.finish_saving();
        }
    }
}
