//! The ways of writing tool calls, for templates that do not write past calls themselves.

use minijinja::Value;
use serde_json::json;

use super::template::{arguments_of, dumps};
use crate::shared::protocol::ToolCall;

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

    fn start(self) -> &'static str {
        match self {
            Self::Tagged => "<tool_call>\n",
            Self::Listed => "<|tool_call|>[",
            Self::Pythonic => "<|tool_call_start|>[",
        }
    }

    pub fn write(self, calls: &[ToolCall]) -> String {
        let compact = |value: &Value| dumps(value, [",", ":"]);
        let as_json = |call: &ToolCall| {
            format!(
                "{{\"name\": {}, \"arguments\": {}}}",
                json!(call.name),
                compact(&arguments_of(call))
            )
        };
        let as_python = |call: &ToolCall| {
            let arguments = arguments_of(call);
            let named =
                arguments.as_object().and_then(|it| it.try_iter_pairs()).into_iter().flatten();
            let named: Vec<_> =
                named.map(|(name, value)| format!("{name}={}", compact(&value))).collect();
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
}
