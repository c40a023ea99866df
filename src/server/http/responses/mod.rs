//! OpenAI's Responses dialect.

mod reply;
mod request;
mod stored;
mod wire;

use std::sync::Arc;

use axum::Json;
use axum::extract::Query;
use axum::response::Response;
use futures_util::future::OptionFuture;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::reply::ReplyWriter;
use self::stored::Keeping;
pub use self::stored::{delete, get};
use super::app::{Peer, Shared, Task};
use super::body::Body;
use super::dialect::{self, new_id};
use super::fields::{MAX_ALTERNATIVES, Own};
use super::generation::Generation;
use super::{caller, constraint, fields, unsupported};
use crate::shared::cache::NewResponse;
use crate::shared::protocol::{Conversation, Error, Label, PromptInput, unix_time};

/// Codex can add nothing to a request's body, but it can to the address.
#[derive(Default, Deserialize)]
pub struct Extras {
    reasoning_context: Option<String>,
}

impl Extras {
    fn add_to(self, body: &mut Body) -> Result<(), Error> {
        let mut reasoning: Map<_, _> = body.take("reasoning")?.unwrap_or_default();
        reasoning.entry("context").or_insert(self.reasoning_context.into());
        body.set("reasoning", reasoning.into());
        Ok(())
    }
}

pub async fn create(
    app: Shared,
    peer: Peer,
    Query(extras): Query<Extras>,
    mut body: Body,
) -> Result<Response, Error> {
    extras.add_to(&mut body)?;
    unsupported::refuse_field(&body, "prompt", &[])?;
    let model = app.select_model(&mut body, Task::Generate).await?;
    // One who keeps a prompt out of the cache does not want its text on the disk either.
    let is_cached = body.peek("cache_prompt") != false;
    let is_stored = body.flag("store", is_cached)? && app.options.store.is_some();
    let removals = is_stored.then(|| app.with_store(|store| Ok(store.read_removals().count)));
    let removals_seen = OptionFuture::from(removals).await.transpose()?.flatten().unwrap_or(0);
    let mut response = begin(&body, &model.name, is_stored);
    let items =
        stored::conversation(&app, body.take("previous_response_id")?, body.take_value("input"))
            .await?;
    let format = body.take_value("text");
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
    let keeping = is_stored.then(|| Keeping {
        app: Arc::clone(&app),
        response: NewResponse {
            label: Label {
                partition: request.partition,
                conversation: Some(Arc::new(Conversation::of(
                    &request.prompts[0],
                    request.partition,
                    request.retention,
                ))),
                is_fleeting: false,
                removals_seen,
            },
            input: items.into_iter().map(|(item, _)| item).collect(),
            body: Value::Null,
        },
    });
    let generation = Generation::start(&app, &model, request).await?;
    dialect::respond(&app, generation, ReplyWriter::new(response, kinds, keeping), streams).await
}

pub async fn count_tokens(
    app: Shared,
    Query(extras): Query<Extras>,
    mut body: Body,
) -> Result<Json<Value>, Error> {
    extras.add_to(&mut body)?;
    let model = app.select_model(&mut body, Task::Generate).await?;
    let items =
        stored::conversation(&app, body.take("previous_response_id")?, body.take_value("input"))
            .await?;
    let format = body.take_value("text");
    let (chat, _) = request::read_chat(&mut body, &items, &format["verbosity"])?;
    let lease = app.pool.lease(&model).await?;
    let tokens = lease.worker.tokenize_in(caller::partition(), PromptInput::Chat(chat)).await?;
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": tokens.len()})))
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
