//! The ways of writing tool calls, for templates that do not write past calls themselves.

use anyhow::Result;
use serde_json::json;

use crate::llama::{Derived, Template};
use crate::protocol::ToolCall;

/// Stands before the reply where markers are looked for, so that one can be forbidden only there.
pub const REPLY_START: &str = "\0";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CallStyle {
    /// Each call as JSON in `<tool_call>` tags. SmolLM3 writes this, and other models are taught it.
    Tagged,
    /// A marker and then a JSON list, as Granite 3 writes.
    Listed,
    /// A list of Python calls between markers, as LFM2 writes.
    Pythonic,
}

impl CallStyle {
    /// The style that a template asks its model for, going by the markers in its source.
    pub fn of_template(source: &str) -> Option<Self> {
        let hints = [
            ("<tool_call>", Self::Tagged),
            ("<|tool_call|>", Self::Listed),
            ("<|tool_list_start|>", Self::Pythonic),
        ];
        hints.into_iter().find(|(hint, _)| source.contains(hint)).map(|(_, style)| style)
    }

    /// How a model that has not been trained to call is told to.
    pub const LESSON: &str =
        "<tool_call>\n{\"name\": \"its name\", \"arguments\": {...}}\n</tool_call>";

    /// What stands between a message's text and its calls.
    pub fn gap(self) -> &'static str {
        if self == Self::Tagged { "\n" } else { "" }
    }

    pub fn start(self) -> &'static str {
        match self {
            Self::Tagged => "<tool_call>\n",
            Self::Listed => "<|tool_call|>[",
            Self::Pythonic => "<|tool_call_start|>[",
        }
    }

    pub fn write(self, calls: &[ToolCall]) -> String {
        let as_json = |call: &ToolCall| {
            format!("{{\"name\": {}, \"arguments\": {}}}", json!(call.name), call.object())
        };
        let as_python = |call: &ToolCall| {
            let arguments = call.object();
            let named = arguments.as_object().into_iter().flatten();
            let named: Vec<_> = named.map(|(name, value)| format!("{name}={value}")).collect();
            format!("{}({})", call.name, named.join(", "))
        };
        let (each, between, end): (Vec<_>, _, _) = match self {
            Self::Tagged => (
                calls.iter().map(as_json).collect(),
                "\n</tool_call>\n<tool_call>\n",
                "\n</tool_call>",
            ),
            Self::Listed => (calls.iter().map(as_json).collect(), ", ", "]"),
            Self::Pythonic => (calls.iter().map(as_python).collect(), ", ", "]<|tool_call_end|>"),
        };
        format!("{}{}{end}", self.start(), each.join(between))
    }

    /// A template from which llama.cpp derives how to read such calls, and reasoning in the tags of
    /// `own`, what it derived from the model's. `None` if it knows the style from the model's template.
    pub fn stand_in(self, own: &Derived) -> Result<Option<Template>> {
        let style = match self {
            Self::Tagged => "tagged",
            Self::Listed => "listed",
            Self::Pythonic => return Ok(None),
        };
        let (start, end) = own.thinking_tags().unwrap_or_default();
        let settings = [("style", style), ("thinking_start", start), ("thinking_end", end)]
            .map(|(name, value)| format!("{{%- set {name} = {} -%}}", json!(value)));
        let source = settings.concat() + include_str!("call_style.jinja");
        Template::new(None, Some(&source)).map(Some)
    }
}
