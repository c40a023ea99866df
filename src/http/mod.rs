//! The HTTP server: routes, the guards before them, and the dialects that translate to `protocol`.

mod anthropic;
mod body;
mod connections;
mod constraint;
mod dashboard;
mod dialect;
mod error;
mod fields;
mod generation;
mod guard;
mod llama_server;
mod metrics;
mod ollama;
mod openai;
mod responses;
mod sampling;
mod status;
mod tokens;
mod transcript;
mod unsupported;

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
    /// The one that the request names, which stays loaded for as long as that says.
    fn model(&self, body: &mut Body) -> Result<Arc<Served>, Error> {
        let model = self.pool.find(body.take::<String>("model")?.as_deref())?;
        model.keep_alive_for(ollama::keep_alive(body)?);
        Ok(Arc::clone(model))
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
    let versioned = Router::new()
        .route("/chat/completions", post(openai::chat))
        .route("/responses", post(responses::create))
        .route("/embeddings", post(openai::embeddings))
        .route("/messages", post(anthropic::messages))
        .route("/messages/count_tokens", post(anthropic::count_tokens))
        .route("/models", get(openai::models))
        .route("/models/{*name}", get(openai::model))
        .route("/health", get(status::health));
    let router = Router::new()
        .route("/", get(dashboard::page))
        .nest("/v1", versioned.clone().route("/completions", post(openai::completions)))
        .merge(versioned)
        .route("/api/chat", post(ollama::chat))
        .route("/api/generate", post(ollama::generate))
        .route("/api/embed", post(ollama::embed))
        .route("/api/embeddings", post(ollama::embed_one))
        .route("/api/tags", get(ollama::models::tags))
        .route("/api/show", post(ollama::models::show))
        .route("/api/ps", get(ollama::models::loaded))
        .route("/api/version", get(ollama::models::version))
        .route("/completion", post(llama_server::completion))
        .route("/completions", post(llama_server::either_completion))
        .route("/infill", post(llama_server::infill))
        .route("/apply-template", post(llama_server::apply_template))
        .route("/props", get(llama_server::properties))
        .route("/tokenizer_info", get(tokens::info))
        .route("/activity", get(status::activity))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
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
