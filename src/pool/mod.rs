//! Runs a model in a worker process, and starts another if it dies.
//!
//! llama.cpp aborts on a failed assertion or a GPU error. In a process of its own, that costs only
//! the requests in flight.

mod process;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::{Notify, mpsc, watch};

use crate::protocol::{Command, Error, ErrorKind, Event, ModelInfo, RequestId, Settings};

#[derive(Clone)]
pub enum Status {
    Loading,
    Ready(ModelInfo, mpsc::UnboundedSender<(RequestId, Command)>),
    /// It will be tried again.
    Failed(String),
    Stopped,
}

pub struct Worker {
    status: watch::Sender<Status>,
    routes: Mutex<HashMap<RequestId, mpsc::UnboundedSender<Event>>>,
    next_id: AtomicU64,
    stop: Notify,
    pub restarts: AtomicU64,
}

impl Worker {
    /// Returns at once; the model loads in the background.
    pub fn start(settings: Settings) -> Arc<Self> {
        let worker = Arc::new(Self {
            status: watch::Sender::new(Status::Loading),
            routes: Mutex::default(),
            next_id: AtomicU64::new(1),
            stop: Notify::new(),
            restarts: AtomicU64::new(0),
        });
        tokio::spawn(process::supervise(Arc::clone(&worker), settings));
        worker
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Waits while the model loads.
    pub async fn ready(&self) -> Result<ModelInfo, Error> {
        self.connection().await.map(|(info, _)| info)
    }

    pub async fn send(self: &Arc<Self>, command: Command) -> Result<Events, Error> {
        let (_, commands) = self.connection().await?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, receiver) = mpsc::unbounded_channel();
        let unfinished =
            if let Command::Generate(request) = &command { request.choices() } else { 0 };
        self.routes().insert(id, sender);
        if commands.send((id, command)).is_err() {
            self.routes().remove(&id);
        }
        Ok(Events { id, receiver, unfinished, commands, worker: Arc::clone(self) })
    }

    /// Sends a command that has a single answer.
    pub async fn ask(self: &Arc<Self>, command: Command) -> Result<Event, Error> {
        self.send(command).await?.next().await
    }

    /// Fails what is running, and waits until the worker has saved its sequences and left.
    pub async fn stop(&self) {
        self.stop.notify_one();
        _ = self.status.subscribe().wait_for(|status| matches!(status, Status::Stopped)).await;
    }

    async fn connection(
        &self,
    ) -> Result<(ModelInfo, mpsc::UnboundedSender<(RequestId, Command)>), Error> {
        _ = self.status.subscribe().wait_for(|status| !matches!(status, Status::Loading)).await;
        match self.status() {
            Status::Ready(info, commands) => Ok((info, commands)),
            Status::Failed(reason) => Err(Error::new(ErrorKind::Unavailable, reason)),
            Status::Loading | Status::Stopped => Err(shutting_down()),
        }
    }

    fn routes(&self) -> MutexGuard<'_, HashMap<RequestId, mpsc::UnboundedSender<Event>>> {
        self.routes.lock().expect("nothing panics while holding the routes")
    }
}

fn shutting_down() -> Error {
    Error::new(ErrorKind::Unavailable, "the server is shutting down")
}

/// The answers to one command. Dropping it stops a generation that is still under way.
pub struct Events {
    id: RequestId,
    receiver: mpsc::UnboundedReceiver<Event>,
    unfinished: usize,
    commands: mpsc::UnboundedSender<(RequestId, Command)>,
    worker: Arc<Worker>,
}

impl Events {
    /// Whether every choice has finished, so that no more events will come.
    pub fn is_complete(&self) -> bool {
        self.unfinished == 0
    }

    pub async fn next(&mut self) -> Result<Event, Error> {
        match self.receiver.recv().await {
            None => Err(shutting_down()),
            Some(Event::Failed(error)) => Err(error),
            Some(event) => {
                self.unfinished -= usize::from(matches!(event, Event::Finished { .. }));
                Ok(event)
            }
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.worker.routes().remove(&self.id);
        if !self.is_complete() {
            _ = self.commands.send((self.id, Command::Cancel));
        }
    }
}
