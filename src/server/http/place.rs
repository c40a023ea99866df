//! A request's place in its model's queue, and its entry in the metrics and the activity.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::activity::Waits;
use super::app::App;
use super::{caller, error, refusals};
use crate::server::pool::{Hold, Lease, ReplyStream, Served};
use crate::shared::protocol::{Error, ErrorKind, Partition, StreamEvent, Usage, millis};

pub struct Place {
    app: Arc<App>,
    model: Arc<Served>,
    partition: Partition,
    arrived: Instant,
    /// What kept its model from it when it arrived, and when that was over.
    held_by: Option<Hold>,
    released: Option<Instant>,
    /// When its model was ready for it.
    leased: Option<Instant>,
    /// `None` if it was abandoned.
    outcome: Option<Result<(), Error>>,
}

impl Place {
    pub async fn take(app: &Arc<App>, model: &Arc<Served>) -> Result<(Self, Lease), Error> {
        refusals::note_that_a_model_is_reached();
        let ahead = model.in_flight.fetch_add(1, Ordering::Relaxed);
        let mut place = Self {
            app: Arc::clone(app),
            model: Arc::clone(model),
            partition: caller::partition(),
            arrived: Instant::now(),
            held_by: model.hold(),
            released: None,
            leased: None,
            outcome: None,
        };
        if ahead >= model.info().map_or(1, |info| info.parallel) + app.options.max_queue {
            let message = format!(
                "the queue is full, with {ahead} requests; try again shortly, or raise --max-queue"
            );
            return place.note(Err(Error::new(ErrorKind::QueueFull, message)));
        }
        if place.held_by.is_some() {
            model.wait_for_release().await;
        }
        place.released = Some(Instant::now());
        let lease = place.note(app.pool.lease(model).await)?;
        place.leased = Some(Instant::now());
        Ok((place, lease))
    }

    pub async fn follow<T: StreamEvent>(
        &mut self,
        events: &mut ReplyStream<T>,
    ) -> Result<T, Error> {
        let event = events.next().await;
        let event = self.note(event)?;
        if let Some(usage) = event.final_usage() {
            self.app.metrics.count_reply(&self.model.name, usage);
            self.app.activity.note_reply(self.partition, &self.model.name, self.waits(), usage);
        }
        if events.is_complete() {
            self.outcome = Some(Ok(()));
        }
        Ok(event)
    }

    /// For a request whose answer comes in one piece.
    pub fn complete(mut self, usage: &Usage) {
        self.outcome = Some(Ok(()));
        self.app.activity.note_reply(self.partition, &self.model.name, self.waits(), usage);
    }

    pub fn note<T>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        result.inspect_err(|error| self.outcome = Some(Err(error.clone())))
    }

    fn waits(&self) -> Waits {
        let [released, leased] =
            [self.released, self.leased].map(|at| at.unwrap_or_else(Instant::now));
        Waits {
            held_by: self.held_by,
            held_ms: millis(released - self.arrived),
            load_ms: millis(leased - released),
        }
    }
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
        app.activity.note_failure(self.partition, Some(name), self.waits(), error);
    }
}
