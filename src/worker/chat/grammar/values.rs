//! Rules for the values of one tool, in a format's notation.

use std::collections::HashMap;

use serde_json::Value;

use super::lark::{Member, NOTHING, literal};
use super::markup::{Key, Writer};
use super::{numbers, strings};
use crate::worker::chat::parser::Notation;
use crate::worker::chat::schema::{Array, Id, Limits, Object, Shape, Shapes, with_exact_patterns};

pub struct Values<'a, 'w> {
    pub writer: &'a mut Writer<'w>,
    pub shapes: &'a Shapes,
    pub notation: Notation,
    /// The parser takes a marker for the start of a bare key, if a listed one begins as it does.
    has_marked_keys: bool,
    rules: HashMap<Id, String>,
}

impl<'a, 'w> Values<'a, 'w> {
    pub fn new(writer: &'a mut Writer<'w>, shapes: &'a Shapes, notation: Notation) -> Self {
        let has_marked_keys = matches!(&notation, Notation::Marked { quote }
            if !writer.is_usual && shapes.keys().all(|key| key.bytes().next() != quote.bytes().next()));
        Self { writer, shapes, notation, has_marked_keys, rules: HashMap::new() }
    }

    pub fn of(&mut self, id: Id) -> String {
        if let Some(known) = self.rules.get(&id) {
            return known.clone();
        }
        let name = self.writer.lark.declare();
        self.rules.insert(id, name.clone());
        let definition = self.any_of(&self.shapes.choices(id));
        self.writer.lark.define(&name, &definition);
        name
    }

    /// None of them is a choice itself.
    pub fn any_of(&mut self, choices: &[Id]) -> String {
        let mut rules = Vec::new();
        // One terminal for them all keeps a long `enum` cheap.
        let mut constants = Vec::new();
        let mut texts = Vec::new();
        for shape in choices.iter().map(|&id| &self.shapes.all[id]) {
            match shape {
                Shape::Constant(value) => {
                    constants.extend(self.spellings(value));
                    texts.extend(value.as_str().map(literal));
                }
                _ => rules.push(self.shape(shape)),
            }
        }
        if !constants.is_empty() {
            rules.push(self.writer.lark.terminal(constants.join(" | ")));
        }
        if !texts.is_empty() {
            rules.extend(self.marked(&texts.join(" | ")));
        }
        self.writer.lark.any_of(rules)
    }

    pub fn shape(&mut self, shape: &Shape) -> String {
        match shape {
            Shape::Number { is_integer, limits } => {
                numbers::number(&mut self.writer.lark, *is_integer, limits)
            }
            Shape::String(limits) => self.string(limits),
            Shape::Array(array) => self.array(array),
            Shape::Object(object) => self.object(object),
            Shape::Constant(_) | Shape::AnyOf(_) => unreachable!("`any_of` writes those"),
        }
    }

    pub fn object(&mut self, object: &Object) -> String {
        let members = self.members(object, |this, key| {
            let bare = this.is_marked().then(|| this.bare_key(key, ":"));
            let quoted = this.has_quotes().then(|| this.quoted_key(key));
            let marked = this.has_marked_keys.then(|| this.marked_key(key)).flatten();
            this.writer.lark.any_of([bare, quoted, marked].into_iter().flatten())
        });
        self.bracketed("{", &members, "}")
    }

    pub fn keywords(&mut self, object: &Object) -> String {
        let members = self.members(object, |this, key| this.bare_key(key, "="));
        self.bracketed("(", &members, ")")
    }

    /// Each is a terminal's definition. Python's words count in any notation.
    pub fn spellings(&self, constant: &Value) -> Vec<String> {
        let texts = match constant {
            Value::Null => vec!["null".into(), "None".into()],
            Value::Bool(true) => vec!["true".into(), "True".into()],
            Value::Bool(false) => vec!["false".into(), "False".into()],
            Value::Number(number) => return numbers::spellings(number).collect(),
            _ => self.quoted(constant.as_str().unwrap_or_default()),
        };
        texts.iter().map(|text| literal(text)).collect()
    }

    fn is_marked(&self) -> bool {
        matches!(self.notation, Notation::Marked { .. })
    }

    /// A model that should mark its strings may drift into quotes, and means the same by them.
    fn has_quotes(&self) -> bool {
        !(self.is_marked() && self.writer.is_usual)
    }

    fn has_single_quotes(&self) -> bool {
        self.has_quotes() && self.notation != Notation::Json
    }

    fn quoted(&self, text: &str) -> Vec<String> {
        let double = self.has_quotes().then(|| strings::json_spellings(text));
        let single = self.has_single_quotes().then(|| strings::python_spellings(text));
        double.into_iter().flatten().chain(single.into_iter().flatten()).collect()
    }

    fn string(&mut self, limits: &Limits) -> String {
        let bare = strings::bare(limits).unwrap_or_else(|| strings::ANY_TEXT.into());
        let mut ways = Vec::from_iter(self.marked(&bare));
        if self.has_quotes() {
            let mut schema = Value::Object(limits.clone());
            schema["type"] = "string".into();
            ways.push(match limits.is_empty() {
                true => self.writer.lark.terminal(strings::double_quoted()),
                false => self.writer.lark.json(with_exact_patterns(schema)),
            });
        }
        if self.has_single_quotes() {
            ways.push(self.writer.lark.terminal(match limits.is_empty() {
                true => strings::single_quoted(),
                false => format!(r#""'" ({bare} & /[^'\\]*/) "'""#),
            }));
        }
        self.writer.lark.any_of(ways)
    }

    /// `None` unless the notation marks its strings.
    fn marked(&mut self, text: &str) -> Option<String> {
        let Notation::Marked { quote } = &self.notation else { return None };
        Some(self.writer.between(quote, text, quote))
    }

    fn array(&mut self, array: &Array) -> String {
        let Array { first_items, other_items, least, most } = array;
        let separator = self.separator();
        let first_items = &first_items[..first_items.len().min(most.unwrap_or(usize::MAX))];
        let listed = first_items.len();
        let mut items = other_items.filter(|_| *most != Some(listed)).map(|id| {
            let item = self.of(id);
            let more = most.map(|most| (most - listed - 1).to_string()).unwrap_or_default();
            format!("{item} ({separator} {item}){{{},{more}}}", least.saturating_sub(listed + 1))
        });
        for (at, &id) in first_items.iter().enumerate().rev() {
            let optional = if at + 1 < *least { "" } else { "?" };
            let rest = items.map(|rest| format!("({separator} {rest}){optional}"));
            let item = self.of(id);
            items = Some(self.writer.lark.rule(format!("{item} {}", rest.unwrap_or_default())));
        }
        let optional = if *least == 0 { "?" } else { "" };
        self.bracketed(
            "[",
            &items.map_or(NOTHING.into(), |items| format!("({items}){optional}")),
            "]",
        )
    }

    fn members(&mut self, object: &Object, key: impl Fn(&mut Self, Key) -> String) -> String {
        let mut member = |own, id| {
            let definition = format!("{} {}", key(self, own), self.of(id));
            self.writer.lark.rule(definition)
        };
        let members = object.properties.iter().map(|property| Member {
            rule: member(Key::Listed(&property.key), property.shape),
            is_required: property.is_required,
        });
        let members = members.collect();
        let listed: Vec<_> =
            object.properties.iter().map(|property| property.key.as_str()).collect();
        let other = object.others.map(|id| member(Key::Other(&listed), id));
        let separator = self.separator();
        self.writer.lark.in_any_order(members, other, &separator)
    }

    fn bare_key(&mut self, key: Key, end: &str) -> String {
        format!("{} {}", self.writer.bare_key(key, end.bytes().next(), end), self.writer.space(""))
    }

    fn marked_key(&mut self, key: Key) -> Option<String> {
        let text = match key {
            Key::Listed(key) => literal(key),
            Key::Other(listed) => listed
                .iter()
                .fold(strings::ANY_TEXT.into(), |text, key| format!("{text} & ~{}", literal(key))),
        };
        Some(format!("{} \":\" {}", self.marked(&text)?, self.after_separator()))
    }

    fn quoted_key(&mut self, key: Key) -> String {
        let spellings = |keys: &[&str]| {
            let all = keys.iter().flat_map(|key| self.quoted(key));
            all.map(|text| literal(&text)).collect::<Vec<_>>().join(" | ")
        };
        let single = self.has_single_quotes().then(strings::single_quoted);
        let any = Vec::from_iter([strings::double_quoted()].into_iter().chain(single)).join(" | ");
        let definition = match key {
            Key::Listed(key) => spellings(&[key]),
            Key::Other([]) => any,
            Key::Other(listed) => format!("({any}) & ~({})", spellings(listed)),
        };
        format!("{} \":\" {}", self.writer.lark.terminal(definition), self.after_separator())
    }

    fn separator(&mut self) -> String {
        let definition = format!("\",\" {}", self.after_separator());
        self.writer.lark.rule(definition)
    }

    /// Models write JSON both with that space and without.
    fn after_separator(&mut self) -> String {
        match self.writer.is_usual && !self.is_marked() {
            true => "\" \"?".into(),
            false => self.writer.space(""),
        }
    }

    fn bracketed(&mut self, opener: &str, inside: &str, closer: &str) -> String {
        let space = self.writer.space("");
        // A quote that a mere space follows does not end a Python string.
        let last_space = match self.has_single_quotes() && !self.writer.is_usual {
            true => &format!("(\"\\n\" {space})?"),
            false => &space,
        };
        self.writer.lark.rule(format!("\"{opener}\" {space} {inside} {last_space} \"{closer}\""))
    }
}
