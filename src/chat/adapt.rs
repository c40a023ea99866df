//! Rewrites a chat for a template that lacks a role or knows no tools. Nothing changes its place,
//! since that would change the prompt from there on, and lose what is cached.

use serde_json::{Value, json};

use tracing::warn;

use crate::llama::Grammar;
use crate::protocol::{Message, Role};

pub const TOOL_FORMAT: &str = include_str!("tool_format.jinja");
pub const CALL_START: &str = "<tool_call>\n";

/// A system message after the start becomes the user's. After a tool's result it joins that, since
/// a user's turn there would make templates drop the reasoning of the calls before it.
pub fn without_late_system(messages: Vec<Message>) -> Vec<Message> {
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    let mut previous = Role::System;
    join(messages.into_iter().enumerate().map(|(at, mut message)| {
        let is_system = message.role == Role::System;
        if is_system && at >= leading {
            message.role = if previous == Role::Tool { Role::Tool } else { Role::User };
        }
        previous = message.role;
        (message, is_system)
    }))
}

/// Offers each tool whose schema llama.cpp cannot follow with any arguments, and the schema as text.
/// Returns whether there was one.
pub fn loosen_tools(tools: &mut [Value]) -> bool {
    let mut has_loosened = false;
    for function in tools.iter_mut().map(|tool| &mut tool["function"]) {
        if let Err(reason) = Grammar::rules_for(&function["parameters"]) {
            warn!(
                "the arguments of the tool {} are not held to its schema: {reason}",
                function["name"]
            );
            let schema = std::mem::replace(&mut function["parameters"], json!({"type": "object"}));
            function["description"] = format!(
                "{}\nIts arguments: {schema}",
                function["description"].as_str().unwrap_or_default()
            )
            .into();
            has_loosened = true;
        }
    }
    has_loosened
}

/// Describes the tools in the system prompt, and writes calls and their results as plain messages.
pub fn tools_as_text(mut messages: Vec<Message>, tools: &[Value]) -> Vec<Message> {
    if !tools.is_empty() {
        let listed: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        let instructions = format!(
            "You can call these functions:\n{listed}\nTo call one, write:\n{CALL_START}\
             {{\"name\": \"its name\", \"arguments\": {{...}}}}\n</tool_call>\n\
             Its result then comes to you in <tool_response>."
        );
        match messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => append(&mut system.content, "\n\n", &instructions),
            None => messages.insert(0, Message::new(Role::System, instructions)),
        }
    }
    join(messages.into_iter().map(|mut message| {
        for call in std::mem::take(&mut message.tool_calls) {
            let (name, arguments) = (json!(call.name), call.object());
            let call = format!(
                "{CALL_START}{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>"
            );
            append(&mut message.content, "\n", &call);
        }
        match message.role {
            Role::Tool => (
                Message::new(
                    Role::User,
                    format!("<tool_response>\n{}\n</tool_response>", message.content),
                ),
                true,
            ),
            _ => (message, false),
        }
    }))
}

/// Many templates insist that roles alternate, so a marked message joins a neighbour of its role.
fn join(messages: impl Iterator<Item = (Message, bool)>) -> Vec<Message> {
    let (mut joined, mut follows_marked) = (Vec::<Message>::new(), false);
    for (message, is_marked) in messages {
        // Each result keeps its own message, which says what call it answers.
        let may_join = is_marked || (follows_marked && message.role != Role::Tool);
        match joined.last_mut().filter(|last| last.role == message.role && may_join) {
            Some(last) => append(&mut last.content, "\n\n", &message.content),
            None => joined.push(message),
        }
        follows_marked = is_marked;
    }
    joined
}

fn append(text: &mut String, separator: &str, more: &str) {
    text.extend([if text.is_empty() { "" } else { separator }, more]);
}
