//! Request fields that the dialects share, with their limits. docs/api.md lists them.

use std::net::SocketAddr;

use serde::Deserialize;

use super::body::Body;
use super::{caller, constraint, sampling, unsupported};
use crate::shared::protocol::{Constraint, Error, PromptInput, PromptPart, Request, Token};

const MAX_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
const MAX_REPLIES: i64 = 128;
const MAX_CHOICES: usize = 1024;
pub const MAX_ALTERNATIVES: i64 = 100;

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
    Parts(Mixed),
}

/// Texts and token ids in one list. Texts alone would be a prompt each.
#[derive(Deserialize)]
#[serde(try_from = "Vec<PromptPart>")]
struct Mixed(Vec<PromptPart>);

impl TryFrom<Vec<PromptPart>> for Mixed {
    type Error = &'static str;

    fn try_from(parts: Vec<PromptPart>) -> Result<Self, Self::Error> {
        let has_token = parts.iter().any(|part| matches!(part, PromptPart::Token(_)));
        has_token.then_some(Self(parts)).ok_or("it has no token id")
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string, a list of token ids, or a list of either")]
enum Prompts {
    One(OnePrompt),
    Many(Vec<OnePrompt>),
}

/// What differs between dialects in the fields that they share.
pub struct Own<'a> {
    /// The names of the limit on a reply's tokens.
    pub limits: &'a [&'a str],
    pub stop: &'a str,
    pub constraint: Option<Constraint>,
}

/// A request with the fields that every dialect takes.
pub fn request(
    body: &mut Body,
    prompts: Vec<PromptInput>,
    peer: SocketAddr,
    own: Own,
) -> Result<Request, Error> {
    unsupported::refuse(body)?;
    let mut max_tokens = None;
    for field in own.limits {
        // As in llama-server and Ollama, a negative count means no limit, and -1 no seed.
        max_tokens = max_tokens.or(body.bounded(field, -2..=i64::MAX)?);
    }
    let seed = body.bounded("seed", i64::MIN..=i64::MAX)?.filter(|&seed| seed != -1);
    let mut request = Request {
        max_tokens: max_tokens.and_then(|count| count.try_into().ok()),
        sampling: sampling::read(body)?,
        seed: seed.map(|seed| seed as u64),
        ignore_eos: body.flag("ignore_eos", false)?,
        stop: stops(body, own.stop)?,
        stop_tokens: body.take("stop_token_ids")?.unwrap_or_default(),
        constraint: constraint::read(body, own.constraint)?,
        cache_prompt: body.flag("cache_prompt", true)?,
        partition: caller::partition(),
        retention: body.retention,
        client: format!(
            "{} {} {}",
            caller::partition().owner.0,
            peer.ip(),
            body.take::<String>("user")?.unwrap_or_default()
        ),
        ..Request::new(prompts)
    };
    sampling::read_bias(body, &mut request)?;
    if request.stop_tokens.len() > MAX_STOPS {
        return Err(Error::invalid("stop_token_ids", format!("may hold at most {MAX_STOPS}")));
    }
    if body.has("dry_sequence_breakers") {
        request.dry_breakers = stops(body, "dry_sequence_breakers")?;
    }
    Ok(request)
}

pub fn prompts(body: &mut Body, field: &str) -> Result<Vec<PromptInput>, Error> {
    let add_special = body.flag("add_special_tokens", true)?;
    let convert = |prompt| match prompt {
        OnePrompt::Text(text) => PromptInput::Text { text, add_special },
        OnePrompt::Tokens(tokens) => PromptInput::Tokens(tokens),
        OnePrompt::Parts(Mixed(parts)) => PromptInput::Parts { parts, add_special },
    };
    Ok(match body.require(field)? {
        Prompts::One(prompt) => vec![convert(prompt)],
        Prompts::Many(prompts) => prompts.into_iter().map(convert).collect(),
    })
}

/// A switch with `top_logprobs` beside it, or the count itself.
pub fn logprobs(body: &mut Body) -> Result<Option<usize>, Error> {
    let alternatives = body.count("top_logprobs", MAX_ALTERNATIVES)?;
    match body.peek("logprobs").as_bool() {
        Some(is_wanted) => Ok(is_wanted.then(|| alternatives.unwrap_or(0))),
        None => body.count("logprobs", MAX_ALTERNATIVES),
    }
}

/// How many replies each prompt gets, under any of these names.
pub fn replies(body: &mut Body, names: &[&str], prompts: usize) -> Result<usize, Error> {
    let field = names.iter().find(|field| body.has(field)).unwrap_or(&names[0]);
    let replies = body.bounded(field, 1..=MAX_REPLIES)?.unwrap_or(1) as usize;
    match prompts * replies {
        ..=MAX_CHOICES => Ok(replies),
        choices => Err(Error::invalid(
            "prompt",
            format!("prompts times n may be at most {MAX_CHOICES}, but is {choices}"),
        )),
    }
}

fn stops(body: &mut Body, field: &str) -> Result<Vec<String>, Error> {
    let stops = match body.take(field)? {
        None => Vec::new(),
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
        return Err(Error::invalid(
            field,
            format!("may hold at most {MAX_STOPS} strings of {LONGEST_STOP} bytes"),
        ));
    }
    Ok(stops)
}
