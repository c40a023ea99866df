//! The HTTP server: routes, the guards before them, and the dialects that translate to `protocol`.

mod anthropic;
mod body;
mod connections;
mod dashboard;
mod dialect;
mod error;
mod fields;
mod generation;
mod guard;
mod infill;
mod metrics;
mod ollama;
mod openai;
mod responses;
mod status;
mod tokens;
mod transcript;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::http::{Method, Uri};
use axum::routing::{get, post};

use axum::{Router, middleware};
use serde_json::Value;
use tokio::net::TcpListener;

use self::body::Body;
pub use self::guard::Access;
use self::metrics::Metrics;
use crate::cache::Store;
use crate::pool::{Pool, Served};
use crate::protocol::{Error, ErrorKind, ModelInfo, unix_time};

pub struct Options {
    /// The models named at the start have been loaded.
    pub has_started: Arc<AtomicBool>,
    pub access: Access,
    /// Requests that may wait beyond those being decoded.
    pub max_queue: usize,
    /// The longest silence on a stream.
    pub keep_alive: Duration,
    pub client_timeout: Duration,
    pub store: Option<Store>,
}

struct App {
    options: Options,
    pool: Arc<Pool>,
    metrics: Metrics,
    started_at: u64,
}

type Shared = axum::extract::State<Arc<App>>;
type Peer = axum::extract::ConnectInfo<SocketAddr>;

impl App {
    /// The one that the request names.
    fn model(&self, body: &mut Body) -> Result<Arc<Served>, Error> {
        self.pool.find(body.take::<String>("model")?.as_deref()).cloned()
    }

    async fn info(&self, model: &Arc<Served>) -> Result<Arc<ModelInfo>, Error> {
        match model.info() {
            Some(info) => Ok(info),
            None => self.pool.lease(model).await?.worker.ready().await,
        }
    }
}

/// Serves until `shutdown` ends and the open responses have been sent.
pub async fn serve(
    listener: TcpListener,
    pool: Arc<Pool>,
    options: Options,
    shutdown: impl Future<Output = ()> + Send + 'static,
) {
    let timeout = options.client_timeout;
    let app = Arc::new(App { options, pool, metrics: Metrics::new(), started_at: unix_time() });
    let router = Router::new()
        .route("/", get(dashboard::page))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/responses", post(responses::create))
        .route("/v1/embeddings", post(openai::embeddings))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/api/chat", post(ollama::chat))
        .route("/api/generate", post(ollama::generate))
        .route("/api/embed", post(ollama::embed))
        .route("/api/tags", get(ollama::models::tags))
        .route("/api/show", post(ollama::models::show))
        .route("/api/ps", get(ollama::models::loaded))
        .route("/api/version", get(ollama::models::version))
        .route("/infill", post(infill::infill))
        .route("/tokenizer_info", get(tokens::info))
        .route("/activity", get(status::activity))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/health", get(status::health))
        .route("/kv", get(status::kv))
        .route("/metrics", get(status::metrics))
        .fallback(async |uri: Uri| {
            Error::new(ErrorKind::NotFound, format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Error::new(ErrorKind::WrongMethod, format!("{} does not take {method}", uri.path()))
        })
        .layer(DefaultBodyLimit::max(body::LIMIT))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), guard::check_key))
        // Between the two guards, since a browser's preflight carries no key.
        .layer(guard::cors())
        .layer(middleware::from_fn_with_state(Arc::clone(&app), guard::check_site))
        .layer(middleware::from_fn(error::in_dialect))
        .with_state(app);
    connections::serve(listener, router, timeout, shutdown).await;
}

/// Adds the fields of one JSON object to another.
pub fn merge(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}
