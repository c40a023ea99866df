//! Chat messages as clients really send them. Ollama's differ only in a few names, read here too.

use serde_json::{Value, json};

use crate::server::http::body::Body;
use crate::server::http::transcript::{Transcript, each, role, template_variables, text};
use crate::shared::protocol::{Chat, Error, Thinking};

pub fn read_chat(body: &mut Body) -> Result<Chat, Error> {
    let mut transcript = Transcript::new(body);
    for (incoming, field) in each(&body.take_value("messages"), "messages")? {
        let either = |names: &[&str]| names.iter().find_map(|&name| text(&incoming[name]));
        let content = match incoming["images"].as_array().filter(|images| !images.is_empty()) {
            Some(images) => {
                let images = images.iter().map(|data| json!({"type": "image", "data": data}));
                let text = [json!(incoming["content"].as_str().unwrap_or_default())];
                // Ollama puts them first; a placeholder has always come last.
                &if body.may_have_images {
                    images.chain(text).collect()
                } else {
                    text.into_iter().chain(images.take(1)).collect()
                }
            }
            None => &incoming["content"],
        };
        let message =
            transcript.push(role(incoming, &field)?, content, &format!("{field}.content"))?;
        message.reasoning = either(&["reasoning_content", "reasoning", "thinking"]);
        message.name = either(&["name", "tool_name"]);
        message.tool_call_id = either(&["tool_call_id"]);
        let legacy = Some(&incoming["function_call"]).filter(|call| !call.is_null());
        if let Some(call) = legacy {
            transcript.add_call(
                &Value::Null,
                &call["name"],
                &call["arguments"],
                &format!("{field}.function_call"),
            )?;
        }
        for (call, field) in each(&incoming["tool_calls"], &format!("{field}.tool_calls"))? {
            let function = &call["function"];
            transcript.add_call(&call["id"], &function["name"], &function["arguments"], &field)?;
        }
    }
    read_tools(&mut transcript, body)?;
    transcript.set_verbosity(&body.take_value("verbosity"), "verbosity")?;
    Ok(Chat {
        thinking: read_thinking(body)?,
        continues: body.flag("continue_final_message", false)?,
        omits_opening: !body.flag("add_generation_prompt", true)?,
        variables: template_variables(body)?,
        ..transcript.finish("messages")?
    })
}

/// Whether the request offers its tools in the form that `tools` replaced, and wants a call so too.
pub fn has_legacy_tools(body: &Body) -> bool {
    body.has("functions") && !body.has("tools")
}

fn read_tools(transcript: &mut Transcript, body: &mut Body) -> Result<(), Error> {
    transcript.has_one_call = has_legacy_tools(body) || !body.flag("parallel_tool_calls", true)?;
    let tools = body.take_value("tools");
    let functions = body.take_value("functions");
    let tools = each(&tools, "tools")?.map(|(tool, field)| (&tool["function"], field));
    for (function, field) in tools.chain(each(&functions, "functions")?) {
        transcript.add_tool(
            &function["name"],
            &function["description"],
            &function["parameters"],
            &function["strict"],
            &field,
        )?;
    }
    let field = if body.has("tool_choice") { "tool_choice" } else { "function_call" };
    let choice = body.take_value(field);
    match (&choice, &choice["allowed_tools"]) {
        (Value::Null, _) => Ok(()),
        (Value::String(kind), _) => transcript.choose_tools(kind, None, field),
        (_, Value::Null) => {
            transcript.require_tool(&choice.get("function").unwrap_or(&choice)["name"], field)
        }
        (_, allowed) => {
            let names = each(&allowed["tools"], field)?
                .filter_map(|(tool, _)| text(&tool["function"]["name"]));
            transcript.choose_tools(
                allowed["mode"].as_str().unwrap_or("auto"),
                Some(names.collect()),
                field,
            )
        }
    }
}

fn read_thinking(body: &mut Body) -> Result<Option<Thinking>, Error> {
    let budget =
        body.count("budget_tokens", i64::MAX)?.or(body.count_or_all("thinking_budget_tokens")?);
    let effort = body.take("reasoning_effort")?.or(text(&body.take_value("reasoning")["effort"]));
    let think = match body.take_value("think") {
        Value::Bool(thinks) => Some(if thinks { Thinking::On } else { Thinking::Off }),
        other => text(&other).map(Thinking::with_effort),
    };
    Ok(budget.map(Thinking::Budget).or(effort.map(Thinking::with_effort)).or(think))
}
