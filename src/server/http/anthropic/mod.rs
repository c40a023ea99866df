//! Anthropic's dialect: `/v1/messages` and its `count_tokens`.

pub mod error;
mod reply;
mod request;
mod wire;

use axum::Json;
use axum::response::Response;
use serde_json::{Value, json};

use self::reply::ReplyWriter;
use super::app::{Peer, Shared, Task};
use super::body::Body;
use super::fields::Own;
use super::generation::Generation;
use super::{caller, constraint, dialect, fields};
use crate::shared::protocol::{Error, PromptInput};

pub async fn messages(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    let output = body.take_value("output_config");
    let chat = request::read_chat(&mut body, &output)?;
    let constraint = constraint::output_format(&output["format"], "output_config.format")?
        .or(constraint::output_format(&body.take_value("output_format"), "output_format")?);
    let own = Own { limits: &["max_tokens"], stop: "stop_sequences", constraint };
    let request = fields::request(&mut body, vec![PromptInput::Chat(chat)], *peer, own)?;
    let streams = body.flag("stream", false)?;
    let generation = Generation::start(&app, &model, request).await?;
    let reply = ReplyWriter::new(&model.name, generation.prompts[0].len());
    dialect::respond(&app, generation, reply, streams).await
}

pub async fn count_tokens(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    let output = body.take_value("output_config");
    let prompt = PromptInput::Chat(request::read_chat(&mut body, &output)?);
    let tokens =
        app.pool.lease(&model).await?.worker.tokenize_in(caller::partition(), prompt).await?;
    Ok(Json(json!({"input_tokens": tokens.len()})))
}
