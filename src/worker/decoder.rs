//! The backend that generates text: the engine, on llama.cpp.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Result;
use tracing::info;

use super::backend::Backend;
use super::generator::TextGenerator;
use super::outbox::Outbox;
use crate::shared::llama::Context;
use crate::shared::protocol::{Error, RequestId, StreamEvent, Usage, per_second};
use crate::worker::engine::{Engine, Pace, Sequence};

/// Another model that has been given the experts' memory has taken it well within this.
const TIME_TO_TAKE_MEMORY: Duration = Duration::from_secs(15);

pub type LlamaEngine = Engine<Context, TextGenerator>;

/// Those of one request come together.
pub type Choices = Vec<Sequence<TextGenerator>>;

pub struct Decoder {
    pub engine: LlamaEngine,
    pub inbox: Receiver<Choices>,
    pub logs_requests: bool,
}

impl Decoder {
    fn send_events(&mut self, outbox: &Outbox) {
        let events = self.engine.take_events();
        if self.logs_requests {
            log_requests(&events);
        }
        outbox.reply_all(events);
    }
}

impl Backend for Decoder {
    fn step(&mut self, outbox: &Outbox) -> Result<Pace> {
        self.inbox.try_iter().flatten().for_each(|sequence| self.engine.submit(sequence));
        let launched = self.engine.launch();
        self.send_events(outbox);
        let pace = launched?;
        let finished = self.engine.finish();
        self.send_events(outbox);
        finished.map(|()| pace)
    }

    fn shrink(&mut self) -> bool {
        let had_experts = self.engine.is_idle() && self.engine.release_experts(Duration::ZERO);
        self.engine.shrink() || had_experts
    }

    fn give_way(&mut self) -> bool {
        self.engine.release_experts(TIME_TO_TAKE_MEMORY) || self.engine.shrink()
    }

    fn rest(&mut self) {
        if self.engine.is_idle() {
            self.engine.release_experts(Duration::ZERO);
        }
        self.engine.save_everything();
    }

    fn fail_all(&mut self, outbox: &Outbox) {
        // The server fails whatever comes too late for this.
        self.inbox = std::sync::mpsc::channel().1;
        self.engine.fail_all(&Error::shutting_down());
        outbox.reply_all(self.engine.take_events());
    }
}

/// A line for each that has finished.
pub(super) fn log_requests(events: &[(RequestId, Result<impl StreamEvent, Error>)]) {
    for (id, event) in events {
        event
            .as_ref()
            .ok()
            .and_then(StreamEvent::final_usage)
            .inspect(|usage| log_request(*id, usage));
    }
}

fn log_request(id: RequestId, usage: &Usage) {
    let stats = &usage.stats;
    let drafts = match usage.draft_tokens {
        0 => String::new(),
        drafted => format!(", {} of them from {drafted} drafted", usage.draft_tokens_accepted),
    };
    info!(
        "request {id:016x}: {} prompt tokens, {}; computed {} at {:.0}/s; generated {} at {:.1}/s{drafts}",
        usage.prompt_tokens,
        usage.describe_reuse(),
        stats.prefill_tokens,
        per_second(stats.prefill_tokens, stats.prefill_ms),
        usage.completion_tokens,
        per_second(usage.completion_tokens.saturating_sub(1), stats.decode_ms),
    );
}
