//! Reads a request's items as a chat. Templates know only plain functions, so a custom tool becomes
//! a function of one string, and a tool in a namespace gets that before its name.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::wire::Tool;
use crate::server::http::body::Body;
use crate::server::http::transcript::{
    Transcript, each, preserve_reasoning, role, template_variables, text,
};
use crate::shared::protocol::{Chat, Error, Role, Thinking};

/// The tools, by the names that the model sees.
pub type Kinds = HashMap<String, Tool>;

pub fn read_chat(
    body: &mut Body,
    items: &[(Value, String)],
    verbosity: &Value,
) -> Result<(Chat, Kinds), Error> {
    let mut transcript = Transcript::new(body);
    let mut kinds = Kinds::new();
    if let Some(instructions) = body.take::<String>("instructions")?.filter(|text| !text.is_empty())
    {
        transcript.push(Role::System, &instructions.into(), "instructions")?;
    }
    read_tools(&mut transcript, &mut kinds, &body.take_value("tools"), &Value::Null, "tools")?;
    for (item, field) in items {
        match item["type"].as_str() {
            Some("additional_tools" | "tool_search_output") => {
                let known = transcript.chat.tools.len();
                let field = format!("{field}.tools");
                read_tools(&mut transcript, &mut kinds, &item["tools"], &Value::Null, &field)?;
                transcript.load_tools_after(known);
            }
            _ => read_item(&mut transcript, item, field)?,
        }
    }
    transcript.has_one_call = !body.flag("parallel_tool_calls", true)?;
    read_choice(&mut transcript, &body.take_value("tool_choice"))?;
    transcript.set_verbosity(verbosity, "text.verbosity")?;
    let reasoning = body.take_value("reasoning");
    let mut variables = template_variables(body)?;
    if reasoning["context"] == "all_turns" {
        preserve_reasoning(&mut variables);
    }
    let chat = Chat {
        thinking: text(&reasoning["effort"]).map(Thinking::with_effort),
        variables,
        ..transcript.finish("input")?
    };
    Ok((chat, kinds))
}

fn read_choice(transcript: &mut Transcript, choice: &Value) -> Result<(), Error> {
    let field = "tool_choice";
    let name = |tool: &Value| full_name(&tool["namespace"], &tool["name"]);
    match (choice, choice["type"].as_str()) {
        (Value::Null, _) => Ok(()),
        (Value::String(kind), _) => transcript.choose_tools(kind, None, field),
        (_, Some("function" | "custom")) => transcript.require_tool(&name(choice), field),
        (_, Some("allowed_tools")) => {
            let names = each(&choice["tools"], field)?.filter_map(|(tool, _)| text(&name(tool)));
            transcript.choose_tools(
                choice["mode"].as_str().unwrap_or("auto"),
                Some(names.collect()),
                field,
            )
        }
        _ => Err(Error::invalid(field, "names a hosted tool, which nothing here can run")),
    }
}

fn read_item(transcript: &mut Transcript, item: &Value, field: &str) -> Result<(), Error> {
    let name = full_name(&item["namespace"], &item["name"]);
    match item["type"].as_str().unwrap_or("message") {
        "message" => {
            let role = role(item, field)?;
            transcript.push(role, &item["content"], &format!("{field}.content"))?;
            if role == Role::Assistant {
                let said = transcript.chat.messages.pop().map(|message| message.content);
                transcript.assistant().content.extend(said);
            }
        }
        // What another of Codex's agents says to this one.
        "agent_message" => {
            let is_readable = |part: &&Value| part["type"] != "encrypted_content";
            let parts = item["content"]
                .as_array()
                .map(|parts| parts.iter().filter(is_readable).cloned().collect());
            transcript.push(
                Role::User,
                &parts.unwrap_or_else(|| item["content"].clone()),
                &format!("{field}.content"),
            )?;
        }
        "reasoning" => {
            let parts = [&item["content"], &item["summary"]]
                .into_iter()
                .filter_map(Value::as_array)
                .find(|parts| !parts.is_empty());
            for thought in parts.into_iter().flatten().filter_map(|part| part["text"].as_str()) {
                *transcript.assistant().reasoning.get_or_insert_default() += thought;
            }
        }
        "function_call" => {
            transcript.add_call(&item["call_id"], &name, &item["arguments"], field)?
        }
        "custom_tool_call" => {
            transcript.add_call(&item["call_id"], &name, &json!({"input": item["input"]}), field)?
        }
        "function_call_output" | "custom_tool_call_output" => {
            transcript
                .push(Role::Tool, &item["output"], &format!("{field}.output"))?
                .tool_call_id = text(&item["call_id"]);
        }
        "item_reference" | "compaction" => {
            return Err(Error::invalid(
                field,
                "holds nothing that can be read here; send the items themselves",
            ));
        }
        // The calls of hosted tools, from an earlier turn with another server.
        _ => {}
    }
    Ok(())
}

fn read_tools(
    transcript: &mut Transcript,
    kinds: &mut Kinds,
    tools: &Value,
    namespace: &Value,
    field: &str,
) -> Result<(), Error> {
    let one_string = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    for (tool, field) in each(tools, field)? {
        let (is_custom, parameters) = match tool["type"].as_str() {
            Some("function") => (false, &tool["parameters"]),
            Some("custom") => (true, &one_string),
            Some("namespace") => {
                read_tools(
                    transcript,
                    kinds,
                    &tool["tools"],
                    &tool["name"],
                    &format!("{field}.tools"),
                )?;
                continue;
            }
            // A hosted tool, which nobody here could run.
            _ => continue,
        };
        let name = full_name(namespace, &tool["name"]);
        if name.as_str().is_some_and(|name| kinds.contains_key(name)) {
            continue;
        }
        // A custom tool may give the grammar of its input, which the model should see.
        let description: Vec<_> = [&tool["description"], &tool["format"]["definition"]]
            .into_iter()
            .filter_map(Value::as_str)
            .collect();
        transcript.add_tool(
            &name,
            &description.join("\n").into(),
            parameters,
            &tool["strict"],
            &field,
        )?;
        let own =
            text(&tool["name"]).map(|name| Tool { name, namespace: text(namespace), is_custom });
        kinds.extend(text(&name).zip(own));
    }
    Ok(())
}

fn full_name(namespace: &Value, name: &Value) -> Value {
    match (namespace.as_str(), name.as_str()) {
        (Some(namespace), Some(name)) => format!("{namespace}__{name}").into(),
        _ => name.clone(),
    }
}
