//! Joins two schemas that one value must keep to.

use serde_json::{Map, Value, json};

use super::walk::{listed, properties};

const ANNOTATIONS: &str = "$schema $id $comment $defs definitions title description default \
    examples deprecated readOnly writeOnly discriminator";

pub fn is_annotation(keyword: &str) -> bool {
    ANNOTATIONS.split(' ').any(|known| known == keyword)
}

/// Returns whether `schema` now says all that both said. Where they disagree, its own word stands.
pub fn merge(schema: &mut Map<String, Value>, part: &Value) -> bool {
    let Value::Object(fields) = part else { return part == true };
    // `additionalProperties` and `items` depend on what stands beside them.
    let mut is_exact = !shuts_out(schema, fields) && !shuts_out(fields, schema);
    let mut later = Vec::new();
    for (keyword, value) in fields.iter().filter(|(keyword, _)| !is_annotation(keyword)) {
        let own = schema.entry(keyword).or_insert_with(|| value.clone());
        match (keyword.as_str(), own) {
            (_, own) if own == value => {}
            ("properties", Value::Object(own)) => {
                for (key, more) in properties(part) {
                    let same = own.entry(key).or_insert_with(|| more.clone());
                    if same != more {
                        *same = json!({"allOf": [same, more]});
                    }
                }
            }
            ("required" | "allOf", Value::Array(own)) => own.extend_from_slice(listed(value)),
            ("$ref", _) => later.push(json!({keyword: value})),
            ("minimum" | "minLength" | "minItems", own) if own.is_number() && value.is_number() => {
                *own = if own.as_f64() < value.as_f64() { value.clone() } else { own.take() };
            }
            ("maximum" | "maxLength" | "maxItems", own) if own.is_number() && value.is_number() => {
                *own = if own.as_f64() > value.as_f64() { value.clone() } else { own.take() };
            }
            _ => is_exact = false,
        }
    }
    // A second reference is followed once the first has been written out.
    match schema.get_mut("allOf") {
        Some(Value::Array(all)) => all.extend(later),
        _ if later.is_empty() => {}
        _ => _ = schema.insert("allOf".into(), later.into()),
    }
    is_exact
}

fn shuts_out(schema: &Map<String, Value>, other: &Map<String, Value>) -> bool {
    let own = schema.get("properties").unwrap_or(&Value::Null);
    let mut keys =
        other.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    let limits = |keyword| schema.get(keyword).is_some_and(|others| others != true);
    (limits("additionalProperties") && keys.any(|key| own.get(key).is_none()))
        || (limits("items")
            && other.contains_key("prefixItems")
            && !schema.contains_key("prefixItems"))
}
