//! Messages in the form in which a template reads them.

use std::sync::Arc;

use minijinja::value::{Enumerator, Object};
use minijinja::{Error, ErrorKind, Value, context};

use super::python::{arguments_of, dumps, from_json};
use crate::shared::protocol::{Cancellation, Message, Role, ToolCall};

/// How a template wants what templates do not agree on. The probe finds that.
#[derive(Clone, Copy, Default)]
pub struct Fields {
    /// Content is a list of parts, and not a string.
    pub has_parts: bool,
    pub reasoning: Reasoning,
    /// A reply without reasoning needs an empty one.
    pub needs_reasoning: bool,
    /// A call's arguments are JSON text, and not an object.
    pub has_arguments_as_text: bool,
    /// Results are a field of the message that made the calls, as in Gemma 4's first template.
    pub has_results_in_calls: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reasoning {
    Field(&'static str),
    /// A part of the content.
    Part,
}

/// Templates take long only by looking at messages again and again, so that is where one is stopped.
#[derive(Debug)]
struct Fielded {
    fields: Vec<(&'static str, Value)>,
    cancellation: Cancellation,
}

impl Default for Reasoning {
    fn default() -> Self {
        Self::Field("reasoning_content")
    }
}

impl Fields {
    pub fn messages(self, mut messages: &[Message], cancellation: &Cancellation) -> Value {
        let mut all = Vec::with_capacity(messages.len());
        while let [message, rest @ ..] = messages {
            let mut fields = self.fields(message);
            messages = rest;
            if self.has_results_in_calls && !message.tool_calls.is_empty() {
                messages = take_results(messages, &mut fields);
            }
            all.push(Value::from_object(Fielded { fields, cancellation: cancellation.clone() }));
        }
        all.into()
    }

    fn fields(self, message: &Message) -> Vec<(&'static str, Value)> {
        let reasoning = message.reasoning.as_deref().filter(|reasoning| !reasoning.is_empty());
        let needs_reasoning = self.needs_reasoning && message.role == Role::Assistant;
        let text = || context! {type => "text", text => message.content.as_str()};
        let content = match reasoning.filter(|_| self.reasoning == Reasoning::Part) {
            Some(thinking) => vec![context! {type => "thinking", thinking}, text()].into(),
            None if self.has_parts => vec![text()].into(),
            None => message.content.as_str().into(),
        };
        let role = from_json(&serde_json::json!(message.role));
        let mut fields = vec![("role", role), ("content", content)];
        if let Reasoning::Field(field) = self.reasoning {
            fields.extend(
                reasoning.or(needs_reasoning.then_some("")).map(|text| (field, text.into())),
            );
        }
        for (field, text) in [("name", &message.name), ("tool_call_id", &message.tool_call_id)] {
            let text = text.as_deref().filter(|text| !text.is_empty());
            fields.extend(text.map(|text| (field, text.into())));
        }
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.iter().map(|call| self.call(call));
            fields.push(("tool_calls", calls.collect()));
        }
        fields
    }

    fn call(self, call: &ToolCall) -> Value {
        let object = arguments_of(call);
        let arguments =
            if self.has_arguments_as_text { dumps(&object, [", ", ": "]).into() } else { object };
        let function =
            Value::from_pairs([("name", call.name.as_str().into()), ("arguments", arguments)]);
        Value::from_pairs([
            ("type", "function".into()),
            ("function", function),
            ("id", call.id.as_str().into()),
        ])
    }
}

/// Moves the results, and any answer that follows them, into the fields. Returns the other messages.
fn take_results<'a>(
    messages: &'a [Message],
    fields: &mut Vec<(&'static str, Value)>,
) -> &'a [Message] {
    let (results, rest) =
        messages.split_at(messages.iter().take_while(|it| it.role == Role::Tool).count());
    let response = |result: &Message| {
        let json = serde_json::from_str(&result.content).map(|json| from_json(&json));
        let response = json.unwrap_or_else(|_| result.content.as_str().into());
        context! {name => result.name.as_deref().unwrap_or_default(), response}
    };
    fields.push(("tool_responses", results.iter().map(response).collect()));
    match rest {
        [answer @ Message { role: Role::Assistant, .. }, rest @ ..]
            if answer.tool_calls.is_empty() && !answer.content.is_empty() =>
        {
            fields[1] = ("content", answer.content.as_str().into());
            rest
        }
        _ => rest,
    }
}

impl Object for Fielded {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        if self.cancellation.is_set() {
            return Some(Error::new(ErrorKind::InvalidOperation, "its client has left").into());
        }
        self.fields.iter().find(|(field, _)| *field == key).map(|(_, value)| value.clone())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.fields.iter().map(|(field, _)| (*field).into()).collect())
    }
}
