//! Turns what the parser finds into the pieces that a client gets.

use std::sync::Arc;

use rand::distr::{Alphanumeric, SampleString};
use serde::de::IgnoredAny;

use super::guidance::Guidance;
use super::parser::{ParseEvent, Tools};
use super::stops::ReplyText;
use crate::shared::protocol::{Message, Piece, Role, ToolCall};

pub struct Output {
    tools: Arc<Tools>,
    /// Only the answer has stop strings.
    pub answer: ReplyText,
    reasoning: ReplyText,
    arguments: ReplyText,
    /// The reply as its client has it, but with the ids that the model wrote.
    pub message: Message,
    written_ids: usize,
}

impl Output {
    pub fn new(guidance: &Guidance, answer: ReplyText) -> Self {
        Self {
            tools: guidance.callable.as_ref().map(|it| Arc::clone(&it.tools)).unwrap_or_default(),
            answer,
            reasoning: ReplyText::default(),
            arguments: ReplyText::default(),
            message: Message::new(Role::Assistant, ""),
            written_ids: 0,
        }
    }

    pub fn add(&mut self, events: Vec<ParseEvent>, pieces: &mut Vec<Piece>) {
        for event in events {
            if self.answer.has_ended() {
                return;
            }
            let piece = match event {
                ParseEvent::Reasoning(bytes) => Piece::Reasoning(self.reasoning.push(&bytes)),
                ParseEvent::Answer(bytes) => Piece::Text(self.answer.push(&bytes)),
                ParseEvent::Arguments(bytes) => Piece::Arguments(self.arguments.push(&bytes)),
                ParseEvent::Call(tool) => {
                    self.finish(pieces);
                    // Nine letters and digits is what the strictest templates accept back.
                    let id = Alphanumeric.sample_string(&mut rand::rng(), 9);
                    Piece::Call { id, name: self.tools.names[tool].clone() }
                }
                ParseEvent::Id(id) => {
                    if let Some(call) = self.message.tool_calls.get_mut(self.written_ids) {
                        call.id = String::from_utf8_lossy(&id).into();
                        self.written_ids += 1;
                    }
                    continue;
                }
            };
            self.hand_out(piece, pieces);
        }
    }

    /// Hands out what may have been the start of a stop string.
    pub fn finish(&mut self, pieces: &mut Vec<Piece>) {
        let held = self.answer.finish();
        self.hand_out(Piece::Text(held), pieces);
    }

    pub fn is_between_characters(&self) -> bool {
        self.reasoning.is_between_characters()
    }

    /// Not counting one that was cut short.
    pub fn ends_with_call(&self) -> bool {
        let last = self.message.tool_calls.last();
        last.is_some_and(|call| serde_json::from_str::<IgnoredAny>(&call.arguments).is_ok())
    }

    fn hand_out(&mut self, piece: Piece, pieces: &mut Vec<Piece>) {
        let Message { content, reasoning, tool_calls, .. } = &mut self.message;
        match &piece {
            Piece::Text(text) | Piece::Reasoning(text) | Piece::Arguments(text)
                if text.is_empty() =>
            {
                return;
            }
            Piece::Text(text) => *content += text,
            Piece::Reasoning(text) => *reasoning.get_or_insert_default() += text,
            Piece::Arguments(text) => {
                tool_calls.last_mut().into_iter().for_each(|call| call.arguments += text)
            }
            Piece::Call { name, .. } => tool_calls.push(ToolCall {
                id: String::new(),
                name: name.clone(),
                arguments: String::new(),
            }),
        }
        pieces.push(piece);
    }
}
