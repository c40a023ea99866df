//! The HTTP server: routes, the guards before them, and the dialects that translate to `protocol`.

mod access;
mod activity;
mod anthropic;
mod app;
mod audio;
mod body;
mod cache;
mod caller;
mod cohere;
mod connections;
mod constraint;
mod dashboard;
mod dialect;
mod encoding;
mod error;
mod fields;
mod generation;
mod guard;
mod keys;
mod llama_server;
mod metrics;
mod ollama;
mod openai;
mod place;
mod refusals;
mod request_id;
mod rerank;
mod responses;
mod retention;
mod sampling;
mod status;
mod sweep;
mod sweeps;
mod tokens;
mod transcript;
mod unsupported;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{Method, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::{delete, get, post, put};
use axum::{Router, middleware};
use tokio::net::TcpListener;

pub use self::access::Access;
pub use self::app::Options;
use self::app::{App, Shared};
pub use self::keys::Keys;
use self::metrics::Metrics;
pub use self::ollama::models::digest;
use crate::server::pool::Pool;
use crate::shared::protocol::{Error, ErrorKind, unix_time};

/// Serves until `shutdown` ends and the open responses have been sent.
pub async fn serve(
    listener: TcpListener,
    pool: Arc<Pool>,
    options: Options,
    shutdown: impl Future<Output = ()> + Send + 'static,
) {
    let timeout = options.client_timeout;
    let app = Arc::new(App {
        options,
        pool,
        metrics: Metrics::new(),
        activity: Default::default(),
        sweeps: Default::default(),
        started_at: unix_time(),
    });
    let uploads = Router::new()
        .route("/transcriptions", post(audio::transcriptions))
        .route("/translations", post(audio::translations))
        .layer(DefaultBodyLimit::max(audio::LIMIT));
    let versioned = Router::new()
        .nest("/audio", uploads)
        .route("/chat/completions", post(openai::chat))
        .route("/responses", post(responses::create))
        .route("/responses/input_tokens", post(responses::count_tokens))
        .route("/responses/{id}", get(responses::get).delete(responses::delete))
        .route("/rerank", post(rerank::rerank))
        .route("/reranking", post(rerank::rerank))
        .route("/messages", post(anthropic::messages))
        .route("/messages/count_tokens", post(anthropic::count_tokens))
        .route("/models", get(openai::models))
        .route("/models/{*name}", get(openai::model))
        .route("/health", get(status::health));
    let only_versioned = Router::new()
        .route("/completions", post(openai::completions))
        .route("/embeddings", post(openai::embeddings))
        .route("/embed", post(cohere::embed));
    let dashboard = Router::new()
        .route("/", get(dashboard::page))
        .route("/dashboard/{file}", get(dashboard::file))
        .route("/markdown", post(dashboard::markdown::render));
    let router = if app.options.has_dashboard { dashboard } else { Router::new() }
        .nest("/v1", versioned.clone().merge(only_versioned))
        .route("/v2/embed", post(cohere::embed))
        .merge(versioned)
        .route("/v2/rerank", post(rerank::rerank))
        .route("/api/chat", post(ollama::chat))
        .route("/api/generate", post(ollama::generate))
        .route("/api/embed", post(ollama::embed))
        .route("/api/embeddings", post(ollama::embed_one))
        .route("/api/tags", get(ollama::models::tags))
        .route("/api/show", post(ollama::models::show))
        .route("/api/pull", post(ollama::pull::pull))
        .route("/api/delete", delete(ollama::models::refuse_deleting))
        .route("/api/copy", post(ollama::models::refuse_making))
        .route("/api/create", post(ollama::models::refuse_making))
        .route("/api/ps", get(ollama::models::loaded))
        .route("/api/version", get(ollama::models::version))
        .route("/completion", post(llama_server::completion))
        .route("/completions", post(llama_server::either_completion))
        .route("/embedding", post(llama_server::embedding))
        .route("/embeddings", post(llama_server::either_embedding))
        .route("/slots", get(llama_server::slots::list))
        .route("/slots/{id}", post(llama_server::slots::act))
        .route("/infill", post(llama_server::infill))
        .route("/apply-template", post(llama_server::apply_template))
        .route("/props", get(llama_server::properties))
        .route("/tokenizer_info", get(tokens::info))
        .route("/activity", get(status::activity))
        .route("/cache", get(cache::list).delete(cache::expire))
        .route("/cache/warm", post(cache::warm))
        .route("/cache/{id}", delete(cache::remove))
        .route("/cache/{id}/pin", put(cache::pin).delete(cache::pin))
        .route("/served", get(status::served))
        .route("/catalogue", get(status::catalogue))
        .route("/sweep", get(sweep::show).post(sweep::start).delete(sweep::stop))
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
        .layer(middleware::from_fn_with_state(Arc::clone(&app), with_current_models))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), refusals::note_refusals))
        .layer(middleware::from_fn_with_state(Arc::clone(&app), guard::check_key))
        // Between the two guards, since a browser's preflight carries no key.
        .layer(guard::cors())
        .layer(middleware::from_fn_with_state(Arc::clone(&app), guard::check_site))
        .layer(middleware::from_fn(refusals::log_refusal))
        .layer(middleware::from_fn(request_id::assign))
        .layer(middleware::from_fn(in_dialect))
        .with_state(app);
    connections::serve(listener, router, timeout, shutdown).await;
}

/// The routes that report on the server answer even while a disk is stuck.
async fn with_current_models(app: Shared, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_report = ["/", "/kv", "/metrics", "/activity", "/sweep", "/cache"].contains(&path)
        && request.method() == Method::GET;
    if !is_report && path != "/markdown" && !guard::is_public(path) {
        app.pool.refresh(None).await;
    }
    next.run(request).await
}

/// Errors are written as OpenAI's, and rewritten here for the routes of the other dialects.
async fn in_dialect(request: Request, next: Next) -> Response {
    let write = match request.uri().path() {
        path if path.trim_start_matches("/v1").starts_with("/messages") => anthropic::error::body,
        path if path.starts_with("/api/") => ollama::error::body,
        _ => return next.run(request).await,
    };
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = write(&error).to_string().into();
    }
    response
}
