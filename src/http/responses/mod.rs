//! OpenAI's Responses dialect.

mod reply;
mod request;
mod stored;
mod wire;

use axum::response::Response;
use serde_json::{Value, json};

use self::reply::Reply;
use self::stored::Stored;
use super::app::{Peer, Shared};
use super::body::Body;
use super::dialect::{self, new_id};
use super::fields::{MAX_ALTERNATIVES, Own};
use super::generation::Generation;
use super::{constraint, fields, unsupported};
use crate::protocol::{Error, PromptInput, unix_time};

pub async fn create(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    unsupported::refuse_field(&body, "prompt", &[])?;
    let (model, stored) = (app.model(&mut body)?, Stored::new(app.options.store.clone()));
    let is_stored = body.flag("store", true)? && app.options.store.is_some();
    let mut response = begin(&body, &model.name, is_stored);
    let items =
        stored.conversation(body.take("previous_response_id")?, body.value("input")).await?;
    let format = body.value("text");
    let (chat, kinds) = request::read_chat(&mut body, &items, &format["verbosity"])?;
    response.parallel_tool_calls = chat.parallel_calls;

    let constraint = constraint::output_format(&format["format"], "text.format")?;
    let own = Own { limits: &["max_output_tokens"], stop: "stop", constraint };
    let mut request = fields::request(&mut body, vec![PromptInput::Chat(chat)], *peer, own)?;
    let included: Vec<String> = body.take("include")?.unwrap_or_default();
    let alternatives = body.count("top_logprobs", MAX_ALTERNATIVES)?.unwrap_or(0);
    let has_logprobs = included.iter().any(|part| part == "message.output_text.logprobs");
    request.logprobs = (has_logprobs || alternatives > 0).then_some(alternatives);
    let streams = body.flag("stream", false)?;
    let generation = Generation::start(&app, &model, request).await?;
    let keeping = is_stored.then(|| (stored, items.into_iter().map(|(item, _)| item).collect()));
    dialect::respond(&app, generation, Reply::new(response, kinds, keeping), streams).await
}

/// A response repeats much of its request.
fn begin(body: &Body, model: &str, is_stored: bool) -> wire::Response {
    let given = |field| body.peek(field).clone();
    let given_or =
        |field, usual: Value| Some(given(field)).filter(|value| !value.is_null()).unwrap_or(usual);
    wire::Response {
        id: new_id("resp_"),
        created_at: unix_time(),
        model: model.into(),
        status: "in_progress",
        store: is_stored,
        instructions: given("instructions"),
        max_output_tokens: given("max_output_tokens"),
        metadata: given("metadata"),
        previous_response_id: given("previous_response_id"),
        temperature: given("temperature"),
        top_p: given("top_p"),
        tool_choice: given_or("tool_choice", json!("auto")),
        tools: given_or("tools", json!([])),
        ..wire::Response::default()
    }
}
