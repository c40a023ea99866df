//! Ways through a schema.

use serde_json::{Map, Value};

pub fn with_parameters(tool: &Value, parameters: Value) -> Value {
    let mut tool = tool.clone();
    tool["function"]["parameters"] = parameters;
    tool
}

/// The schemas directly inside one. Values such as a `default` may look like schemas, and are not.
pub fn parts(schema: &mut Map<String, Value>) -> impl Iterator<Item = &mut Value> {
    schema.iter_mut().flat_map(|(keyword, value)| match (keyword.as_str(), value) {
        ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
            named.values_mut().collect()
        }
        ("allOf" | "anyOf" | "oneOf" | "items" | "prefixItems", Value::Array(listed)) => {
            listed.iter_mut().collect()
        }
        ("items", one) | ("additionalProperties", one @ Value::Object(_)) => vec![one],
        _ => Vec::new(),
    })
}

/// Visits a schema and all inside it, the inner ones first.
pub fn visit(schema: &mut Value, act: &mut impl FnMut(&mut Map<String, Value>)) {
    if let Value::Object(schema) = schema {
        parts(schema).for_each(|part| visit(part, act));
        act(schema);
    }
}

pub fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

pub fn listed(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
