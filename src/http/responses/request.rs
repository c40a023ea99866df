//! Reads a request's items as a chat. Templates know only plain functions, so a custom tool becomes
//! a function of one string, and a tool in a namespace gets that before its name.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::http::body::Body;
use crate::http::transcript::{Transcript, each, role, text};
use crate::protocol::{Chat, Error, Role, Thinking};

/// By the name that the model sees: the `type`, `name` and `namespace` of a call to it.
pub type Kinds = HashMap<String, Value>;

pub fn read_chat(body: &mut Body, tools: &Value, choice: &Value) -> Result<(Chat, Kinds), Error> {
    let (mut transcript, mut kinds) = (Transcript::default(), Kinds::new());
    if let Some(instructions) = body.take::<String>("instructions")?.filter(|text| !text.is_empty())
    {
        transcript.push(Role::System, &instructions.into(), "instructions")?;
    }
    match body.value("input") {
        question @ Value::String(_) => _ = transcript.push(Role::User, &question, "input")?,
        items => each(&items, "input")?
            .try_for_each(|(item, field)| read_item(&mut transcript, item, &field))?,
    }
    read_tools(&mut transcript, &mut kinds, tools, &Value::Null, "tools")?;
    match choice["type"].as_str() {
        Some("function" | "custom") => transcript
            .choose_tool(&Value::Null, &full_name(&choice["namespace"], &choice["name"]))?,
        Some(_) => transcript.choose_tool(&choice["mode"], &Value::Null)?,
        None => transcript.choose_tool(choice, &Value::Null)?,
    }
    let chat = Chat {
        parallel_calls: body.flag("parallel_tool_calls", true)?,
        thinking: text(&body.value("reasoning")["effort"]).map(Thinking::with_effort),
        variables: body.take("chat_template_kwargs")?.unwrap_or_default(),
        ..transcript.finish("input")?
    };
    Ok((chat, kinds))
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
        "item_reference" => {
            return Err(Error::invalid(field, "items are not stored; send the item itself"));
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
        let (kind, parameters) = match tool["type"].as_str() {
            Some("function") => ("function_call", &tool["parameters"]),
            Some("custom") => ("custom_tool_call", &one_string),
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
        // A custom tool may give the grammar of its input, which the model should see.
        let description: Vec<_> = [&tool["description"], &tool["format"]["definition"]]
            .into_iter()
            .filter_map(Value::as_str)
            .collect();
        transcript.add_tool(&name, &description.join("\n").into(), parameters, &field)?;
        let mut call = json!({"type": kind, "name": tool["name"]});
        if !namespace.is_null() {
            call["namespace"] = namespace.clone();
        }
        kinds.extend(text(&name).zip(Some(call)));
    }
    Ok(())
}

fn full_name(namespace: &Value, name: &Value) -> Value {
    match (namespace.as_str(), name.as_str()) {
        (Some(namespace), Some(name)) => format!("{namespace}__{name}").into(),
        _ => name.clone(),
    }
}
