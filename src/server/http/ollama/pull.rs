//! `/api/pull`.

use std::convert::Infallible;

use axum::Json;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::models::named;
use crate::server::http::app::Shared;
use crate::server::http::body::Body;
use crate::shared::models::Progress;
use crate::shared::protocol::{Error, ErrorKind};

/// A client that leaves stops the download, and the next one resumes it.
pub async fn pull(app: Shared, mut body: Body) -> Result<Response, Error> {
    let name = named(&mut body)?.ok_or_else(|| Error::invalid("model", "is required"))?;
    let streams = body.flag("stream", true)?;
    let may_fetch = !body.flag("offline", false)?;
    let pull = app.options.pull.clone();
    let pull =
        pull.ok_or_else(|| Error::new(ErrorKind::Forbidden, "this server's models are fixed"))?;
    let (sender, mut lines) = mpsc::channel::<Value>(16);
    tokio::spawn(async move {
        _ = sender.send(json!({"status": "pulling manifest"})).await;
        let wanted = name.clone();
        let progress = sender.clone();
        let pulled = tokio::task::spawn_blocking(move || {
            pull(&wanted, may_fetch, &|Progress { hash, held, total }| {
                let status = format!("pulling {hash:.12}");
                let digest = format!("sha256:{hash}");
                let line =
                    json!({"status": status, "digest": digest, "total": total, "completed": held});
                progress.blocking_send(line).map_err(|_| anyhow::anyhow!("the client has left"))
            })
        });
        let last = match pulled.await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(()) => {
                app.pool.refresh(Some(name)).await;
                json!({"status": "success"})
            }
            Err(error) => json!({"error": format!("{error:#}")}),
        };
        _ = sender.send(last).await;
    });
    let lines = stream::poll_fn(move |context| lines.poll_recv(context));
    if streams {
        let body = axum::body::Body::from_stream(
            lines.map(|line| Ok::<_, Infallible>(format!("{line}\n"))),
        );
        return Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response());
    }
    let last = lines.fold(Value::Null, async |_, line| line).await;
    match last["error"].as_str() {
        Some(problem) => Err(Error::new(ErrorKind::UnknownModel, problem)),
        None => Ok(Json(last).into_response()),
    }
}
