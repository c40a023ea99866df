//! What a worker's supervisor and its callers share: its status, and where each reply goes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::value::RawValue;
use tokio::sync::{Notify, mpsc, watch};

use crate::shared::protocol::{Command, Error, ErrorKind, Ledger, ModelInfo, RequestId};

/// A request is stopped when its client has left this many tokens unread, beyond the socket's buffer.
const BACKLOG: usize = 4096;

/// Takes commands, as JSON, to one worker process.
#[derive(Clone)]
pub struct Connection(pub(super) mpsc::UnboundedSender<(RequestId, Arc<str>)>);

#[derive(Clone)]
pub enum Status {
    Loading,
    Ready(Arc<ModelInfo>, Connection),
    /// It will be tried again.
    Failed(String),
    Stopped,
}

pub(super) enum Delivery {
    Reply(Box<RawValue>),
    Failure(Error),
    /// The worker has left to read its file again, and the next one can be asked instead.
    Reloading,
}

pub(super) struct Link {
    pub status: watch::Sender<Status>,
    pub stop: Notify,
    pub wants_room: Notify,
    pub restarts: AtomicU64,
    pub is_unresponsive: AtomicBool,
    /// From the latest heartbeat.
    pub ledger: watch::Sender<Option<Ledger>>,
    channels: Mutex<HashMap<RequestId, mpsc::Sender<Delivery>>>,
}

impl Connection {
    /// If the process has ended, its supervisor is about to end every channel.
    pub(super) fn send(&self, id: RequestId, command: Arc<str>) {
        _ = self.0.send((id, command));
    }

    pub(super) fn cancel(&self, id: RequestId) {
        self.send(id, encode(&Command::Cancel));
    }
}

pub(super) fn encode(command: &Command) -> Arc<str> {
    serde_json::to_string(command).expect("a command is plain data").into()
}

impl Link {
    pub fn new() -> Self {
        let (stop, wants_room, restarts, is_unresponsive, ledger, channels) = Default::default();
        Self {
            status: watch::Sender::new(Status::Loading),
            stop,
            wants_room,
            restarts,
            is_unresponsive,
            ledger,
            channels,
        }
    }

    pub fn open_channel(&self, id: RequestId) -> mpsc::Receiver<Delivery> {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        self.channels().insert(id, sender);
        receiver
    }

    pub fn close_channel(&self, id: RequestId) {
        self.channels().remove(&id);
    }

    /// Hands a reply to its request. Returns false if that has fallen too far behind to go on.
    pub fn deliver(&self, id: RequestId, reply: Result<Box<RawValue>, Error>) -> bool {
        let mut channels = self.channels();
        let Some(channel) = channels.get(&id) else { return true };
        if channel.capacity() > 1 {
            _ = channel.try_send(reply.map_or_else(Delivery::Failure, Delivery::Reply));
            return true;
        }
        let message =
            format!("the client left {BACKLOG} tokens unread, so its request was stopped");
        _ = channel.try_send(Delivery::Failure(Error::new(ErrorKind::TooSlow, message)));
        channels.remove(&id);
        false
    }

    pub fn end_all_channels(&self, last: impl Fn() -> Delivery) {
        self.channels().drain().for_each(|(_, channel)| _ = channel.try_send(last()));
    }

    fn channels(&self) -> MutexGuard<'_, HashMap<RequestId, mpsc::Sender<Delivery>>> {
        self.channels.lock().expect("nothing panics while holding the channels")
    }
}
