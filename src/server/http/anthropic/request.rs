//! Reads the chat of a Messages request.

use serde_json::Value;

use crate::server::http::body::Body;
use crate::server::http::transcript::{
    Transcript, each, preserve_reasoning, role, template_variables, text,
};
use crate::shared::protocol::{Chat, Error, Role, Thinking};

/// Claude Code opens its system prompt with this line, which differs in every request.
const BILLING: &str = "x-anthropic-billing-header:";

pub fn read_chat(body: &mut Body, output_config: &Value) -> Result<Chat, Error> {
    let mut transcript = Transcript::new(body);
    transcript.joins_retries = true;
    read_tools(
        &mut transcript,
        &body.take_value("tools"),
        &body.peek("tool_choice")["name"].clone(),
    )?;
    let system = without_billing(body.take_value("system"));
    if transcript.push(Role::System, &system, "system")?.content.is_empty() {
        transcript.chat.messages.clear();
    }
    for (message, field) in each(&body.take_value("messages"), "messages")? {
        read_message(
            &mut transcript,
            role(message, &field)?,
            &message["content"],
            &format!("{field}.content"),
        )?;
    }
    let choice = body.take_value("tool_choice");
    match choice["type"].as_str().or(choice.as_str()).unwrap_or("auto") {
        "tool" => transcript.require_tool(&choice["name"], "tool_choice")?,
        kind => transcript.choose_tools(kind, None, "tool_choice")?,
    }
    transcript.has_one_call |= choice["disable_parallel_tool_use"] == true;
    let management = body.take_value("context_management");
    refuse_edits(&management)?;

    let thinking = body.take_value("thinking");
    let thinking = match (thinking["type"].as_str(), thinking["budget_tokens"].as_u64()) {
        (None | Some("disabled"), _) => Thinking::Off,
        (_, Some(tokens)) => Thinking::Budget(tokens as usize),
        _ => text(&output_config["effort"]).map_or(Thinking::On, Thinking::with_effort),
    };
    let chat = transcript.finish("messages")?.continuing_any_reply();
    let mut variables = template_variables(body)?;
    if each(&management["edits"], "context_management.edits")?
        .any(|(edit, _)| edit["keep"] == "all")
    {
        preserve_reasoning(&mut variables);
    }
    Ok(Chat { thinking: Some(thinking), variables, ..chat })
}

/// The `required` one is shown in any case.
fn read_tools(transcript: &mut Transcript, tools: &Value, required: &Value) -> Result<(), Error> {
    // The others run on Anthropic's servers, or have a schema that only its models know.
    let is_own = |tool: &Value| tool["type"].is_null() || tool["type"] == "custom";
    let is_hosted_search =
        |tool: &Value| tool["type"].as_str().is_some_and(|kind| kind.starts_with("tool_search"));
    // A tool can be deferred only if the client has one that may load it.
    let can_load = each(tools, "tools")?
        .any(|(tool, _)| is_own(tool) && tool["defer_loading"] != true)
        && !each(tools, "tools")?.any(|(tool, _)| is_hosted_search(tool));
    for (tool, field) in each(tools, "tools")?.filter(|(tool, _)| is_own(tool)) {
        transcript.add_tool(
            &tool["name"],
            &tool["description"],
            &tool["input_schema"],
            &tool["strict"],
            &field,
        )?;
        if can_load && tool["defer_loading"] == true && tool["name"] != *required {
            transcript.defer_last_tool();
        }
    }
    Ok(())
}

/// Templates clear old reasoning by their own rule. Nothing else is ever taken out of a prompt.
fn refuse_edits(management: &Value) -> Result<(), Error> {
    let is_of_thinking =
        |edit: &Value| edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking"));
    match each(&management["edits"], "context_management.edits")?
        .find(|(edit, _)| !is_of_thinking(edit))
    {
        Some((_, field)) => Err(Error::invalid(&field, "is not supported here; leave it out")),
        None => Ok(()),
    }
}

fn without_billing(mut system: Value) -> Value {
    let strip = |text: &mut Value| {
        if let Some(line) = text.as_str().and_then(|text| text.strip_prefix(BILLING)) {
            *text = line.split_once('\n').map_or("", |(_, rest)| rest).into();
        }
    };
    match &mut system {
        Value::Array(blocks) => blocks.retain_mut(|block| {
            block.get_mut("text").map(strip);
            block["text"] != ""
        }),
        text => strip(text),
    }
    system
}

/// Tool results become messages of their own, ahead of whatever the user says with them.
fn read_message(
    transcript: &mut Transcript,
    role: Role,
    content: &Value,
    field: &str,
) -> Result<(), Error> {
    if !content.is_array() {
        return transcript.push(role, content, field).map(drop);
    }
    let mut said = Vec::new();
    let mut reasoning = None::<String>;
    let mut calls = Vec::new();
    let mut has_results = false;
    for (block, field) in each(content, field)? {
        match block["type"].as_str().unwrap_or_default() {
            "tool_result" => {
                let result =
                    transcript.push(Role::Tool, &block["content"], &format!("{field}.content"))?;
                result.tool_call_id = text(&block["tool_use_id"]);
                if block["is_error"] == true {
                    result.content.insert_str(0, "Error: ");
                }
                has_results = true;
            }
            "tool_use" => calls.push((block, field)),
            "thinking" => {
                *reasoning.get_or_insert_default() += block["thinking"].as_str().unwrap_or_default()
            }
            kind if kind == "redacted_thinking"
                || kind == "server_tool_use"
                || kind.ends_with("_tool_result") => {}
            // A reminder beside a result is no new question, at which templates would drop reasoning.
            "text"
                if has_results
                    && block["text"]
                        .as_str()
                        .is_some_and(|text| text.trim_start().starts_with("<system-reminder>")) =>
            {
                let result = transcript.chat.messages.last_mut().expect("there is a result");
                result.content.extend(["\n\n", block["text"].as_str().unwrap_or_default()]);
            }
            _ => said.push(block.clone()),
        }
    }
    if !said.is_empty() || !has_results {
        transcript.push(role, &said.into(), field)?.reasoning = reasoning;
    }
    calls.into_iter().try_for_each(|(call, field)| {
        transcript.add_call(&call["id"], &call["name"], &call["input"], &field)
    })
}
