//! Writes a generation as llama-server does: one result for each choice, in a list if there are several.

use std::mem::take;

use serde::Serialize;
use serde_json::{Value, json};

use crate::server::http::dialect::{Framing, Writer};
use crate::server::http::error;
use crate::server::http::openai::logprobs::ChatToken;
use crate::server::http::openai::usage::{self, Timings};
use crate::shared::protocol::{Error, Event, FinishReason, Piece, PromptProgress, Token, Usage};

pub struct Shape {
    pub streams: bool,
    pub has_tokens: bool,
    /// If there are any, a result has only these. One inside another is named `outer/inner`.
    pub fields: Vec<String>,
    pub generation_settings: Value,
}

pub struct ReplyWriter {
    model: String,
    shape: Shape,
    /// What each choice has gathered and not yet sent.
    choices: Vec<Choice>,
}

#[derive(Default, Serialize)]
struct Choice {
    index: usize,
    content: String,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    completion_probabilities: Vec<ChatToken>,
    stop: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<PromptProgress>,
    #[serde(flatten)]
    ending: Option<Ending>,
}

#[derive(Serialize)]
struct Ending {
    model: String,
    generation_settings: Value,
    stop_type: &'static str,
    stopping_word: String,
    truncated: bool,
    tokens_predicted: usize,
    tokens_evaluated: usize,
    tokens_cached: usize,
    timings: Timings,
}

impl ReplyWriter {
    pub fn new(model: &str, choices: usize, shape: Shape) -> Self {
        Self {
            model: model.into(),
            shape,
            choices: (0..choices).map(|_| Choice::default()).collect(),
        }
    }

    fn flush(&mut self, index: usize) -> Value {
        let choice = Choice { index, ..take(&mut self.choices[index]) };
        let all = json!(choice);
        let pick =
            |field: &String| Some((field.clone(), all.pointer(&format!("/{field}"))?.clone()));
        match choice.stop && !self.shape.fields.is_empty() {
            true => self.shape.fields.iter().filter_map(pick).collect(),
            false => all,
        }
    }

    fn ending(&self, reason: FinishReason, usage: Usage) -> Ending {
        let truncated = usage.files_left_out > 0 || reason == FinishReason::ContextFull;
        let (stop_type, stopping_word) = match reason {
            FinishReason::StopString(word) => ("word", word),
            FinishReason::Length | FinishReason::ContextFull => ("limit", String::new()),
            FinishReason::End | FinishReason::ToolCalls => ("eos", String::new()),
        };
        Ending {
            model: self.model.clone(),
            generation_settings: self.shape.generation_settings.clone(),
            stop_type,
            stopping_word,
            truncated,
            tokens_predicted: usage.completion_tokens,
            tokens_evaluated: usage.prompt_tokens,
            tokens_cached: usage.cached_tokens,
            timings: usage::report(&[usage], 1).timings,
        }
    }
}

impl Writer for ReplyWriter {
    const FRAMING: Framing = Framing::Events;
    type Chunk = Value;

    fn event(&mut self, event: Event) -> Vec<Value> {
        let index = match event {
            Event::Delta(delta) => {
                let choice = &mut self.choices[delta.choice];
                choice
                    .tokens
                    .extend((self.shape.has_tokens || self.shape.streams).then_some(delta.token));
                choice
                    .completion_probabilities
                    .extend(delta.logprobs.as_ref().map(ChatToken::from));
                for piece in delta.pieces {
                    if let Piece::Text(text) = piece {
                        choice.content += &text;
                    }
                }
                (!choice.content.is_empty()).then_some(delta.choice)
            }
            Event::Finished { choice, reason, usage } => {
                self.choices[choice].ending = Some(self.ending(reason, *usage));
                self.choices[choice].stop = true;
                Some(choice)
            }
            Event::Progress { choice, progress } => {
                self.choices[choice].prompt_progress = Some(progress);
                Some(choice)
            }
            Event::Scored { .. } => None,
        };
        Vec::from_iter(index.filter(|_| self.shape.streams).map(|index| self.flush(index)))
    }

    fn heartbeat(&mut self) -> Value {
        json!(Choice::default())
    }

    fn fail(&mut self, error: &Error) -> impl Serialize {
        error::body(error)
    }

    fn whole(mut self) -> impl Serialize {
        match self.choices.len() {
            1 => self.flush(0),
            count => (0..count).map(|index| self.flush(index)).collect(),
        }
    }
}
