//! OpenAI's dialect: `/v1/chat/completions`, `/v1/completions` and `/v1/models`.

mod messages;
mod reply;
mod request;
mod usage;

use std::net::SocketAddr;

use axum::Json;
use axum::extract::ConnectInfo;
use axum::response::Response;
use serde_json::{Value, json};

pub use self::messages::read_chat;
use self::reply::Flavour;
use super::Shared;
use super::body::Body;
use crate::protocol::Error;

pub async fn chat(
    app: Shared,
    peer: ConnectInfo<SocketAddr>,
    body: Body,
) -> Result<Response, Error> {
    let (request, shape) = request::read(body, Flavour::Chat, peer.ip())?;
    reply::respond(&app, request, shape).await
}

pub async fn completions(
    app: Shared,
    peer: ConnectInfo<SocketAddr>,
    body: Body,
) -> Result<Response, Error> {
    let (request, shape) = request::read(body, Flavour::Text, peer.ip())?;
    reply::respond(&app, request, shape).await
}

pub async fn models(app: Shared) -> Result<Json<Value>, Error> {
    Ok(Json(json!({"object": "list", "data": [model(app).await?.0]})))
}

/// With one model served, any name reaches it.
pub async fn model(app: Shared) -> Result<Json<Value>, Error> {
    let info = app.worker.ready().await?;
    Ok(Json(json!({
        "id": app.options.model_name,
        "object": "model",
        "created": app.started_at,
        "owned_by": "longwick",
        "context_length": info.context_tokens,
        "max_model_len": info.context_tokens,
        "trained_context_length": info.trained_context_tokens,
    })))
}
