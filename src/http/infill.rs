//! `/infill`, as llama-server has it for editors' plug-ins.

use axum::response::Response;
use serde_json::{Value, json};

use super::body::Body;
use super::dialect::{self, Framing, Writer};
use super::generation::Generation;
use super::transcript::{each, text};
use super::{Peer, Shared, error, fields, openai};
use crate::protocol::{Error, Event, FinishReason, Infill, Piece, Prompt};

pub async fn infill(app: Shared, peer: Peer, mut body: Body) -> Result<Response, Error> {
    let model = app.model(&mut body)?;
    let extra = body.value("input_extra");
    let file = |(file, field): (&Value, String)| {
        let name = text(&file["filename"]).unwrap_or_default();
        text(&file["text"])
            .map(|text| (name, text))
            .ok_or_else(|| Error::invalid(&field, "needs a text"))
    };
    let infill = Infill {
        prefix: body.require::<String>("input_prefix")?
            + &body.take::<String>("prompt")?.unwrap_or_default(),
        suffix: body.require("input_suffix")?,
        files: each(&extra, "input_extra")?.map(file).collect::<Result<_, _>>()?,
    };
    let request = fields::request(
        &mut body,
        vec![Prompt::Infill(infill)],
        *peer,
        &["n_predict", "max_tokens"],
        "stop",
    )?;
    let streams = body.flag("stream", false)?;
    let reply = Reply {
        text: String::new(),
        ending: json!({"model": model.name, "content": "", "stop": true}),
    };
    dialect::respond(&app, Generation::start(&app, &model, request).await?, reply, streams).await
}

struct Reply {
    text: String,
    ending: Value,
}

impl Writer for Reply {
    const FRAMING: Framing = Framing::Events;

    fn event(&mut self, event: Event) -> Vec<Value> {
        match event {
            Event::Delta(delta) => {
                let texts = delta.pieces.into_iter().filter_map(|piece| {
                    if let Piece::Text(text) = piece { Some(text) } else { None }
                });
                texts
                    .inspect(|text| self.text += text)
                    .map(|text| json!({"content": text, "stop": false}))
                    .collect()
            }
            Event::Finished { reason, usage, .. } => {
                let (kind, word) = match reason {
                    FinishReason::StopString(word) => ("word", word),
                    FinishReason::Length => ("limit", String::new()),
                    FinishReason::End | FinishReason::ToolCalls => ("eos", String::new()),
                };
                super::merge(
                    &mut self.ending,
                    json!({
                        "stop_type": kind,
                        "stopping_word": word,
                        "truncated": false,
                        "tokens_predicted": usage.completion_tokens,
                        "tokens_evaluated": usage.prompt_tokens,
                        "tokens_cached": usage.cached_tokens,
                        "timings": openai::usage::report(&[*usage], 1)["timings"],
                    }),
                );
                vec![self.ending.clone()]
            }
            _ => Vec::new(),
        }
    }

    fn keep_alive(&mut self) -> Value {
        json!({"content": "", "stop": false})
    }

    fn fail(&mut self, error: &Error) -> Value {
        error::body(error)
    }

    fn whole(mut self) -> Value {
        self.ending["content"] = self.text.into();
        self.ending
    }
}
