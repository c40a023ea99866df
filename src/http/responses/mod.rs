//! OpenAI's Responses dialect, without stored state: each request brings its whole conversation.

mod reply;
mod request;

use axum::response::Response;
use serde_json::json;

use self::reply::Reply;
use super::body::Body;
use super::dialect::{self, new_id};
use super::generation::Generation;
use super::{Peer, Shared, fields, unix_time};
use crate::protocol::{Error, Prompt};

pub async fn create(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    if let Some(field) =
        ["previous_response_id", "conversation"].into_iter().find(|field| body.has(field))
    {
        return Err(Error::invalid(
            field,
            "responses are not stored; send the whole conversation as input",
        ));
    }
    let model = app.model(&mut body)?;
    let (tools, choice) = (body.value("tools"), body.value("tool_choice"));
    let (chat, kinds) = request::read_chat(&mut body, &tools, &choice)?;
    let response = json!({
        "id": new_id("resp_"), "object": "response", "created_at": unix_time(), "model": model.name,
        "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
        "store": false, "parallel_tool_calls": chat.parallel_calls,
        "tool_choice": if choice.is_null() { json!("auto") } else { choice },
        "tools": if tools.is_null() { json!([]) } else { tools },
    });
    let mut request = fields::request(
        &mut body,
        vec![Prompt::Chat(chat)],
        *peer,
        &["max_output_tokens"],
        "stop",
    )?;
    request.constraint =
        request.constraint.or(fields::output_format(&body.value("text")["format"], "text.format")?);
    let streams = body.flag("stream", false)?;
    let generation = Generation::start(&app, &model, request).await?;
    dialect::respond(&app, generation, Reply::new(response, kinds), streams).await
}
