//! Embedding requests. One text is computed at each step, between the steps of any replies.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;

use crate::device;
use crate::kv::Patience;
use crate::llama::{Embedder, Model};
use crate::protocol::{Compute, DeviceUsage, Error, ErrorKind, Event, RequestId, Token};

pub struct Embeddings {
    model: Arc<Model>,
    compute: Compute,
    /// Made for the longest text so far, and given up when the worker is idle.
    embedder: Option<Embedder>,
    /// The texts of each request that are still to do. Requests take turns.
    queue: VecDeque<(RequestId, VecDeque<Vec<Token>>)>,
    patience: Patience,
}

impl Embeddings {
    pub fn new(model: Arc<Model>, compute: Compute) -> Self {
        Self {
            model,
            compute,
            embedder: None,
            queue: VecDeque::new(),
            patience: Patience::default(),
        }
    }

    /// Has the device load its kernels.
    pub fn warm_up(&mut self) -> Result<()> {
        self.embed(&vec![0; self.model.trained_context().clamp(1, 32)])?;
        self.shrink();
        Ok(())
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
        let embedded = self.embed(&tokens);
        if embedded.as_ref().is_err_and(|error| self.patience.waits_after(error)) {
            texts.push_front(tokens);
            self.queue.push_front((id, texts));
            return None;
        }
        self.patience = Patience::default();
        let event = match embedded {
            Ok(vector) => {
                self.queue.extend((!texts.is_empty()).then_some((id, texts)));
                Event::Embedding { vector, tokens: tokens.len() }
            }
            Err(error) => {
                Event::Failed(Error::new(ErrorKind::Internal, format!("cannot embed: {error}")))
            }
        };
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
        let mut embedder = fitting.map_or_else(
            || Embedder::new(&self.model, &self.compute, tokens.len(), device::ram().free_bytes),
            Ok,
        )?;
        // After a failure its buffers may be gone, so it is kept only if this works.
        let vector = embedder.embed(tokens)?;
        self.embedder = Some(embedder);
        Ok(vector)
    }
}
