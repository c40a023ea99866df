//! Brings a tool into the forms that its template and its grammar need.

use serde_json::Value;

use super::{held, inline, shown};
use crate::chat::memo::Memo;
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
pub struct Fitter(Memo<FittedTool, MAX_REMEMBERED>);

impl Fitter {
    pub fn fit(&self, tool: &Value, template: &Template, support: &ToolSupport) -> FittedTool {
        self.0.get(tool, || {
            let inlined = inline::inlined(&tool["function"]["parameters"]);
            FittedTool {
                shown: match support.lists_tools {
                    true => shown::shown(tool, &inlined, template),
                    false => tool.clone(),
                },
                held: held::held(tool, inlined, support.names_arguments),
            }
        })
    }
}
