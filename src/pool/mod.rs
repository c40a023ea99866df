//! The served models: loaded when a request needs them, unloaded when another needs their memory.
//!
//! A request holds its model's gate for reading, and loading or unloading holds it for writing. The
//! gate is fair, so an unload waits for the requests under way, and later ones wait for it.

mod link;
mod process;
mod room;
mod watchdog;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{OwnedRwLockReadGuard, RwLock};
use tracing::info;

pub use self::link::Status;
pub use self::worker::{Replies, Worker};
use crate::llama::Header;
use crate::protocol::{Error, ErrorKind, ModelInfo, Settings};

const IDLE_CHECK: Duration = Duration::from_millis(500);

pub struct Pool {
    pub models: Vec<Arc<Served>>,
    /// Models load one at a time, so that each plans with the memory that the others left.
    turn: tokio::sync::Mutex<()>,
    pub unload_after: Option<Duration>,
    is_closed: AtomicBool,
}

pub struct Served {
    pub name: String,
    pub settings: Settings,
    /// Requests that are running or waiting.
    pub in_flight: AtomicUsize,
    gate: Arc<RwLock<()>>,
    state: Mutex<State>,
}

struct State {
    worker: Option<Arc<Worker>>,
    /// From the latest load.
    info: Option<Arc<ModelInfo>>,
    /// With the time at which its file was written.
    header: Option<(Option<SystemTime>, Arc<Header>)>,
    last_used: Instant,
    /// How long the latest request asked for it to stay loaded.
    keep_alive: Option<Duration>,
}

/// Keeps a model loaded.
pub struct Lease {
    pub model: Arc<Served>,
    pub worker: Arc<Worker>,
    _gate: OwnedRwLockReadGuard<()>,
}

impl Pool {
    pub fn new(models: Vec<(String, Settings)>, unload_after: Option<Duration>) -> Arc<Self> {
        let served = |(name, settings)| {
            let state = Mutex::new(State {
                worker: None,
                info: None,
                header: None,
                last_used: Instant::now(),
                keep_alive: None,
            });
            Arc::new(Served {
                name,
                settings,
                in_flight: AtomicUsize::new(0),
                gate: Arc::default(),
                state,
            })
        };
        let models = models.into_iter().map(served).collect();
        let pool = Arc::new(Self {
            models,
            turn: Default::default(),
            unload_after,
            is_closed: false.into(),
        });
        tokio::spawn(Arc::clone(&pool).unload_idle());
        pool
    }

    /// With one model served, any name reaches it.
    pub fn find(&self, name: Option<&str>) -> Result<&Arc<Served>, Error> {
        let wanted = name.map(|name| name.strip_suffix(":latest").unwrap_or(name));
        let is_wanted = |model: &&Arc<Served>| {
            self.models.len() == 1
                || wanted.is_some_and(|name| model.name.eq_ignore_ascii_case(name))
        };
        self.models.iter().find(is_wanted).ok_or_else(|| {
            let names =
                self.models.iter().map(|model| model.name.as_str()).collect::<Vec<_>>().join(", ");
            match name {
                None => Error::invalid("model", format!("is required, to choose among {names}")),
                Some(name) => Error::new(
                    ErrorKind::UnknownModel,
                    format!("the model '{name:.200}' is not served; there are {names}"),
                ),
            }
        })
    }

    pub async fn lease(self: &Arc<Self>, model: &Arc<Served>) -> Result<Lease, Error> {
        if let Some(lease) = model.lease_if_loaded().await {
            return Ok(lease);
        }
        // In a task of its own, so that a client that leaves cannot stop a load half-way.
        let load = tokio::spawn(Arc::clone(self).load(Arc::clone(model)));
        load.await.expect("loading does not panic")
    }

    /// Fails what is running, and waits until every worker has saved its sequences and left.
    pub async fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        let workers: Vec<_> = self.models.iter().filter_map(|model| model.worker()).collect();
        futures_util::future::join_all(workers.iter().map(|worker| worker.stop())).await;
    }

    async fn load(self: Arc<Self>, model: Arc<Served>) -> Result<Lease, Error> {
        let _turn = self.turn.lock().await;
        if let Some(lease) = model.lease_if_loaded().await {
            return Ok(lease);
        }
        let gate = Arc::clone(&model.gate).write_owned().await;
        loop {
            if self.is_closed.load(Ordering::Relaxed) {
                return Err(Error::shutting_down());
            }
            let (neighbours, shares_machine) =
                (self.claims_beside(&model).await, self.models.len() > 1);
            let worker =
                Worker::start(Settings { neighbours, shares_machine, ..model.settings.clone() });
            model.state().worker = Some(Arc::clone(&worker));
            let error = match worker.ready().await {
                Ok(info) => {
                    model.state().info = Some(info);
                    self.tell_of_neighbours(&model).await;
                    tokio::spawn(
                        Arc::clone(&self).answer_wants(Arc::clone(&model), Arc::clone(&worker)),
                    );
                    return Ok(Lease { model, worker, _gate: gate.downgrade() });
                }
                Err(error) => error,
            };
            if !matches!(worker.status(), Status::Stopped)
                || !self.make_room_for(&model, true).await
            {
                worker.stop().await;
                return Err(error);
            }
        }
    }

    /// How much longer a model stays loaded if nobody uses it. `None` is for ever.
    pub fn time_left(&self, model: &Served) -> Option<Duration> {
        let state = model.state();
        let stay = state.keep_alive.or(self.unload_after).filter(|&stay| stay != Duration::MAX)?;
        Some(stay.saturating_sub(state.last_used.elapsed()))
    }

    async fn unload_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(IDLE_CHECK).await;
            for model in &self.models {
                if !model.is_busy() && self.time_left(model) == Some(Duration::ZERO) {
                    model.unload("since it is idle").await;
                }
                self.tell_of_neighbours(model).await;
            }
        }
    }
}

impl Served {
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

    /// Empty if the file cannot be read; loading it would say why.
    pub async fn header(&self) -> Arc<Header> {
        let (weights, known) = (self.settings.weights.clone(), self.state().header.clone());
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
        let _gate = self.gate.write().await;
        if let Some(worker) = self.worker() {
            worker.stop().await;
            info!("unloaded {}, {why}", self.name);
        }
    }

    fn is_busy(&self) -> bool {
        self.gate.try_write().is_err()
    }

    async fn lease_if_loaded(self: &Arc<Self>) -> Option<Lease> {
        let gate = Arc::clone(&self.gate).read_owned().await;
        Some(Lease { worker: self.worker()?, model: Arc::clone(self), _gate: gate })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while holding the state")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.model.state().last_used = Instant::now();
    }
}
