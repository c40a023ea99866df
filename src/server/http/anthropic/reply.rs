//! Writes a generation as a message: a list of blocks, each opened, filled and closed in turn.

use std::mem::take;

use base64::prelude::*;
use serde::Serialize;

use super::wire::{Block, Caller, Chunk, Delta, Message, Stop};
use crate::server::http::dialect::{Framing, Writer, as_written, new_id};
use crate::shared::protocol::{Error, Event, FinishReason, Piece, Usage};

pub struct ReplyWriter {
    /// Its last block is open.
    message: Message,
    /// Of the open block, if that is a call.
    arguments: String,
    chunks: Vec<Chunk>,
}

impl ReplyWriter {
    /// How much of the prompt is cached is known only later, so at first all of it counts as input.
    pub fn new(model: &str, prompt_tokens: usize) -> Self {
        let message = Message {
            id: new_id("msg_"),
            role: "assistant",
            model: model.into(),
            content: Vec::new(),
            stop: Stop::default(),
            diagnostics: (),
            usage: (&Usage { prompt_tokens, ..Usage::default() }).into(),
        };
        Self { message, arguments: String::new(), chunks: Vec::new() }
    }

    fn add(&mut self, piece: Piece) {
        let delta = match (piece, self.message.content.last_mut()) {
            (Piece::Text(more), Some(Block::Text { text, .. })) => {
                *text += &more;
                Delta::Text { text: more }
            }
            (Piece::Reasoning(more), Some(Block::Thinking { thinking, .. })) => {
                *thinking += &more;
                Delta::Thinking { thinking: more }
            }
            (Piece::Arguments(more), _) => {
                self.arguments += &more;
                Delta::Input { partial_json: more }
            }
            (first @ Piece::Text(_), _) => {
                self.begin(Block::Text { text: String::new(), citations: () });
                return self.add(first);
            }
            (first @ Piece::Reasoning(_), _) => {
                self.begin(Block::Thinking { thinking: String::new(), signature: String::new() });
                return self.add(first);
            }
            (Piece::Call { id, name }, _) => {
                return self.begin(Block::ToolUse {
                    id,
                    name,
                    input: as_written("{}"),
                    caller: Caller::Direct,
                });
            }
        };
        self.chunks.push(Chunk::ContentBlockDelta { index: self.message.content.len() - 1, delta });
    }

    fn begin(&mut self, block: Block) {
        self.close();
        let index = self.message.content.len();
        self.chunks.push(Chunk::ContentBlockStart { index, content_block: block.clone() });
        self.message.content.push(block);
    }

    fn close(&mut self) {
        let Some(index) = self.message.content.len().checked_sub(1) else { return };
        match &mut self.message.content[index] {
            Block::Text { .. } => {}
            // Nothing checks it, but clients drop reasoning that has none.
            Block::Thinking { thinking, signature } => {
                *signature = BASE64_STANDARD.encode(blake3::hash(thinking.as_bytes()).as_bytes());
                let delta = Delta::Signature { signature: signature.clone() };
                self.chunks.push(Chunk::ContentBlockDelta { index, delta });
            }
            // A call that was cut short keeps its empty input.
            Block::ToolUse { input, .. } => *input = as_written(&take(&mut self.arguments)),
        }
        self.chunks.push(Chunk::ContentBlockStop { index });
    }

    fn finish(&mut self, reason: FinishReason, usage: &Usage) {
        let (reason, stop_sequence) = match reason {
            FinishReason::End => ("end_turn", None),
            FinishReason::StopString(stop) => ("stop_sequence", Some(stop)),
            FinishReason::ToolCalls => ("tool_use", None),
            FinishReason::Length => ("max_tokens", None),
            FinishReason::ContextFull => ("model_context_window_exceeded", None),
        };
        self.close();
        self.message.stop = Stop { stop_reason: Some(reason), stop_sequence, ..Stop::default() };
        self.message.usage = usage.into();
        let delta = Chunk::MessageDelta { delta: self.message.stop.clone(), usage: usage.into() };
        self.chunks.extend([delta, Chunk::MessageStop]);
    }
}

impl Writer for ReplyWriter {
    const FRAMING: Framing = Framing::NamedEvents;
    type Chunk = Chunk;

    fn open(&mut self) -> Vec<Chunk> {
        vec![Chunk::MessageStart { message: self.message.clone() }]
    }

    fn event(&mut self, event: Event) -> Vec<Chunk> {
        match event {
            Event::Delta(delta) => delta.pieces.into_iter().for_each(|piece| self.add(piece)),
            Event::Finished { reason, usage, .. } => self.finish(reason, &usage),
            _ => {}
        }
        take(&mut self.chunks)
    }

    fn heartbeat(&mut self) -> Chunk {
        Chunk::Ping
    }

    fn fail(&mut self, error: &Error) -> impl Serialize {
        super::error::body(error)
    }

    fn whole(self) -> impl Serialize {
        self.message
    }
}
