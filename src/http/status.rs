//! `/health`, `/kv` and `/metrics`.

use std::sync::atomic::Ordering;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::metrics::Snapshot;
use super::{App, Shared};
use crate::pool::Status;
use crate::protocol::{Command, Error, Event, Ledger};

pub async fn health(app: Shared) -> impl IntoResponse {
    // This route needs no key, so it gives no reasons.
    let (status, word) = match app.worker.status() {
        Status::Ready(..) => (StatusCode::OK, "ok"),
        Status::Loading => (StatusCode::SERVICE_UNAVAILABLE, "loading"),
        Status::Failed(_) | Status::Stopped => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
    };
    (status, Json(json!({"status": word})))
}

pub async fn kv(app: Shared) -> Result<Json<Value>, Error> {
    let ledger = ledger(&app).await?;
    let mut model = json!({"name": app.options.model_name, "context_length": app.worker.ready().await?.context_tokens});
    super::merge(&mut model, json!(ledger));
    let cache = match &app.options.store {
        Some(store) => {
            json!({"enabled": true, "used_bytes": cache_bytes(&app).await, "cap_bytes": store.cap})
        }
        None => json!({"enabled": false, "used_bytes": 0, "cap_bytes": 0}),
    };
    Ok(Json(json!({"models": [model], "devices": ledger.devices, "cache": cache})))
}

pub async fn metrics(app: Shared) -> impl IntoResponse {
    let is_ready = matches!(app.worker.status(), Status::Ready(..));
    let snapshot = Snapshot {
        model: app.options.model_name.clone(),
        ledger: if is_ready { ledger(&app).await.ok() } else { None },
        cache_bytes: cache_bytes(&app).await,
        in_flight: app.in_flight.load(Ordering::Relaxed),
        restarts: app.worker.restarts.load(Ordering::Relaxed),
    };
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        app.metrics.encode(&snapshot),
    )
}

async fn ledger(app: &App) -> Result<Ledger, Error> {
    let Event::Ledger(ledger) = app.worker.ask(Command::Ledger).await? else {
        unreachable!("that is its answer")
    };
    Ok(*ledger)
}

/// Off the runtime's thread, since another process may hold the index.
async fn cache_bytes(app: &App) -> Option<u64> {
    let store = app.options.store.clone()?;
    tokio::task::spawn_blocking(move || store.used_bytes().ok()).await.ok()?
}
