//! The life of a worker process, from the server's side.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;
use tracing::{error, warn};

use super::link::{Connection, Delivery, Link, Status};
use super::watchdog::{Verdict, Watchdog};
use crate::shared::log;
use crate::shared::protocol::{Error, ErrorKind, Heartbeat, Report, RequestId, Settings};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Even a killed process stays while it is inside a driver that hangs.
const LONGEST_EXIT: Duration = Duration::from_secs(10);

enum Ending {
    Stopped,
    WeightsChanged,
    /// After it was ready.
    Died(String),
    DidNotLoad(String),
}

/// What is known of one process so far.
#[derive(Default)]
struct Run {
    watchdog: Watchdog,
    was_ready: bool,
    stopping_since: Option<Instant>,
    has_changed_weights: bool,
    last_words: Option<String>,
}

pub(super) async fn supervise(link: Arc<Link>, settings: Settings) {
    let mut pause = Duration::ZERO;
    let name = &settings.name;
    loop {
        let started = Instant::now();
        let ending = run(&link, &settings).await;
        link.is_unresponsive.store(false, Ordering::Relaxed);
        match ending.unwrap_or_else(|error| {
            Ending::DidNotLoad(format!("cannot start a worker process: {error}"))
        }) {
            Ending::Stopped => break,
            Ending::WeightsChanged => {
                warn!(
                    "{name}: {} has changed, and is being loaded again",
                    settings.weights[0].display()
                );
                link.restarts.fetch_add(1, Ordering::Relaxed);
                link.status.send_replace(Status::Loading);
                link.end_all_channels(|| Delivery::Reloading);
            }
            Ending::Died(reason) => {
                let message =
                    format!("the model's worker process died ({reason}), and is being restarted");
                error!("{name}: {message}");
                link.restarts.fetch_add(1, Ordering::Relaxed);
                link.status.send_replace(Status::Loading);
                link.end_all_channels(|| {
                    Delivery::Failure(Error::new(ErrorKind::WorkerDied, &message))
                });
            }
            Ending::DidNotLoad(reason) => {
                // Whoever started the worker reports a failure of the first load.
                if link.restarts.load(Ordering::Relaxed) > 0 {
                    error!("{name}: {reason}");
                }
                link.status.send_replace(Status::Failed(reason));
            }
        }
        // Restart at once after a good run, and ever more slowly while it keeps failing.
        pause = match started.elapsed() > LONGEST_PAUSE {
            true => Duration::ZERO,
            false => (pause * 2).clamp(Duration::from_millis(100), LONGEST_PAUSE),
        };
        if tokio::time::timeout(pause, link.stop.notified()).await.is_ok() {
            break;
        }
    }
    link.end_all_channels(|| Delivery::Failure(Error::shutting_down()));
    link.status.send_replace(Status::Stopped);
}

async fn run(link: &Link, settings: &Settings) -> io::Result<Ending> {
    let (mut child, socket) = spawn()?;
    let (reader, writer) = socket.into_split();
    let (commands, queued) = mpsc::unbounded_channel();
    // Ending this task closes our half of the socket, which tells the worker to save and leave.
    let writing = tokio::spawn(write_commands(writer, serde_json::to_string(settings)?, queued));
    let connection = Connection(commands);
    let mut lines = BufReader::new(reader).lines();
    let mut ticks = tokio::time::interval(settings.hang_timeout / Heartbeat::PER_TIMEOUT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);

    let mut run = Run::default();
    let is_killed = loop {
        tokio::select! {
            line = lines.next_line() => match line.ok().flatten().map(|line| serde_json::from_str(&line)) {
                Some(Ok(report)) => run.hear(report, link, &connection),
                _ => break false,
            },
            _ = ticks.tick() => if run.tick_watchdog(link, settings) {
                break true;
            },
            () = link.stop.notified() => {
                run.stopping_since.get_or_insert_with(Instant::now);
                writing.abort();
                if !run.was_ready {
                    break true;
                }
            }
        }
    };
    writing.abort();
    drop(lines);
    if is_killed {
        child.start_kill()?;
    }
    let exit = tokio::time::timeout(LONGEST_EXIT, child.wait()).await;
    _ = child.start_kill();
    Ok(run.ending(exit.ok().transpose()?, settings))
}

impl Run {
    fn hear(&mut self, report: Report, link: &Link, connection: &Connection) {
        self.watchdog.hear();
        match report {
            Report::Ready(info) => {
                self.was_ready = true;
                link.status.send_replace(Status::Ready(Arc::from(info), connection.clone()));
            }
            Report::Reply(id, reply) => {
                if !link.deliver(id, reply) {
                    connection.cancel(id);
                }
            }
            Report::Heartbeat(heartbeat) => {
                self.watchdog.hear_heartbeat(&heartbeat);
                link.ledger.send_replace(heartbeat.ledger.map(|ledger| *ledger));
            }
            Report::Fatal(reason) => self.last_words = Some(reason),
            Report::NeedsRoom => self.stopping_since = Some(Instant::now()),
            Report::WantsRoom => link.wants_room.notify_one(),
            Report::WeightsChanged => self.has_changed_weights = true,
        }
    }

    /// Counts a tick, and returns whether it is time to kill the process.
    fn tick_watchdog(&mut self, link: &Link, settings: &Settings) -> bool {
        self.watchdog.tick();
        let verdict = self.watchdog.verdict();
        link.is_unresponsive.store(verdict != Verdict::Well, Ordering::Relaxed);
        if verdict == Verdict::Hung {
            self.last_words =
                Some("it made no progress, so it was killed; see --hang-timeout".into());
        }
        let is_late = |since: Instant| {
            self.watchdog.is_silent() || since.elapsed() > settings.shutdown_deadline()
        };
        let misses_deadline = self.stopping_since.is_some_and(is_late);
        if misses_deadline {
            warn!("{}: the model's worker process does not stop, so it is killed", settings.name);
        }
        verdict == Verdict::Hung || misses_deadline
    }

    fn ending(self, exit: Option<ExitStatus>, settings: &Settings) -> Ending {
        let mut reason = self.last_words.unwrap_or_else(|| describe(exit));
        if reason.contains("RPC") && !settings.nodes.is_empty() {
            reason = format!("lost a node among {}: {reason}", settings.nodes.join(", "));
        }
        match () {
            () if self.stopping_since.is_some() => Ending::Stopped,
            () if self.has_changed_weights => Ending::WeightsChanged,
            () if self.was_ready => Ending::Died(reason),
            () => Ending::DidNotLoad(reason),
        }
    }
}

fn spawn() -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let child = own_program("worker")?.stdin(OwnedFd::from(theirs)).stdout(io::stderr()).spawn()?;
    Ok((child, UnixStream::from_std(ours)?))
}

pub fn own_program(subcommand: &str) -> io::Result<Command> {
    let mut command = Command::new(crate::shared::files::own_executable()?);
    // Ctrl-C is for the server, which then stops the child in good order.
    command.arg0("longwick").arg(subcommand).process_group(0);
    command.envs(log::file().map(|file| (log::FILE_VARIABLE, file)));
    Ok(command)
}

async fn write_commands(
    mut writer: OwnedWriteHalf,
    settings: String,
    mut commands: mpsc::UnboundedReceiver<(RequestId, Arc<str>)>,
) -> io::Result<()> {
    writer.write_all((settings + "\n").as_bytes()).await?;
    while let Some((id, command)) = commands.recv().await {
        writer.write_all(format!("{id} {command}\n").as_bytes()).await?;
    }
    Ok(())
}

fn describe(exit: Option<ExitStatus>) -> String {
    const SIGKILL: i32 = 9;
    match exit {
        Some(exit) if exit.signal() == Some(SIGKILL) => {
            "it was killed, perhaps for lack of memory".into()
        }
        Some(exit) => format!("it ended with {exit}"),
        None => "it closed its socket, and did not end".into(),
    }
}
