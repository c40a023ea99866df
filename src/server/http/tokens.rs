//! `/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's form. llama-server's names work too.

use axum::Json;
use axum::extract::Query;
use serde::Deserialize;
use serde_json::{Value, json};

use super::app::{Shared, Task};
use super::body::Body;
use super::{caller, openai, unsupported};
use crate::shared::protocol::{Error, PromptCell, PromptInput};

#[derive(Deserialize)]
pub struct Which {
    pub model: Option<String>,
}

pub async fn tokenize(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    unsupported::refuse_field(&body, "parse_special", &["true"])?;
    let has_pieces = body.flag("with_pieces", false)?;
    let prompt = match (body.take("prompt")?, body.take("content")?) {
        (Some(text), _) => {
            PromptInput::Text { text, add_special: body.flag("add_special_tokens", true)? }
        }
        (_, Some(text)) => {
            PromptInput::Text { text, add_special: body.flag("add_special", false)? }
        }
        _ if body.has("messages") => PromptInput::Chat(openai::read_chat(&mut body)?),
        _ => return Err(Error::invalid("prompt", "is required, unless `messages` is given")),
    };
    let lease = app.pool.lease(&model).await?;
    let cells = lease.worker.tokenize_in(caller::partition(), prompt).await?;
    let mut tokens = json!(cells);
    if has_pieces {
        let ids = PromptCell::text_of(&cells);
        // A token may end in the middle of a character.
        let describe = |(id, bytes): (_, Vec<u8>)| {
            let piece =
                String::from_utf8(bytes).map_or_else(|error| json!(error.as_bytes()), Value::from);
            json!({"id": id, "piece": piece})
        };
        tokens = ids.iter().zip(lease.worker.spell(ids.clone()).await?).map(describe).collect();
    }
    let context = app.info(&model).await?.context_tokens;
    Ok(Json(json!({"count": cells.len(), "max_model_len": context, "tokens": tokens})))
}

pub async fn detokenize(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    let tokens = body.require("tokens")?;
    let text = app.pool.lease(&model).await?.worker.detokenize(tokens).await?;
    Ok(Json(json!({"prompt": text, "content": text})))
}

pub async fn info(app: Shared, which: Query<Which>) -> Result<Json<Value>, Error> {
    let model = app.pool.find(which.model.as_deref())?;
    let info = app.info(&model).await?;
    let [start, end, padding] = &info.boundary_tokens;
    Ok(Json(
        json!({"tokenizer_class": "GGUF", "bos_token": start, "eos_token": end, "pad_token": padding,
        "chat_template": info.chat_template, "model_max_length": info.context_tokens}),
    ))
}
