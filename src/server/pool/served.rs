//! One of the pool's models, whether it is loaded or not.
//!
//! A request holds its gate for reading, and loading or unloading holds it for writing. The gate is
//! fair, so an unload waits for the requests under way, and later ones wait for it.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};
use tracing::info;

use super::{Status, Worker};
use crate::shared::llama::Header;
use crate::shared::protocol::{Ledger, ModelInfo, Settings};

pub struct Served {
    pub name: String,
    pub settings: Settings,
    /// Requests that are running or waiting.
    pub in_flight: AtomicUsize,
    pub(super) gate: Arc<RwLock<()>>,
    state: Mutex<State>,
    inodes: Vec<Option<u64>>,
}

pub(super) struct State {
    pub(super) worker: Option<Arc<Worker>>,
    /// From the latest load.
    pub(super) info: Option<Arc<ModelInfo>>,
    /// With the time at which its file was written.
    header: Option<(Option<SystemTime>, Arc<Header>)>,
    /// The latest, for as long as it lasts.
    hold: Weak<Hold>,
    pub(super) last_used: Instant,
    /// How long the latest request asked for it to stay loaded.
    pub(super) keep_alive: Option<Duration>,
}

/// Why requests for a model have to wait, although it is not loading.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Hold {
    Unload,
    Sweep,
}

/// Keeps a model unloaded.
pub struct Unloaded {
    _gate: OwnedRwLockWriteGuard<()>,
    _hold: Arc<Hold>,
}

/// Keeps a model loaded.
pub struct Lease {
    pub model: Arc<Served>,
    pub worker: Arc<Worker>,
    pub(super) _gate: OwnedRwLockReadGuard<()>,
}

impl Served {
    pub(super) fn new(settings: Settings) -> Arc<Self> {
        let state = Mutex::new(State {
            worker: None,
            info: None,
            header: None,
            hold: Weak::new(),
            last_used: Instant::now(),
            keep_alive: None,
        });
        let name = settings.name.clone();
        let inodes = inodes(&settings);
        Arc::new(Self {
            name,
            settings,
            in_flight: AtomicUsize::new(0),
            gate: Arc::default(),
            state,
            inodes,
        })
    }

    /// A worker notices a file that is written to, but not one that is replaced.
    pub(super) fn has_same_files(&self) -> bool {
        self.inodes == inodes(&self.settings)
    }

    pub fn worker(&self) -> Option<Arc<Worker>> {
        self.state().worker.clone().filter(|worker| !matches!(worker.status(), Status::Stopped))
    }

    pub fn info(&self) -> Option<Arc<ModelInfo>> {
        let mut state = self.state();
        // A worker that has loaded again may have found another file, or other free memory.
        if let Some(Status::Ready(info, _)) = state.worker.as_ref().map(|worker| worker.status()) {
            state.info = Some(info);
        }
        state.info.clone()
    }

    pub fn sees(&self) -> bool {
        self.info().map_or(self.settings.projector.is_some(), |info| info.sees)
    }

    /// Empty if the file cannot be read; loading it would say why.
    pub async fn header(&self) -> Arc<Header> {
        let weights = self.settings.weights.clone();
        let known = self.state().header.clone();
        let read = move || {
            let written = std::fs::metadata(&weights[0]).and_then(|file| file.modified()).ok();
            let current = known.filter(|(then, _)| *then == written);
            current
                .unwrap_or_else(|| (written, Arc::new(Header::read(&weights).unwrap_or_default())))
        };
        let latest = tokio::task::spawn_blocking(read).await.unwrap_or_default();
        Arc::clone(&self.state().header.insert(latest).1)
    }

    /// `None` leaves it to the server, and `Duration::MAX` is for ever.
    pub fn keep_alive_for(&self, stay: Option<Duration>) {
        self.state().keep_alive = stay;
    }

    /// Its sequences go to the prompt cache, from which they resume when it is loaded again.
    pub async fn unload(&self, why: &str) {
        drop(self.keep_unloaded(Hold::Unload, why).await);
    }

    /// Requests for it wait until the guard is dropped.
    pub async fn keep_unloaded(&self, hold: Hold, why: &str) -> Unloaded {
        let hold = Arc::new(hold);
        // A model that is not loaded has nothing to unload, however often that is tried.
        if *hold == Hold::Sweep || (self.worker().is_some() && self.hold().is_none()) {
            self.state().hold = Arc::downgrade(&hold);
        }
        let gate = Unloaded { _gate: Arc::clone(&self.gate).write_owned().await, _hold: hold };
        let Some(worker) = self.worker() else { return gate };
        let news = format!("unloaded {}, {why}", self.name);
        // In a task of its own, so that a caller that leaves cannot open the gate to a worker
        // that is stopping.
        let stop = tokio::spawn(async move {
            worker.stop().await;
            info!("{news}");
            gate
        });
        stop.await.expect("stopping does not panic")
    }

    pub fn hold(&self) -> Option<Hold> {
        self.state().hold.upgrade().map(|hold| *hold)
    }

    pub async fn wait_for_release(&self) {
        drop(self.gate.read().await);
    }

    /// `None` unless it is loaded. Looking does not keep it so.
    pub async fn ledger(&self) -> Option<Ledger> {
        self.worker()?.ledger().await
    }

    pub(super) fn is_busy(&self) -> bool {
        self.gate.try_write().is_err()
    }

    pub(super) async fn lease_if_loaded(self: &Arc<Self>) -> Option<Lease> {
        let gate = Arc::clone(&self.gate).read_owned().await;
        Some(Lease { worker: self.worker()?, model: Arc::clone(self), _gate: gate })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while holding the state")
    }
}

fn inodes(settings: &Settings) -> Vec<Option<u64>> {
    settings.weights.iter().map(|part| Some(part.metadata().ok()?.ino())).collect()
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.model.state().last_used = Instant::now();
    }
}
