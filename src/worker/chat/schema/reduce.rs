//! From a tool's JSON schema to its shapes. A part that no grammar can hold is left free, since one
//! odd keyword must not cost an agent its tool. For a strict tool it is refused by its keyword.

use std::collections::HashMap;
use std::slice::from_ref;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::merge::{is_annotation, merge};
use super::shapes::{Array, Id, Limits, Object, Property, Shape, Shapes, kind_of};
use super::walk::listed;
use crate::worker::chat::parser::Kinds;

/// Of schemas within schemas, references included.
const DEEPEST: usize = 64;
/// Of what is copied to write references and choices out beside other keywords.
const MOST_COPIED_BYTES: usize = 1 << 20;
const LONGEST_ARRAY: u64 = 1 << 20;

const TYPES: [(&str, Kinds); 7] = [
    ("null", Kinds::NULL),
    ("boolean", Kinds::BOOLEAN),
    ("integer", Kinds::INTEGER),
    ("number", Kinds::NUMBER),
    ("string", Kinds::STRING),
    ("array", Kinds::ARRAY),
    ("object", Kinds::OBJECT),
];
const OF_NUMBERS: &[&str] =
    &["multipleOf", "exclusiveMinimum", "exclusiveMaximum", "minimum", "maximum"];
const OF_STRINGS: &[&str] = &["format", "pattern", "minLength", "maxLength"];
const OF_ARRAYS: &[&str] = &["items", "prefixItems", "minItems", "maxItems"];
const OF_OBJECTS: &[&str] = &["properties", "required", "additionalProperties"];
const UNHELD: &str = "not if contains uniqueItems unevaluatedItems patternProperties propertyNames \
    minProperties maxProperties dependencies dependentRequired dependentSchemas \
    unevaluatedProperties $dynamicRef $recursiveRef";

type Schema = Map<String, Value>;

/// The keyword that cannot be held.
#[derive(Debug)]
pub struct Unheld(pub String);

pub struct Reducer<'a> {
    root: &'a Value,
    is_strict: bool,
    /// Whether a grammar can be made of a string's or a number's limits.
    can_hold: &'a dyn Fn(&Shape) -> bool,
    shapes: Shapes,
    references: HashMap<String, Id>,
    /// The references that are being followed.
    within: Vec<String>,
    depth: usize,
    copied_bytes: usize,
    left_free: Vec<String>,
}

impl<'a> Reducer<'a> {
    /// Also returns the keywords that were left free.
    pub fn reduce(
        root: &'a Value,
        is_strict: bool,
        can_hold: &'a dyn Fn(&Shape) -> bool,
    ) -> Result<(Shapes, Vec<String>), Unheld> {
        let mut reducer = Self {
            root,
            is_strict,
            can_hold,
            shapes: Shapes::free(),
            references: HashMap::new(),
            within: Vec::new(),
            depth: 0,
            copied_bytes: 0,
            left_free: Vec::new(),
        };
        let root = reducer.reference(&"#".into())?;
        if !reducer.shapes.kinds(root).has(Kinds::OBJECT) {
            reducer.give_up("type")?;
        }
        Ok((Shapes { root, is_strict, ..reducer.shapes }, reducer.left_free))
    }

    fn give_up(&mut self, keyword: &str) -> Result<Id, Unheld> {
        if self.is_strict {
            return Err(Unheld(keyword.into()));
        }
        if !self.left_free.iter().any(|known| known == keyword) {
            self.left_free.push(keyword.into());
        }
        Ok(Shapes::ANY)
    }

    /// `schema` is the value of `keyword`, or a part of that.
    fn shape(&mut self, schema: &Value, keyword: &str) -> Result<Id, Unheld> {
        match schema {
            Value::Bool(true) => Ok(Shapes::ANY),
            Value::Object(_) if self.depth == DEEPEST => self.give_up("$ref"),
            // References within it would point into it, and not into the root.
            Value::Object(inner)
                if self.depth > 0 && inner.contains_key("$id") && inner.contains_key("$defs") =>
            {
                self.give_up("$id")
            }
            Value::Object(schema) => {
                self.depth += 1;
                let shape = self.composed(schema);
                self.depth -= 1;
                shape
            }
            _ => self.give_up(keyword),
        }
    }

    fn composed(&mut self, schema: &Schema) -> Result<Id, Unheld> {
        let composing = ["$ref", "allOf", "anyOf", "oneOf"].into_iter();
        let Some((keyword, value)) = composing.filter_map(|it| schema.get_key_value(it)).next()
        else {
            return self.plain(schema);
        };
        let beside = schema.iter().filter(|(other, _)| *other != keyword && !is_annotation(other));
        let beside: Schema = beside.map(|(other, value)| (other.clone(), value.clone())).collect();
        match keyword.as_str() {
            "$ref" if beside.is_empty() => self.reference(value),
            "$ref" => match self.target(value).filter(|_| !self.is_within(value)) {
                Some(target) => {
                    self.inside(value, |this| this.joined(&beside, from_ref(target), keyword))
                }
                None => self.give_up(keyword).and_then(|_| self.shape(&beside.into(), keyword)),
            },
            _ if listed(value).is_empty() => {
                self.give_up(keyword).and_then(|_| self.shape(&beside.into(), keyword))
            }
            "allOf" => self.joined(&beside, listed(value), keyword),
            _ => {
                let choices =
                    listed(value).iter().map(|it| self.joined(&beside, from_ref(it), keyword));
                let choices = choices.collect::<Result<Vec<_>, _>>()?;
                let is_apart = |at: usize| {
                    choices[..at].iter().all(|&other| self.shapes.are_apart(choices[at], other))
                };
                if self.is_strict && keyword == "oneOf" && !(0..choices.len()).all(is_apart) {
                    return self.give_up(keyword);
                }
                Ok(self.shapes.add(Shape::AnyOf(choices)))
            }
        }
    }

    /// The shape of what keeps to all of them.
    fn joined(&mut self, schema: &Schema, parts: &[Value], keyword: &str) -> Result<Id, Unheld> {
        if let [only] = parts
            && schema.is_empty()
        {
            return self.shape(only, keyword);
        }
        if self.copied_bytes > MOST_COPIED_BYTES {
            return self.give_up(keyword);
        }
        let mut all = schema.clone();
        for part in parts {
            if !merge(&mut all, part) {
                self.give_up(keyword)?;
            }
        }
        let all = Value::Object(all);
        self.copied_bytes += all.to_string().len();
        self.shape(&all, keyword)
    }

    /// One that leads back into itself is followed only for a strict tool.
    fn reference(&mut self, reference: &Value) -> Result<Id, Unheld> {
        let target =
            self.target(reference).filter(|_| self.is_strict || !self.is_within(reference));
        let Some((name, target)) = reference.as_str().zip(target) else {
            return self.give_up("$ref");
        };
        if let Some(&known) = self.references.get(name) {
            return Ok(known);
        }
        let id = self.shapes.add(Shape::AnyOf(vec![Shapes::ANY]));
        self.references.insert(name.into(), id);
        let inner = self.inside(reference, |this| this.shape(target, "$ref"))?;
        self.shapes.all[id] = Shape::AnyOf(vec![inner]);
        if self.shapes.choices(id).is_empty() { self.give_up("$ref") } else { Ok(id) }
    }

    fn target(&self, reference: &Value) -> Option<&'a Value> {
        let pointer = percent_decode_str(reference.as_str()?.strip_prefix('#')?);
        self.root.pointer(&pointer.decode_utf8_lossy())
    }

    fn is_within(&self, reference: &Value) -> bool {
        self.within.iter().any(|outer| reference == outer)
    }

    fn inside<T>(&mut self, reference: &Value, act: impl FnOnce(&mut Self) -> T) -> T {
        self.within.push(reference.as_str().unwrap_or_default().into());
        let result = act(self);
        self.within.pop();
        result
    }

    fn plain(&mut self, schema: &Schema) -> Result<Id, Unheld> {
        let asks = |keyword: &&str| {
            schema.get(*keyword).is_some_and(|value| *keyword != "uniqueItems" || value != false)
        };
        UNHELD.split(' ').filter(asks).try_for_each(|keyword| self.give_up(keyword).map(drop))?;
        let kinds = self.kinds(schema)?;
        if let Some(id) = self.constants(schema, kinds)? {
            return Ok(id);
        }
        if kinds == Kinds::ALL && !limits().any(|limit| schema.contains_key(limit)) {
            return Ok(Shapes::ANY);
        }
        let mut choices = Vec::new();
        if kinds.has(Kinds::NULL) {
            choices.push(Shape::Constant(Value::Null));
        }
        if kinds.has(Kinds::BOOLEAN) {
            choices.extend([true, false].map(|value| Shape::Constant(value.into())));
        }
        if kinds.has(Kinds::INTEGER) {
            let is_integer = !kinds.has(Kinds::NUMBER);
            let number = |limits| Shape::Number { is_integer, limits };
            choices.push(self.limited(schema, OF_NUMBERS, number)?);
        }
        if kinds.has(Kinds::STRING) {
            choices.push(self.limited(schema, OF_STRINGS, Shape::String)?);
        }
        if kinds.has(Kinds::ARRAY) {
            choices.push(Shape::Array(self.array(schema)?));
        }
        if kinds.has(Kinds::OBJECT) {
            choices.push(Shape::Object(self.object(schema)?));
        }
        let choices = choices.into_iter().map(|choice| self.shapes.add(choice)).collect();
        Ok(self.shapes.add(Shape::AnyOf(choices)))
    }

    /// Without a `type`, the other keywords say which is meant.
    fn kinds(&mut self, schema: &Schema) -> Result<Kinds, Unheld> {
        let of_name = |name: &Value| TYPES.iter().find(|(known, _)| name == known).map(|it| it.1);
        let given = match schema.get("type") {
            Some(Value::Array(names)) => {
                names.iter().map(of_name).reduce(|a, b| Some(a?.or(b?))).flatten()
            }
            Some(name) => of_name(name),
            None => {
                let keywords = [OF_NUMBERS, OF_STRINGS, OF_ARRAYS, OF_OBJECTS];
                let kinds = [Kinds::NUMBER, Kinds::STRING, Kinds::ARRAY, Kinds::OBJECT];
                let is_used =
                    |keywords: &[&str]| keywords.iter().any(|it| schema.contains_key(*it));
                let used =
                    keywords.into_iter().zip(kinds).filter(|(keywords, _)| is_used(keywords));
                Some(used.map(|(_, kind)| kind).reduce(Kinds::or).unwrap_or(Kinds::ALL))
            }
        };
        match given {
            Some(kinds) if schema.get("nullable") == Some(&json!(true)) => {
                Ok(kinds.or(Kinds::NULL))
            }
            Some(kinds) => Ok(kinds),
            None => self.give_up("type").map(|_| Kinds::ALL),
        }
    }

    fn constants(&mut self, schema: &Schema, kinds: Kinds) -> Result<Option<Id>, Unheld> {
        let (keyword, values) = match (schema.get("const"), schema.get("enum")) {
            (Some(only), _) => ("const", from_ref(only)),
            (None, Some(values)) => ("enum", listed(values)),
            (None, None) => return Ok(None),
        };
        let is_allowed = |value: &&Value| {
            kinds.meets(kind_of(value))
                && schema
                    .get("enum")
                    .is_none_or(|all| keyword == "enum" || listed(all).contains(value))
        };
        let values: Vec<_> = values.iter().filter(is_allowed).collect();
        if values.is_empty() {
            return self.give_up(keyword).map(|_| None);
        }
        // The values are not tested against other limits.
        if let Some(limit) = limits().find(|limit| self.is_strict && schema.contains_key(*limit)) {
            self.give_up(limit)?;
        }
        let choices = values.into_iter().map(|value| self.constant(value)).collect();
        Ok(Some(self.shapes.add(Shape::AnyOf(choices))))
    }

    fn constant(&mut self, value: &Value) -> Id {
        let shape = match value {
            Value::Array(items) => Shape::Array(Array {
                first_items: items.iter().map(|item| self.constant(item)).collect(),
                least: items.len(),
                ..Array::default()
            }),
            Value::Object(fields) => {
                let property = |(key, value): (&String, &Value)| Property {
                    key: key.clone(),
                    shape: self.constant(value),
                    is_required: true,
                };
                Shape::Object(Object {
                    properties: fields.iter().map(property).collect(),
                    others: None,
                })
            }
            _ => Shape::Constant(value.clone()),
        };
        self.shapes.add(shape)
    }

    /// Limits go until the rest can be held, each one that is to blame by itself first.
    fn limited(
        &mut self,
        schema: &Schema,
        keywords: &[&str],
        shape: impl Fn(Limits) -> Shape,
    ) -> Result<Shape, Unheld> {
        let given = keywords.iter().filter_map(|keyword| schema.get_key_value(*keyword));
        let mut limits: Limits =
            given.map(|(keyword, value)| (keyword.clone(), value.clone())).collect();
        let can_hold = self.can_hold;
        let fails = |limits: Limits| !limits.is_empty() && !can_hold(&shape(limits));
        while fails(limits.clone()) {
            let alone = limits
                .clone()
                .into_iter()
                .find(|limit| fails([limit.clone()].into_iter().collect()));
            let blamed = alone
                .map_or_else(|| limits.keys().cloned().collect(), |(keyword, _)| vec![keyword]);
            self.give_up(&blamed.join(" with "))?;
            limits.retain(|keyword, _| !blamed.contains(keyword));
        }
        Ok(shape(limits))
    }

    fn array(&mut self, schema: &Schema) -> Result<Array, Unheld> {
        let (first, other) = match schema.get("items") {
            Some(Value::Array(first)) => (&first[..], schema.get("additionalItems")),
            other => (schema.get("prefixItems").map_or(&[][..], listed), other),
        };
        let first_items = first.iter().map(|item| self.shape(item, "prefixItems"));
        let first_items = first_items.collect::<Result<Vec<_>, _>>()?;
        let other_items = self.others(other, "items")?;
        let mut least = self.count(schema, "minItems")?.unwrap_or(0);
        let mut most = self.count(schema, "maxItems")?;
        let possible = other_items.is_none().then_some(first_items.len());
        if most.into_iter().chain(possible).any(|most| most < least) {
            self.give_up("minItems")?;
            least = 0;
            most = None;
        }
        Ok(Array { first_items, other_items, least, most })
    }

    fn count(&mut self, schema: &Schema, keyword: &str) -> Result<Option<usize>, Unheld> {
        match schema.get(keyword).map(Value::as_u64) {
            None => Ok(None),
            Some(Some(count)) if count <= LONGEST_ARRAY => Ok(Some(count as usize)),
            // Fewer items keep to it too.
            Some(Some(_)) if keyword == "maxItems" => Ok(Some(LONGEST_ARRAY as usize)),
            Some(_) => self.give_up(keyword).map(|_| None),
        }
    }

    fn others(&mut self, schema: Option<&Value>, keyword: &str) -> Result<Option<Id>, Unheld> {
        match schema {
            None => Ok(Some(Shapes::ANY)),
            Some(Value::Bool(false)) => Ok(None),
            Some(schema) => self.shape(schema, keyword).map(Some),
        }
    }

    /// JSON Schema allows any further key unless told otherwise, which few who write one intend.
    fn object(&mut self, schema: &Schema) -> Result<Object, Unheld> {
        let listed_ones = schema.get("properties").and_then(Value::as_object);
        let additional = schema.get("additionalProperties");
        let others = match schema.contains_key("patternProperties") {
            true => Some(Shapes::ANY),
            false => self.others(additional, "additionalProperties")?,
        };
        let required = schema.get("required").map_or(&[][..], listed).iter();
        let mut required: Schema =
            required.filter_map(|key| Some((key.as_str()?.into(), Value::Null))).collect();
        let mut properties = Vec::new();
        for (key, inner) in listed_ones.into_iter().flatten() {
            let shape = self.shape(inner, "properties")?;
            properties.push(Property {
                key: key.clone(),
                shape,
                is_required: required.remove(key).is_some(),
            });
        }
        for (key, _) in required {
            let shape = others.map_or_else(|| self.give_up("required"), Ok)?;
            properties.push(Property { key, shape, is_required: true });
        }
        let is_open = listed_ones.is_none()
            || additional.is_some()
            || schema.contains_key("patternProperties");
        Ok(Object { properties, others: others.filter(|_| is_open) })
    }
}

fn limits() -> impl Iterator<Item = &'static str> {
    [OF_NUMBERS, OF_STRINGS, OF_ARRAYS, OF_OBJECTS].into_iter().flatten().copied()
}
