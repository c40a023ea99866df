//! Embedding requests. One text is computed at each step, between the steps of any replies.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;

use crate::device;
use crate::llama::{Embedder, Model};
use crate::protocol::{Compute, DeviceUsage, Error, ErrorKind, Event, RequestId, Token};

pub struct Embeddings {
    model: Arc<Model>,
    compute: Compute,
    /// Made for the longest text so far, and given up when the worker is idle.
    embedder: Option<Embedder>,
    /// The texts of each request that are still to do. Requests take turns.
    queue: VecDeque<(RequestId, VecDeque<Vec<Token>>)>,
}

impl Embeddings {
    pub fn new(model: Arc<Model>, compute: Compute) -> Self {
        Self { model, compute, embedder: None, queue: VecDeque::new() }
    }

    pub fn submit(&mut self, id: RequestId, texts: Vec<Vec<Token>>) {
        self.queue.push_back((id, texts.into()));
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.queue.retain(|(queued, _)| *queued != id);
    }

    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.queue.iter().map(|(id, _)| *id)
    }

    pub fn step(&mut self) -> Option<(RequestId, Event)> {
        let (id, mut texts) = self.queue.pop_front()?;
        let tokens = texts.pop_front()?;
        let event = match self.embed(&tokens) {
            Ok(vector) => Event::Embedding { vector, tokens: tokens.len() },
            Err(error) => {
                return Some((
                    id,
                    Event::Failed(Error::new(
                        ErrorKind::Internal,
                        format!("cannot embed: {error}"),
                    )),
                ));
            }
        };
        self.queue.extend((!texts.is_empty()).then_some((id, texts)));
        Some((id, event))
    }

    pub fn shrink(&mut self) {
        self.embedder = None;
    }

    pub fn usage(&self) -> Vec<DeviceUsage> {
        self.embedder.as_ref().map_or_else(Vec::new, Embedder::usage)
    }

    fn embed(&mut self, tokens: &[Token]) -> Result<Vec<f32>> {
        let fitting = self.embedder.take().filter(|embedder| embedder.capacity >= tokens.len());
        let embedder = fitting.map_or_else(
            || Embedder::new(&self.model, &self.compute, tokens.len(), device::ram().free_bytes),
            Ok,
        )?;
        self.embedder.insert(embedder).embed(tokens)
    }
}
