//! Rewrites a chat for a template that lacks a role, or a part of using tools. Nothing changes its
//! place, since that would change the prompt from there on, and lose what is cached.

use serde_json::{Value, json};
use tracing::warn;

use super::call_style::CallStyle;
use super::probe::{Calls, ToolSupport};
use crate::llama::Grammar;
use crate::protocol::{Message, Role};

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

/// Fills in those parts of using tools that the template lacks, as plain text in the messages.
pub fn fill_in_tools(
    mut messages: Vec<Message>,
    tools: &[Value],
    support: &ToolSupport,
) -> Vec<Message> {
    let instructions = tool_instructions(tools, support);
    if !tools.is_empty() && !instructions.is_empty() {
        match messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => append(&mut system.content, "\n\n", &instructions),
            None => messages.insert(0, Message::new(Role::System, instructions)),
        }
    }
    join(messages.into_iter().map(|mut message| {
        if let Some(style) = support.style().filter(|_| !message.tool_calls.is_empty()) {
            let calls = style.write(&std::mem::take(&mut message.tool_calls));
            append(
                &mut message.content,
                if style == CallStyle::Tagged { "\n" } else { "" },
                &calls,
            );
        }
        if message.role == Role::Tool && !support.shows_results {
            let result = format!("<tool_response>\n{}\n</tool_response>", message.content);
            return (Message::new(Role::User, result), true);
        }
        (message, false)
    }))
}

fn tool_instructions(tools: &[Value], support: &ToolSupport) -> String {
    let mut text = String::new();
    if !support.lists_tools {
        let listed: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        text += &format!("You can call these functions:\n{listed}\n");
    }
    let example = match &support.calls {
        Calls::Shown { example } if !support.lists_tools => example,
        Calls::Taught => {
            "<tool_call>\n{\"name\": \"its name\", \"arguments\": {...}}\n</tool_call>"
        }
        Calls::Shown { .. } | Calls::Known(_) => return text,
    };
    text += &format!("To call one, write:\n{example}");
    if !support.shows_results {
        text += "\nIts result then comes to you in <tool_response>.";
    }
    text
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
