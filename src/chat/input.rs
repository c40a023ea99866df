//! A chat in the form that the shim reads.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::protocol::{Message, ToolChoice};

#[derive(Clone, Default, Serialize)]
pub struct Input<'a> {
    #[serde(serialize_with = "as_templates_read_them")]
    pub messages: &'a [Message],
    pub tools: &'a [Value],
    pub calls: ToolChoice,
    pub parallel_calls: bool,
    pub ending: Ending,
    pub variables: Map<String, Value>,
    pub time: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    /// The opening of a new turn of the assistant's follows the messages.
    #[default]
    Opening,
    /// The last message is the start of that turn.
    Continued,
    Nothing,
}

impl<'a> Input<'a> {
    pub fn of(messages: &'a [Message], tools: &'a [Value]) -> Self {
        Self { messages, tools, ..Self::default() }
    }

    pub fn with(mut self, variable: &str, value: impl Into<Value>) -> Self {
        self.variables.insert(variable.into(), value.into());
        self
    }
}

fn as_templates_read_them<S: Serializer>(messages: &[Message], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(messages.iter().map(template_message))
}

fn template_message(message: &Message) -> Value {
    let mut value = json!({"role": message.role, "content": message.content});
    let optional = [
        ("reasoning_content", &message.reasoning),
        ("name", &message.name),
        ("tool_call_id", &message.tool_call_id),
    ];
    for (key, text) in optional {
        if let Some(text) = text {
            value[key] = json!(text);
        }
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().map(|call| {
            json!({"type": "function", "id": call.id, "function": {"name": call.name, "arguments": call.object()}})
        });
        value["tool_calls"] = calls.collect();
    }
    value
}
