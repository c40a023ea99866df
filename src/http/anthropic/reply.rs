//! Writes a generation as a message: a list of blocks, each opened, filled and closed in turn.

use serde_json::{Value, json};

use crate::http::dialect::{Framing, Writer, append, new_id};
use crate::protocol::{Error, Event, FinishReason, Piece, Usage};

pub struct Reply {
    message: Value,
    blocks: Vec<Value>,
    /// Of the open block, if that is a call.
    arguments: String,
}

impl Reply {
    /// How much of the prompt is cached is known only later, so at first all of it counts as input.
    pub fn new(model: &str, prompt_tokens: usize) -> Self {
        let message = json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model,
            "content": [], "stop_reason": null, "stop_sequence": null,
            "usage": counts(&Usage { prompt_tokens, ..Usage::default() })});
        Self { message, blocks: Vec::new(), arguments: String::new() }
    }

    fn add(&mut self, piece: Piece) -> Vec<Value> {
        let (mut chunks, delta) = match piece {
            Piece::Text(text) => self.extend(json!({"type": "text", "text": ""}), "text", &text),
            Piece::Reasoning(text) => self.extend(
                json!({"type": "thinking", "thinking": "", "signature": ""}),
                "thinking",
                &text,
            ),
            Piece::Call { id, name } => {
                return self
                    .begin(json!({"type": "tool_use", "id": id, "name": name, "input": {}}));
            }
            Piece::Arguments(text) => {
                self.arguments += &text;
                (Vec::new(), json!({"type": "input_json_delta", "partial_json": text}))
            }
        };
        chunks.push(
            json!({"type": "content_block_delta", "index": self.blocks.len() - 1, "delta": delta}),
        );
        chunks
    }

    /// Adds text to the open block, or to `empty` if that is of another kind.
    fn extend(&mut self, empty: Value, kind: &str, text: &str) -> (Vec<Value>, Value) {
        let is_open = self.blocks.last().is_some_and(|block| block["type"] == kind);
        let chunks = if is_open { Vec::new() } else { self.begin(empty) };
        self.blocks.last_mut().into_iter().for_each(|block| append(&mut block[kind], text));
        (chunks, json!({"type": format!("{kind}_delta"), kind: text}))
    }

    fn begin(&mut self, block: Value) -> Vec<Value> {
        let start = json!({"type": "content_block_start", "index": self.blocks.len(), "content_block": block});
        let chunks = self.close().into_iter().chain([start]).collect();
        self.blocks.push(block);
        chunks
    }

    fn close(&mut self) -> Option<Value> {
        let block = self.blocks.last_mut()?;
        // A call that was cut short keeps its empty input.
        if let Ok(input) = serde_json::from_str(&std::mem::take(&mut self.arguments)) {
            block["input"] = input;
        }
        Some(json!({"type": "content_block_stop", "index": self.blocks.len() - 1}))
    }
}

/// The three input counts are disjoint. Nothing counts as creation, since all is cached for free.
fn counts(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    })
}

impl Writer for Reply {
    const FRAMING: Framing = Framing::NamedEvents;

    fn open(&mut self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message})]
    }

    fn event(&mut self, event: Event) -> Vec<Value> {
        match event {
            Event::Delta(delta) => {
                delta.pieces.into_iter().flat_map(|piece| self.add(piece)).collect()
            }
            Event::Finished { reason, usage, .. } => {
                let (reason, sequence) = match reason {
                    FinishReason::End => ("end_turn", None),
                    FinishReason::StopString(stop) => ("stop_sequence", Some(stop)),
                    FinishReason::ToolCalls => ("tool_use", None),
                    FinishReason::Length => ("max_tokens", None),
                };
                let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
                crate::http::merge(&mut self.message, delta.clone());
                self.message["usage"] = counts(&usage);
                let delta = json!({"type": "message_delta", "delta": delta, "usage": self.message["usage"]});
                self.close().into_iter().chain([delta, json!({"type": "message_stop"})]).collect()
            }
            _ => Vec::new(),
        }
    }

    fn keep_alive(&mut self) -> Value {
        json!({"type": "ping"})
    }

    fn fail(&mut self, error: &Error) -> Value {
        super::error_body(error)
    }

    fn whole(mut self) -> Value {
        self.message["content"] = self.blocks.into();
        self.message
    }
}
