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
}

/// Fetches a model by its name. The flag says whether the hub may be asked.
pub type Pull = Arc<
    dyn Fn(&str, bool, &dyn Fn(Progress) -> anyhow::Result<()>) -> anyhow::Result<()> + Send + Sync,
>;

pub struct App {
    pub options: Options,
    pub pool: Arc<Pool>,
    pub metrics: Metrics,
    pub activity: Activity,
    pub sweeps: Sweeps,
    pub started_at: u64,
}

pub type Shared = axum::extract::State<Arc<App>>;
pub type Peer = axum::extract::ConnectInfo<SocketAddr>;

impl App {
    /// Finds the model that the request names, and keeps it loaded for as long as the request asks.
    pub fn select_model(&self, body: &mut Body) -> Result<Chosen, Error> {
        let model = self.pool.find(body.take::<String>("model")?.as_deref())?;
        body.may_have_images = model.sees();
        model.keep_alive_for(keep_alive(body)?);
        Ok(model)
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
