//! Reads a completion request of either flavour. docs/api.md lists the fields and their limits.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::read_chat;
use super::reply::{Flavour, Shape};
use crate::http::body::Body;
use crate::protocol::{Error, Prompt, Request, Sampling, Token};

const MOST_REPLIES: i64 = 128;
const MOST_CHOICES: usize = 1024;
const MOST_ALTERNATIVES: i64 = 100;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
/// OpenAI's default for text completions.
const DEFAULT_TEXT_TOKENS: i64 = 16;

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OnePrompt {
    Text(String),
    Tokens(Vec<Token>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string, a list of token ids, or a list of either")]
enum Prompts {
    One(OnePrompt),
    Many(Vec<OnePrompt>),
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub fn read(mut body: Body, flavour: Flavour, peer: IpAddr) -> Result<(Request, Shape), Error> {
    refuse_unsupported(&mut body)?;
    let (prompts, default_limit) = match flavour {
        Flavour::Chat => (vec![Prompt::Chat(read_chat(&mut body)?)], -1),
        Flavour::Text => (read_prompts(&mut body)?, DEFAULT_TEXT_TOKENS),
    };
    // As in llama-server and Ollama, -1 means no limit, and no seed.
    let limit = body
        .bounded("max_completion_tokens", -1..=i64::MAX)?
        .or(body.bounded("max_tokens", -1..=i64::MAX)?);
    let request = Request {
        prompts,
        replies: body.bounded("n", 1..=MOST_REPLIES)?.unwrap_or(1) as usize,
        max_tokens: limit.unwrap_or(default_limit).try_into().ok(),
        sampling: read_sampling(&mut body)?,
        seed: body
            .bounded("seed", i64::MIN..=i64::MAX)?
            .filter(|&seed| seed != -1)
            .map(|seed| seed as u64),
        logit_bias: read_bias(&mut body)?,
        ignore_eos: body.flag("ignore_eos", false)?,
        stop: read_stops(&mut body)?,
        logprobs: read_logprobs(&mut body)?,
        cache_prompt: body.flag("cache_prompt", true)?,
        client: format!("{peer} {}", body.take::<String>("user")?.unwrap_or_default()),
    };
    if request.choices() > MOST_CHOICES {
        let problem =
            format!("prompts times n may be at most {MOST_CHOICES}, but is {}", request.choices());
        return Err(Error::invalid("prompt", problem));
    }
    let options: StreamOptions = body.take("stream_options")?.unwrap_or_default();
    let shape = Shape {
        flavour,
        streams: body.flag("stream", false)?,
        has_usage_chunk: options.include_usage == Some(true),
        has_token_ids: body.flag("return_token_ids", false)?,
    };
    Ok((request, shape))
}

/// Ignoring one of these would return something other than what was asked for.
fn refuse_unsupported(body: &mut Body) -> Result<(), Error> {
    type IsHarmless = fn(&Value) -> bool;
    let promises: [(&str, IsHarmless); 7] = [
        ("response_format", |format| format["type"] == "text"),
        ("tool_choice", |choice| choice == "auto" || choice == "none"),
        ("grammar", |grammar| grammar == ""),
        ("json_schema", |_| false),
        ("suffix", |suffix| suffix == ""),
        ("echo", |echo| echo == false),
        ("prompt_logprobs", |_| false),
    ];
    for (field, is_harmless) in promises {
        if body.take(field)?.is_some_and(|value| !is_harmless(&value)) {
            return Err(Error::invalid(field, "is not supported by this version of longwick"));
        }
    }
    Ok(())
}

fn read_prompts(body: &mut Body) -> Result<Vec<Prompt>, Error> {
    let add_special = body.flag("add_special_tokens", true)?;
    let convert = |prompt| match prompt {
        OnePrompt::Text(text) => Prompt::Text { text, add_special },
        OnePrompt::Tokens(tokens) => Prompt::Tokens(tokens),
    };
    Ok(match body.require("prompt")? {
        Prompts::One(prompt) => vec![convert(prompt)],
        Prompts::Many(prompts) => prompts.into_iter().map(convert).collect(),
    })
}

fn read_sampling(body: &mut Body) -> Result<Sampling, Error> {
    let sampling = Sampling {
        temperature: body.take("temperature")?,
        top_k: body.bounded("top_k", -1..=i64::MAX)?.map(|top_k| top_k.max(0) as usize),
        top_p: body.take("top_p")?,
        min_p: body.take("min_p")?,
        repeat_penalty: body.take("repeat_penalty")?.or(body.take("repetition_penalty")?),
        repeat_last_n: body
            .bounded("repeat_last_n", -1..=i64::MAX)?
            .map(|last| last.try_into().unwrap_or(usize::MAX)),
        presence_penalty: body.take("presence_penalty")?,
        frequency_penalty: body.take("frequency_penalty")?,
    };
    sampling.check().map(|()| sampling)
}

fn read_bias(body: &mut Body) -> Result<Vec<(Token, f32)>, Error> {
    let read = |(token, bias): (String, Value)| {
        let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32);
        let problem =
            || format!("must map token ids to numbers from -100 to 100, and {token:.40} does not");
        token.parse().ok().zip(bias).ok_or_else(|| Error::invalid("logit_bias", problem()))
    };
    body.take::<Map<_, _>>("logit_bias")?.unwrap_or_default().into_iter().map(read).collect()
}

fn read_stops(body: &mut Body) -> Result<Vec<String>, Error> {
    let stops = match body.take("stop")? {
        None => Vec::new(),
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
    };
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
        return Err(Error::invalid(
            "stop",
            format!("may hold at most {MOST_STOPS} strings of {LONGEST_STOP} bytes"),
        ));
    }
    Ok(stops)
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
