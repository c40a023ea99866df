//! Ollama's dialect, under `/api/`.

pub mod models;
mod reply;

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use self::reply::Reply;
use super::body::Body;
use super::generation::{self, Generation};
use super::{App, Peer, Shared, dialect, fields, openai};
use crate::pool::Served;
use crate::protocol::{Error, Infill, Prompt};

pub async fn chat(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    let model = app.model(&mut body)?;
    let messages = body.value("messages");
    let reply = Reply::new(&model.name, true);
    if messages.is_null() || messages == json!([]) {
        return load_or_unload(&app, &model, body, &reply).await;
    }
    body.set("messages", messages);
    let prompt = Prompt::Chat(openai::read_chat(&mut body)?.continuing_any_reply());
    answer(app, peer, &model, body, prompt, reply).await
}

pub async fn generate(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    let model = app.model(&mut body)?;
    let reply = Reply::new(&model.name, false);
    let [prompt, suffix, system] = ["prompt", "suffix", "system"]
        .map(|field| body.take::<String>(field).map(Option::unwrap_or_default));
    let (prompt, suffix, system) = (prompt?, suffix?, system?);
    let prompt = match () {
        () if !suffix.is_empty() => {
            Prompt::Infill(Infill { prefix: prompt, suffix, files: Vec::new() })
        }
        () if prompt.is_empty() => return load_or_unload(&app, &model, body, &reply).await,
        () if body.flag("raw", false)? => Prompt::Text { text: prompt, add_special: true },
        () => {
            let system = (!system.is_empty()).then(|| json!({"role": "system", "content": system}));
            let question =
                json!({"role": "user", "content": prompt, "images": body.value("images")});
            body.set("messages", system.into_iter().chain([question]).collect());
            Prompt::Chat(openai::read_chat(&mut body)?)
        }
    };
    answer(app, peer, &model, body, prompt, reply).await
}

async fn answer(
    app: Shared,
    peer: Peer,
    model: &Arc<Served>,
    mut body: Body,
    prompt: Prompt,
    reply: Reply,
) -> Result<Response, Error> {
    body.flatten("options")?;
    let mut request = fields::request(&mut body, vec![prompt], *peer, &["num_predict"], "stop")?;
    let schema = match body.value("format") {
        format if format.is_null() || format == "" => None,
        format if format == "json" => Some(json!({"type": "object"})),
        schema => Some(schema),
    };
    request.constraint =
        request.constraint.or(schema.map(|schema| fields::schema(schema, "format")).transpose()?);
    let streams = body.flag("stream", true)?;
    dialect::respond(&app, Generation::start(&app, model, request).await?, reply, streams).await
}

/// What Ollama does for a request with nothing to answer.
async fn load_or_unload(
    app: &App,
    model: &Arc<Served>,
    mut body: Body,
    reply: &Reply,
) -> Result<Response, Error> {
    let keep_alive = body.value("keep_alive");
    let unloads = keep_alive.as_f64() == Some(0.0)
        || ["0", "0s", "0m"].iter().any(|zero| keep_alive == *zero);
    match unloads {
        true => model.unload("as a client asked").await,
        false => _ = app.pool.lease(model).await?,
    }
    Ok(Json(reply.empty(if unloads { "unload" } else { "load" })).into_response())
}

pub async fn embed(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let (model, texts) = (app.model(&mut body)?, fields::prompts(&mut body, "input")?);
    let dimensions = body.bounded("dimensions", 1..=i64::MAX)?.map(|count| count as usize);
    let (vectors, tokens) = generation::embed(&app, &model, texts, dimensions).await?;
    Ok(Json(json!({"model": model.name, "embeddings": vectors, "prompt_eval_count": tokens})))
}

pub fn error_body(error: &Error) -> Value {
    json!({"error": error.message})
}
