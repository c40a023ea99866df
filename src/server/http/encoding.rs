//! A request for vectors or scores, whatever dialect it is answered in.

use std::sync::Arc;

use super::app::App;
use super::caller;
use super::place::Place;
use crate::server::pool::Chosen;
use crate::shared::protocol::{Embed, Error, PromptInput, Usage};

const MAX_TEXTS: usize = 2048;

pub struct Vectors {
    /// One for each text. A score is a vector of one number.
    pub vectors: Vec<Vec<f32>>,
    pub tokens: usize,
}

/// It refuses a text that is too long.
pub fn of_texts(texts: Vec<PromptInput>, field: &str) -> Embed {
    Embed {
        texts,
        field: field.into(),
        query: None,
        truncates: false,
        max_document_tokens: None,
        partition: caller::partition(),
    }
}

/// The vectors are cut to `dimensions`, if that is given.
pub async fn encode(
    app: &Arc<App>,
    model: &Chosen,
    embed: Embed,
    dimensions: Option<usize>,
) -> Result<Vectors, Error> {
    if !(1..=MAX_TEXTS).contains(&embed.texts.len()) {
        return Err(Error::invalid(&embed.field, format!("must hold 1 to {MAX_TEXTS} texts")));
    }
    // More likely a stray number among several texts than one text, whose vector would stand for all.
    if embed.texts.iter().any(|text| matches!(text, PromptInput::Parts { .. })) {
        return Err(Error::invalid(&embed.field, "must not mix texts with numbers"));
    }
    if model.adapter.is_some() {
        return Err(Error::invalid("model", "an adapter is applied only when text is generated"));
    }
    let (mut place, lease) = Place::take(app, model).await?;
    let embeddings = place.note(lease.worker.embed(embed).await)?;
    let width = embeddings[0].vector.len();
    if dimensions > Some(width) {
        return place
            .note(Err(Error::invalid("dimensions", format!("this model has only {width}"))));
    }
    let tokens = embeddings.iter().map(|embedding| embedding.tokens).sum();
    place.complete(&Usage { prompt_tokens: tokens, ..Usage::default() });
    let mut vectors: Vec<_> = embeddings.into_iter().map(|embedding| embedding.vector).collect();
    vectors.iter_mut().for_each(|vector| vector.truncate(dimensions.unwrap_or(width)));
    Ok(Vectors { vectors, tokens })
}

impl Vectors {
    pub fn of_length_one(mut self) -> Self {
        for vector in &mut self.vectors {
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
            vector.iter_mut().for_each(|value| *value /= length.max(f32::MIN_POSITIVE));
        }
        self
    }
}
