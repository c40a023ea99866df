//! The served models: loaded when a request needs them, unloaded when another needs their memory.

mod link;
mod process;
mod room;
mod roster;
mod served;
mod watchdog;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;

pub use self::link::Status;
pub use self::process::own_program;
use self::roster::Models;
pub use self::roster::{Chosen, Roster};
pub use self::served::{Hold, Lease, Served};
pub use self::worker::{ReplyStream, Worker};
use crate::shared::protocol::{Error, ErrorKind, Settings};

const IDLE_CHECK: Duration = Duration::from_millis(500);

pub struct Pool {
    models: Mutex<Models>,
    pub policy: Policy,
    /// Models load one at a time, so that each plans with the memory that the others left.
    turn: tokio::sync::Mutex<()>,
    is_closed: AtomicBool,
}

#[derive(Default)]
pub struct Policy {
    pub unload_after: Option<Duration>,
    /// But not the first model.
    pub keeps_first: bool,
    /// A name that no model has reaches the first.
    pub takes_any_name: bool,
    /// Without one, the models never change.
    pub roster: Option<Mutex<Box<dyn Roster>>>,
}

impl Pool {
    pub fn new(models: Vec<Settings>, policy: Policy) -> Arc<Self> {
        let pool = Arc::new(Self {
            models: Mutex::default(),
            policy,
            turn: Default::default(),
            is_closed: false.into(),
        });
        pool.offer(models);
        tokio::spawn(Arc::clone(&pool).unload_idle());
        pool
    }

    pub async fn lease(self: &Arc<Self>, model: &Arc<Served>) -> Result<Lease, Error> {
        if let Some(lease) = model.lease_if_loaded().await {
            // Its KV may be about to grow, and another model's may have since the last idle check.
            self.tell_of_neighbours(model).await;
            return Ok(lease);
        }
        // In a task of its own, so that a client that leaves cannot stop a load half-way.
        let (_waiting, client) = oneshot::channel::<()>();
        let load = tokio::spawn(Arc::clone(self).load(Arc::clone(model), client));
        load.await.expect("loading does not panic")
    }

    /// Fails what is running, and waits until every worker has saved its sequences and left.
    pub async fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        let workers: Vec<_> =
            self.with_retired().iter().filter_map(|model| model.worker()).collect();
        futures_util::future::join_all(workers.iter().map(|worker| worker.stop())).await;
    }

    /// Once its `client` has left, it waits for nothing and unloads no other model.
    async fn load(
        self: Arc<Self>,
        model: Arc<Served>,
        mut client: oneshot::Receiver<()>,
    ) -> Result<Lease, Error> {
        let _turn = while_awaited(&mut client, self.turn.lock()).await?;
        if let Some(lease) = model.lease_if_loaded().await {
            return Ok(lease);
        }
        for earlier in self.retired().iter().filter(|earlier| earlier.name == model.name) {
            earlier.unload("since its settings have changed").await;
        }
        let gate = Arc::clone(&model.gate).write_owned().await;
        loop {
            if self.is_closed.load(Ordering::Relaxed) {
                return Err(Error::shutting_down());
            }
            let neighbours = self.claims_beside(&model).await;
            let shares_machine = self.models().len() > 1;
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
                || !while_awaited(&mut client, self.make_room_for(&model, true)).await?
            {
                worker.stop().await;
                return Err(error);
            }
        }
    }

    /// How much longer a model stays loaded if nobody uses it. `None` is for ever.
    pub fn time_left(&self, model: &Served) -> Option<Duration> {
        let is_kept = self.policy.keeps_first
            && self.models().first().is_some_and(|first| std::ptr::eq(&**first, model));
        let usual = if is_kept { None } else { self.policy.unload_after };
        let state = model.state();
        let stay = state.keep_alive.or(usual).filter(|&stay| stay != Duration::MAX)?;
        Some(stay.saturating_sub(state.last_used.elapsed()))
    }

    async fn unload_idle(self: Arc<Self>) {
        loop {
            tokio::time::sleep(IDLE_CHECK).await;
            for model in self.retired().iter().filter(|model| !model.is_busy()) {
                model.unload("since it has changed or is gone").await;
            }
            for model in &self.models() {
                if !model.is_busy() && self.time_left(model) == Some(Duration::ZERO) {
                    model.unload("since it is idle").await;
                }
                self.tell_of_neighbours(model).await;
            }
        }
    }
}

async fn while_awaited<T>(
    client: &mut oneshot::Receiver<()>,
    work: impl Future<Output = T>,
) -> Result<T, Error> {
    tokio::select! {
        biased;
        _ = client => Err(Error::new(ErrorKind::Unavailable, "nobody waits for the model")),
        done = work => Ok(done),
    }
}
