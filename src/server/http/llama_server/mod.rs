//! llama-server's own routes, which editors' plug-ins and front ends use.

mod reply;
mod settings;
pub mod slots;

use std::time::Duration;

use axum::Json;
use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use self::reply::{ReplyWriter, Shape};
use super::app::{Peer, Shared, Task};
use super::body::Body;
use super::fields::{MAX_ALTERNATIVES, Own};
use super::generation::Generation;
use super::tokens::Which;
use super::transcript::{each, text};
use super::{dialect, encoding, fields, openai, unsupported};
use crate::server::pool::Chosen;
use crate::shared::protocol::{Error, Infill, PromptCell, PromptInput, Request};

pub async fn completion(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    let prompts = fields::prompts(&mut body, "prompt")?;
    answer(app, peer, &model, body, prompts).await
}

/// `/completions` is llama-server's own route, and also OpenAI's without its `/v1`.
pub async fn either_completion(app: Shared, peer: Peer, body: Body) -> Result<Response, Error> {
    match body.has("n_predict") || !body.has("model") {
        true => completion(app, peer, body).await,
        false => openai::completions(app, peer, body).await,
    }
}

pub async fn infill(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    let model = app.select_model(&mut body, Task::Infill).await?;
    let extra = body.take_value("input_extra");
    let file = |(file, field): (&Value, String)| {
        let name = text(&file["filename"]).unwrap_or_default();
        text(&file["text"])
            .map(|text| (name, text))
            .ok_or_else(|| Error::invalid(&field, "needs a text"))
    };
    let infill = Infill {
        prefix: body.require::<String>("input_prefix")?
            + &body.take::<String>("prompt")?.unwrap_or_default(),
        suffix: body.require("input_suffix")?,
        files: each(&extra, "input_extra")?.map(file).collect::<Result<_, _>>()?,
    };
    answer(app, peer, &model, body, vec![PromptInput::Infill(infill)]).await
}

async fn answer(
    app: Shared,
    peer: Peer,
    model: &Chosen,
    mut body: Body,
    prompts: Vec<PromptInput>,
) -> Result<Response, Error> {
    let own = Own { limits: &["n_predict", "max_tokens"], stop: "stop", constraint: None };
    let mut request = fields::request(&mut body, prompts, *peer, own)?;
    request.replies = fields::replies(&mut body, &["n_cmpl", "n"], request.prompts.len())?;
    request.logprobs = body.count("n_probs", MAX_ALTERNATIVES)?.filter(|&count| count > 0);
    request.min_indent = body.count("n_indent", i64::MAX)?.unwrap_or(0);
    let limit_ms = body.bounded("t_max_predict_ms", -1..=i64::MAX)?.filter(|&limit| limit > 0);
    request.time_limit = limit_ms.map(|limit| Duration::from_millis(limit as u64));
    let streams = body.flag("stream", false)?;
    request.reports_progress = streams && body.flag("return_progress", false)?;
    let has_tokens = body.flag("return_tokens", false)?;
    let fields = body.take("response_fields")?.unwrap_or_default();
    let choices = request.choices();
    let asked = Request { prompts: Vec::new(), ..request.clone() };
    let generation = Generation::start(&app, model, request).await?;
    let info = app.info(model).await?;
    let generation_settings = settings::in_effect(asked, model, &info, streams);
    let reply = ReplyWriter::new(
        &model.name,
        choices,
        Shape { streams, has_tokens, fields, generation_settings },
    );
    dialect::respond(&app, generation, reply, streams).await
}

/// `/embeddings` is llama-server's own route, and also OpenAI's without its `/v1`.
pub async fn either_embedding(app: Shared, body: Body) -> Response {
    match body.has("content") {
        true => embedding(app, body).await.into_response(),
        false => openai::embeddings(app, body).await.into_response(),
    }
}

pub async fn embedding(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    unsupported::refuse_field(&body, "embd_normalize", &["2", "-1"])?;
    let model = app.select_model(&mut body, Task::Embed).await?;
    let field = if body.has("input") { "input" } else { "content" };
    let embed = encoding::of_texts(fields::prompts(&mut body, field)?, field);
    let raw = encoding::encode(&app, &model, embed, None).await?;
    let vectors = if body.peek("embd_normalize") == -1 { raw } else { raw.of_length_one() }.vectors;
    let result = |(index, vector)| json!({"index": index, "embedding": [vector]});
    Ok(Json(vectors.into_iter().enumerate().map(result).collect()))
}

pub async fn apply_template(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    let chat = openai::read_chat(&mut body)?;
    let lease = app.pool.lease(&model).await?;
    let cells =
        lease.worker.tokenize_in(super::caller::partition(), PromptInput::Chat(chat)).await?;
    // `/completion` adds the token that begins every text, so it must not be here too.
    let start = lease.worker.tokenize(String::new(), true).await?;
    let tokens = PromptCell::text_of(&cells);
    let skipped = usize::from(!start.is_empty() && start.first() == tokens.first());
    Ok(Json(json!({"prompt": lease.worker.detokenize(tokens[skipped..].to_vec()).await?})))
}

pub async fn properties(app: Shared, which: Query<Which>) -> Result<Json<Value>, Error> {
    let model = app.pool.find(which.model.as_deref())?;
    let info = app.info(&model).await?;
    let [start, end, _] = &info.boundary_tokens;
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": info.context_tokens, "params": info.sampling},
        "total_slots": info.parallel,
        "model_alias": model.name,
        "model_path": model.settings.weights[0].file_name().unwrap_or_default().to_string_lossy(),
        "modalities": {"vision": model.sees(), "audio": false},
        "chat_template": info.chat_template,
        "bos_token": start,
        "eos_token": end,
        "build_info": concat!("longwick ", env!("CARGO_PKG_VERSION")),
    })))
}
