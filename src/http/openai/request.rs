//! Reads a completion request of either flavour.

use std::net::SocketAddr;

use serde_json::Value;

use super::read_chat;
use super::reply::{Flavour, Shape};
use crate::http::body::Body;
use crate::http::fields;
use crate::protocol::{Error, Infill, Prompt, Request};

const MOST_REPLIES: i64 = 128;
const MOST_CHOICES: usize = 1024;
const MOST_ALTERNATIVES: i64 = 100;
/// OpenAI's default for text completions.
const DEFAULT_TEXT_TOKENS: usize = 16;

pub fn read(mut body: Body, flavour: Flavour, peer: SocketAddr) -> Result<(Request, Shape), Error> {
    let limits = ["max_completion_tokens", "max_tokens"];
    let has_limit = limits.iter().any(|field| body.has(field));
    let prompts = match flavour {
        Flavour::Chat => vec![Prompt::Chat(read_chat(&mut body)?)],
        Flavour::Text => read_prompts(&mut body)?,
    };
    let mut request = fields::request(&mut body, prompts, peer, &limits, "stop")?;
    request.replies = body.bounded("n", 1..=MOST_REPLIES)?.unwrap_or(1) as usize;
    request.logprobs = read_logprobs(&mut body)?;
    request.constraint = request
        .constraint
        .or(fields::output_format(&body.value("response_format"), "response_format")?);
    if request.choices() > MOST_CHOICES {
        let problem =
            format!("prompts times n may be at most {MOST_CHOICES}, but is {}", request.choices());
        return Err(Error::invalid("prompt", problem));
    }

    let shape = Shape {
        flavour,
        streams: body.flag("stream", false)?,
        has_usage_chunk: body.value("stream_options")["include_usage"] == true,
        has_token_ids: body.flag("return_token_ids", false)?,
        echoes: flavour == Flavour::Text && body.flag("echo", false)?,
        prompt_alternatives: body
            .bounded("prompt_logprobs", 0..=MOST_ALTERNATIVES)?
            .map(|count| count as usize),
        alternatives: request.logprobs,
    };
    request.prompt_logprobs =
        shape.prompt_alternatives.max(request.logprobs.filter(|_| shape.echoes));
    if flavour == Flavour::Text && !has_limit {
        request.max_tokens = Some(DEFAULT_TEXT_TOKENS);
    }
    Ok((request, shape))
}

fn read_prompts(body: &mut Body) -> Result<Vec<Prompt>, Error> {
    let prompts = fields::prompts(body, "prompt")?;
    let Some(suffix) = body.take::<String>("suffix")?.filter(|suffix| !suffix.is_empty()) else {
        return Ok(prompts);
    };
    let infill = |prompt| match prompt {
        Prompt::Text { text, .. } => {
            Ok(Prompt::Infill(Infill { prefix: text, suffix: suffix.clone(), files: Vec::new() }))
        }
        _ => Err(Error::invalid("prompt", "must be text when there is a suffix")),
    };
    prompts.into_iter().map(infill).collect()
}

/// Chat has a switch and `top_logprobs`; text completions put the count in `logprobs`.
fn read_logprobs(body: &mut Body) -> Result<Option<usize>, Error> {
    let alternatives = body.bounded("top_logprobs", 0..=MOST_ALTERNATIVES)?;
    let count = match body.take::<Value>("logprobs")? {
        None | Some(Value::Bool(false)) => None,
        Some(Value::Bool(true)) => Some(alternatives.unwrap_or(0)),
        Some(count) => Some(
            count.as_i64().filter(|count| (0..=MOST_ALTERNATIVES).contains(count)).ok_or_else(
                || {
                    Error::invalid(
                        "logprobs",
                        format!("must be true, false or a count from 0 to {MOST_ALTERNATIVES}"),
                    )
                },
            )?,
        ),
    };
    Ok(count.map(|count| count as usize))
}
