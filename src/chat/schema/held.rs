//! A tool's parameters as llama.cpp can hold a call to them. What it cannot follow is left free,
//! part by part, since one odd keyword must not cost an agent its tool.

use serde_json::{Map, Value, json};
use tracing::warn;

use super::arguments;
use super::walk::{listed, parts, visit, with_parameters};
use crate::llama::schema_to_gbnf;

const TYPES: [&str; 7] = ["object", "array", "string", "integer", "number", "boolean", "null"];
/// llama.cpp writes a rule for each repetition, and refuses a grammar with many more.
const MAX_REPETITIONS: f64 = 256.0;

pub fn held(tool: &Value, mut inlined: Value, names_arguments: bool) -> Value {
    visit(&mut inlined, &mut |part| {
        loosen(part);
        let mut alone = part.clone();
        // Those have been checked already.
        parts(&mut alone).for_each(|inner| *inner = json!({}));
        if let Err(reason) = schema_to_gbnf(&alone.into()) {
            warn!(
                "a part of the tool {} is not held to its schema: {reason}",
                tool["function"]["name"]
            );
            part.clear();
        }
    });
    if names_arguments {
        arguments::allow_free(&mut inlined);
    }
    with_parameters(tool, inlined)
}

fn loosen(schema: &mut Map<String, Value>) {
    let is_type = |name: &Value| TYPES.iter().any(|known| name == known);
    let number = |keyword: &str| schema.get(keyword).and_then(Value::as_f64);
    let bound = |keywords: [&str; 2]| number(keywords[0]).or(number(keywords[1]));
    let is_range = bound(["minimum", "exclusiveMinimum"])
        .zip(bound(["maximum", "exclusiveMaximum"]))
        .is_none_or(|(low, high)| {
            low + 1.0 < high || number("minimum").is_some_and(|low| Some(low) <= number("maximum"))
        });
    let are_counts =
        |low, high| number(low).zip(number(high)).is_none_or(|(low, high)| low <= high);
    let (are_lengths, are_items) =
        (are_counts("minLength", "maxLength"), are_counts("minItems", "maxItems"));
    let is_few = |count: &Value| count.is_u64() && count.as_f64() <= Some(MAX_REPETITIONS);
    schema.retain(|keyword, value| match keyword.as_str() {
        "type" => {
            is_type(value) || (!listed(value).is_empty() && listed(value).iter().all(is_type))
        }
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
            is_range && value.as_f64().is_some_and(|bound| bound.abs() < 1e15)
        }
        "minLength" | "maxLength" => are_lengths && is_few(value),
        "minItems" | "maxItems" => are_items && is_few(value),
        _ => true,
    });
    if let Some(Value::String(pattern)) = schema.get_mut("pattern") {
        *pattern = without_shorthands(pattern);
    }
}

/// llama.cpp knows no `\d`, `\w` or `\s`. A JSON string can hold no space but the plain one unescaped.
fn without_shorthands(pattern: &str) -> String {
    let (mut written, mut is_in_class) = (String::new(), false);
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        let escaped = (character == '\\').then(|| characters.next()).flatten();
        let class = [('d', "0-9"), ('w', "0-9A-Za-z_"), ('s', " ")];
        match class.into_iter().find(|&(letter, _)| Some(letter) == escaped) {
            Some((_, members)) if is_in_class => written += members,
            Some((_, members)) => written.extend(["[", members, "]"]),
            None => written.extend([character].into_iter().chain(escaped)),
        }
        is_in_class = character == '[' || (is_in_class && character != ']');
    }
    written
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shorthands_become_classes() {
        assert_eq!(without_shorthands(r"^\d+[\w.\]]\\d\s$"), r"^[0-9]+[0-9A-Za-z_.\]]\\d[ ]$");
    }
}
