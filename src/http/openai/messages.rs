//! Chat messages as clients really send them. Ollama's differ only in a few names, read here too.

use serde_json::{Value, json};

use crate::http::body::Body;
use crate::http::transcript::{Transcript, each, role, text};
use crate::protocol::{Chat, Error, Thinking};

pub fn read_chat(body: &mut Body) -> Result<Chat, Error> {
    let mut transcript = Transcript::default();
    for (incoming, field) in each(&body.value("messages"), "messages")? {
        let either = |names: &[&str]| names.iter().find_map(|&name| text(&incoming[name]));
        let content = match incoming["images"].as_array().filter(|images| !images.is_empty()) {
            Some(_) => {
                &json!([incoming["content"].as_str().unwrap_or_default(), {"type": "image"}])
            }
            None => &incoming["content"],
        };
        let message =
            transcript.push(role(incoming, &field)?, content, &format!("{field}.content"))?;
        message.reasoning = either(&["reasoning_content", "reasoning", "thinking"]);
        message.name = either(&["name", "tool_name"]);
        message.tool_call_id = either(&["tool_call_id"]);
        for (call, field) in each(&incoming["tool_calls"], &format!("{field}.tool_calls"))? {
            transcript.add_call(
                &call["id"],
                &call["function"]["name"],
                &call["function"]["arguments"],
                &field,
            )?;
        }
    }
    for (tool, field) in each(&body.value("tools"), "tools")? {
        let function = &tool["function"];
        transcript.add_tool(
            &function["name"],
            &function["description"],
            &function["parameters"],
            &field,
        )?;
    }
    let choice = body.value("tool_choice");
    transcript.choose_tool(&choice, &choice["function"]["name"])?;
    Ok(Chat {
        parallel_calls: body.flag("parallel_tool_calls", true)?,
        thinking: read_thinking(body)?,
        continues: body.flag("continue_final_message", false)?,
        variables: body.take("chat_template_kwargs")?.unwrap_or_default(),
        ..transcript.finish("messages")?
    })
}

fn read_thinking(body: &mut Body) -> Result<Option<Thinking>, Error> {
    let budget = body
        .bounded("budget_tokens", 0..=i64::MAX)?
        .map(|tokens| Thinking::Budget(tokens as usize));
    let effort = body.take("reasoning_effort")?.map(Thinking::with_effort);
    let think = match body.value("think") {
        Value::Bool(thinks) => Some(if thinks { Thinking::On } else { Thinking::Off }),
        other => text(&other).map(Thinking::with_effort),
    };
    Ok(budget.or(effort).or(think))
}
