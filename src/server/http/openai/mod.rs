//! OpenAI's dialect: chat and text completions, embeddings, and the list of models.

pub mod logprobs;
mod messages;
mod reply;
mod request;
pub mod usage;
mod wire;

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use base64::prelude::*;

pub use self::messages::read_chat;
use self::reply::{Flavour, ReplyWriter};
use self::wire::{Embedding, EmbeddingUsage, Embeddings, List, Model, Vector};
use super::app::{App, Peer, Shared, Task};
use super::body::Body;
use super::encoding::Vectors;
use super::generation::Generation;
use super::{dialect, encoding, fields, unsupported};
use crate::server::pool::Chosen;
use crate::shared::protocol::{Error, PromptCell};

pub async fn chat(app: Shared, peer: Peer, body: Body) -> Result<Response, Error> {
    complete(app, peer, body, Flavour::Chat).await
}

pub async fn completions(app: Shared, peer: Peer, body: Body) -> Result<Response, Error> {
    complete(app, peer, body, Flavour::Text).await
}

async fn complete(
    app: Shared,
    peer: Peer,
    mut body: Body,
    flavour: Flavour,
) -> Result<Response, Error> {
    let model = app.select_model(&mut body, Task::Generate).await?;
    let (request, shape) = request::read(body, flavour, *peer)?;
    let replies = request.replies;
    let streams = shape.streams;
    let mut generation = Generation::start(&app, &model, request).await?;
    let mut echoes = Vec::new();
    if shape.echoes {
        for prompt in &generation.prompts {
            echoes.push(generation.worker().detokenize(PromptCell::text_of(prompt)).await?);
        }
    }
    let reply = ReplyWriter::new(
        &model.name,
        shape,
        std::mem::take(&mut generation.prompts),
        replies,
        &echoes,
    );
    dialect::respond(&app, generation, reply, streams).await
}

pub async fn embeddings(app: Shared, mut body: Body) -> Result<Json<Embeddings>, Error> {
    unsupported::refuse(&body)?;
    let model = app.select_model(&mut body, Task::Embed).await?;
    let texts = fields::prompts(&mut body, "input")?;
    let is_base64 = match body.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(Error::invalid("encoding_format", "must be float or base64")),
    };
    let dimensions = body.bounded("dimensions", 1..=i64::MAX)?.map(|count| count as usize);
    let embed = encoding::of_texts(texts, "input");
    let Vectors { vectors, tokens } =
        encoding::encode(&app, &model, embed, dimensions).await?.of_length_one();
    let item = |(index, vector): (usize, Vec<f32>)| {
        let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
        let embedding = if is_base64 {
            Vector::Base64(BASE64_STANDARD.encode(bytes()))
        } else {
            Vector::Floats(vector)
        };
        Embedding { index, embedding }
    };
    Ok(Json(Embeddings {
        list: List { data: vectors.into_iter().enumerate().map(item).collect() },
        model: model.name.clone(),
        usage: EmbeddingUsage { prompt_tokens: tokens, total_tokens: tokens },
    }))
}

pub async fn models(app: Shared) -> Json<List<Model>> {
    Json(List { data: app.pool.choices().iter().map(|model| describe(&app, model)).collect() })
}

pub async fn model(app: Shared, name: Path<String>) -> Result<Json<Model>, Error> {
    Ok(Json(describe(&app, &app.pool.find(Some(&name))?)))
}

/// Unless it is set, a model's context is known only once it has been loaded.
fn describe(app: &App, model: &Chosen) -> Model {
    let info = model.info();
    let context = info.as_ref().map(|info| info.context_tokens).or(model.settings.ctx_size);
    Model {
        id: model.name.clone(),
        created: app.started_at,
        owned_by: "longwick",
        context_length: context,
        max_model_len: context,
        trained_context_length: info.map(|info| info.trained_context_tokens),
    }
}
