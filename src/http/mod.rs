//! The HTTP server: routes, the guards before them, and the dialects that translate to `protocol`.

mod body;
mod error;
mod generation;
mod guard;
mod metrics;
mod openai;
mod status;
mod tokens;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::http::{Method, Uri};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use serde_json::Value;
use tokio::net::TcpListener;

pub use self::guard::Access;
use self::metrics::Metrics;
use crate::cache::Store;
use crate::pool::Worker;
use crate::protocol::{Error, ErrorKind};

pub struct Options {
    pub model_name: String,
    pub access: Access,
    /// Requests that may wait beyond those being decoded.
    pub max_queue: usize,
    /// The longest silence on a stream.
    pub keep_alive: Duration,
    pub store: Option<Store>,
}

struct App {
    options: Options,
    worker: Arc<Worker>,
    metrics: Metrics,
    in_flight: AtomicUsize,
    started_at: u64,
}

type Shared = axum::extract::State<Arc<App>>;

/// Serves until `shutdown` ends and the open responses have been sent.
pub async fn serve(
    listener: TcpListener,
    worker: Arc<Worker>,
    options: Options,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    let app = Arc::new(App {
        options,
        worker,
        metrics: Metrics::default(),
        in_flight: AtomicUsize::new(0),
        started_at: unix_time(),
    });
    let router = Router::new()
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completions))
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
        .with_state(app);
    // Nagle's algorithm would hold back each streamed token.
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(shutdown)
        .await
}

fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Adds the fields of one JSON object to another.
fn merge(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}
