//! The backend of an encoder-decoder, whose jobs are texts for T5 or recordings for Whisper.

mod answer;
mod load;

use std::sync::mpsc::{self, Receiver};

use anyhow::{Context as _, Result};
use serde::Serialize;

pub(super) use self::load::load;
use super::backend::Backend;
use super::decoder::log_requests;
use super::machine::Machine;
use super::outbox::Outbox;
use crate::shared::llama::OutOfMemory;
use crate::shared::protocol::{Error, ErrorKind, StreamEvent};
use crate::worker::engine::{Job, Pace, Seq2Seq};
use crate::worker::kv::{Devices, Patience};

struct EncoderDecoder<J: Job, Arrival> {
    engine: Seq2Seq<J>,
    inbox: Receiver<Arrival>,
    jobs_of: Box<dyn Fn(Arrival) -> Vec<J>>,
    machine: Machine,
    patience: Patience,
    logs_requests: bool,
}

impl<J: Job, Arrival> EncoderDecoder<J, Arrival> {
    fn publish(&self) {
        self.machine.ledgers.publish(self.engine.ledger());
    }
}

impl<J: Job<Event: Serialize + StreamEvent>, Arrival> Backend for EncoderDecoder<J, Arrival> {
    fn step(&mut self, outbox: &Outbox) -> Result<Pace> {
        self.inbox.try_iter().flat_map(&self.jobs_of).for_each(|job| self.engine.submit(job));
        let pace = match self.engine.step() {
            Err(error) if self.machine.is_waiting_for_room() && error.is::<OutOfMemory>() => {
                Pace::Retry
            }
            Err(error) if self.patience.count_refusal(&error) => {
                self.machine.ask_for_room();
                Pace::Retry
            }
            Err(error) if error.is::<OutOfMemory>() => {
                let message = format!("no memory for this request just now: {error}");
                self.engine.fail_all(&Error::new(ErrorKind::Unavailable, message));
                Pace::Busy
            }
            pace => pace.context("the model could not compute a step")?,
        };
        if pace != Pace::Retry {
            self.patience = Patience::default();
        }
        self.publish();
        let events = self.engine.take_events();
        if self.logs_requests {
            log_requests(&events);
        }
        outbox.reply_all(events);
        Ok(pace)
    }

    fn shrink(&mut self) -> bool {
        let has_shrunk = self.engine.shrink();
        self.publish();
        has_shrunk
    }

    /// Its slots hold nothing that the next request needs.
    fn rest(&mut self) {
        self.shrink();
    }

    fn fail_all(&mut self, outbox: &Outbox) {
        self.inbox = mpsc::channel().1;
        self.engine.fail_all(&Error::shutting_down());
        outbox.reply_all(self.engine.take_events());
    }
}
