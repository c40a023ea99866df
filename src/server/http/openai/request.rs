//! Reads a completion request of either flavour.

use std::net::SocketAddr;

use super::messages::{has_legacy_tools, read_chat};
use super::reply::{Flavour, Shape};
use crate::server::http::body::Body;
use crate::server::http::fields::{self, MAX_ALTERNATIVES, Own};
use crate::server::http::{constraint, unsupported};
use crate::shared::protocol::{Error, Infill, PromptInput, Request};

/// OpenAI's default for text completions.
const DEFAULT_TEXT_TOKENS: usize = 16;

pub fn read(mut body: Body, flavour: Flavour, peer: SocketAddr) -> Result<(Request, Shape), Error> {
    let limits = &["max_completion_tokens", "max_tokens", "n_predict"];
    let has_limit = limits.iter().any(|field| body.has(field));
    let has_legacy_call = has_legacy_tools(&body);
    let prompts = match flavour {
        Flavour::Chat => {
            unsupported::refuse_field(&body, "echo", &["false"])?;
            vec![PromptInput::Chat(read_chat(&mut body)?)]
        }
        Flavour::Text => read_prompts(&mut body)?,
    };
    if body.peek("best_of") == body.peek("n") {
        body.take_value("best_of");
    }
    let constraint =
        constraint::output_format(&body.take_value("response_format"), "response_format")?;
    let mut request =
        fields::request(&mut body, prompts, peer, Own { limits, stop: "stop", constraint })?;
    request.replies = fields::replies(&mut body, &["n"], request.prompts.len())?;
    request.logprobs = fields::logprobs(&mut body)?;

    let shape = Shape {
        flavour,
        streams: body.flag("stream", false)?,
        has_usage_chunk: body.take_value("stream_options")["include_usage"] == true,
        has_token_ids: body.flag("return_token_ids", false)?,
        echoes: flavour == Flavour::Text && body.flag("echo", false)?,
        has_legacy_call,
        prompt_alternatives: body.count("prompt_logprobs", MAX_ALTERNATIVES)?,
        alternatives: request.logprobs,
    };
    request.reports_progress = shape.streams && body.flag("return_progress", false)?;
    request.prompt_logprobs =
        shape.prompt_alternatives.max(request.logprobs.filter(|_| shape.echoes));
    if flavour == Flavour::Text && !has_limit {
        request.max_tokens = Some(DEFAULT_TEXT_TOKENS);
    }
    Ok((request, shape))
}

fn read_prompts(body: &mut Body) -> Result<Vec<PromptInput>, Error> {
    let prompts = fields::prompts(body, "prompt")?;
    let Some(suffix) = body.take::<String>("suffix")?.filter(|suffix| !suffix.is_empty()) else {
        return Ok(prompts);
    };
    let infill = |prompt| match prompt {
        PromptInput::Text { text, .. } => Ok(PromptInput::Infill(Infill {
            prefix: text,
            suffix: suffix.clone(),
            files: Vec::new(),
        })),
        _ => Err(Error::invalid("prompt", "must be text when there is a suffix")),
    };
    prompts.into_iter().map(infill).collect()
}
