//! `/slots`, by which llama-server's clients and proxies see how busy a model is.

use axum::Json;
use axum::extract::Query;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::server::http::app::Shared;
use crate::shared::protocol::{Error, ErrorKind, SequenceState, Speculate};

#[derive(Deserialize)]
pub struct Asked {
    model: Option<String>,
    fail_on_no_slot: Option<String>,
}

/// One for each request that can run at once, with the busy ones first. None shows anybody's text.
pub async fn list(app: Shared, Query(asked): Query<Asked>) -> Result<Json<Value>, Error> {
    if !app.options.has_slots {
        return Err(Error::new(ErrorKind::NotFound, "/slots is turned off by --no-slots"));
    }
    let model = app.pool.find(asked.model.as_deref())?;
    let info = app.info(&model).await?;
    let mut running = model.ledger().await.unwrap_or_default().sequences;
    running.retain(|sequence| sequence.state == SequenceState::Running);
    if asked.fail_on_no_slot.is_some() && running.len() >= info.parallel {
        return Err(Error::new(ErrorKind::Unavailable, "no slot is available"));
    }
    let slot = |id: usize| {
        json!({
            "id": id,
            "n_ctx": info.context_tokens,
            "speculative": model.settings.speculation.mode != Speculate::Off,
            "is_processing": id < running.len(),
            "n_prompt_tokens": running.get(id).map_or(0, |sequence| sequence.tokens),
        })
    };
    Ok(Json((0..info.parallel).map(slot).collect()))
}

pub async fn act() -> Error {
    Error::invalid(
        "action",
        "a slot is not saved, restored or erased by hand: every prompt is kept on disk and found again, and DELETE /cache/ID removes one",
    )
}
