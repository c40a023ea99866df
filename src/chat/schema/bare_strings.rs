//! Holds a string argument to its `enum` or `pattern` in formats that write it without quotes, where
//! llama.cpp's grammars allow any text.

use serde_json::{Value, json};

use super::arguments::rule_name;
use super::walk::{listed, properties};
use crate::llama::schema_to_gbnf;

/// `nodes` are those of the parser, which says what ends such a string.
pub fn hold(grammar: &mut String, tools: &[Value], nodes: &[Value]) {
    let Some(end) =
        nodes.iter().find(|node| node["type"] == "ac").map(|node| &node["delimiters"][0])
    else {
        return;
    };
    for function in tools.iter().map(|tool| &tool["function"]) {
        let tool = function["name"].as_str().unwrap_or_default();
        for (name, schema) in properties(&function["parameters"]) {
            let rule = rule_name(&format!("tool-{tool}-arg-{name}"));
            let text = format!("{rule}-text");
            if let Some(rules) = rules_for(&text, schema)
                && let Some(start) = grammar.find(&format!("\n{rule} ::= "))
                && let Some(line) = grammar[start + 1..].lines().next()
                && let Some((opening, _any_text)) = line.rsplit_once(' ')
            {
                let (span, held) =
                    (start + 1..start + 1 + line.len(), format!("{opening} {text} {end}\n{rules}"));
                grammar.replace_range(span, &held);
            }
        }
    }
}

fn rules_for(name: &str, schema: &Value) -> Option<String> {
    let values: Vec<_> = listed(&schema["enum"]).iter().chain(schema.get("const")).collect();
    if !values.is_empty() {
        let is_plain =
            |value: &&Value| value.as_str().is_some_and(|text| !text.contains(char::is_control));
        let quoted: Vec<_> = values.iter().map(ToString::to_string).collect();
        return values.iter().all(is_plain).then(|| format!("{name} ::= {}", quoted.join(" | ")));
    }
    let pattern =
        schema.get("pattern").filter(|_| schema["type"] == "string" || schema["type"].is_null())?;
    // As a property, so that its rules are named after it.
    let rules = schema_to_gbnf(&json!({"properties": {name: {"pattern": pattern}}})).ok()?;
    let quoted =
        rules.lines().find_map(|line| line.strip_prefix(&format!(r#"{name} ::= "\"" "#)))?;
    let parts = rules
        .lines()
        .filter(|line| line.starts_with(&format!("{name}-")) || line.starts_with("dot ::="));
    let parts: String =
        parts.filter(|line| !line.contains("-kv ::=")).flat_map(|line| ["\n", line]).collect();
    Some(format!("{name} ::= {}{parts}", quoted.rsplit_once(r#" "\"""#)?.0))
}
