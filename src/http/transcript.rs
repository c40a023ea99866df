//! Gathers a chat's messages and tools from any dialect.

use serde_json::{Value, json};
use tracing::warn;

use super::fields;
use crate::protocol::{Chat, Error, Message, Role, ToolCall, ToolChoice};

const MOST_TOOLS: usize = 512;
const PLACEHOLDER: &str = "[An attachment was left out here: this model reads only text.]";
const ATTACHMENTS: [&str; 8] = [
    "image",
    "image_url",
    "input_image",
    "input_audio",
    "file",
    "input_file",
    "document",
    "video_url",
];

#[derive(Default)]
pub struct Transcript {
    pub chat: Chat,
    /// Each one's field, and the message that it is in.
    attachments: Vec<(String, usize)>,
}

impl Transcript {
    /// `content` is text, null, or a list of parts. Parts are joined by a line break, as llama-server
    /// and vLLM join them.
    pub fn push(
        &mut self,
        role: Role,
        content: &Value,
        field: &str,
    ) -> Result<&mut Message, Error> {
        let is_part = |part: &Value| part.is_string() || part["type"].is_string();
        let (mut texts, data) = (Vec::new(), std::cell::OnceCell::new());
        match content {
            Value::Null => {}
            Value::String(text) => texts.push(text.as_str()),
            _ if role == Role::Tool
                && !content.as_array().is_some_and(|parts| parts.iter().all(is_part)) =>
            {
                texts.push(data.get_or_init(|| content.to_string()))
            }
            Value::Array(parts) => {
                for (at, part) in parts.iter().enumerate() {
                    texts.push(self.read_part(part, &format!("{field}[{at}]"))?);
                }
            }
            _ => return Err(Error::invalid(field, "must be text, a list of parts, or null")),
        }
        self.chat.messages.push(Message::new(role, texts.join("\n")));
        Ok(self.chat.messages.last_mut().expect("one was just added"))
    }

    /// The assistant's message under way, for dialects that send its parts one by one.
    pub fn assistant(&mut self) -> &mut Message {
        let messages = &mut self.chat.messages;
        if messages.last().is_none_or(|last| last.role != Role::Assistant) {
            messages.push(Message::new(Role::Assistant, ""));
        }
        messages.last_mut().expect("there is one now")
    }

    /// `arguments` are JSON text, or the parsed value.
    pub fn add_call(
        &mut self,
        id: &Value,
        name: &Value,
        arguments: &Value,
        field: &str,
    ) -> Result<(), Error> {
        let call = ToolCall {
            id: id.as_str().unwrap_or_default().into(),
            name: name
                .as_str()
                .ok_or_else(|| Error::invalid(field, "a tool call needs a name"))?
                .into(),
            arguments: match arguments {
                Value::String(text) => text.clone(),
                Value::Null => "{}".into(),
                parsed => parsed.to_string(),
            },
        };
        self.assistant().tool_calls.push(call);
        Ok(())
    }

    pub fn add_tool(
        &mut self,
        name: &Value,
        description: &Value,
        parameters: &Value,
        field: &str,
    ) -> Result<(), Error> {
        if !name.is_string() {
            return Err(Error::invalid(field, "must be a function with a name"));
        }
        let parameters = if parameters == true {
            json!({"type": "object"})
        } else if parameters.is_null() {
            json!({"type": "object", "properties": {}})
        } else {
            parameters.clone()
        };
        fields::schema(parameters.clone(), field)?;
        let function = json!({"name": name, "description": description.as_str().unwrap_or_default(), "parameters": parameters});
        self.chat.tools.push(json!({"type": "function", "function": function}));
        Ok(())
    }

    /// `kind` is auto, none, required or any; a `name` overrides it.
    pub fn choose_tool(&mut self, kind: &Value, name: &Value) -> Result<(), Error> {
        let tools = &self.chat.tools;
        self.chat.tool_choice = match (kind.as_str(), name.as_str()) {
            (_, Some(name)) if tools.iter().any(|tool| tool["function"]["name"] == name) => {
                self.chat.allowed_tools = Some(vec![name.into()]);
                ToolChoice::Required
            }
            (_, Some(name)) => {
                return Err(Error::invalid("tool_choice", format!("there is no tool {name:.100}")));
            }
            (None, _) if kind.is_null() => ToolChoice::Auto,
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required" | "any"), _) if !tools.is_empty() => ToolChoice::Required,
            _ => {
                return Err(Error::invalid(
                    "tool_choice",
                    "must be auto or none or, with tools, required or one tool's name",
                ));
            }
        };
        Ok(())
    }

    /// An attachment that the user is asking about is an error. An older one must not end the chat.
    pub fn finish(self, field: &str) -> Result<Chat, Error> {
        let Self { chat, attachments } = self;
        if chat.messages.is_empty() {
            return Err(Error::invalid(field, "must hold at least one message"));
        }
        if chat.tools.len() > MOST_TOOLS {
            return Err(Error::invalid("tools", format!("may hold at most {MOST_TOOLS}")));
        }
        let newest = chat
            .messages
            .iter()
            .rposition(|message| matches!(message.role, Role::User | Role::Assistant));
        let is_asked_about = |at: usize| Some(at) == newest && chat.messages[at].role == Role::User;
        if let Some((field, _)) = attachments.iter().find(|(_, at)| is_asked_about(*at)) {
            return Err(Error::invalid(
                field,
                "is an image or a file, but this server reads only text",
            ));
        }
        if let Some((first, _)) = attachments.first() {
            warn!(
                "a placeholder stands for {} attachments, the first at {first}",
                attachments.len()
            );
        }
        Ok(Chat { messages: with_call_names(chat.messages), ..chat })
    }

    fn read_part<'a>(&mut self, part: &'a Value, field: &str) -> Result<&'a str, Error> {
        let texts = [part, &part["text"], &part["refusal"], &part["tool_name"]];
        let document = Some(&part["source"])
            .filter(|source| source["type"] == "text")
            .map(|source| &source["data"]);
        if let Some(text) = texts.into_iter().chain(document).find_map(Value::as_str) {
            return Ok(text);
        }
        if !ATTACHMENTS.iter().any(|kind| part["type"] == *kind) {
            return Err(Error::invalid(
                field,
                format!("has the type {:.40} and no text", part["type"].to_string()),
            ));
        }
        self.attachments.push((field.to_owned(), self.chat.messages.len()));
        Ok(PLACEHOLDER)
    }
}

/// Some templates name the function in its result, which most clients give only by the call's id.
fn with_call_names(mut messages: Vec<Message>) -> Vec<Message> {
    let mut calls: Vec<ToolCall> = Vec::new();
    for message in &mut messages {
        match message.role {
            Role::Assistant => calls.clone_from(&message.tool_calls),
            Role::Tool if message.name.is_none() => {
                let call =
                    calls.iter().find(|call| Some(&call.id) == message.tool_call_id.as_ref());
                message.name = call.map(|call| call.name.clone());
            }
            _ => {}
        }
    }
    messages
}

/// The items of a list that may be absent, each with its field's name.
pub fn each<'a>(
    list: &'a Value,
    field: &'a str,
) -> Result<impl Iterator<Item = (&'a Value, String)>, Error> {
    if !list.is_array() && !list.is_null() {
        return Err(Error::invalid(field, "must be a list"));
    }
    Ok(list.as_array().into_iter().flatten().zip((0..).map(move |at| format!("{field}[{at}]"))))
}

pub fn role(message: &Value, field: &str) -> Result<Role, Error> {
    serde_json::from_value(message["role"].clone()).map_err(|_| {
        Error::invalid(&format!("{field}.role"), "must be system, user, assistant or tool")
    })
}

pub fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}
