//! The many ways in which a request says what its reply must keep to.

use serde_json::{Map, Value, json};

use super::body::Body;
use crate::shared::protocol::{Constraint, Error, Rules};

const LARGEST_GRAMMAR: usize = 256 << 10;
pub const DEEPEST: usize = 64;

/// llama-server's fields and vLLM's, which every dialect takes, or else `own`, the dialect's.
pub fn read(body: &mut Body, own: Option<Constraint>) -> Result<Option<Constraint>, Error> {
    let mut given = Vec::from_iter(own);
    for (field, kind) in [
        ("grammar", "gbnf"),
        ("json_schema", "json"),
        ("guided_json", "json"),
        ("guided_regex", "regex"),
        ("guided_choice", "choice"),
        ("guided_grammar", "grammar"),
    ] {
        given.extend(of_kind(kind, body.take_value(field), field)?);
    }
    for (kind, value) in body.take::<Map<_, _>>("structured_outputs")?.unwrap_or_default() {
        given.extend(of_kind(&kind, value, &format!("structured_outputs.{kind:.40}"))?);
    }
    // Clients send a schema beside a `response_format` that asks only for JSON.
    let is_any_object = |given: &Constraint| matches!(&given.rules, Rules::Schema(schema) if *schema == any_object());
    if given.len() > 1 && is_any_object(&given[0]) {
        given.remove(0);
    }
    match &given[..] {
        [first, second, ..] => {
            Err(Error::invalid(&second.field, format!("cannot be given with {}", first.field)))
        }
        _ => Ok(given.pop()),
    }
}

fn of_kind(kind: &str, value: Value, field: &str) -> Result<Option<Constraint>, Error> {
    let sized = |text: &str, rules: fn(String) -> Rules| {
        check_size(field, text.len(), depth_of_groups(text))?;
        Ok(Constraint { rules: rules(text.into()), field: field.into() })
    };
    let constraint = match (kind, &value) {
        (_, Value::Null | Value::Bool(false)) => return Ok(None),
        (_, Value::String(text)) if text.is_empty() => return Ok(None),
        // The layout of JSON is fixed here, and there is no other engine to fall back to.
        ("disable_any_whitespace" | "disable_additional_properties" | "disable_fallback", _) => {
            return Ok(None);
        }
        ("json", Value::String(text)) => schema(
            serde_json::from_str(text).map_err(|reason| Error::invalid(field, reason))?,
            field,
        ),
        ("json", _) => schema(value, field),
        ("json_object", _) => schema(any_object(), field),
        ("regex", Value::String(regex)) => sized(regex, Rules::Regex),
        ("choice", Value::Array(all)) if !all.is_empty() && all.iter().all(Value::is_string) => {
            let quoted: Vec<_> = all.iter().map(Value::to_string).collect();
            sized(&format!("start: {}", quoted.join(" | ")), Rules::Lark)
        }
        ("grammar", Value::String(rules)) if !rules.contains("::=") => sized(rules, Rules::Lark),
        ("grammar" | "gbnf", Value::String(rules)) => sized(rules, Rules::Gbnf),
        ("choice", _) => Err(Error::invalid(field, "must be a list of strings")),
        ("regex" | "grammar" | "gbnf", _) => Err(Error::invalid(field, "must be a string")),
        _ => Err(Error::invalid(field, "is not supported here; leave it out")),
    };
    constraint.map(Some)
}

pub fn any_object() -> Value {
    json!({"type": "object"})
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
        (Some("json_object"), None) => schema(any_object(), field).map(Some),
        _ => Err(Error::invalid(
            field,
            "must have the type text, json_object, or json_schema with a schema",
        )),
    }
}

pub fn schema(schema: Value, field: &str) -> Result<Constraint, Error> {
    if !schema.is_object() {
        return Err(Error::invalid(field, "a schema must be a JSON object"));
    }
    check_size(field, schema.to_string().len(), depth(&schema))
        .map(|()| Constraint { rules: Rules::Schema(schema), field: field.into() })
}

fn depth_of_groups(rules: &str) -> usize {
    // Groups are counted outside literals, character classes and comments.
    let mut depth = 0usize;
    let mut deepest = 0;
    let mut closer = None;
    let mut is_escaped = false;
    for byte in rules.bytes() {
        match (closer, byte) {
            _ if std::mem::take(&mut is_escaped) => {}
            (Some(b'"' | b']'), b'\\') => is_escaped = true,
            (Some(b'\n'), b'\r') => closer = None,
            (Some(awaited), _) if byte == awaited => closer = None,
            (Some(_), _) => {}
            (None, b'"') => closer = Some(b'"'),
            (None, b'[') => closer = Some(b']'),
            (None, b'#') => closer = Some(b'\n'),
            (None, b'(') => depth += 1,
            (None, b')') => depth = depth.saturating_sub(1),
            (None, _) => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

fn check_size(field: &str, bytes: usize, depth: usize) -> Result<(), Error> {
    let limit = match () {
        () if bytes > LARGEST_GRAMMAR => {
            format!("is larger than the limit of {} KiB", LARGEST_GRAMMAR >> 10)
        }
        () if depth > DEEPEST => {
            format!("is nested deeper than the limit of {DEEPEST}")
        }
        () => return Ok(()),
    };
    Err(Error::invalid(field, limit))
}

pub fn depth(value: &Value) -> usize {
    let items = value.as_array().into_iter().flatten();
    let inner = items.chain(value.as_object().into_iter().flat_map(Map::values)).map(depth).max();
    inner.map_or(0, |inner| inner + 1)
}
