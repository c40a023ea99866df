//! Writes a generation as a response: a list of items, each added, filled and done in turn.

use std::mem::take;

use serde::Serialize;
use serde_json::{Value, json};

use super::request::Kinds;
use super::stored::Keeping;
use super::wire::{Chunk, Failure, Incomplete, Item, Kind, News, Part, Place, Response, Tool};
use crate::server::http::dialect::{Framing, Writer, new_id};
use crate::server::http::error;
use crate::server::http::openai::logprobs::ChatToken;
use crate::shared::protocol::{Error, Event, FinishReason, Piece, Usage};

pub struct ReplyWriter {
    /// Its output is the items that are done.
    response: Response,
    kinds: Kinds,
    keeping: Option<Keeping>,
    open: Option<Item>,
    /// Of the open item.
    text: String,
    logprobs: Vec<ChatToken>,
    /// Of tokens whose text is still to come.
    unsent_logprobs: Vec<ChatToken>,
    chunks: Vec<Chunk>,
    sequence_number: usize,
}

impl ReplyWriter {
    pub fn new(response: Response, kinds: Kinds, keeping: Option<Keeping>) -> Self {
        let (open, text, logprobs, unsent_logprobs, chunks, sequence_number) = Default::default();
        Self {
            response,
            kinds,
            keeping,
            open,
            text,
            logprobs,
            unsent_logprobs,
            chunks,
            sequence_number,
        }
    }

    fn add(&mut self, piece: Piece) {
        let (kind, news) = match (&piece, self.open.as_ref().map(|item| &item.kind)) {
            (Piece::Text(more), Some(Kind::Message { .. })) => {
                self.text += more;
                let logprobs = take(&mut self.unsent_logprobs);
                self.logprobs.extend(logprobs.clone());
                ("output_text.delta", News::TextDelta { delta: more.clone(), logprobs })
            }
            (Piece::Reasoning(more), Some(Kind::Reasoning { .. })) => {
                self.text += more;
                self.unsent_logprobs.clear();
                ("reasoning_text.delta", News::Delta { delta: more.clone() })
            }
            // Its input is still wrapped in JSON, so it is sent when it is whole.
            (Piece::Arguments(more), Some(Kind::CustomToolCall { .. })) => {
                return self.text += more;
            }
            (Piece::Arguments(more), _) => {
                self.text += more;
                ("function_call_arguments.delta", News::Delta { delta: more.clone() })
            }
            (Piece::Text(_), _) => {
                self.begin("msg_", Kind::Message { role: "assistant", content: Vec::new() });
                return self.add(piece);
            }
            (Piece::Reasoning(_), _) => {
                self.begin("rs_", Kind::Reasoning { summary: [], content: Vec::new() });
                return self.add(piece);
            }
            (Piece::Call { id, name }, _) => return self.begin("fc_", self.call(id.clone(), name)),
        };
        self.send_about_item(kind, news);
    }

    fn call(&self, call_id: String, name: &str) -> Kind {
        let plain = Tool { name: name.into(), namespace: None, is_custom: false };
        match self.kinds.get(name).cloned().unwrap_or(plain) {
            tool if tool.is_custom => Kind::CustomToolCall { call_id, tool, input: String::new() },
            tool => Kind::FunctionCall { call_id, tool, arguments: String::new() },
        }
    }

    fn begin(&mut self, prefix: &str, kind: Kind) {
        self.close("completed");
        let item = Item { id: new_id(prefix), kind, status: "in_progress" };
        let output_index = self.response.output.len();
        self.send("output_item.added", None, News::Item { output_index, item: item.clone() });
        self.open = Some(item);
        if let Some(part) = self.part() {
            self.send_about_item("content_part.added", News::Part { part });
        }
    }

    /// The open item's text so far, unless it is a call.
    fn part(&self) -> Option<Part> {
        let text = self.text.clone();
        match self.open.as_ref()?.kind {
            Kind::Message { .. } => {
                Some(Part::OutputText { text, annotations: [], logprobs: self.logprobs.clone() })
            }
            Kind::Reasoning { .. } => Some(Part::ReasoningText { text }),
            Kind::FunctionCall { .. } | Kind::CustomToolCall { .. } => None,
        }
    }

    fn close(&mut self, status: &'static str) {
        let Some(mut item) = self.open.clone() else { return };
        let part = self.part();
        let text = take(&mut self.text);
        let logprobs = take(&mut self.logprobs);
        let (kind, news) = match &mut item.kind {
            Kind::Message { content, .. } => {
                content.extend(part.clone());
                ("output_text.done", News::Text { text, logprobs })
            }
            Kind::Reasoning { content, .. } => {
                content.extend(part.clone());
                ("reasoning_text.done", News::Reasoning { text })
            }
            Kind::FunctionCall { tool, arguments, .. } => {
                arguments.clone_from(&text);
                (
                    "function_call_arguments.done",
                    News::Arguments { name: tool.name.clone(), arguments: text },
                )
            }
            Kind::CustomToolCall { input, .. } => {
                let arguments: Value = serde_json::from_str(&text).unwrap_or_default();
                *input = arguments["input"].as_str().map_or(text, String::from);
                self.send_about_item(
                    "custom_tool_call_input.delta",
                    News::Delta { delta: input.clone() },
                );
                ("custom_tool_call_input.done", News::Input { input: input.clone() })
            }
        };
        self.send_about_item(kind, news);
        if let Some(part) = part {
            self.send_about_item("content_part.done", News::Part { part });
        }
        item.status = status;
        self.open = None;
        let output_index = self.response.output.len();
        self.send("output_item.done", None, News::Item { output_index, item: item.clone() });
        self.response.output.push(item);
    }

    fn finish(&mut self, reason: &FinishReason, usage: &Usage) {
        let status = if reason.is_cut() { "incomplete" } else { "completed" };
        self.close(status);
        self.response.status = status;
        self.response.incomplete_details =
            reason.is_cut().then_some(Incomplete { reason: "max_output_tokens" });
        self.response.usage = Some(usage.into());
    }

    fn send_about_item(&mut self, kind: &str, news: News) {
        let place = self.open.as_ref().map(|item| Place {
            item_id: item.id.clone(),
            output_index: self.response.output.len(),
            content_index: matches!(item.kind, Kind::Message { .. } | Kind::Reasoning { .. })
                .then_some(0),
        });
        self.send(kind, place, news);
    }

    fn send(&mut self, kind: &str, place: Option<Place>, news: News) {
        let chunk = self.chunk(kind, place, news);
        self.chunks.push(chunk);
    }

    fn chunk(&mut self, kind: &str, place: Option<Place>, news: News) -> Chunk {
        self.sequence_number += 1;
        Chunk {
            kind: format!("response.{kind}"),
            sequence_number: self.sequence_number - 1,
            place,
            news,
        }
    }

    fn status_chunk(&mut self, kind: &str) -> Chunk {
        self.chunk(kind, None, News::Response { response: Box::new(self.response.clone()) })
    }
}

impl Writer for ReplyWriter {
    const FRAMING: Framing = Framing::NamedEvents;
    type Chunk = Chunk;

    fn open(&mut self) -> Vec<Chunk> {
        vec![self.status_chunk("created"), self.status_chunk("in_progress")]
    }

    fn event(&mut self, event: Event) -> Vec<Chunk> {
        match event {
            Event::Delta(delta) => {
                self.unsent_logprobs.extend(delta.logprobs.as_ref().map(ChatToken::from));
                delta.pieces.into_iter().for_each(|piece| self.add(piece))
            }
            Event::Finished { reason, usage, .. } => self.finish(&reason, &usage),
            _ => {}
        }
        take(&mut self.chunks)
    }

    /// The last chunk says whether the response is stored.
    async fn settle(&mut self) -> Vec<Chunk> {
        if let Some(keeping) = self.keeping.take() {
            self.response.store = keeping.keep(json!(self.response)).await;
        }
        vec![self.status_chunk(self.response.status)]
    }

    fn heartbeat(&mut self) -> Chunk {
        self.status_chunk("in_progress")
    }

    fn fail(&mut self, error: &Error) -> impl Serialize {
        self.response.status = "failed";
        self.response.error =
            Some(Failure { code: error::code(error), message: error.message.clone() });
        self.status_chunk("failed")
    }

    fn whole(self) -> impl Serialize {
        self.response
    }
}
