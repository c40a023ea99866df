//! What a template is asked to render.

use serde_json::{Map, Value};

use crate::shared::protocol::{Cancellation, Message};

#[derive(Clone, Default)]
pub struct Input<'a> {
    pub messages: &'a [Message],
    pub tools: &'a [Value],
    pub ending: Ending,
    pub variables: Map<String, Value>,
    /// The template's clock, in seconds since 1970.
    pub time: u64,
    pub cancellation: Cancellation,
}

#[derive(Clone, Copy, Default, PartialEq)]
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
