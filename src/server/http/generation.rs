//! A request from the door to its last event, whatever dialect it is answered in.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::app::App;
use super::{caller, error, refusals, request_id};
use crate::server::pool::{Chosen, Lease, ReplyStream, Served, Worker};
use crate::shared::protocol::{
    Accepted, Embed, Embedding, Error, ErrorKind, Event, Partition, PromptCell, PromptInput,
    Request, StreamEvent, Transcribe, Transcribed, Usage, millis,
};

/// Dropping it, as axum does when the client leaves, stops the work.
pub struct Generation {
    pub prompts: Vec<Vec<PromptCell>>,
    events: ReplyStream<Event>,
    place: Place,
    lease: Lease,
}

/// Dropping it stops the work too.
pub struct Transcription {
    events: ReplyStream<Transcribed>,
    place: Place,
    _lease: Lease,
}

/// A place in a model's queue, and the request's entry in the metrics and the activity.
struct Place {
    app: Arc<App>,
    model: Arc<Served>,
    partition: Partition,
    arrived: Instant,
    /// When its model was ready for it.
    leased: Option<Instant>,
    /// `None` if it was abandoned.
    outcome: Option<Result<(), Error>>,
}

impl Place {
    async fn take(app: &Arc<App>, model: &Arc<Served>) -> Result<(Self, Lease), Error> {
        refusals::note_that_a_model_is_reached();
        let ahead = model.in_flight.fetch_add(1, Ordering::Relaxed);
        let arrived = Instant::now();
        let mut place = Self {
            app: Arc::clone(app),
            model: Arc::clone(model),
            partition: caller::partition(),
            arrived,
            leased: None,
            outcome: None,
        };
        let leased = async {
            if ahead >= model.info().map_or(1, |info| info.parallel) + app.options.max_queue {
                let message = format!(
                    "the queue is full, with {ahead} requests; try again shortly, or raise --max-queue"
                );
                return Err(Error::new(ErrorKind::QueueFull, message));
            }
            app.pool.lease(model).await
        };
        let lease = place.note(leased.await)?;
        place.leased = Some(Instant::now());
        Ok((place, lease))
    }

    fn load_ms(&self) -> f64 {
        millis(self.leased.unwrap_or_else(Instant::now) - self.arrived)
    }

    async fn follow<T: StreamEvent>(&mut self, events: &mut ReplyStream<T>) -> Result<T, Error> {
        let event = events.next().await;
        let event = self.note(event)?;
        if let Some(usage) = event.final_usage() {
            self.app.metrics.count_reply(&self.model.name, usage);
            self.app.activity.note_reply(self.partition, &self.model.name, self.load_ms(), usage);
        }
        if events.is_complete() {
            self.outcome = Some(Ok(()));
        }
        Ok(event)
    }

    fn note<T>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        result.inspect_err(|error| self.outcome = Some(Err(error.clone())))
    }
}

impl Generation {
    /// Returns once the worker has found the request valid, so an error here precedes any stream.
    pub async fn start(app: &Arc<App>, model: &Chosen, request: Request) -> Result<Self, Error> {
        let request = Request { adapter: model.adapter, ..request };
        let (mut place, lease) = Place::take(app, model).await?;
        let (Accepted { prompts }, events) =
            place.note(lease.worker.generate(request_id::current(), request).await)?;
        Ok(Self { prompts, events, place, lease })
    }

    pub fn worker(&self) -> &Arc<Worker> {
        &self.lease.worker
    }

    pub fn is_complete(&self) -> bool {
        self.events.is_complete()
    }

    /// `None` after the last choice has finished. It may be abandoned and called again.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        if self.events.is_complete() {
            return Ok(None);
        }
        self.place.follow(&mut self.events).await.map(Some)
    }
}

impl Transcription {
    /// Returns once the worker has opened the file.
    pub async fn start(app: &Arc<App>, model: &Chosen, request: Transcribe) -> Result<Self, Error> {
        let (mut place, lease) = Place::take(app, model).await?;
        let events = place.note(lease.worker.transcribe(request_id::current(), request).await)?;
        Ok(Self { events, place, _lease: lease })
    }

    /// Nothing follows the one that says that it has finished.
    pub async fn next(&mut self) -> Result<Transcribed, Error> {
        self.place.follow(&mut self.events).await
    }
}

/// A vector of length one for each text, cut to `dimensions` if given, and the count of tokens.
pub async fn embed(
    app: &Arc<App>,
    model: &Chosen,
    texts: Vec<PromptInput>,
    dimensions: Option<usize>,
    truncates: bool,
) -> Result<(Vec<Vec<f32>>, usize), Error> {
    let (mut place, embeddings) = encode(
        app,
        model,
        Embed { texts, query: None, truncates, partition: caller::partition() },
        "input",
    )
    .await?;
    let mut vectors = Vec::new();
    let mut total = 0;
    for Embedding { mut vector, tokens } in embeddings {
        if dimensions > Some(vector.len()) {
            return place.note(Err(Error::invalid(
                "dimensions",
                format!("this model has only {}", vector.len()),
            )));
        }
        vector.truncate(dimensions.unwrap_or(usize::MAX));
        let length =
            vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        vectors.push(vector.into_iter().map(|value| value / length).collect());
        total += tokens;
    }
    Ok((vectors, total))
}

/// A score for each document, and the count of tokens.
pub async fn rank(
    app: &Arc<App>,
    model: &Chosen,
    query: String,
    documents: Vec<String>,
    truncates: bool,
) -> Result<(Vec<f32>, usize), Error> {
    let texts =
        documents.into_iter().map(|text| PromptInput::Text { text, add_special: true }).collect();
    let (_, scored) = encode(
        app,
        model,
        Embed { texts, query: Some(query), truncates, partition: caller::partition() },
        "documents",
    )
    .await?;
    Ok((
        scored.iter().map(|one| one.vector[0]).collect(),
        scored.iter().map(|one| one.tokens).sum(),
    ))
}

async fn encode(
    app: &Arc<App>,
    model: &Chosen,
    embed: Embed,
    field: &str,
) -> Result<(Place, Vec<Embedding>), Error> {
    const MAX_TEXTS: usize = 2048;
    if !(1..=MAX_TEXTS).contains(&embed.texts.len()) {
        return Err(Error::invalid(field, format!("must hold 1 to {MAX_TEXTS} texts")));
    }
    if model.adapter.is_some() {
        return Err(Error::invalid("model", "an adapter is applied only when text is generated"));
    }
    let (mut place, lease) = Place::take(app, model).await?;
    let embeddings = place.note(lease.worker.embed(embed).await)?;
    place.outcome = Some(Ok(()));
    let prompt_tokens = embeddings.iter().map(|embedding| embedding.tokens).sum();
    app.activity.note_reply(
        place.partition,
        &model.settings.name,
        place.load_ms(),
        &Usage { prompt_tokens, ..Usage::default() },
    );
    Ok((place, embeddings))
}

impl Drop for Place {
    fn drop(&mut self) {
        self.model.in_flight.fetch_sub(1, Ordering::Relaxed);
        let app = &self.app;
        let name = self.model.name.as_str();
        let error = match &self.outcome {
            Some(Ok(())) => return app.metrics.count_request(name, "completed"),
            Some(Err(error)) => Some(error),
            None => None,
        };
        app.metrics.count_request(name, error.map_or("cancelled", error::code));
        app.activity.note_failure(self.partition, Some(name), self.load_ms(), error);
    }
}
