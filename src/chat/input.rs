//! A chat in the form that the shim renders.

use serde_json::{Value, json};

use crate::protocol::{Chat, Message, Thinking, ToolChoice};

/// With `messages` in place of the chat's own.
pub fn input(messages: &[Message], chat: &Chat, schema: Option<&Value>, time: u64) -> Value {
    let mut variables = chat.variables.clone();
    if let Some(thinking) = &chat.thinking {
        variables.entry("enable_thinking").or_insert(json!(*thinking != Thinking::Off));
        if let Thinking::Effort(effort) = thinking {
            variables.entry("reasoning_effort").or_insert(json!(effort));
        }
    }
    json!({
        "messages": messages.iter().map(template_message).collect::<Value>(),
        "tools": chat.tools,
        "tool_choice": match chat.tool_choice {
            ToolChoice::Auto => "auto",
            ToolChoice::None => "none",
            ToolChoice::Required | ToolChoice::Named(_) => "required",
        },
        "parallel_calls": chat.parallel_calls,
        "continues": chat.continues,
        "schema": schema,
        "variables": variables,
        "time": time,
    })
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
