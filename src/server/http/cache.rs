//! `/cache`: the caller's conversations on the disk, to list, remove, pin and warm.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Path, Query};
use axum::http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::app::{App, Peer, Shared};
use super::body::Body;
use super::{anthropic, caller, openai, responses};
use crate::server::pool::Served;
use crate::shared::cache::Store;
use crate::shared::protocol::{ConversationId, Error, ErrorKind};

const LONGEST_SAVE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
pub struct Age {
    unused_for: Option<String>,
}

pub async fn list(app: Shared) -> Result<Json<Value>, Error> {
    let within = Some(caller::partition());
    let listed = app.with_store(move |store| store.conversations(within)).await?;
    Ok(Json(json!({"conversations": listed.unwrap_or_default()})))
}

pub async fn expire(app: Shared, age: Query<Age>) -> Result<Json<Value>, Error> {
    let age = age.unused_for.as_deref().and_then(|age| humantime::parse_duration(age).ok());
    let age = age.ok_or_else(|| Error::invalid("unused_for", "must be a duration, such as 7d"))?;
    let within = Some(caller::partition());
    let removed = app.with_store(move |store| store.expire(age, within)).await?;
    Ok(Json(json!({"removed": removed.unwrap_or(0)})))
}

pub async fn remove(app: Shared, Path(id): Path<String>) -> Result<Json<Value>, Error> {
    change(&app, id, |store, id| store.remove(&[id])).await?;
    Ok(Json(json!({"removed": 1})))
}

pub async fn pin(
    app: Shared,
    method: Method,
    Path(id): Path<String>,
) -> Result<Json<Value>, Error> {
    let is_pinned = method == Method::PUT;
    change(&app, id, move |store, id| store.pin(id, is_pinned)).await?;
    Ok(Json(json!({"pinned": is_pinned})))
}

/// Computes and stores the prompt of a request in any dialect, and writes no reply.
pub async fn warm(app: Shared, peer: Peer, mut body: Body) -> Result<Json<Value>, Error> {
    if app.options.store.is_none() {
        return Err(Error::new(ErrorKind::Conflict, "nothing is stored while --cache-size is 0"));
    }
    for field in ["stream", "store", "n", "echo", "prompt_logprobs", "max_completion_tokens"] {
        body.set(field, if field == "store" { false.into() } else { Value::Null });
    }
    body.set("cache_prompt", true.into());
    body.set("max_tokens", 0.into());
    body.set("max_output_tokens", 0.into());
    let shared = app.clone();
    let response = match () {
        () if body.has("input") => responses::create(app, peer, Query::default(), body).await,
        () if body.has("prompt") => openai::completions(app, peer, body).await,
        () if is_anthropics(&body) => anthropic::messages(app, peer, body).await,
        () => openai::chat(app, peer, body).await,
    };
    let reply = axum::body::to_bytes(response?.into_body(), usize::MAX).await.unwrap_or_default();
    let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
    // Each dialect has its own of these.
    let counts = ["prompt_tokens", "input_tokens", "cache_read_input_tokens"];
    let tokens: u64 = counts.iter().filter_map(|count| reply["usage"][count].as_u64()).sum();
    let model = shared.pool.find(reply["model"].as_str())?;
    wait_until_saved(&model).await;
    let within = Some(caller::partition());
    let listed = shared.with_store(move |store| store.conversations(within)).await?;
    if !listed.iter().flatten().any(|listed| listed.tokens as u64 >= tokens) {
        let problem = "the prompt is not stored whole: it is too large for --cache-size, or the log has another cause";
        return Err(Error::new(ErrorKind::Conflict, problem));
    }
    Ok(Json(json!({"model": reply["model"], "prompt_tokens": tokens})))
}

/// A long prompt reaches the queue in parts, so that must be found empty twice.
async fn wait_until_saved(model: &Served) {
    let deadline = Instant::now() + LONGEST_SAVE;
    let mut earlier = None;
    while Instant::now() < deadline
        && let Some(worker) = model.worker()
    {
        let ledger = worker.ledger().await.filter(|ledger| ledger.write_queue_bytes == 0);
        let written = ledger.map(|ledger| ledger.written_bytes);
        if written.is_some() && written == std::mem::replace(&mut earlier, written) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// A request that has none of these signs means the same in either dialect.
fn is_anthropics(body: &Body) -> bool {
    let list = |list: &'_ Value| list.as_array().cloned().unwrap_or_default();
    let blocks = list(body.peek("messages")).into_iter().flat_map(|it| list(&it["content"]));
    let is_own = |block: Value| {
        ["tool_use", "tool_result", "thinking"].iter().any(|kind| block["type"] == *kind)
    };
    body.has("system")
        || body.peek("tools")[0].get("input_schema").is_some()
        || blocks.into_iter().any(is_own)
}

/// Another partition's conversation is not found, like one that does not exist.
async fn change(
    app: &App,
    id: String,
    act: impl FnOnce(&Store, ConversationId) -> anyhow::Result<()> + Send + 'static,
) -> Result<(), Error> {
    let missing = Error::new(ErrorKind::NotFound, format!("there is no conversation {id:.100}"));
    let within = Some(caller::partition());
    let find_and_act = move |store: &Store| {
        let found = store.conversations(within)?.into_iter().find(|it| it.id.to_string() == id);
        found.map(|listed| act(store, listed.id)).transpose()
    };
    app.with_store(find_and_act).await?.flatten().ok_or(missing)
}
