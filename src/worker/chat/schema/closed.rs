//! Keeps a model from adding keys that a schema does not name.

use serde_json::Value;

use super::walk::{listed, visit};

/// JSON Schema allows any further key unless told otherwise, which few who write one intend. So an
/// object that lists its properties gets no others. Every reply then still keeps to the schema.
pub fn closed(schema: &Value) -> Value {
    let mut closed = schema.clone();
    let mut is_composed = false;
    visit(&mut closed, &mut |part| {
        let has = |keywords: &[&str]| keywords.iter().any(|&keyword| part.contains_key(keyword));
        is_composed |= has(&["allOf", "oneOf"])
            || (has(&["anyOf", "$ref"]) && has(&["properties", "required"]));
        let named = part.get("properties").and_then(Value::as_object).filter(|all| !all.is_empty());
        let mut required =
            part.get("required").map_or(&[][..], listed).iter().filter_map(Value::as_str);
        if named.is_some_and(|named| required.all(|name| named.contains_key(name)))
            && !has(&["additionalProperties", "patternProperties", "minProperties"])
        {
            part.insert("additionalProperties".into(), false.into());
        }
    });
    // Where several schemas describe one object, closing one would shut out the keys of the others.
    if is_composed { schema.clone() } else { closed }
}
