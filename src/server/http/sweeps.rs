//! How the latest context sweep stands.

use std::sync::{Arc, Mutex, MutexGuard};

use serde::Serialize;
use tokio::sync::Notify;

use crate::bench::sweep::ordered::Row;

/// The latest one.
#[derive(Default)]
pub struct Sweeps(Mutex<Sweep>);

#[derive(Default, Serialize)]
pub struct Sweep {
    pub(super) state: State,
    pub(super) model: Option<String>,
    pub(super) frontiers: Vec<usize>,
    pub(super) rows: Vec<Row>,
    pub(super) error: Option<String>,
    #[serde(skip)]
    pub(super) stop: Arc<Notify>,
}

#[derive(Default, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    None,
    Running,
    Finished,
    Stopped,
    Failed,
}

impl Sweeps {
    pub fn is_measuring(&self, model: &str) -> bool {
        let sweep = self.latest();
        sweep.state == State::Running && sweep.model.as_deref() == Some(model)
    }

    pub fn latest(&self) -> MutexGuard<'_, Sweep> {
        self.0.lock().expect("nothing panics while holding the sweep")
    }
}
