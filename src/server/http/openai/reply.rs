//! Writes a generation as a completion. A stream sends what each choice has gathered after every
//! event, and a whole reply sends it once.

use std::mem::take;

use serde::Serialize;

use super::logprobs::{self, Logprobs, PromptToken};
use super::usage;
use super::wire::{self, Call, CallStart, Completion, Envelope, Function, Message, Said, Start};
use crate::server::http::dialect::{Framing, Writer, new_id};
use crate::server::http::error;
use crate::shared::protocol::{
    Error, Event, FinishReason, Piece, PromptCell, Token, TokenLogprobs, Usage, unix_time,
};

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
    /// A call is given as `function_call`.
    pub has_legacy_call: bool,
    pub alternatives: Option<usize>,
    pub prompt_alternatives: Option<usize>,
}

/// What a choice has gathered and not yet sent.
#[derive(Default)]
struct Choice {
    text: String,
    reasoning: String,
    calls: Vec<Call>,
    tokens: Vec<Token>,
    logprobs: Vec<TokenLogprobs>,
    prompt_logprobs: Vec<PromptToken>,
    finish: Option<&'static str>,
    has_begun: bool,
    call_count: usize,
    text_offset: usize,
}

pub struct ReplyWriter {
    shape: Shape,
    envelope: Envelope,
    prompts: Vec<Vec<PromptCell>>,
    replies: usize,
    choices: Vec<Choice>,
    usages: Vec<Usage>,
}

impl ReplyWriter {
    /// `echoes` holds each prompt's text, if it is to be repeated.
    pub fn new(
        model: &str,
        shape: Shape,
        prompts: Vec<Vec<PromptCell>>,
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
            envelope: Envelope {
                id: new_id(prefix),
                object,
                created: unix_time(),
                model: model.into(),
            },
            choices: (0..count).map(choice).collect(),
            usages: vec![Usage::default(); count],
            shape,
            prompts,
            replies,
        }
    }

    fn flush(&mut self, indexes: std::ops::Range<usize>) -> Completion {
        let choices = indexes.map(|index| self.flush_choice(index)).collect();
        Completion { envelope: self.envelope.clone(), choices, prompt_progress: None, report: None }
    }

    fn flush_choice(&mut self, index: usize) -> wire::Choice {
        let choice = &mut self.choices[index];
        let shape = &self.shape;
        let is_first = !std::mem::replace(&mut choice.has_begun, true);
        let tokens = take(&mut choice.logprobs);
        let count = if !(shape.streams && tokens.is_empty()) { shape.alternatives } else { None };
        wire::Choice {
            index,
            said: match (shape.flavour, shape.streams) {
                (Flavour::Chat, true) => Said::Delta(choice.take_message(is_first, shape)),
                (Flavour::Chat, false) => Said::Message(choice.take_message(is_first, shape)),
                (Flavour::Text, _) => Said::Text(take(&mut choice.text)),
            },
            logprobs: count.map(|count| match shape.flavour {
                Flavour::Chat => Logprobs::of_chat(&tokens),
                Flavour::Text => Logprobs::of_text(&tokens, count, &mut choice.text_offset),
            }),
            finish_reason: choice.finish,
            prompt_logprobs: take(&mut choice.prompt_logprobs),
            token_ids: shape.has_token_ids.then_some(take(&mut choice.tokens)),
            prompt_token_ids: (shape.has_token_ids && is_first)
                .then(|| self.prompts[index / self.replies].clone()),
        }
    }

    fn with_usage(&self, completion: Completion) -> Completion {
        Completion { report: Some(usage::report(&self.usages, self.replies)), ..completion }
    }
}

impl Choice {
    fn add(&mut self, piece: Piece) {
        match piece {
            Piece::Text(text) => self.text += &text,
            Piece::Reasoning(text) => self.reasoning += &text,
            Piece::Call { id, name } => {
                let function = Function { name: Some(name), arguments: String::new() };
                self.calls.push(Call {
                    index: self.call_count,
                    start: Some(CallStart { id }),
                    function,
                });
                self.call_count += 1;
            }
            Piece::Arguments(arguments) => match self.calls.last_mut() {
                Some(call) => call.function.arguments += &arguments,
                None => {
                    let function = Function { name: None, arguments };
                    self.calls.push(Call { index: self.call_count - 1, start: None, function })
                }
            },
        }
    }

    fn take_message(&mut self, is_first: bool, shape: &Shape) -> Message {
        let has_other = !self.calls.is_empty()
            || !is_first && (self.finish.is_some() || !self.reasoning.is_empty());
        let content = (!self.text.is_empty() || !has_other).then(|| take(&mut self.text));
        let mut tool_calls = take(&mut self.calls);
        Message {
            start: is_first.then_some(Start { role: "assistant", refusal: () }),
            content: (is_first || content.is_some()).then_some(content),
            reasoning_content: take(&mut self.reasoning),
            function_call: tool_calls.pop_if(|_| shape.has_legacy_call).map(|call| call.function),
            tool_calls,
        }
    }
}

impl Writer for ReplyWriter {
    const FRAMING: Framing = Framing::EventsThenDone;
    type Chunk = Completion;

    fn open(&mut self) -> Vec<Completion> {
        let roles = if self.shape.streams && self.shape.flavour == Flavour::Chat {
            self.choices.len()
        } else {
            0
        };
        (0..roles).map(|index| self.flush(index..index + 1)).collect()
    }

    fn event(&mut self, event: Event) -> Vec<Completion> {
        let (index, has_news) = match event {
            Event::Scored { choice: index, tokens } => {
                let choice = &mut self.choices[index];
                if let Some(count) = self.shape.prompt_alternatives {
                    choice
                        .prompt_logprobs
                        .extend(tokens.iter().map(|token| logprobs::of_prompt_token(token, count)));
                }
                if self.shape.echoes {
                    choice.logprobs.extend(tokens);
                }
                (index, false)
            }
            Event::Progress { choice, progress } => {
                return vec![Completion {
                    prompt_progress: Some(progress),
                    ..self.flush(choice..choice + 1)
                }];
            }
            Event::Delta(delta) => {
                let choice = &mut self.choices[delta.choice];
                let has_news = !delta.pieces.is_empty();
                delta.pieces.into_iter().for_each(|piece| choice.add(piece));
                choice.tokens.push(delta.token);
                choice.logprobs.extend(delta.logprobs);
                (delta.choice, has_news)
            }
            Event::Finished { choice, reason, usage } => {
                self.choices[choice].finish = Some(match reason {
                    FinishReason::End | FinishReason::StopString(_) => "stop",
                    FinishReason::ToolCalls if self.shape.has_legacy_call => "function_call",
                    FinishReason::ToolCalls => "tool_calls",
                    FinishReason::Length | FinishReason::ContextFull => "length",
                });
                self.usages[choice] = *usage;
                (choice, true)
            }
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

    fn heartbeat(&mut self) -> Completion {
        let index = self.choices.iter().position(|choice| choice.finish.is_none()).unwrap_or(0);
        self.flush(index..index + 1)
    }

    fn fail(&mut self, error: &Error) -> impl Serialize {
        error::body(error)
    }

    fn whole(mut self) -> impl Serialize {
        let body = self.flush(0..self.choices.len());
        self.with_usage(body)
    }
}
