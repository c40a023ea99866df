//! JSON schemas, for their three readers: a template, llama.cpp's grammars for calls, and llguidance.

pub mod arguments;
pub mod bare_strings;
mod closed;
mod held;
mod inline;
mod shown;

use std::collections::HashMap;
use std::sync::Mutex;

use serde_json::{Map, Value};

pub use self::closed::closed;
use super::probe::ToolSupport;
use crate::cache::Key;
use crate::llama::Template;

/// Agents send the same tools at every turn, and fitting one takes several renderings.
const MAX_REMEMBERED: usize = 2048;

#[derive(Clone)]
pub struct FittedTool {
    /// In a form of which the template shows every part.
    pub shown: Value,
    /// In a form that llama.cpp can make a grammar of.
    pub held: Value,
}

#[derive(Default)]
pub struct Fitter(Mutex<HashMap<Key, FittedTool>>);

impl Fitter {
    pub fn fit(&self, tool: &Value, template: &Template, support: &ToolSupport) -> FittedTool {
        let known = || self.0.lock().expect("nothing panics while holding the tools");
        let key = Key::of(&[tool.to_string().as_bytes()]);
        if let Some(fitted) = known().get(&key) {
            return fitted.clone();
        }
        let inlined = inline::inlined(&tool["function"]["parameters"]);
        let fitted = FittedTool {
            shown: match support.lists_tools {
                true => shown::shown(tool, &inlined, template),
                false => tool.clone(),
            },
            held: held::held(tool, inlined, support.names_arguments),
        };
        let mut known = known();
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        known.insert(key, fitted.clone());
        fitted
    }
}

pub fn with_parameters(tool: &Value, parameters: Value) -> Value {
    let mut tool = tool.clone();
    tool["function"]["parameters"] = parameters;
    tool
}

/// The schemas directly inside one. Values such as a `default` may look like schemas, and are not.
fn parts(schema: &mut Map<String, Value>) -> impl Iterator<Item = &mut Value> {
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
fn visit(schema: &mut Value, act: &mut impl FnMut(&mut Map<String, Value>)) {
    if let Value::Object(schema) = schema {
        parts(schema).for_each(|part| visit(part, act));
        act(schema);
    }
}

fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

fn listed(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
