//! Writes a tool's parameters out as one object, without references.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::walk::{listed, parts, properties};

/// A few references can stand for a schema of any size. Past these, what they stand for is free.
const MAX_INLINED_BYTES: usize = 256 << 10;
const DEEPEST_REFERENCE: usize = 16;

/// A reference that dangles, or that leads back into itself, leaves its part free.
pub fn inlined(root: &Value) -> Value {
    let mut schema = root.clone();
    Inliner { root, within: vec!["#".into()], inlined_bytes: 0 }.inline(&mut schema);
    let variants = ["anyOf", "oneOf"].map(|keyword| listed(&schema[keyword]).to_vec()).concat();
    let fields = schema.as_object_mut().expect("every schema has become an object");
    // Most formats can only list a call's arguments, so those of all variants are on offer.
    for variant in variants.iter().filter(|variant| variant["properties"].is_object()) {
        merge(fields, &json!({"properties": variant["properties"]}));
    }
    fields.retain(|keyword, _| !["anyOf", "oneOf", "enum", "const"].contains(&keyword.as_str()));
    fields.insert("type".into(), "object".into());
    schema
}

struct Inliner<'a> {
    root: &'a Value,
    within: Vec<String>,
    inlined_bytes: usize,
}

impl Inliner<'_> {
    fn inline(&mut self, schema: &mut Value) {
        let Value::Object(fields) = schema else { return *schema = json!({}) };
        fields.retain(|keyword, value| match keyword.as_str() {
            "$defs" | "definitions" => false,
            "properties" => value.is_object(),
            "required" | "allOf" | "anyOf" | "oneOf" | "enum" => !listed(value).is_empty(),
            _ => true,
        });
        parts(fields).for_each(|part| self.inline(part));
        let target = fields.shift_remove("$ref").and_then(|pointer| self.follow(pointer.as_str()?));
        let all = fields.shift_remove("allOf").unwrap_or_default();
        target.iter().chain(listed(&all)).for_each(|part| merge(fields, part));
    }

    fn follow(&mut self, reference: &str) -> Option<Value> {
        let is_open = self.inlined_bytes <= MAX_INLINED_BYTES
            && self.within.len() <= DEEPEST_REFERENCE
            && !self.within.iter().any(|outer| outer == reference);
        let pointer = percent_decode_str(reference.strip_prefix('#')?).decode_utf8_lossy();
        let mut target = self.root.pointer(&pointer).filter(|_| is_open)?.clone();
        self.inlined_bytes += target.to_string().len();
        self.within.push(reference.into());
        self.inline(&mut target);
        self.within.pop();
        Some(target)
    }
}

/// Adds what `schema` does not say itself.
fn merge(schema: &mut Map<String, Value>, part: &Value) {
    for (keyword, value) in part.as_object().into_iter().flatten() {
        match (keyword.as_str(), schema.entry(keyword).or_insert_with(|| value.clone())) {
            ("properties", Value::Object(own)) => {
                properties(part).for_each(|(name, more)| match own.get_mut(name) {
                    Some(same) if same != more => *same = json!({"anyOf": [same, more]}),
                    _ => _ = own.insert(name.clone(), more.clone()),
                })
            }
            ("required", Value::Array(own)) => {
                let more: Vec<_> =
                    listed(value).iter().filter(|name| !own.contains(name)).collect();
                own.extend(more.into_iter().cloned());
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_written_out_and_those_that_lead_nowhere_are_free() {
        let node = json!({"properties": {"next": {"$ref": "#/$defs/a%20b"}}, "description": "far"});
        let schema = json!({"$ref": "#/$defs/all", "$defs": {"a b": node, "all": {"properties": {
            "node": {"$ref": "#/$defs/a%20b", "description": "near"},
            "root": {"$ref": "#"}, "lost": {"$ref": "#/nowhere"}, "any": true, "none": {"enum": []},
        }}}});
        let node = json!({"description": "near", "properties": {"next": {}}});
        let all = json!({"node": node, "root": {}, "lost": {}, "any": {}, "none": {}});
        assert_eq!(inlined(&schema), json!({"type": "object", "properties": all}));
    }

    #[test]
    fn a_schema_that_doubles_at_every_level_stays_small() {
        let level = |at: usize| {
            let next = json!({"$ref": format!("#/$defs/{}", at + 1)});
            (at.to_string(), json!({"properties": {"a": next, "b": next}}))
        };
        let schema = json!({"$ref": "#/$defs/0", "$defs": (0..60).map(level).collect::<Value>()});
        assert!(inlined(&schema).to_string().len() < MAX_INLINED_BYTES);
    }
}
