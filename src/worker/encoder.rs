//! The backend that embeds and ranks. A step computes several short texts, or one part of a long one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::Result;

use super::backend::Backend;
use super::ledgers::Ledgers;
use super::outbox::Outbox;
use crate::shared::device;
use crate::shared::llama::{Embedder, Model, Passage, Pooled};
use crate::shared::protocol::{
    Cancellation, Compute, DeviceUsage, Embedding, Error, ErrorKind, RequestId,
};
use crate::worker::engine::Pace;
use crate::worker::kv::Patience;

pub struct EmbeddingJob {
    pub id: RequestId,
    /// Those that are still to do.
    pub texts: VecDeque<Passage>,
    pub cancellation: Cancellation,
}

pub struct Encoder {
    model: Arc<Model>,
    compute: Compute,
    inbox: Receiver<EmbeddingJob>,
    /// Requests take turns, a batch at a time.
    queue: VecDeque<EmbeddingJob>,
    /// Of the first text of the first request.
    pooled: Pooled,
    /// Made for the longest text so far, and given up when the worker is idle.
    embedder: Option<Embedder>,
    patience: Patience,
    ledgers: Ledgers,
}

impl Encoder {
    pub fn new(
        model: Arc<Model>,
        compute: Compute,
        inbox: Receiver<EmbeddingJob>,
        ledgers: Ledgers,
    ) -> Self {
        let (queue, pooled, patience) = Default::default();
        Self { model, compute, inbox, queue, pooled, embedder: None, patience, ledgers }
    }

    /// Has the device load its kernels. Returns what the model and a small context take.
    pub fn warm_up(&mut self) -> Result<Vec<DeviceUsage>> {
        let tokens = vec![0; self.model.trained_context().clamp(1, 32)];
        self.advance(
            &[Passage { tokens, document_start: self.model.ranks().then_some(1) }].into(),
        )?;
        let usage = self.embedder.as_ref().map_or_else(Vec::new, Embedder::usage);
        self.pooled = Pooled::default();
        self.shrink();
        Ok(usage)
    }

    fn advance(&mut self, texts: &VecDeque<Passage>) -> Result<Vec<Pooled>> {
        let mut embedder = match self.embedder.take().filter(|embedder| embedder.takes(&texts[0])) {
            Some(fitting) => fitting,
            None => Embedder::new(&self.model, &self.compute, &texts[0], device::ram().free_bytes)?,
        };
        // After a failure its buffers may be gone, so it is kept only if this works.
        let finished = embedder
            .advance(texts.iter(), &mut self.pooled)
            .inspect_err(|_| self.pooled = Pooled::default())?;
        self.embedder = Some(embedder);
        Ok(finished)
    }

    fn publish(&self) {
        self.ledgers
            .publish_embedder(self.embedder.as_ref().map_or_else(Vec::new, Embedder::usage));
    }
}

impl Backend for Encoder {
    fn step(&mut self, outbox: &Outbox) -> Result<Pace> {
        self.queue.extend(self.inbox.try_iter());
        let Some(mut job) = self.queue.pop_front() else { return Ok(Pace::Idle) };
        if job.texts.is_empty() || job.cancellation.is_set() {
            self.pooled = Pooled::default();
            return Ok(Pace::Busy);
        }
        let advanced = self.advance(&job.texts);
        self.publish();
        match advanced {
            Ok(finished) if finished.is_empty() => self.queue.push_front(job),
            Ok(finished) => {
                job.texts.drain(..finished.len());
                for Pooled { sum: vector, tokens } in finished {
                    outbox.reply(job.id, Ok(Embedding { vector, tokens }));
                }
                self.queue.extend((!job.texts.is_empty()).then_some(job));
            }
            Err(error) if self.patience.count_refusal(&error) => {
                self.queue.push_front(job);
                return Ok(Pace::Retry);
            }
            Err(error) => outbox
                .fail(job.id, Error::new(ErrorKind::Internal, format!("cannot embed: {error}"))),
        }
        self.patience = Patience::default();
        Ok(Pace::Busy)
    }

    fn shrink(&mut self) -> bool {
        let has_shrunk = self.embedder.take_if(|_| self.pooled.tokens == 0).is_some();
        self.publish();
        has_shrunk
    }

    /// Its context holds nothing that the next text needs.
    fn rest(&mut self) {
        self.shrink();
    }

    fn fail_all(&mut self, outbox: &Outbox) {
        self.inbox = std::sync::mpsc::channel().1;
        self.queue.drain(..).for_each(|job| outbox.fail(job.id, Error::shutting_down()));
    }
}
