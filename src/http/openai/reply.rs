//! Writes a generation's events as a completion. A stream sends what each choice has gathered
//! after every event, and a whole reply sends it once, so the two cannot differ.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Map, Value, json};

use super::usage;
use crate::http::generation::Generation;
use crate::http::{App, error, merge, unix_time};
use crate::protocol::{Error, Event, FinishReason, Logprob, Request, Token, TokenLogprobs, Usage};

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
}

/// What a choice has gathered and not yet sent.
#[derive(Default)]
struct Choice {
    text: String,
    tokens: Vec<Token>,
    logprobs: Vec<TokenLogprobs>,
    finish: Option<FinishReason>,
    has_begun: bool,
    /// Characters of all the tokens whose logprobs have been sent.
    text_offset: usize,
}

struct Reply {
    generation: Generation,
    shape: Shape,
    /// The fields that every chunk repeats.
    envelope: Value,
    replies: usize,
    has_logprobs: bool,
    choices: Vec<Choice>,
    usages: Vec<Usage>,
}

pub async fn respond(app: &Arc<App>, request: Request, shape: Shape) -> Result<Response, Error> {
    let (prefix, object) = match (shape.flavour, shape.streams) {
        (Flavour::Chat, false) => ("chatcmpl", "chat.completion"),
        (Flavour::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        (Flavour::Text, _) => ("cmpl", "text_completion"),
    };
    let id = format!("{prefix}-{:032x}", rand::random::<u128>());
    let reply = Reply {
        envelope: json!({"id": id, "object": object, "created": unix_time(), "model": app.options.model_name}),
        replies: request.replies,
        has_logprobs: request.logprobs.is_some(),
        choices: std::iter::repeat_with(Choice::default).take(request.choices()).collect(),
        usages: vec![Usage::default(); request.choices()],
        generation: Generation::start(app, request).await?,
        shape,
    };
    match reply.shape.streams {
        true => Ok(reply.stream(app.options.keep_alive)),
        false => Ok(Json(reply.whole().await?).into_response()),
    }
}

impl Reply {
    async fn whole(mut self) -> Result<Value, Error> {
        while let Some(event) = self.generation.next().await? {
            self.gather(event);
        }
        let mut body = self.flush(0..self.choices.len());
        merge(&mut body, usage::report(&self.usages, self.replies));
        Ok(body)
    }

    fn stream(mut self, keep_alive: Duration) -> Response {
        let roles = if self.shape.flavour == Flavour::Chat { self.choices.len() } else { 0 };
        let opening: Vec<_> =
            (0..roles).map(|index| frame(&self.flush(index..index + 1))).collect();
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            Some(match reply.next_chunk(keep_alive).await {
                Ok(chunk) if !reply.generation.is_complete() => (frame(&chunk), Some(reply)),
                Ok(last) => (reply.closing_frames(last), None),
                Err(failure) => (frame(&error::body(&failure)), None),
            })
        });
        let headers =
            [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        let frames = stream::iter(opening).chain(rest).map(Ok::<_, Infallible>);
        (headers, [("x-accel-buffering", "no")], Body::from_stream(frames)).into_response()
    }

    /// After a silence, an empty chunk: some clients choke on SSE comments.
    async fn next_chunk(&mut self, keep_alive: Duration) -> Result<Value, Error> {
        let deadline = tokio::time::Instant::now() + keep_alive;
        let index = loop {
            let Ok(event) = tokio::time::timeout_at(deadline, self.generation.next()).await else {
                break self.choices.iter().position(|choice| choice.finish.is_none()).unwrap_or(0);
            };
            let index = self.gather(event?.expect("the stream ends with its last choice"));
            let Choice { text, finish, .. } = &self.choices[index];
            if !text.is_empty() || finish.is_some() {
                break index;
            }
        };
        Ok(self.flush(index..index + 1))
    }

    fn closing_frames(&mut self, last: Value) -> String {
        let (before, mut carrier) = if self.shape.has_usage_chunk {
            (frame(&last), self.flush(0..0))
        } else {
            (String::new(), last)
        };
        merge(&mut carrier, usage::report(&self.usages, self.replies));
        before + &frame(&carrier) + "data: [DONE]\n\n"
    }

    /// Returns the choice that the event belongs to.
    fn gather(&mut self, event: Event) -> usize {
        match event {
            Event::Delta(delta) => {
                let choice = &mut self.choices[delta.choice];
                choice.text += &delta.text;
                choice.tokens.push(delta.token);
                choice.logprobs.extend(delta.logprobs);
                delta.choice
            }
            Event::Finished { choice, reason, usage } => {
                self.choices[choice].finish = Some(reason);
                self.usages[choice] = *usage;
                choice
            }
            other => unreachable!("{other:?} is not part of a generation"),
        }
    }

    fn flush(&mut self, indexes: std::ops::Range<usize>) -> Value {
        let mut body = self.envelope.clone();
        body["choices"] = indexes.map(|index| self.flush_choice(index)).collect();
        body
    }

    fn flush_choice(&mut self, index: usize) -> Value {
        let choice = &mut self.choices[index];
        let is_first = !std::mem::replace(&mut choice.has_begun, true);
        let (text, tokens) = (std::mem::take(&mut choice.text), std::mem::take(&mut choice.tokens));
        let logprobs = std::mem::take(&mut choice.logprobs);
        let has_logprobs = self.has_logprobs && !(self.shape.streams && logprobs.is_empty());

        let mut value = json!({"index": index});
        let message = if self.shape.streams { "delta" } else { "message" };
        match self.shape.flavour {
            Flavour::Chat if is_first => {
                value[message] = json!({"role": "assistant", "content": text})
            }
            Flavour::Chat if text.is_empty() && choice.finish.is_some() => {
                value[message] = json!({})
            }
            Flavour::Chat => value[message] = json!({"content": text}),
            Flavour::Text => value["text"] = text.into(),
        }
        value["logprobs"] = json!(has_logprobs.then(|| match self.shape.flavour {
            Flavour::Chat => chat_logprobs(&logprobs),
            Flavour::Text => text_logprobs(&logprobs, &mut choice.text_offset),
        }));
        value["finish_reason"] = json!(choice.finish);
        if self.shape.has_token_ids {
            value["token_ids"] = tokens.into();
            if is_first {
                value["prompt_token_ids"] = json!(self.generation.prompts[index / self.replies]);
            }
        }
        value
    }
}

fn frame(chunk: &Value) -> String {
    format!("data: {chunk}\n\n")
}

/// Part of a character is written as OpenAI writes it, so that two tokens never look alike.
fn spell(token: &Logprob) -> String {
    String::from_utf8(token.bytes.clone())
        .unwrap_or_else(|_| format!("bytes:{}", token.bytes.escape_ascii()))
}

fn chat_logprobs(tokens: &[TokenLogprobs]) -> Value {
    let describe = |token: &Logprob| json!({"id": token.token, "token": spell(token), "logprob": token.logprob, "bytes": token.bytes});
    let entry = |token: &TokenLogprobs| {
        let mut entry = describe(&token.chosen);
        entry["top_logprobs"] = token.top.iter().map(describe).collect();
        entry
    };
    json!({"content": tokens.iter().map(entry).collect::<Value>()})
}

fn text_logprobs(tokens: &[TokenLogprobs], offset: &mut usize) -> Value {
    let alternatives = |token: &TokenLogprobs| {
        let all = token.top.iter().chain([&token.chosen]);
        all.map(|token| (spell(token), token.logprob.into())).collect::<Map<_, _>>()
    };
    let offsets = tokens.iter().map(|token| {
        let is_character_start = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        let characters = token.chosen.bytes.iter().filter(is_character_start).count();
        std::mem::replace(offset, *offset + characters)
    });
    json!({
        "text_offset": offsets.collect::<Value>(),
        "tokens": tokens.iter().map(|token| spell(&token.chosen)).collect::<Value>(),
        "token_logprobs": tokens.iter().map(|token| token.chosen.logprob).collect::<Value>(),
        "top_logprobs": tokens.iter().map(alternatives).collect::<Value>(),
    })
}
