//! Writes a generation as a completion. A stream sends what each choice has gathered after every
//! event, and a whole reply sends it once.

use serde_json::{Value, json};

use super::{logprobs, usage};
use crate::http::dialect::{Framing, Writer, append, new_id};
use crate::http::{error, merge, unix_time};
use crate::protocol::{Error, Event, FinishReason, Piece, Token, TokenLogprobs, Usage};

#[derive(Clone, Copy, PartialEq)]
pub enum Flavour {
    Chat,
    Text,
}

/// How the client wants its answer.
pub struct Shape {
    pub flavour: Flavour,
    pub streams: bool,
    /// Usage comes in a chunk of its own, without choices. Otherwise it rides on the last one.
    pub has_usage_chunk: bool,
    pub has_token_ids: bool,
    pub echoes: bool,
    pub alternatives: Option<usize>,
    pub prompt_alternatives: Option<usize>,
}

/// What a choice has gathered and not yet sent.
#[derive(Default)]
struct Choice {
    text: String,
    reasoning: String,
    calls: Vec<Value>,
    tokens: Vec<Token>,
    logprobs: Vec<TokenLogprobs>,
    prompt_logprobs: Vec<Value>,
    finish: Option<&'static str>,
    has_begun: bool,
    call_count: usize,
    text_offset: usize,
}

pub struct Reply {
    shape: Shape,
    /// The fields that every chunk repeats.
    envelope: Value,
    prompts: Vec<Vec<Token>>,
    replies: usize,
    choices: Vec<Choice>,
    usages: Vec<Usage>,
}

impl Reply {
    /// `echoes` holds each prompt's text, if it is to be repeated.
    pub fn new(
        model: &str,
        shape: Shape,
        prompts: Vec<Vec<Token>>,
        replies: usize,
        echoes: &[String],
    ) -> Self {
        let (prefix, object) = match (shape.flavour, shape.streams) {
            (Flavour::Chat, false) => ("chatcmpl-", "chat.completion"),
            (Flavour::Chat, true) => ("chatcmpl-", "chat.completion.chunk"),
            (Flavour::Text, _) => ("cmpl-", "text_completion"),
        };
        let count = prompts.len() * replies;
        let choice = |at: usize| Choice {
            text: echoes.get(at / replies).cloned().unwrap_or_default(),
            ..Choice::default()
        };
        Self {
            envelope: json!({"id": new_id(prefix), "object": object, "created": unix_time(), "model": model}),
            choices: (0..count).map(choice).collect(),
            usages: vec![Usage::default(); count],
            shape,
            prompts,
            replies,
        }
    }

    fn flush(&mut self, indexes: std::ops::Range<usize>) -> Value {
        let mut body = self.envelope.clone();
        body["choices"] = indexes.map(|index| self.flush_choice(index)).collect();
        body
    }

    fn flush_choice(&mut self, index: usize) -> Value {
        let (choice, shape) = (&mut self.choices[index], &self.shape);
        let is_first = !std::mem::replace(&mut choice.has_begun, true);
        let mut value = json!({"index": index});
        match shape.flavour {
            Flavour::Chat => {
                value[if shape.streams { "delta" } else { "message" }] =
                    choice.take_message(is_first)
            }
            Flavour::Text => value["text"] = std::mem::take(&mut choice.text).into(),
        }
        let tokens = std::mem::take(&mut choice.logprobs);
        let count = shape.alternatives.filter(|_| !(shape.streams && tokens.is_empty()));
        value["logprobs"] = json!(count.map(|count| match shape.flavour {
            Flavour::Chat => logprobs::of_chat(&tokens),
            Flavour::Text => logprobs::of_text(&tokens, count, &mut choice.text_offset),
        }));
        value["finish_reason"] = json!(choice.finish);
        if !choice.prompt_logprobs.is_empty() {
            value["prompt_logprobs"] = std::mem::take(&mut choice.prompt_logprobs).into();
        }
        let ids = std::mem::take(&mut choice.tokens);
        if shape.has_token_ids {
            value["token_ids"] = ids.into();
            if is_first {
                value["prompt_token_ids"] = json!(self.prompts[index / self.replies]);
            }
        }
        value
    }

    fn with_usage(&self, mut body: Value) -> Value {
        merge(&mut body, usage::report(&self.usages, self.replies));
        body
    }
}

impl Choice {
    fn add(&mut self, piece: Piece) {
        match piece {
            Piece::Text(text) => self.text += &text,
            Piece::Reasoning(text) => self.reasoning += &text,
            Piece::Call { id, name } => {
                let function = json!({"name": name, "arguments": ""});
                self.calls.push(json!({"index": self.call_count, "id": id, "type": "function", "function": function}));
                self.call_count += 1;
            }
            Piece::Arguments(text) => match self.calls.last_mut() {
                Some(call) => append(&mut call["function"]["arguments"], &text),
                None => self
                    .calls
                    .push(json!({"index": self.call_count - 1, "function": {"arguments": text}})),
            },
        }
    }

    fn take_message(&mut self, is_first: bool) -> Value {
        let mut message =
            if is_first { json!({"role": "assistant", "content": null}) } else { json!({}) };
        let has_other = !self.calls.is_empty()
            || !is_first && (self.finish.is_some() || !self.reasoning.is_empty());
        if !self.text.is_empty() || !has_other {
            message["content"] = std::mem::take(&mut self.text).into();
        }
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = std::mem::take(&mut self.reasoning).into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = std::mem::take(&mut self.calls).into();
        }
        message
    }
}

impl Writer for Reply {
    const FRAMING: Framing = Framing::EventsThenDone;

    fn open(&mut self) -> Vec<Value> {
        let roles = if self.shape.streams && self.shape.flavour == Flavour::Chat {
            self.choices.len()
        } else {
            0
        };
        (0..roles).map(|index| self.flush(index..index + 1)).collect()
    }

    fn event(&mut self, event: Event) -> Vec<Value> {
        let (index, has_news) = match event {
            Event::Scored { choice: index, tokens } => {
                let choice = &mut self.choices[index];
                if let Some(count) = self.shape.prompt_alternatives {
                    choice
                        .prompt_logprobs
                        .extend(tokens.iter().map(|token| logprobs::of_prompt_token(token, count)));
                }
                choice.logprobs.extend(tokens.into_iter().filter(|_| self.shape.echoes));
                (index, false)
            }
            Event::Delta(delta) => {
                let (choice, has_news) =
                    (&mut self.choices[delta.choice], !delta.pieces.is_empty());
                delta.pieces.into_iter().for_each(|piece| choice.add(piece));
                choice.tokens.push(delta.token);
                choice.logprobs.extend(delta.logprobs);
                (delta.choice, has_news)
            }
            Event::Finished { choice, reason, usage } => {
                self.choices[choice].finish = Some(match reason {
                    FinishReason::End | FinishReason::StopString(_) => "stop",
                    FinishReason::ToolCalls => "tool_calls",
                    FinishReason::Length => "length",
                });
                self.usages[choice] = *usage;
                (choice, true)
            }
            other => unreachable!("{other:?} is not part of a generation"),
        };
        if !has_news || !self.shape.streams {
            return Vec::new();
        }
        let chunk = self.flush(index..index + 1);
        match (
            self.choices.iter().all(|choice| choice.finish.is_some()),
            self.shape.has_usage_chunk,
        ) {
            (false, _) => vec![chunk],
            (true, false) => vec![self.with_usage(chunk)],
            (true, true) => {
                let empty = self.flush(0..0);
                vec![chunk, self.with_usage(empty)]
            }
        }
    }

    fn keep_alive(&mut self) -> Value {
        let index = self.choices.iter().position(|choice| choice.finish.is_none()).unwrap_or(0);
        self.flush(index..index + 1)
    }

    fn fail(&mut self, error: &Error) -> Value {
        error::body(error)
    }

    fn whole(mut self) -> Value {
        let body = self.flush(0..self.choices.len());
        self.with_usage(body)
    }
}
