//! A conversation, whatever dialect it came in.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Token;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub images: Vec<Image>,
    /// Function definitions in OpenAI's form, which is what templates read.
    pub tools: Vec<Value>,
    /// They may be called too, but only the messages that load them show them, so that a new one
    /// changes nothing before it.
    pub deferred_tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    /// The only tools that may be called. The prompt lists all the same, so that it stays cached.
    pub allowed_tools: Option<Vec<String>>,
    /// The names of the tools whose calls must keep to their whole schemas.
    pub strict_tools: Vec<String>,
    pub parallel_calls: bool,
    /// `None` leaves it to the model.
    pub thinking: Option<Thinking>,
    /// The reply goes on from the last message, which is the assistant's.
    pub continues: bool,
    /// The prompt ends with the last message, and opens no reply.
    pub omits_opening: bool,
    /// The tokens of the turns before the messages, without the last one's end.
    pub earlier: Vec<Token>,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Image {
    /// Digits that stand for it in the messages' text. They are a hash, so every turn has the same.
    pub marker: String,
    pub base64: String,
    /// The request's field, if the user is asking about it. Otherwise a fault in it must not end the chat.
    pub asked_in: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub name: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let content = content.into();
        Self { role, content, reasoning: None, name: None, tool_calls: vec![], tool_call_id: None }
    }

    /// Adds a paragraph.
    pub fn append(&mut self, text: &str) {
        let is_break = !self.content.is_empty() && !text.is_empty();
        self.content.extend([if is_break { "\n\n" } else { "" }, text]);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

impl Chat {
    /// For dialects in which a last message of the assistant's is the start of the reply.
    pub fn continuing_any_reply(self) -> Self {
        let is_begun = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
        Self { continues: self.messages.last().is_some_and(is_begun), ..self }
    }
}

impl ToolCall {
    /// Arguments that are not a JSON object are wrapped in one, so that the chat can go on.
    pub fn object(&self) -> Value {
        match serde_json::from_str(&self.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if self.arguments.trim().is_empty() => json!({}),
            _ => json!({"arguments": self.arguments}),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Thinking {
    Off,
    On,
    Effort(String),
    /// At most this many tokens.
    Budget(usize),
}

impl Thinking {
    pub fn with_effort(effort: String) -> Self {
        if effort == "none" { Self::Off } else { Self::Effort(effort) }
    }

    /// Where the template has no notion of effort, a limit on tokens stands in for it.
    pub fn budget(&self, template_reads_effort: bool) -> Option<usize> {
        match self {
            Self::Off => Some(0),
            Self::Budget(tokens) => Some(*tokens),
            Self::Effort(effort) if !template_reads_effort => {
                let budgets = [("minimal", 256), ("low", 1024), ("medium", 4096)];
                budgets.into_iter().find(|(name, _)| name == effort).map(|(_, tokens)| tokens)
            }
            Self::On | Self::Effort(_) => None,
        }
    }
}
