//! A worker that runs on its one client's thread, and takes the same requests as any other.
//!
//! A process that has planned a model holds a part of each card, and the one connection that a node
//! allows. So the sweep, which has to plan, runs the model in that same process.

use std::collections::VecDeque;

use anyhow::{Context as _, Result};

use super::decoder::LlamaEngine;
use super::engine::Pace;
use super::intake::Intake;
use super::kv::Patience;
use super::load::load;
use super::machine::Machine;
use crate::shared::protocol::{
    Error, Event, Ledger, PromptCell, PromptInput, Request, RequestId, Settings, Token,
};

pub struct EmbeddedWorker {
    engine: LlamaEngine,
    intake: Intake,
    events: VecDeque<(RequestId, Result<Event, Error>)>,
}

impl EmbeddedWorker {
    pub fn load(settings: &Settings) -> Result<Self> {
        let loaded = load(settings, &Machine::alone(settings), || true)?;
        let decoder = loaded.decoder.context("this model makes embeddings, and decodes nothing")?;
        Ok(Self { engine: decoder.engine, intake: loaded.intake, events: VecDeque::new() })
    }

    pub fn tokenize(&self, text: String) -> Result<Vec<Token>> {
        let input = PromptInput::Text { text, add_special: true };
        let cells = self.intake.tokenize(input, Default::default(), &Default::default())?;
        Ok(PromptCell::text_of(&cells))
    }

    pub fn submit(&mut self, request: Request) -> Result<()> {
        let (_, sequences) = self.intake.sequences(rand::random(), request, Default::default())?;
        sequences.into_iter().for_each(|sequence| self.engine.submit(sequence));
        Ok(())
    }

    /// Computes until there is one, so a request must be under way.
    pub fn next_event(&mut self) -> Result<Event> {
        loop {
            if let Some((_, event)) = self.events.pop_front() {
                return Ok(event?);
            }
            if self.engine.step()? == Pace::Retry {
                std::thread::sleep(Patience::PAUSE);
            }
            self.events.extend(self.engine.take_events());
        }
    }

    pub fn ledger(&self) -> Ledger {
        self.engine.ledger()
    }
}
