//! Runs a model in a worker process, and starts another if it dies.
//!
//! llama.cpp aborts on a failed assertion or a GPU error. In a process of its own, that costs only
//! the requests in flight.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::{Notify, mpsc, watch};

use super::process;
use crate::protocol::{
    Command, Error, ErrorKind, Event, Ledger, ModelInfo, PromptInput, RequestId, Settings, Token,
};

/// A request is stopped when its client has left this many tokens unread, beyond the socket's buffer.
const BACKLOG: usize = 4096;

#[derive(Clone)]
pub enum Status {
    Loading,
    Ready(Arc<ModelInfo>, mpsc::UnboundedSender<(RequestId, Command)>),
    /// It will be tried again.
    Failed(String),
    Stopped,
}

pub struct Worker {
    pub(super) status: watch::Sender<Status>,
    routes: Mutex<HashMap<RequestId, mpsc::Sender<Event>>>,
    next_id: AtomicU64,
    pub(super) stop: Notify,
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
    pub async fn ready(&self) -> Result<Arc<ModelInfo>, Error> {
        self.connection().await.map(|(info, _)| info)
    }

    pub async fn send(self: &Arc<Self>, command: Command) -> Result<Events, Error> {
        let (_, commands) = self.connection().await?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let unfinished = match &command {
            Command::Generate(request) => request.choices(),
            Command::Embed { texts, .. } => texts.len(),
            _ => 0,
        };
        self.routes().insert(id, sender);
        if commands.send((id, command)).is_err() {
            self.routes().remove(&id);
        }
        Ok(Events { id, receiver, unfinished, commands, worker: Arc::clone(self) })
    }

    /// Sends a command that has a single answer.
    async fn ask(self: &Arc<Self>, command: Command) -> Result<Event, Error> {
        self.send(command).await?.next().await
    }

    pub async fn tokenize(self: &Arc<Self>, prompt: PromptInput) -> Result<Vec<Token>, Error> {
        let Event::Tokens(tokens) = self.ask(Command::Tokenize(prompt)).await? else {
            unreachable!("tokenising gives tokens")
        };
        Ok(tokens)
    }

    pub async fn ledger(self: &Arc<Self>) -> Result<Ledger, Error> {
        let Event::Ledger(ledger) = self.ask(Command::Ledger).await? else {
            unreachable!("that is its answer")
        };
        Ok(*ledger)
    }

    pub async fn detokenize(self: &Arc<Self>, tokens: Vec<Token>) -> Result<String, Error> {
        let Event::Text(text) = self.ask(Command::Detokenize(tokens)).await? else {
            unreachable!("detokenising gives text")
        };
        Ok(text)
    }

    /// Fails what is running, and waits until the worker has saved its sequences and left.
    pub async fn stop(&self) {
        self.stop.notify_one();
        _ = self.status.subscribe().wait_for(|status| matches!(status, Status::Stopped)).await;
    }

    /// Hands an event to its request. Returns false if that has fallen too far behind to go on.
    pub(super) fn deliver(&self, id: RequestId, event: Event) -> bool {
        let mut routes = self.routes();
        let Some(route) = routes.get(&id) else { return true };
        if route.capacity() > 1 {
            _ = route.try_send(event);
            return true;
        }
        let message =
            format!("the client left {BACKLOG} tokens unread, so its request was stopped");
        _ = route.try_send(Event::Failed(Error::new(ErrorKind::TooSlow, message)));
        routes.remove(&id);
        false
    }

    async fn connection(
        &self,
    ) -> Result<(Arc<ModelInfo>, mpsc::UnboundedSender<(RequestId, Command)>), Error> {
        _ = self.status.subscribe().wait_for(|status| !matches!(status, Status::Loading)).await;
        match self.status() {
            Status::Ready(info, commands) => Ok((info, commands)),
            Status::Failed(reason) => Err(Error::new(ErrorKind::Unavailable, reason)),
            Status::Loading | Status::Stopped => Err(shutting_down()),
        }
    }

    pub(super) fn routes(&self) -> MutexGuard<'_, HashMap<RequestId, mpsc::Sender<Event>>> {
        self.routes.lock().expect("nothing panics while holding the routes")
    }
}

pub(super) fn shutting_down() -> Error {
    Error::new(ErrorKind::Unavailable, "the server is shutting down")
}

/// The answers to one command. Dropping it stops a generation that is still under way.
pub struct Events {
    id: RequestId,
    receiver: mpsc::Receiver<Event>,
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
                self.unfinished -=
                    usize::from(matches!(event, Event::Finished { .. } | Event::Embedding { .. }));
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
