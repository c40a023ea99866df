//! Fills in those parts of using tools that a template lacks, as plain text in the messages.

use serde_json::Value;

use crate::shared::protocol::{Message, Role};
use crate::worker::chat::call_style::CallStyle;
use crate::worker::chat::probe::{Calls, ToolSupport};

pub fn tools(mut messages: Vec<Message>, tools: &[Value], support: &ToolSupport) -> Vec<Message> {
    let instructions = instructions(tools, support);
    if !tools.is_empty() && !instructions.is_empty() {
        match messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => system.append(&instructions),
            None => messages.insert(0, Message::new(Role::System, instructions)),
        }
    }
    let mut filled = Vec::<Message>::with_capacity(messages.len());
    let mut follows_result = false;
    for mut message in messages {
        if !message.tool_calls.is_empty()
            && let Some(style) = support.style()
        {
            let gap = if message.content.is_empty() { "" } else { style.gap() };
            message.content.extend([gap, &style.write(&std::mem::take(&mut message.tool_calls))]);
        }
        let is_result = message.role == Role::Tool && !support.shows_results;
        if is_result {
            let result = format!("<tool_response>\n{}\n</tool_response>", message.content);
            message = Message::new(Role::User, result);
        }
        match filled.last_mut().filter(|_| is_result && follows_result) {
            Some(results) => results.append(&message.content),
            None => filled.push(message),
        }
        follows_result = is_result;
    }
    filled
}

fn instructions(tools: &[Value], support: &ToolSupport) -> String {
    let mut text = String::new();
    if !support.lists_tools {
        let listed: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        text += &format!("You can call these functions:\n{listed}\n");
    }
    let example = match &support.calls {
        Calls::Shown { example } if !support.lists_tools => example,
        Calls::Taught => CallStyle::LESSON,
        Calls::Shown { .. } | Calls::Known(_) => return text,
    };
    text += &format!("To call one, write:\n{example}");
    if !support.shows_results {
        text += "\nIts result then comes to you in <tool_response>.";
    }
    text
}
