//! A generation from the door to its last event, whatever dialect it is answered in.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{App, error};
use crate::pool::Events;
use crate::protocol::{Command, Error, ErrorKind, Event, Request, Token};

/// Dropping it, as axum does when the client leaves, stops the work.
pub struct Generation {
    pub prompts: Vec<Vec<Token>>,
    events: Events,
    place: Place,
}

/// A place in the queue, and the request's entry in the metrics.
struct Place {
    app: Arc<App>,
    outcome: &'static str,
}

impl Generation {
    /// Returns once the worker has found the request valid, so an error here precedes any stream.
    pub async fn start(app: &Arc<App>, request: Request) -> Result<Self, Error> {
        let ahead = app.in_flight.fetch_add(1, Ordering::Relaxed);
        let mut place = Place { app: Arc::clone(app), outcome: "cancelled" };
        let accepted = async {
            let capacity = app.worker.ready().await?.parallel + app.options.max_queue;
            if ahead >= capacity {
                let message = format!(
                    "the queue is full, with {ahead} requests; try again shortly, or raise --max-queue"
                );
                return Err(Error::new(ErrorKind::QueueFull, message));
            }
            let mut events = app.worker.send(Command::Generate(Box::new(request))).await?;
            let Event::Accepted(prompts) = events.next().await? else {
                unreachable!("a generation is accepted first")
            };
            Ok((prompts, events))
        };
        let (prompts, events) =
            accepted.await.inspect_err(|error| place.outcome = error::code(error))?;
        Ok(Self { prompts, events, place })
    }

    pub fn is_complete(&self) -> bool {
        self.events.is_complete()
    }

    /// `None` after the last choice has finished. It may be abandoned and called again.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        if self.events.is_complete() {
            return Ok(None);
        }
        let event = self
            .events
            .next()
            .await
            .inspect_err(|error| self.place.outcome = error::code(error))?;
        if let Event::Finished { usage, .. } = &event {
            self.place.app.metrics.count_reply(usage);
        }
        if self.events.is_complete() {
            self.place.outcome = "completed";
        }
        Ok(Some(event))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.app.in_flight.fetch_sub(1, Ordering::Relaxed);
        self.app.metrics.count_request(self.outcome);
    }
}
