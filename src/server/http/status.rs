//! `/health`, `/kv`, `/metrics`, `/activity` and `/served`: what the server says of itself.

use std::sync::atomic::Ordering;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::app::{App, Shared};
use super::caller;
use super::metrics::Snapshot;
use crate::server::pool::{Hold, Status};
use crate::shared::cache::Store;
use crate::shared::protocol::{DeviceUsage, Error, ErrorKind};

pub async fn health(app: Shared) -> impl IntoResponse {
    let workers: Vec<_> = app.pool.models().iter().filter_map(|model| model.worker()).collect();
    let statuses: Vec<_> = workers.iter().map(|worker| worker.status()).collect();
    let is_starting = !app.options.has_started.load(Ordering::Relaxed);
    // This route needs no key, so it gives no reasons.
    let (status, word) = match &statuses[..] {
        _ if is_starting => (StatusCode::SERVICE_UNAVAILABLE, "loading"),
        [Status::Loading] if app.pool.policy.keeps_first => {
            (StatusCode::SERVICE_UNAVAILABLE, "loading")
        }
        all if all.iter().any(|status| matches!(status, Status::Failed(_))) => {
            (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
        }
        _ if workers.iter().any(|worker| worker.is_unresponsive()) => {
            (StatusCode::SERVICE_UNAVAILABLE, "unresponsive")
        }
        _ => (StatusCode::OK, "ok"),
    };
    (status, Json(json!({"status": word})))
}

pub async fn kv(app: Shared) -> Json<Value> {
    let mut models = Vec::new();
    let mut devices = Vec::new();
    for model in &app.pool.models() {
        let Some(ledger) = model.ledger().await else { continue };
        ledger
            .devices
            .iter()
            .for_each(|part| DeviceUsage::named(&mut devices, &part.name).add(part));
        let mut entry = json!({"name": model.name, "requests": model.in_flight.load(Ordering::Relaxed), "context_length": model.info().map(|info| info.context_tokens)});
        crate::shared::report::merge(&mut entry, json!(ledger));
        models.push(entry);
    }
    let used = read_store(&app, Store::used_bytes).await.unwrap_or(0);
    let cap = app.options.store.as_ref().map(|store| store.cap);
    let written = read_store(&app, Store::written_bytes).await.unwrap_or(0);
    let cache = json!({"enabled": cap.is_some(), "used_bytes": used, "written_bytes": written, "cap_bytes": cap.unwrap_or(0)});
    Json(json!({"models": models, "devices": devices, "cache": cache}))
}

pub async fn metrics(app: Shared) -> impl IntoResponse {
    let mut models = Vec::new();
    for model in &app.pool.models() {
        models.push(Snapshot {
            name: model.name.clone(),
            ledger: model.ledger().await,
            in_flight: model.in_flight.load(Ordering::Relaxed),
            restarts: model.worker().map_or(0, |worker| worker.restarts()),
        });
    }
    let sizes = read_store(&app, |store| Ok([store.used_bytes()?, store.written_bytes()?])).await;
    let text = app.metrics.encode(&models, sizes);
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

pub async fn activity(app: Shared) -> Json<Value> {
    let partition = caller::partition();
    let stored =
        read_store(&app, move |store| store.summaries(Some(partition))).await.unwrap_or_default();
    let mut report = app.activity.report(partition);
    report["stored"] = json!(stored);
    Json(report)
}

/// Every name that a request may give, and the state of its model.
pub async fn served(app: Shared) -> Json<Value> {
    let mut models = Vec::new();
    for model in app.pool.choices() {
        let (state, error) =
            match model.worker().map(|worker| (worker.status(), worker.is_unresponsive())) {
                _ if app.sweeps.is_measuring(&model.settings.name) => ("sweeping", None),
                _ if model.hold() == Some(Hold::Unload) => ("unloading", None),
                None | Some((Status::Stopped, _)) => ("unloaded", None),
                Some((Status::Loading, _)) => ("loading", None),
                Some((Status::Failed(reason), _)) => ("failed", Some(reason)),
                Some((Status::Ready(..), true)) => ("unresponsive", None),
                Some((Status::Ready(..), false)) => ("loaded", None),
            };
        let generates = model.header().await.generates;
        models.push(json!({"name": model.name, "state": state, "requests": model.in_flight.load(Ordering::Relaxed), "error": error, "generates": generates, "sees": model.sees()}));
    }
    Json(json!({"models": models}))
}

/// The rows of `longwick plan`.
pub async fn catalogue(app: Shared) -> Result<Json<Value>, Error> {
    let ranking = app.options.ranking.clone();
    let ranking = ranking
        .ok_or_else(|| Error::new(ErrorKind::Forbidden, "this server's models are fixed"))?;
    let models =
        tokio::task::spawn_blocking(move || ranking()).await.map_err(anyhow::Error::from).flatten();
    let models = models.map_err(|error| Error::new(ErrorKind::Internal, format!("{error:#}")))?;
    Ok(Json(json!({"models": models})))
}

/// A report does without a store that cannot be read.
async fn read_store<T: Send + 'static>(
    app: &App,
    read: impl FnOnce(&Store) -> anyhow::Result<T> + Send + 'static,
) -> Option<T> {
    app.with_store(read).await.ok()?
}
