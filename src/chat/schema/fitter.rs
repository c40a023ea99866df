//! Brings a tool into the forms that its template and its grammar need.

use std::collections::HashMap;
use std::sync::Mutex;

use serde_json::Value;

use super::{held, inline, shown};
use crate::cache::Key;
use crate::chat::probe::ToolSupport;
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
