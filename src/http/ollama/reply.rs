//! Writes a generation as Ollama does: lines of JSON, with each tool call whole.

use std::time::{Instant, SystemTime};

use serde_json::{Value, json};

use crate::http::dialect::{Framing, Writer};
use crate::http::merge;
use crate::protocol::{Error, Event, FinishReason, Piece, ToolCall};

pub struct Reply {
    model: String,
    is_chat: bool,
    started: Instant,
    text: String,
    thinking: String,
    calls: Vec<ToolCall>,
    /// The fields that close the reply.
    ending: Value,
}

impl Reply {
    pub fn new(model: &str, is_chat: bool) -> Self {
        let (text, thinking, calls, ending) = Default::default();
        Self {
            model: model.into(),
            is_chat,
            started: Instant::now(),
            text,
            thinking,
            calls,
            ending,
        }
    }

    pub fn empty(&self, reason: &str) -> Value {
        let mut chunk = self.chunk("", "", &[]);
        merge(&mut chunk, json!({"done": true, "done_reason": reason}));
        chunk
    }

    fn chunk(&self, text: &str, thinking: &str, calls: &[ToolCall]) -> Value {
        let mut said = if self.is_chat {
            json!({"role": "assistant", "content": text})
        } else {
            json!({"response": text})
        };
        if !thinking.is_empty() {
            said["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            let describe = |(index, call): (usize, &ToolCall)| json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.object()}});
            said["tool_calls"] = calls.iter().enumerate().map(describe).collect();
        }
        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let mut chunk = json!({"model": self.model, "created_at": now, "done": false});
        merge(&mut chunk, if self.is_chat { json!({"message": said}) } else { said });
        chunk
    }

    fn closed(&self, mut chunk: Value) -> Value {
        merge(&mut chunk, self.ending.clone());
        chunk
    }
}

impl Writer for Reply {
    const FRAMING: Framing = Framing::Lines;

    fn event(&mut self, event: Event) -> Vec<Value> {
        let (text, thinking) = (self.text.len(), self.thinking.len());
        match event {
            Event::Delta(delta) => {
                for piece in delta.pieces {
                    match piece {
                        Piece::Text(text) => self.text += &text,
                        Piece::Reasoning(text) => self.thinking += &text,
                        Piece::Call { id, name } => {
                            self.calls.push(ToolCall { id, name, arguments: String::new() })
                        }
                        Piece::Arguments(text) => self
                            .calls
                            .last_mut()
                            .into_iter()
                            .for_each(|call| call.arguments += &text),
                    }
                }
                let (text, thinking) = (&self.text[text..], &self.thinking[thinking..]);
                (text.len() + thinking.len() > 0)
                    .then(|| self.chunk(text, thinking, &[]))
                    .into_iter()
                    .collect()
            }
            Event::Finished { reason, usage, .. } => {
                // A client would run a call that was cut short as if it were whole.
                if reason != FinishReason::ToolCalls {
                    self.calls
                        .retain(|call| serde_json::from_str::<Value>(&call.arguments).is_ok());
                }
                let nanos = |millis: f64| (millis * 1e6) as u64;
                self.ending = json!({
                    "done": true,
                    "done_reason": if reason == FinishReason::Length { "length" } else { "stop" },
                    "total_duration": self.started.elapsed().as_nanos() as u64,
                    "load_duration": 0,
                    "prompt_eval_count": usage.prompt_tokens,
                    "prompt_eval_duration": nanos(usage.figures.prefill_ms),
                    "eval_count": usage.completion_tokens,
                    "eval_duration": nanos(usage.figures.decode_ms),
                });
                let calls = (!self.calls.is_empty()).then(|| self.chunk("", "", &self.calls));
                calls.into_iter().chain([self.closed(self.chunk("", "", &[]))]).collect()
            }
            _ => Vec::new(),
        }
    }

    fn keep_alive(&mut self) -> Value {
        self.chunk("", "", &[])
    }

    fn fail(&mut self, error: &Error) -> Value {
        super::error_body(error)
    }

    fn whole(self) -> Value {
        self.closed(self.chunk(&self.text, &self.thinking, &self.calls))
    }
}
