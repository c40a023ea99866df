//! `/tokenize` and `/detokenize`, in vLLM's form; llama-server's field names work too.

use axum::Json;
use serde_json::{Value, json};

use super::body::Body;
use super::{Shared, openai};
use crate::protocol::{Command, Error, Event, Prompt};

pub async fn tokenize(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let prompt = match (body.take("prompt")?, body.take("content")?) {
        (Some(text), _) => {
            Prompt::Text { text, add_special: body.flag("add_special_tokens", true)? }
        }
        (_, Some(text)) => Prompt::Text { text, add_special: body.flag("add_special", false)? },
        _ if body.has("messages") => Prompt::Chat(openai::read_chat(&mut body)?),
        _ => return Err(Error::invalid("prompt", "is required, unless `messages` is given")),
    };
    let Event::Tokens(tokens) = app.worker.ask(Command::Tokenize(prompt)).await? else {
        unreachable!("tokenising gives tokens")
    };
    let context = app.worker.ready().await?.context_tokens;
    Ok(Json(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens})))
}

pub async fn detokenize(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let command = Command::Detokenize(body.require("tokens")?);
    let Event::Text(text) = app.worker.ask(command).await? else {
        unreachable!("detokenising gives text")
    };
    Ok(Json(json!({"prompt": text, "content": text})))
}
