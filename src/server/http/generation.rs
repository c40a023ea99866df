//! A request from the door to its last event, whatever dialect it is answered in.

use std::sync::Arc;

use super::app::App;
use super::place::Place;
use super::request_id;
use crate::server::pool::{Chosen, Lease, ReplyStream, Worker};
use crate::shared::protocol::{
    Accepted, Error, Event, PromptCell, Request, Transcribe, Transcribed,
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
