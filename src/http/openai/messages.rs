//! Chat messages as clients really send them.

use serde::Deserialize;
use serde_json::Value;

use crate::http::body::Body;
use crate::protocol::{Chat, Error, Message, Role, ToolCall};

#[derive(Deserialize)]
struct Incoming {
    role: Role,
    #[serde(default)]
    content: Value,
    name: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<IncomingCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
struct IncomingCall {
    id: Option<String>,
    function: IncomingFunction,
}

#[derive(Deserialize)]
struct IncomingFunction {
    name: String,
    #[serde(default)]
    arguments: Value,
}

pub fn read_chat(body: &mut Body) -> Result<Chat, Error> {
    let incoming: Vec<Incoming> = body.require("messages")?;
    if incoming.is_empty() {
        return Err(Error::invalid("messages", "must hold at least one message"));
    }
    let tools: Vec<Value> = body.take("tools")?.unwrap_or_default();
    if let Some(at) = tools
        .iter()
        .position(|tool| tool["type"] != "function" || !tool["function"]["name"].is_string())
    {
        return Err(Error::invalid(&format!("tools[{at}]"), "must be a function with a name"));
    }
    Ok(Chat {
        messages: incoming.into_iter().enumerate().map(read_message).collect::<Result<_, _>>()?,
        variables: body.take("chat_template_kwargs")?.unwrap_or_default(),
        tools,
    })
}

fn read_message((index, incoming): (usize, Incoming)) -> Result<Message, Error> {
    let read_call = |call: IncomingCall| ToolCall {
        id: call.id.unwrap_or_default(),
        name: call.function.name,
        arguments: match call.function.arguments {
            Value::String(text) => text,
            Value::Null => "{}".into(),
            parsed => parsed.to_string(),
        },
    };
    Ok(Message {
        role: incoming.role,
        content: read_content(incoming.content, &format!("messages[{index}].content"))?,
        reasoning: incoming.reasoning_content,
        name: incoming.name,
        tool_calls: incoming.tool_calls.into_iter().flatten().map(read_call).collect(),
        tool_call_id: incoming.tool_call_id,
    })
}

/// Parts are joined by a line break, as llama-server and vLLM join them.
fn read_content(content: Value, field: &str) -> Result<String, Error> {
    let read_part = |(index, part): (usize, &Value)| {
        let text = part.as_str().or(part["text"].as_str()).or(part["refusal"].as_str());
        text.map(String::from).ok_or_else(|| {
            let problem =
                format!("has the type {} and no text; only text is supported", part["type"]);
            Error::invalid(&format!("{field}[{index}]"), problem)
        })
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            Ok(parts.iter().enumerate().map(read_part).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        _ => Err(Error::invalid(field, "must be text, a list of parts, or null")),
    }
}
