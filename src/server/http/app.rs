//! What every route has to work with.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use axum::extract::FromRef;

use super::access::Access;
use super::activity::Activity;
use super::body::{Body, Timeout};
use super::metrics::Metrics;
use super::sweeps::Sweeps;
use crate::server::pool::{Chosen, Pool, Served};
use crate::shared::cache::Store;
use crate::shared::models::Progress;
use crate::shared::protocol::{Error, ErrorKind, ModelInfo};

pub struct Options {
    /// The models named at the start have been loaded.
    pub has_started: Arc<AtomicBool>,
    pub access: Access,
    /// Requests that may wait beyond those being decoded.
    pub max_queue: usize,
    /// The longest silence on a stream.
    pub heartbeat_interval: Duration,
    pub client_timeout: Duration,
    pub store: Option<Store>,
    /// Where a recording lies until its worker has opened it. The system's own may be in RAM.
    pub uploads: PathBuf,
    pub pull: Option<Pull>,
    pub ranking: Option<Ranking>,
    pub has_dashboard: bool,
    pub has_slots: bool,
}

/// Fetches a model by its name. The flag says whether the hub may be asked.
pub type Pull = Arc<
    dyn Fn(&str, bool, &dyn Fn(Progress) -> anyhow::Result<()>) -> anyhow::Result<()> + Send + Sync,
>;

/// The catalogue's models, with the best for this machine first.
pub type Ranking = Arc<dyn Fn() -> anyhow::Result<serde_json::Value> + Send + Sync>;

pub struct App {
    pub options: Options,
    pub pool: Arc<Pool>,
    pub metrics: Metrics,
    pub activity: Activity,
    pub sweeps: Sweeps,
    pub started_at: u64,
}

#[derive(Clone, Copy)]
pub enum Task {
    Generate,
    Infill,
    Embed,
    Rank,
    Transcribe,
}

pub type Shared = axum::extract::State<Arc<App>>;
pub type Peer = axum::extract::ConnectInfo<SocketAddr>;

impl App {
    /// Finds the model that the request names, and keeps it loaded for as long as the request asks.
    /// If it names none, it means the only one that can do the `task`.
    pub async fn select_model(&self, body: &mut Body, task: Task) -> Result<Chosen, Error> {
        let name = match body.take::<String>("model")?.filter(|name| !name.is_empty()) {
            None => self.only_model_for(task).await,
            named => named,
        };
        let model = self.pool.find(name.as_deref())?;
        body.may_have_images = model.sees();
        model.keep_alive_for(keep_alive(body)?);
        Ok(model)
    }

    async fn only_model_for(&self, task: Task) -> Option<String> {
        let models = self.pool.models();
        if models.len() < 2 {
            return None;
        }
        let mut able = Vec::new();
        for model in &models {
            let header = model.header().await;
            let is_able = match task {
                Task::Generate => header.generates,
                Task::Infill => header.infills && header.generates,
                Task::Embed => header.embeds && !header.ranks,
                Task::Rank => header.ranks,
                Task::Transcribe => header.transcribes(),
            };
            able.extend(is_able.then(|| model.name.clone()));
        }
        <[String; 1]>::try_from(able).ok().map(|[only]| only)
    }

    /// Off the runtime's thread, since another process may hold the store. `None` if there is none.
    pub async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<Option<T>, Error> {
        let Some(store) = self.options.store.clone() else { return Ok(None) };
        let done = tokio::task::spawn_blocking(move || work(&store)).await;
        let done = done.map_err(anyhow::Error::from).flatten();
        done.map(Some).map_err(|error| {
            Error::new(ErrorKind::Internal, format!("cannot use the prompt cache: {error:#}"))
        })
    }

    pub async fn info(&self, model: &Arc<Served>) -> Result<Arc<ModelInfo>, Error> {
        match model.info() {
            Some(info) => Ok(info),
            None => self.pool.lease(model).await?.worker.ready().await,
        }
    }
}

impl FromRef<Arc<App>> for Timeout {
    fn from_ref(app: &Arc<App>) -> Self {
        Self(app.options.client_timeout)
    }
}

/// Ollama's field, which every route takes: seconds, or a duration such as `5m`. A negative one is for ever.
pub fn keep_alive(body: &Body) -> Result<Option<Duration>, Error> {
    let given = body.peek("keep_alive");
    let text = given.as_str().map_or_else(|| given.to_string(), String::from);
    let stay = match text.parse::<f64>() {
        _ if given.is_null() || text.is_empty() => return Ok(None),
        _ if text.starts_with('-') => Some(Duration::MAX),
        Ok(seconds) => Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    stay.map(Some)
        .ok_or_else(|| Error::invalid("keep_alive", "must be seconds, or a duration such as 5m"))
}
