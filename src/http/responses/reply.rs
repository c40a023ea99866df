//! Writes a generation as a response: a list of items, each added, filled and done in turn.

use serde_json::{Value, json};

use super::request::Kinds;
use crate::http::dialect::{Framing, Writer, new_id};
use crate::http::{error, merge};
use crate::protocol::{Error, Event, FinishReason, Piece, Usage};

pub struct Reply {
    response: Value,
    kinds: Kinds,
    done: Vec<Value>,
    /// The item being filled, and its text so far.
    open: Option<(Value, String)>,
    chunks: Vec<Value>,
    sequence_number: usize,
}

/// The name of the events that carry an item's text, and that text's field when it is done.
fn channel(item: &Value) -> (&'static str, &'static str) {
    match item["type"].as_str() {
        Some("message") => ("output_text", "text"),
        Some("reasoning") => ("reasoning_text", "text"),
        Some("function_call") => ("function_call_arguments", "arguments"),
        _ => ("custom_tool_call_input", "input"),
    }
}

fn part(item: &Value, text: &str) -> Value {
    match channel(item).0 {
        "output_text" => {
            json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
        }
        kind => json!({"type": kind, "text": text}),
    }
}

impl Reply {
    pub fn new(response: Value, kinds: Kinds) -> Self {
        Self {
            response,
            kinds,
            done: Vec::new(),
            open: None,
            chunks: Vec::new(),
            sequence_number: 0,
        }
    }

    fn add(&mut self, piece: Piece) {
        let is_open = |kind: &str| self.open.as_ref().is_some_and(|(item, _)| item["type"] == kind);
        let (new_item, text) = match piece {
            Piece::Text(text) => {
                let item = || json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []});
                ((!is_open("message")).then(item), text)
            }
            Piece::Reasoning(text) => {
                let item = || json!({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []});
                ((!is_open("reasoning")).then(item), text)
            }
            Piece::Call { id, name } => {
                let mut item = self
                    .kinds
                    .get(&name)
                    .cloned()
                    .unwrap_or_else(|| json!({"type": "function_call", "name": name}));
                let field = channel(&item).1;
                merge(&mut item, json!({"id": new_id("fc_"), "call_id": id, field: ""}));
                return self.begin(item);
            }
            Piece::Arguments(text) => (None, text),
        };
        new_item.into_iter().for_each(|item| self.begin(item));
        let Some((item, so_far)) = &mut self.open else { return };
        *so_far += &text;
        // A custom tool's input is still wrapped in JSON, so it is sent when it is whole.
        if item["type"] != "custom_tool_call" {
            let item = item.clone();
            self.send_text(&item, "delta", "delta", &text);
        }
    }

    fn begin(&mut self, mut item: Value) {
        self.close("completed");
        item["status"] = "in_progress".into();
        self.send("output_item.added", json!({"output_index": self.done.len(), "item": item}));
        if item["type"] == "message" {
            self.send_about(&item, "content_part.added", json!({"part": part(&item, "")}));
        }
        self.open = Some((item, String::new()));
    }

    fn close(&mut self, status: &str) {
        let Some((mut item, mut text)) = self.open.take() else { return };
        let field = channel(&item).1;
        if item["type"] == "custom_tool_call" {
            let arguments: Value = serde_json::from_str(&text).unwrap_or_default();
            text = arguments["input"].as_str().map_or(text, String::from);
            self.send_text(&item, "delta", "delta", &text);
        }
        self.send_text(&item, "done", field, &text);
        if item["type"] == "message" {
            self.send_about(&item, "content_part.done", json!({"part": part(&item, &text)}));
        }
        match field {
            "text" => item["content"] = json!([part(&item, &text)]),
            _ => item[field] = text.into(),
        }
        item["status"] = status.into();
        self.send("output_item.done", json!({"output_index": self.done.len(), "item": item}));
        self.done.push(item);
    }

    fn send_text(&mut self, item: &Value, stage: &str, field: &str, text: &str) {
        let mut fields = json!({field: text});
        if item["type"] == "message" {
            fields["logprobs"] = json!([]);
        }
        self.send_about(item, &format!("{}.{stage}", channel(item).0), fields);
    }

    fn send_about(&mut self, item: &Value, kind: &str, mut fields: Value) {
        merge(&mut fields, json!({"item_id": item["id"], "output_index": self.done.len()}));
        if item["content"].is_array() {
            fields["content_index"] = 0.into();
        }
        self.send(kind, fields);
    }

    fn send(&mut self, kind: &str, fields: Value) {
        let chunk = self.chunk(kind, fields);
        self.chunks.push(chunk);
    }

    fn chunk(&mut self, kind: &str, fields: Value) -> Value {
        let mut chunk =
            json!({"type": format!("response.{kind}"), "sequence_number": self.sequence_number});
        self.sequence_number += 1;
        merge(&mut chunk, fields);
        chunk
    }

    fn status_chunk(&mut self, kind: &str) -> Value {
        self.response["output"] = self.done.clone().into();
        self.chunk(kind, json!({"response": self.response}))
    }
}

fn counts(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    })
}

impl Writer for Reply {
    const FRAMING: Framing = Framing::NamedEvents;

    fn open(&mut self) -> Vec<Value> {
        vec![self.status_chunk("created"), self.status_chunk("in_progress")]
    }

    fn event(&mut self, event: Event) -> Vec<Value> {
        match event {
            Event::Delta(delta) => delta.pieces.into_iter().for_each(|piece| self.add(piece)),
            Event::Finished { reason, usage, .. } => {
                let is_cut = reason == FinishReason::Length;
                let status = if is_cut { "incomplete" } else { "completed" };
                self.close(status);
                let details = is_cut.then(|| json!({"reason": "max_output_tokens"}));
                merge(
                    &mut self.response,
                    json!({"status": status, "incomplete_details": details, "usage": counts(&usage)}),
                );
                let last = self.status_chunk(status);
                self.chunks.push(last);
            }
            _ => {}
        }
        std::mem::take(&mut self.chunks)
    }

    fn keep_alive(&mut self) -> Value {
        self.status_chunk("in_progress")
    }

    fn fail(&mut self, error: &Error) -> Value {
        let details = json!({"code": error::code(error), "message": error.message});
        merge(&mut self.response, json!({"status": "failed", "error": details}));
        self.status_chunk("failed")
    }

    fn whole(self) -> Value {
        self.response
    }
}
