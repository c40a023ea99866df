//! A small chat in which every text differs, so that each can be looked for in the prompt.

use serde_json::{Value, json};

use crate::shared::protocol::{Message, Role, ToolCall};
use crate::worker::chat::template::{Input, Template};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Turn {
    System,
    User,
    /// The assistant's, without calls.
    Answer,
    Call,
    Result,
}

pub struct Sample {
    pub messages: Vec<Message>,
    pub tools: Vec<Value>,
}

impl Sample {
    pub const TOOL: &str = "its_name";
    pub const ARGUMENT: &str = "its_argument";

    /// With a tool on offer. Each result answers the call before it.
    pub fn of(turns: &[Turn]) -> Self {
        // Nine letters and digits is what the strictest templates accept.
        let id = |at: usize| format!("call{at:05}");
        let message = |(at, turn): (usize, &Turn)| match turn {
            Turn::System => Message::new(Role::System, Self::text(at)),
            Turn::User => Message::new(Role::User, Self::text(at)),
            Turn::Answer => Message::new(Role::Assistant, Self::text(at)),
            Turn::Call => {
                let arguments = json!({Self::ARGUMENT: Self::text(at)}).to_string();
                let call = ToolCall { id: id(at), name: Self::TOOL.into(), arguments };
                Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") }
            }
            Turn::Result => Message {
                tool_call_id: Some(id(at.saturating_sub(1))),
                ..Message::new(Role::Tool, Self::text(at))
            },
        };
        let parameters = json!({"type": "object", "properties": {Self::ARGUMENT: {"type": "string", "description": ""}}});
        let function = json!({"name": Self::TOOL, "description": "", "parameters": parameters});
        Self {
            messages: turns.iter().enumerate().map(message).collect(),
            tools: vec![json!({"type": "function", "function": function})],
        }
    }

    /// The text of the turn at this place.
    pub fn text(at: usize) -> String {
        format!("text_{at}")
    }

    pub fn without_tools(self) -> Self {
        Self { tools: Vec::new(), ..self }
    }

    pub fn changed(mut self, change: impl FnOnce(&mut Vec<Message>)) -> Self {
        change(&mut self.messages);
        self
    }

    pub fn input(&self) -> Input<'_> {
        Input::of(&self.messages, &self.tools)
    }

    pub fn render(&self, template: &Template) -> Option<String> {
        template.render(&self.input()).ok()
    }

    /// Where each turn's text is in the prompt, if it has them all.
    pub fn places(&self, template: &Template, turns: usize) -> Option<Vec<usize>> {
        let prompt = self.render(template)?;
        (0..turns).map(|at| prompt.find(&Self::text(at))).collect()
    }
}
