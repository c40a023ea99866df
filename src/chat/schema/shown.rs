//! Finds a form of a tool that the template shows whole.
//!
//! Most print a schema as JSON. Others, such as gpt-oss's and Gemma's, rewrite the keywords that
//! they know, and skip the rest or fail on it.

use serde_json::{Value, json};

use super::walk::{listed, properties, visit, with_parameters};
use crate::chat::probe::{Sample, Turn};
use crate::llama::Template;

/// Gemma 4's template takes a parameter of such a name for a keyword, and skips it.
const KEYWORDS: [&str; 5] = ["description", "type", "properties", "required", "nullable"];

/// The tool as it is, if that will do. Otherwise the fullest form that renders, with the parameters
/// of which something is lost spelled out in the description.
pub fn shown(tool: &Value, inlined: &Value, template: &Template) -> Value {
    let render = |parameters: &Value| {
        let tools = vec![with_parameters(tool, parameters.clone())];
        Sample { tools, ..Sample::of(&[Turn::User]) }.render(template)
    };
    let lost_from = |form: &Value| {
        let prompt = render(form)?;
        let is_skipped = |name: &str| {
            let mut without = form.clone();
            without["properties"].as_object_mut().and_then(|all| all.shift_remove(name)).is_some()
                && render(&without).as_ref() == Some(&prompt)
        };
        let lost = properties(inlined).filter(|&(name, schema)| {
            !texts(name, schema).iter().flat_map(|text| runs(text)).all(|run| prompt.contains(run))
                || (KEYWORDS.contains(&name.as_str()) && is_skipped(name))
        });
        Some(
            lost.map(|(name, schema)| format!("\nThe parameter {name}: {schema}"))
                .collect::<String>(),
        )
    };
    if lost_from(&tool["function"]["parameters"]).is_some_and(|lost| lost.is_empty()) {
        return tool.clone();
    }
    let forms = [plain(inlined), outline(inlined), json!({"type": "object", "properties": {}})];
    let Some((lost, form)) = forms.into_iter().find_map(|form| Some((lost_from(&form)?, form)))
    else {
        return tool.clone();
    };
    let mut tool = with_parameters(tool, form);
    let description = &mut tool["function"]["description"];
    *description = (description.as_str().unwrap_or_default().to_owned() + &lost).into();
    tool
}

/// The names, descriptions and values in a parameter.
fn texts(name: &str, schema: &Value) -> Vec<String> {
    let mut texts = vec![name.to_owned()];
    visit(&mut schema.clone(), &mut |part| {
        let field = |keyword| part.get(keyword).unwrap_or(&Value::Null);
        let said = [field("description"), field("const")].into_iter().chain(listed(field("enum")));
        texts.extend(said.filter_map(Value::as_str).map(String::from));
        texts.extend(
            field("properties").as_object().into_iter().flatten().map(|(name, _)| name.clone()),
        );
    });
    texts
}

/// The parts that look the same however a template escapes or trims text.
fn runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, ' ' | '_')).map(str::trim)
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
