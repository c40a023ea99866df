//! T5's reply to one prompt.

use std::sync::Arc;
use std::time::Instant;

use crate::shared::protocol::{
    Cancellation, Error, Event, FinishReason, Partition, PromptCell, RequestId, Token, Usage,
};
use crate::worker::engine::{Generator, Job, Sequence};
use crate::worker::generator::TextGenerator;
use crate::worker::networks::Source;
use crate::worker::speculate::DraftRequest;

pub struct Answer {
    sequence: Sequence<TextGenerator>,
    source: Arc<Source>,
    /// The token that starts the decoder, and then the reply.
    tokens: Vec<Token>,
    kv_bytes_per_token: u64,
    events: Vec<Event>,
    is_finished: bool,
}

impl Answer {
    pub fn new(sequence: Sequence<TextGenerator>, start: Token, kv_bytes_per_token: u64) -> Self {
        let source = Arc::new(Source::Text(PromptCell::text_of(&sequence.history.cells)));
        Self {
            sequence,
            source,
            tokens: vec![start],
            kv_bytes_per_token,
            events: Vec::new(),
            is_finished: false,
        }
    }

    fn finish(&mut self, reason: FinishReason) {
        let kv_bytes = self.kv_bytes_per_token * self.sequence.history.len() as u64;
        let usage = Box::new(self.sequence.final_usage(kv_bytes));
        self.events.push(Event::Finished { choice: self.sequence.choice, reason, usage });
        self.is_finished = true;
    }
}

impl Job for Answer {
    type Event = Event;

    fn id(&self) -> RequestId {
        self.sequence.origin.id
    }

    fn client(&self) -> &str {
        self.sequence.client()
    }

    fn partition(&self) -> Partition {
        self.sequence.history.label.partition
    }

    fn cancellation(&self) -> &Cancellation {
        &self.sequence.origin.cancellation
    }

    fn received(&self) -> Instant {
        self.sequence.origin.received
    }

    fn usage(&mut self) -> &mut Usage {
        &mut self.sequence.usage
    }

    fn source(&mut self) -> Result<Option<Arc<Source>>, Error> {
        Ok(Some(Arc::clone(&self.source)))
    }

    fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// Lookup sees the prompt before the reply, and so can copy from it.
    fn draft_request(&self, slot: usize) -> Option<DraftRequest<'_>> {
        let sequence = &self.sequence;
        let reply = self.tokens.len() - 1;
        let remaining = sequence.limit - sequence.history.len();
        (reply > 0).then(|| DraftRequest {
            slot,
            cells: &sequence.history.cells,
            reply,
            opening: &self.tokens[..1],
            max_length: remaining - 1,
            remaining,
            expected: Vec::new(),
            guesser: sequence.generator.guesser(),
            partition: self.partition(),
            may_use_recent: false,
        })
    }

    fn take_logits(&mut self, logits: &[&[f32]], draft: &[Token]) -> Result<usize, Error> {
        let rows: Vec<_> = logits.iter().map(|&row| row.into()).collect();
        let computed = self.sequence.history.len() + draft.len();
        let mut emit = |event| self.events.push(event);
        let (accepted, ending) =
            self.sequence.take_logits(&rows, computed, PromptCell::of_text(draft), &mut emit);
        self.sequence.queue_deltas(emit);
        self.tokens.extend(PromptCell::text_of(&self.sequence.reply()[self.tokens.len() - 1..]));
        ending?.into_iter().for_each(|reason| self.finish(reason));
        Ok(accepted)
    }

    fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }
}
