//! Gathers a chat's messages and tools from any dialect.

use serde_json::{Value, json};
use tracing::warn;

use super::constraint;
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
    pub has_one_call: bool,
    /// A sentence for the system prompt.
    wish: Option<&'static str>,
    /// Each one's field, and the message that it is in.
    attachments: Vec<(String, usize)>,
}

impl Transcript {
    /// `content` is text, null, or a list of parts. Parts are joined by a line break, as llama-server
    /// and vLLM join them. A tool's result may also be any other JSON.
    pub fn push(
        &mut self,
        role: Role,
        content: &Value,
        field: &str,
    ) -> Result<&mut Message, Error> {
        let text = match content {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            Value::Array(parts) if role != Role::Tool || parts.iter().all(is_part) => {
                let read = |(at, part)| self.read_part(part, &format!("{field}[{at}]"));
                parts.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?.join("\n")
            }
            data if role == Role::Tool => data.to_string(),
            _ => return Err(Error::invalid(field, "must be text, a list of parts, or null")),
        };
        self.chat.messages.push(Message::new(role, text));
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
        let parameters = match parameters {
            Value::Null => json!({"type": "object", "properties": {}}),
            Value::Bool(true) => constraint::any_object(),
            given => given.clone(),
        };
        constraint::schema(parameters.clone(), field)?;
        let function = json!({"name": name, "description": description.as_str().unwrap_or_default(), "parameters": parameters});
        self.chat.tools.push(json!({"type": "function", "function": function}));
        Ok(())
    }

    /// `kind` is auto, none, required or any. With `names`, only those tools may be called.
    pub fn choose_tools(
        &mut self,
        kind: &str,
        names: Option<Vec<String>>,
        field: &str,
    ) -> Result<(), Error> {
        let tools = &self.chat.tools;
        let is_unknown =
            |name: &&String| !tools.iter().any(|tool| tool["function"]["name"] == **name);
        if let Some(name) = names.iter().flatten().find(is_unknown) {
            return Err(Error::invalid(field, format!("there is no tool {name:.100}")));
        }
        let has_any = names.as_ref().map_or(!tools.is_empty(), |names| !names.is_empty());
        self.chat.tool_choice = match kind {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "required" | "any" if has_any => ToolChoice::Required,
            _ => {
                return Err(Error::invalid(
                    field,
                    "must be auto or none or, with tools, required or some of their names",
                ));
            }
        };
        self.chat.allowed_tools = names;
        Ok(())
    }

    /// The reply is one call of this tool.
    pub fn require_tool(&mut self, name: &Value, field: &str) -> Result<(), Error> {
        self.has_one_call = true;
        self.choose_tools("required", Some(Vec::from_iter(text(name))), field)
    }

    /// Models have no setting for how much to say, so the system prompt asks for it.
    pub fn set_verbosity(&mut self, verbosity: &Value, field: &str) -> Result<(), Error> {
        let wish = match verbosity.as_str() {
            Some("low") => "Keep your answers brief.",
            Some("high") => "Give thorough and detailed answers.",
            _ if verbosity.is_null() || verbosity == "medium" => return Ok(()),
            _ => return Err(Error::invalid(field, "must be low, medium or high")),
        };
        self.wish = Some(wish);
        Ok(())
    }

    /// An attachment that the user is asking about is an error. An older one must not end the chat.
    pub fn finish(self, field: &str) -> Result<Chat, Error> {
        let Self { mut chat, has_one_call, wish, attachments } = self;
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
        if let Some(wish) = wish {
            match &mut chat.messages[0] {
                system @ Message { role: Role::System, .. } => system.append(wish),
                _ => chat.messages.insert(0, Message::new(Role::System, wish)),
            }
        }
        Ok(Chat { parallel_calls: !has_one_call, ..chat })
    }

    fn read_part<'a>(&mut self, part: &'a Value, field: &str) -> Result<&'a str, Error> {
        if let Some(text) = text_of_part(part) {
            return Ok(text);
        }
        if !is_part(part) {
            return Err(Error::invalid(
                field,
                format!("has the type {:.40} and no text", part["type"].to_string()),
            ));
        }
        self.attachments.push((field.to_owned(), self.chat.messages.len()));
        Ok(PLACEHOLDER)
    }
}

fn text_of_part(part: &Value) -> Option<&str> {
    let typed = [&part["text"], &part["refusal"], &part["tool_name"]];
    let document = (part["source"]["type"] == "text").then(|| &part["source"]["data"]);
    let is_bare = part.as_object().is_some_and(|fields| fields.len() == 1);
    let typed = typed.into_iter().chain(document).filter(|_| is_bare || part["type"].is_string());
    [part].into_iter().chain(typed).find_map(Value::as_str)
}

fn is_part(part: &Value) -> bool {
    text_of_part(part).is_some() || ATTACHMENTS.iter().any(|kind| part["type"] == *kind)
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
