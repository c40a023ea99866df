//! Request fields that the dialects share, with their limits. docs/api.md lists them.

use std::net::SocketAddr;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::Body;
use crate::protocol::{Constraint, Error, Prompt, Request, Rules, Sampling, Token};

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
const LARGEST_GRAMMAR: usize = 256 << 10;
const DEEPEST_GRAMMAR: usize = 64;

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

/// A request with the fields that every dialect takes. `limit` and `stop` are the dialect's names.
pub fn request(
    body: &mut Body,
    prompts: Vec<Prompt>,
    peer: SocketAddr,
    limit: &[&str],
    stop: &str,
) -> Result<Request, Error> {
    let mut max_tokens = None;
    for field in limit {
        // As in llama-server and Ollama, a negative count means no limit, and -1 no seed.
        max_tokens = max_tokens.or(body.bounded(field, -2..=i64::MAX)?);
    }
    let seed = body.bounded("seed", i64::MIN..=i64::MAX)?.filter(|&seed| seed != -1);
    let grammar = body.take::<String>("grammar")?.filter(|rules| !rules.is_empty());
    let schema = body.take("json_schema")?.map(|value| schema(value, "json_schema"));
    Ok(Request {
        max_tokens: max_tokens.and_then(|count| count.try_into().ok()),
        sampling: sampling(body)?,
        seed: seed.map(|seed| seed as u64),
        logit_bias: bias(body)?,
        ignore_eos: body.flag("ignore_eos", false)?,
        stop: stops(body, stop)?,
        constraint: grammar.map(gbnf).or(schema).transpose()?,
        cache_prompt: body.flag("cache_prompt", true)?,
        client: format!("{} {}", peer.ip(), body.take::<String>("user")?.unwrap_or_default()),
        ..Request::new(prompts)
    })
}

pub fn prompts(body: &mut Body, field: &str) -> Result<Vec<Prompt>, Error> {
    let add_special = body.flag("add_special_tokens", true)?;
    let convert = |prompt| match prompt {
        OnePrompt::Text(text) => Prompt::Text { text, add_special },
        OnePrompt::Tokens(tokens) => Prompt::Tokens(tokens),
    };
    Ok(match body.require(field)? {
        Prompts::One(prompt) => vec![convert(prompt)],
        Prompts::Many(prompts) => prompts.into_iter().map(convert).collect(),
    })
}

/// OpenAI's `response_format`, and the flatter forms that the other dialects have.
pub fn output_format(format: &Value, field: &str) -> Result<Option<Constraint>, Error> {
    let given = [&format["json_schema"]["schema"], &format["schema"]]
        .into_iter()
        .find(|schema| !schema.is_null());
    match (format["type"].as_str(), given) {
        _ if format.is_null() => Ok(None),
        (Some("text"), _) => Ok(None),
        (Some("json_object" | "json_schema"), Some(given)) => {
            schema(given.clone(), field).map(Some)
        }
        (Some("json_object"), None) => schema(json!({"type": "object"}), field).map(Some),
        _ => Err(Error::invalid(
            field,
            "must have the type text, json_object, or json_schema with a schema",
        )),
    }
}

pub fn schema(schema: Value, field: &str) -> Result<Constraint, Error> {
    fn depth(value: &Value) -> usize {
        let items = value.as_array().into_iter().flatten();
        let inner =
            items.chain(value.as_object().into_iter().flat_map(Map::values)).map(depth).max();
        inner.map_or(0, |inner| inner + 1)
    }
    if !schema.is_object() {
        return Err(Error::invalid(field, "a schema must be a JSON object"));
    }
    check_size(field, schema.to_string().len(), depth(&schema))
        .map(|()| Constraint { rules: Rules::Schema(schema), field: field.into() })
}

fn gbnf(rules: String) -> Result<Constraint, Error> {
    // Groups are counted outside literals, character classes and comments.
    let (mut depth, mut deepest, mut closer, mut is_escaped) = (0usize, 0, None, false);
    for byte in rules.bytes() {
        match (closer, byte) {
            _ if std::mem::take(&mut is_escaped) => {}
            (Some(b'"' | b']'), b'\\') => is_escaped = true,
            (Some(b'\n'), b'\r') => closer = None,
            (Some(awaited), _) => closer = closer.filter(|_| byte != awaited),
            (None, b'"') => closer = Some(b'"'),
            (None, b'[') => closer = Some(b']'),
            (None, b'#') => closer = Some(b'\n'),
            (None, b'(') => depth += 1,
            (None, b')') => depth = depth.saturating_sub(1),
            (None, _) => {}
        }
        deepest = deepest.max(depth);
    }
    check_size("grammar", rules.len(), deepest)
        .map(|()| Constraint { rules: Rules::Gbnf(rules), field: "grammar".into() })
}

fn check_size(field: &str, bytes: usize, depth: usize) -> Result<(), Error> {
    let limit = match () {
        () if bytes > LARGEST_GRAMMAR => {
            format!("is larger than the limit of {} KiB", LARGEST_GRAMMAR >> 10)
        }
        () if depth > DEEPEST_GRAMMAR => {
            format!("is nested deeper than the limit of {DEEPEST_GRAMMAR}")
        }
        () => return Ok(()),
    };
    Err(Error::invalid(field, limit))
}

fn sampling(body: &mut Body) -> Result<Sampling, Error> {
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

fn bias(body: &mut Body) -> Result<Vec<(Token, f32)>, Error> {
    let read = |(token, bias): (String, Value)| {
        let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32);
        let problem =
            || format!("must map token ids to numbers from -100 to 100, and {token:.40} does not");
        token.parse().ok().zip(bias).ok_or_else(|| Error::invalid("logit_bias", problem()))
    };
    body.take::<Map<_, _>>("logit_bias")?.unwrap_or_default().into_iter().map(read).collect()
}

fn stops(body: &mut Body, field: &str) -> Result<Vec<String>, Error> {
    let stops = match body.take(field)? {
        None => Vec::new(),
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
    };
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
        return Err(Error::invalid(
            field,
            format!("may hold at most {MOST_STOPS} strings of {LONGEST_STOP} bytes"),
        ));
    }
    Ok(stops)
}
