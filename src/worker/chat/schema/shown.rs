//! Finds a form of a tool that the template shows whole.
//!
//! Most print a schema as JSON. Others, such as gpt-oss's and Gemma's, rewrite the keywords that
//! they know, and skip the rest or fail on it. To see what is skipped, each name, description and
//! value gets a mark of its own.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::inline::inlined;
use super::walk::{listed, properties, visit, with_parameters};
use crate::worker::chat::probe::{Sample, Turn};
use crate::worker::chat::template::Template;

/// Gemma 4's template takes a parameter of such a name for a keyword, and skips it.
const KEYWORDS: [&str; 5] = ["description", "type", "properties", "required", "nullable"];
/// A number stands between two of these.
const MARK: &str = "_mark_";

/// The tool as it is, if that will do. Otherwise the fullest form that renders, with the parameters
/// of which something is lost spelled out in the description.
pub fn shown(tool: &Value, template: &Template) -> Value {
    let render = |parameters: &Value| {
        let tools = vec![with_parameters(tool, parameters.clone())];
        Sample { tools, ..Sample::of(&[Turn::User]) }.render(template)
    };
    let given = &tool["function"]["parameters"];
    let whole = inlined(given);
    // The tool's own description stands for that of its parameters as a whole.
    let shows_all = |mut showing: Showing| {
        showing.marked.as_object_mut().map(|all| all.shift_remove("description"));
        showing.has(&showing.marked)
    };
    if Showing::of(given, &render).is_some_and(shows_all) {
        return tool.clone();
    }
    let lost_from = |form: &Value| {
        let showing = Showing::of(form, &render)?;
        let marked: Vec<_> = properties(&showing.marked).collect();
        let is_shown = |at: usize, name: &str, schema: &Value| {
            marked.get(at).is_some_and(|&(key, part)| showing.has(&json!({key: part})))
                && marks_in(&form["properties"][name]) == marks_in(schema)
        };
        let lost = properties(&whole)
            .enumerate()
            .filter(|(at, (name, schema))| !is_shown(*at, name, schema));
        Some(
            lost.map(|(_, (name, schema))| format!("\nThe parameter {name}: {schema}"))
                .collect::<String>(),
        )
    };
    let forms = [plain(&whole), outline(&whole), json!({"type": "object", "properties": {}})];
    let Some((lost, form)) = forms.into_iter().find_map(|form| Some((lost_from(&form)?, form)))
    else {
        return tool.clone();
    };
    let mut tool = with_parameters(tool, form);
    let description = &mut tool["function"]["description"];
    *description = (description.as_str().unwrap_or_default().to_owned() + &lost).into();
    tool
}

/// What a template shows of some parameters.
struct Showing {
    marked: Value,
    marks: HashSet<String>,
    /// The keywords of which a parameter that is so named was skipped.
    skipped: Vec<&'static str>,
}

impl Showing {
    fn of(parameters: &Value, render: &impl Fn(&Value) -> Option<String>) -> Option<Self> {
        let marked = marked(parameters);
        let prompt = render(parameters)?;
        let marked_prompt = render(&marked)?;
        let is_skipped =
            |name: &&str| marked_prompt.matches(name).count() > prompt.matches(name).count();
        Some(Self {
            marks: marks(&marked_prompt).map(String::from).collect(),
            skipped: KEYWORDS.into_iter().filter(is_skipped).collect(),
            marked,
        })
    }

    /// For a part of the marked parameters.
    fn has(&self, part: &Value) -> bool {
        let text = part.to_string();
        marks(&text).all(|mark| self.marks.contains(mark))
            && !self.skipped.iter().any(|name| text.contains(&format!("\"{name}{MARK}")))
    }
}

fn marks(text: &str) -> impl Iterator<Item = &str> {
    text.split(MARK)
        .filter(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

fn marks_in(schema: &Value) -> usize {
    marks(&marked(schema).to_string()).count()
}

fn marked(schema: &Value) -> Value {
    let mut count = 0;
    let mut mark = |text: &str| {
        count += 1;
        format!("{text}{MARK}{count}{MARK}")
    };
    let mut marked = schema.clone();
    visit(&mut marked, &mut |part| {
        for (keyword, value) in part {
            let texts = match (keyword.as_str(), value) {
                ("properties", Value::Object(all)) => {
                    *all = std::mem::take(all)
                        .into_iter()
                        .map(|(name, inner)| (mark(&name), inner))
                        .collect();
                    continue;
                }
                ("enum", Value::Array(values)) => &mut values[..],
                ("description" | "const", value) => std::slice::from_mut(value),
                _ => continue,
            };
            for value in texts {
                if let Some(text) = value.as_str().filter(|text| !text.is_empty()) {
                    *value = mark(text).into();
                }
            }
        }
    });
    marked
}

/// With the keywords that such templates count on.
fn plain(inlined: &Value) -> Value {
    let mut schema = inlined.clone();
    visit(&mut schema, &mut |part| {
        let variants = part.get("anyOf").map_or(&[][..], listed);
        if let [Value::Object(one), other] | [other, Value::Object(one)] = variants
            && other["type"] == "null"
            && one.get("type").is_some_and(|kind| kind != "null")
        {
            let mut nullable = one.clone();
            part.shift_remove("anyOf");
            nullable.append(part);
            nullable.insert("nullable".into(), true.into());
            *part = nullable;
        }
        if part.contains_key("properties") {
            part.entry("type").or_insert("object".into());
        }
        if part.get("enum").is_some_and(|values| listed(values).iter().all(Value::is_string)) {
            part.entry("type").or_insert("string".into());
        }
        if part.get("type").is_some_and(|kind| kind == "array") {
            part.entry("items").or_insert(json!({}));
        }
    });
    schema
}

/// Only each parameter's type and description.
fn outline(inlined: &Value) -> Value {
    let outline = |schema: &Value| {
        let kind = schema["type"].as_str().unwrap_or("any");
        json!({"type": kind, "description": schema["description"].as_str().unwrap_or_default(), "items": {}})
    };
    let all: Value = properties(inlined).map(|(name, schema)| (name, outline(schema))).collect();
    json!({"type": "object", "properties": all, "required": listed(&inlined["required"])})
}
