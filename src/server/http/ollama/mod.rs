//! Ollama's dialect, under `/api/`.

pub mod error;
pub mod models;
pub mod pull;
mod reply;
mod wire;

use std::time::{Duration, Instant};

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use self::reply::ReplyWriter;
use self::wire::{Embedding, Embeddings};
use super::app::{App, Peer, Shared, Task, keep_alive};
use super::body::Body;
use super::encoding::Vectors;
use super::fields::Own;
use super::generation::Generation;
use super::{constraint, dialect, encoding, fields, openai};
use crate::server::pool::Chosen;
use crate::shared::protocol::{Chat, Embed, Error, Infill, PromptCell, PromptInput};

pub async fn chat(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    let messages = body.take_value("messages");
    let reply = ReplyWriter::new(&model.name, true);
    if messages.is_null() || messages == json!([]) {
        return load_or_unload(&app, &model, body, &reply).await;
    }
    body.set("messages", messages);
    let prompt = PromptInput::Chat(openai::read_chat(&mut body)?.continuing_any_reply());
    answer(app, peer, &model, body, prompt, reply).await
}

pub async fn generate(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    let mut reply = ReplyWriter::new(&model.name, false);
    // Of Ollama's Go templates, only the one that adds nothing can be followed.
    if body
        .peek("template")
        .as_str()
        .is_some_and(|template| template.replace(' ', "") == "{{.Prompt}}")
    {
        body.take_value("template");
        body.set("raw", true.into());
    }
    let [prompt, suffix, system] = ["prompt", "suffix", "system"]
        .map(|field| body.take::<String>(field).map(Option::unwrap_or_default));
    let prompt = prompt?;
    let suffix = suffix?;
    let system = system?;
    let images = body.take::<Vec<String>>("images")?.unwrap_or_default();
    let is_chat = suffix.is_empty() && body.peek("raw") != true;
    if !(images.is_empty() || (body.may_have_images && is_chat)) {
        let problem =
            if is_chat { "this model reads only text" } else { "cannot go with `raw` or `suffix`" };
        return Err(Error::invalid("images", problem));
    }
    let prompt = match () {
        () if !suffix.is_empty() => {
            PromptInput::Infill(Infill { prefix: prompt, suffix, files: Vec::new() })
        }
        () if prompt.is_empty() && images.is_empty() => {
            return load_or_unload(&app, &model, body, &reply).await;
        }
        () if body.flag("raw", false)? => PromptInput::Text { text: prompt, add_special: true },
        () => {
            let system = (!system.is_empty()).then(|| json!({"role": "system", "content": system}));
            let question = json!({"role": "user", "content": prompt, "images": images});
            body.set("messages", system.into_iter().chain([question]).collect());
            reply.gives_context = true;
            let earlier = body.take("context")?.unwrap_or_default();
            PromptInput::Chat(Chat { earlier, ..openai::read_chat(&mut body)? })
        }
    };
    answer(app, peer, &model, body, prompt, reply).await
}

async fn answer(
    app: Shared,
    peer: Peer,
    model: &Chosen,
    mut body: Body,
    prompt: PromptInput,
    mut reply: ReplyWriter,
) -> Result<Response, Error> {
    body.flatten("options")?;
    let schema = match body.take_value("format") {
        format if format.is_null() || format == "" => None,
        format if format == "json" => Some(constraint::any_object()),
        schema => Some(schema),
    };
    let constraint = schema.map(|schema| constraint::schema(schema, "format")).transpose()?;
    let own = Own { limits: &["num_predict"], stop: "stop", constraint };
    let mut request = fields::request(&mut body, vec![prompt], *peer, own)?;
    request.logprobs = fields::logprobs(&mut body)?;
    let streams = body.flag("stream", true)?;
    let generation = Generation::start(&app, model, request).await?;
    // A `context` cannot carry an image.
    reply.tokens = PromptCell::text_of(&generation.prompts[0]);
    dialect::respond(&app, generation, reply, streams).await
}

/// What Ollama does for a request with nothing to answer.
async fn load_or_unload(
    app: &App,
    model: &Chosen,
    body: Body,
    reply: &ReplyWriter,
) -> Result<Response, Error> {
    let unloads = keep_alive(&body)? == Some(Duration::ZERO);
    match unloads {
        true => model.unload("as a client asked").await,
        false => _ = app.pool.lease(model).await?,
    }
    Ok(Json(reply.empty(if unloads { "unload" } else { "load" })).into_response())
}

/// As Ollama does, it cuts a long text unless told not to, and only loads the model if there is none.
pub async fn embed(app: Shared, mut body: Body) -> Result<Json<Embeddings>, Error> {
    let model = app.select_model(&mut body, Task::Embed).await?;
    let dimensions = body.bounded("dimensions", 1..=i64::MAX)?.map(|count| count as usize);
    let truncates = body.flag("truncate", true)?;
    let started = Instant::now();
    let is_empty = [json!(null), json!(""), json!([])].contains(body.peek("input"));
    let Vectors { vectors: embeddings, tokens } = if is_empty {
        app.pool.lease(&model).await?;
        Vectors { vectors: Vec::new(), tokens: 0 }
    } else {
        let embed = Embed {
            truncates,
            ..encoding::of_texts(fields::prompts(&mut body, "input")?, "input")
        };
        encoding::encode(&app, &model, embed, dimensions).await?.of_length_one()
    };
    Ok(Json(Embeddings {
        model: model.name.clone(),
        embeddings,
        total_duration: started.elapsed().as_nanos() as u64,
        load_duration: 0,
        prompt_eval_count: tokens,
    }))
}

/// The older route, for one text.
pub async fn embed_one(app: Shared, mut body: Body) -> Result<Json<Embedding>, Error> {
    let text: String = body.require("prompt")?;
    if text.is_empty() {
        return Ok(Json(Embedding { embedding: Vec::new() }));
    }
    body.set("input", text.into());
    Ok(Json(Embedding { embedding: embed(app, body).await?.0.embeddings.concat() }))
}
