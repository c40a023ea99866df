//! The life of a worker process, from the server's side.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tracing::error;

use super::{Status, Worker};
use crate::protocol::{self, Error, ErrorKind, Event, Report, Settings};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

enum Ending {
    Stopped,
    /// After it was ready.
    Died(String),
    DidNotLoad(String),
}

pub(super) async fn supervise(worker: Arc<Worker>, settings: Settings) {
    let mut pause = Duration::ZERO;
    loop {
        let started = Instant::now();
        let ending = run(&worker, &settings).await;
        match ending.unwrap_or_else(|error| {
            Ending::DidNotLoad(format!("cannot start a worker process: {error}"))
        }) {
            Ending::Stopped => break,
            Ending::Died(reason) => {
                let message =
                    format!("the model's worker process died ({reason}), and is being restarted");
                error!("{message}");
                worker.restarts.fetch_add(1, Ordering::Relaxed);
                worker.status.send_replace(Status::Loading);
                for (_, route) in worker.routes().drain() {
                    _ = route.try_send(Event::Failed(Error::new(ErrorKind::WorkerDied, &message)));
                }
            }
            Ending::DidNotLoad(reason) => {
                // Whoever started the worker reports a failure of the first load.
                if worker.restarts.load(Ordering::Relaxed) > 0 {
                    error!("{reason}");
                }
                worker.status.send_replace(Status::Failed(reason));
            }
        }
        // Restart at once after a good run, and ever more slowly while it keeps failing.
        pause = match started.elapsed() > LONGEST_PAUSE {
            true => Duration::ZERO,
            false => (pause * 2).clamp(Duration::from_millis(100), LONGEST_PAUSE),
        };
        if tokio::time::timeout(pause, worker.stop.notified()).await.is_ok() {
            break;
        }
    }
    worker.routes().clear();
    worker.status.send_replace(Status::Stopped);
}

async fn run(worker: &Worker, settings: &Settings) -> io::Result<Ending> {
    let (mut child, socket) = spawn()?;
    let (reader, mut writer) = socket.into_split();
    write_line(&mut writer, settings).await?;
    let (commands, mut queued) = mpsc::unbounded_channel();
    // Ending this task closes our half of the socket, which tells the worker to save and leave.
    let writing = tokio::spawn(async move {
        while let Some(command) = queued.recv().await {
            _ = write_line(&mut writer, &command).await;
        }
    });

    let mut lines = BufReader::new(reader).lines();
    let (mut was_ready, mut is_stopping, mut last_words) = (false, false, None);
    loop {
        let line = tokio::select! {
            line = lines.next_line() => line,
            () = worker.stop.notified() => {
                is_stopping = true;
                writing.abort();
                if !was_ready {
                    child.start_kill()?;
                }
                continue;
            }
        };
        let Some(Ok(report)) = line.ok().flatten().map(|line| serde_json::from_str(&line)) else {
            break;
        };
        match report {
            Report::Ready(info) => {
                was_ready = true;
                worker.status.send_replace(Status::Ready(Arc::from(info), commands.clone()));
            }
            Report::Fatal(reason) => last_words = Some(reason),
            Report::NeedsRoom => is_stopping = true,
            Report::Event(id, event) => {
                if !worker.deliver(id, event) {
                    _ = commands.send((id, protocol::Command::Cancel));
                }
            }
        }
    }
    writing.abort();
    drop(lines);
    let exit = child.wait().await?;
    let mut reason = last_words.unwrap_or_else(|| describe(exit));
    if reason.contains("RPC") && !settings.nodes.is_empty() {
        reason = format!("lost a node among {}: {reason}", settings.nodes.join(", "));
    }
    Ok(match (is_stopping, was_ready) {
        (true, _) => Ending::Stopped,
        (false, true) => Ending::Died(reason),
        (false, false) => Ending::DidNotLoad(reason),
    })
}

fn spawn() -> io::Result<(Child, UnixStream)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    // On Linux this is still the running program after an upgrade has replaced its file.
    let program =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let child = Command::new(program)
        .arg0("longwick")
        .arg("worker")
        .stdin(OwnedFd::from(theirs))
        .stdout(io::stderr())
        // Ctrl-C is for the server, which then stops the worker in good order.
        .process_group(0)
        .spawn()?;
    Ok((child, UnixStream::from_std(ours)?))
}

async fn write_line(writer: &mut OwnedWriteHalf, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    writer.write_all(&line).await
}

fn describe(exit: ExitStatus) -> String {
    const SIGKILL: i32 = 9;
    match exit.signal() {
        Some(SIGKILL) => "it was killed, perhaps for lack of memory".into(),
        _ => format!("it ended with {exit}"),
    }
}
