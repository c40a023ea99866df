//! Writes a generation as Ollama does: lines of JSON, with each tool call whole.

use std::time::{Instant, SystemTime};

use serde::Serialize;
use serde_json::value::RawValue;

use super::wire::{Call, Chunk, Ending, Function, Message, Said};
use crate::server::http::dialect::{Framing, Writer, as_written};
use crate::server::http::openai::logprobs::ChatToken;
use crate::shared::protocol::{Delta, Error, Event, FinishReason, Piece, Token, ToolCall, Usage};

pub struct ReplyWriter {
    model: String,
    is_chat: bool,
    /// It ends with its tokens, from which the next request can go on.
    pub gives_context: bool,
    /// The prompt, and then the reply.
    pub tokens: Vec<Token>,
    started: Instant,
    text: String,
    thinking: String,
    calls: Vec<ToolCall>,
    logprobs: Vec<ChatToken>,
    sent: Sent,
    ending: Option<Ending>,
}

/// How much of each a stream has had.
#[derive(Default)]
struct Sent {
    text: usize,
    thinking: usize,
    logprobs: usize,
}

impl ReplyWriter {
    pub fn new(model: &str, is_chat: bool) -> Self {
        let (gives_context, tokens, text, thinking, calls, logprobs, sent, ending) =
            Default::default();
        let model = model.into();
        let started = Instant::now();
        Self {
            model,
            is_chat,
            gives_context,
            tokens,
            started,
            text,
            thinking,
            calls,
            logprobs,
            sent,
            ending,
        }
    }

    pub fn empty(&self, done_reason: &'static str) -> Chunk {
        Chunk {
            done: true,
            ending: Some(Ending { done_reason, ..Ending::default() }),
            ..self.unsent(&[])
        }
    }

    fn unsent(&self, calls: &[ToolCall]) -> Chunk {
        let text = self.text[self.sent.text..].into();
        let thinking = self.thinking[self.sent.thinking..].into();
        let describe = |(index, call): (usize, &ToolCall)| Call {
            id: call.id.clone(),
            function: Function {
                index,
                name: call.name.clone(),
                arguments: as_written(&call.arguments),
            },
        };
        let tool_calls = calls.iter().enumerate().map(describe).collect();
        Chunk {
            model: self.model.clone(),
            created_at: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            said: match self.is_chat {
                true => Said::Chat {
                    message: Message { role: "assistant", content: text, thinking, tool_calls },
                },
                false => Said::Generated { response: text, thinking },
            },
            logprobs: self.logprobs[self.sent.logprobs..].into(),
            done: false,
            ending: None,
        }
    }

    fn flush(&mut self, calls: &[ToolCall]) -> Chunk {
        let chunk = self.unsent(calls);
        self.sent = Sent {
            text: self.text.len(),
            thinking: self.thinking.len(),
            logprobs: self.logprobs.len(),
        };
        chunk
    }

    fn add(&mut self, delta: Delta) {
        self.tokens.push(delta.token);
        self.logprobs.extend(delta.logprobs.as_ref().map(ChatToken::from));
        for piece in delta.pieces {
            match piece {
                Piece::Text(text) => self.text += &text,
                Piece::Reasoning(text) => self.thinking += &text,
                Piece::Call { id, name } => {
                    self.calls.push(ToolCall { id, name, arguments: String::new() })
                }
                Piece::Arguments(text) => {
                    self.calls.last_mut().into_iter().for_each(|call| call.arguments += &text)
                }
            }
        }
    }

    fn finish(&mut self, reason: &FinishReason, usage: &Usage) {
        // A client would run a call that was cut short as if it were whole.
        self.calls.retain(|call| {
            *reason == FinishReason::ToolCalls
                || serde_json::from_str::<&RawValue>(&call.arguments).is_ok()
        });
        // The template writes the end token when the chat goes on.
        if matches!(reason, FinishReason::End | FinishReason::ToolCalls) {
            self.tokens.pop();
            self.logprobs.truncate(usage.completion_tokens - 1);
            self.sent.logprobs = self.sent.logprobs.min(self.logprobs.len());
        }
        let nanos = |millis: f64| (millis * 1e6) as u64;
        self.ending = Some(Ending {
            done_reason: if reason.is_cut() { "length" } else { "stop" },
            context: self.gives_context.then(|| std::mem::take(&mut self.tokens)),
            total_duration: self.started.elapsed().as_nanos() as u64,
            load_duration: 0,
            prompt_eval_count: usage.prompt_tokens,
            prompt_eval_duration: nanos(usage.stats.prefill_ms),
            eval_count: usage.completion_tokens,
            eval_duration: nanos(usage.stats.decode_ms),
        });
    }

    fn closed(&self, calls: &[ToolCall]) -> Chunk {
        Chunk { done: true, ending: self.ending.clone(), ..self.unsent(calls) }
    }
}

impl Writer for ReplyWriter {
    const FRAMING: Framing = Framing::Lines;
    type Chunk = Chunk;

    fn event(&mut self, event: Event) -> Vec<Chunk> {
        match event {
            Event::Delta(delta) => {
                self.add(delta);
                let has_news =
                    self.text.len() + self.thinking.len() > self.sent.text + self.sent.thinking;
                Vec::from_iter(has_news.then(|| self.flush(&[])))
            }
            Event::Finished { reason, usage, .. } => {
                self.finish(&reason, &usage);
                let calls = (!self.calls.is_empty()).then(|| self.flush(&self.calls.clone()));
                calls.into_iter().chain([self.closed(&[])]).collect()
            }
            _ => Vec::new(),
        }
    }

    fn heartbeat(&mut self) -> Chunk {
        self.flush(&[])
    }

    fn fail(&mut self, error: &Error) -> impl Serialize {
        super::error::body(error)
    }

    fn whole(mut self) -> impl Serialize {
        self.sent = Sent::default();
        self.closed(&self.calls)
    }
}
