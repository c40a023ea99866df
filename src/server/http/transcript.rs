//! Gathers a chat's messages and tools from any dialect.

use serde_json::{Map, Value, json};
use tracing::warn;

use super::body::Body;
use super::constraint;
use crate::shared::protocol::{Chat, Error, Image, Message, Role, ToolCall, ToolChoice};

const MAX_TOOLS: usize = 512;
const MAX_IMAGES: usize = 1024;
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

/// The fields in which attachments hold their data.
const PAYLOADS: [&str; 9] = [
    "source",
    "data",
    "image_url",
    "video_url",
    "input_audio",
    "file",
    "file_id",
    "file_data",
    "file_url",
];
const PART_FIELDS: [&str; 7] =
    ["type", "text", "tool_name", "annotations", "citations", "cache_control", "logprobs"];

#[derive(Default)]
pub struct Transcript {
    /// The model takes images.
    sees: bool,
    /// For each of the chat's images, its field and the last message that it is in.
    image_places: Vec<(String, usize)>,
    pub chat: Chat,
    pub has_one_call: bool,
    /// Its client adds the user's next words to a message that was refused, so an attachment that
    /// comes with any text must not be the cause of a refusal.
    pub joins_retries: bool,
    /// The latest of the user's messages that has a part of text.
    worded: Option<usize>,
    /// A sentence for the system prompt.
    wish: Option<&'static str>,
    /// Each one's field, and the message that it is in.
    attachments: Vec<(String, usize)>,
}

impl Transcript {
    pub fn new(body: &Body) -> Self {
        Self { sees: body.may_have_images, ..Self::default() }
    }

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
            Value::Array(parts) if role != Role::Tool || !is_data(parts) => {
                let mut text = String::new();
                let mut follows_text = false;
                for (at, part) in parts.iter().enumerate() {
                    let field = format!("{field}[{at}]");
                    let image = if self.sees { image_data(part) } else { None };
                    text += if follows_text && image.is_none() { "\n" } else { "" };
                    follows_text = image.is_none();
                    if role == Role::User && text_of_part(part).is_some() {
                        self.worded = Some(self.chat.messages.len());
                    }
                    let loaded = self.referred_to(part).map(definition);
                    match image {
                        Some(_) if self.chat.images.len() == MAX_IMAGES => {
                            return Err(Error::invalid(
                                &field,
                                format!("a request may hold at most {MAX_IMAGES} images"),
                            ));
                        }
                        Some(base64) => text += &self.add_image(base64, field),
                        None if loaded.is_some() => text.extend(loaded),
                        None if role == Role::Tool && !is_part(part) => text += &part.to_string(),
                        None => text += self.read_part(part, &field)?,
                    }
                }
                text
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
        strict: &Value,
        field: &str,
    ) -> Result<(), Error> {
        if name.as_str().is_none_or(str::is_empty) {
            return Err(Error::invalid(field, "must be a function with a name"));
        }
        match strict {
            Value::Bool(true) => self.chat.strict_tools.extend(text(name)),
            Value::Bool(false) | Value::Null => {}
            _ => return Err(Error::invalid(&format!("{field}.strict"), "must be true or false")),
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

    /// The tools after the first `known` are shown at this point, unless it is the chat's start.
    pub fn load_tools_after(&mut self, known: usize) {
        let has_begun = self.chat.messages.iter().any(|message| message.role != Role::System);
        if has_begun && known > 0 && self.chat.tools.len() > known {
            let loaded = self.chat.tools.split_off(known);
            let shown: Vec<_> = loaded.iter().map(definition).collect();
            self.chat.messages.push(Message::new(Role::System, shown.join("\n")));
            self.chat.deferred_tools.extend(loaded);
        }
    }

    /// The tool that was added last is shown only where a `tool_reference` names it.
    pub fn defer_last_tool(&mut self) {
        self.chat.deferred_tools.extend(self.chat.tools.pop());
    }

    /// `kind` is auto, none, required or any. With `names`, only those tools may be called.
    pub fn choose_tools(
        &mut self,
        kind: &str,
        names: Option<Vec<String>>,
        field: &str,
    ) -> Result<(), Error> {
        let Chat { tools, deferred_tools, .. } = &self.chat;
        let is_unknown = |name: &&String| {
            !tools.iter().chain(deferred_tools).any(|tool| tool["function"]["name"] == **name)
        };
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
        let Self {
            mut chat,
            has_one_call,
            joins_retries,
            wish,
            attachments,
            sees,
            image_places,
            worded,
        } = self;
        if chat.messages.is_empty() {
            return Err(Error::invalid(field, "must hold at least one message"));
        }
        if chat.tools.len() + chat.deferred_tools.len() > MAX_TOOLS {
            return Err(Error::invalid("tools", format!("may hold at most {MAX_TOOLS}")));
        }
        let newest = chat
            .messages
            .iter()
            .rposition(|message| matches!(message.role, Role::User | Role::Assistant));
        let has_words = |at: usize| joins_retries && worded == Some(at);
        let is_asked_about = |at: usize| {
            Some(at) == newest && chat.messages[at].role == Role::User && !has_words(at)
        };
        if let Some((field, _)) = attachments.iter().find(|(_, at)| is_asked_about(*at)) {
            let problem = match sees {
                true => {
                    "must be an image whose data is in the request; the server fetches no URL, and reads no other file"
                }
                false => "is an image or a file, but this model reads only text",
            };
            return Err(Error::invalid(field, problem));
        }
        for (image, (field, at)) in chat.images.iter_mut().zip(image_places) {
            image.asked_in = is_asked_about(at).then_some(field);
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

    fn referred_to(&self, part: &Value) -> Option<&Value> {
        let name = part.get("tool_name").filter(|_| part["type"] == "tool_reference")?;
        self.chat.deferred_tools.iter().find(|tool| tool["function"]["name"] == *name)
    }

    /// Returns its marker, whose first zero keeps a template from taking it for a number in JSON.
    fn add_image(&mut self, base64: &str, field: String) -> String {
        let hash =
            *blake3::hash(base64.as_bytes()).as_bytes().first_chunk().expect("a hash is longer");
        let marker = format!("0{:039}", u128::from_le_bytes(hash));
        let place = (field, self.chat.messages.len());
        match self.chat.images.iter().position(|known| known.marker == marker) {
            Some(known) => self.image_places[known] = place,
            None => {
                self.chat.images.push(Image {
                    marker: marker.clone(),
                    base64: base64.into(),
                    asked_in: None,
                });
                self.image_places.push(place);
            }
        }
        marker
    }

    fn read_part<'a>(&mut self, part: &'a Value, field: &str) -> Result<&'a str, Error> {
        if let Some(text) = text_of_part(part) {
            return Ok(text);
        }
        if !ATTACHMENTS.iter().any(|kind| part["type"] == *kind) {
            return Err(Error::invalid(
                field,
                format!("has the type {:.40} and no text", part["type"].to_string()),
            ));
        }
        self.attachments.push((field.to_owned(), self.chat.messages.len()));
        Ok(if self.sees { "[An attachment was left out here.]" } else { PLACEHOLDER })
    }
}

/// Plain text, so that every template can show it.
fn definition(tool: &Value) -> String {
    format!("You can now call this function too:\n{}", tool["function"])
}

/// In any dialect's form, or as MCP's tools give it.
fn image_data(part: &Value) -> Option<&str> {
    let is_image = ["image", "image_url", "input_image"].iter().any(|kind| part["type"] == *kind);
    let url = [&part["image_url"]["url"], &part["image_url"], &part["source"]["url"]]
        .into_iter()
        .find_map(Value::as_str);
    let data = [&part["source"]["data"], &part["data"]]
        .into_iter()
        .find_map(Value::as_str)
        .filter(|data| !data.contains("://"));
    let in_url = |text| Some(str::strip_prefix(text, "data:")?.split_once(";base64,")?.1);
    url.or(data).and_then(in_url).or(data).filter(|_| is_image)
}

fn text_of_part(part: &Value) -> Option<&str> {
    let texts = [part, &part["text"], &part["refusal"], &part["tool_name"]];
    let document = (part["source"]["type"] == "text").then(|| &part["source"]["data"]);
    texts.into_iter().chain(document).find_map(Value::as_str)
}

fn is_data(list: &[Value]) -> bool {
    !list.is_empty() && !list.iter().any(is_part)
}

/// A tool's own data may have a `type` and a `text` too, but then with other fields or values.
fn is_part(item: &Value) -> bool {
    let is_known = |field: &String| PART_FIELDS.contains(&field.as_str());
    let is_attachment = ATTACHMENTS.iter().any(|kind| item["type"] == *kind);
    let has_payload = PAYLOADS.iter().any(|field| item.get(field).is_some());
    let is_bare = item.as_object().is_none_or(|fields| fields.keys().all(is_known));
    (is_attachment && has_payload) || (is_bare && (is_attachment || text_of_part(item).is_some()))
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

/// What a request passes to the template itself.
pub fn template_variables(body: &mut Body) -> Result<Map<String, Value>, Error> {
    let is_too_deep = |field: &&str| constraint::depth(body.peek(field)) > constraint::DEEPEST;
    if let Some(field) = ["chat_template_kwargs", "documents"].into_iter().find(is_too_deep) {
        return Err(Error::invalid(
            field,
            format!("is nested deeper than the limit of {}", constraint::DEEPEST),
        ));
    }
    let mut variables: Map<_, _> = body.take("chat_template_kwargs")?.unwrap_or_default();
    variables.extend(body.take("documents")?.map(|documents| ("documents".into(), documents)));
    Ok(variables)
}

/// A template that can will show the reasoning of earlier turns too, so that a new question changes
/// nothing before it.
pub fn preserve_reasoning(variables: &mut Map<String, Value>) {
    variables.entry("preserve_reasoning").or_insert(true.into());
}
