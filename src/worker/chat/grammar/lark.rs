//! The text of a grammar in llguidance's Lark. Rules are numbered, so that no name of a user's can
//! collide with another or with a keyword.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

/// It gives the grammar the lexer of those that `%json` makes, so that both can match at one place.
const HEADER: &str = "%llguidance {\"ignore_once\": true}\n";
/// Matches no bytes.
pub const NOTHING: &str = "\"\"";
/// A rule's parameter has so many bits.
const MOST_COUNTED: usize = 64;

#[derive(Default)]
pub struct Lark {
    text: String,
    count: usize,
    /// By their definitions, so that equal ones are written once.
    names: HashMap<(char, String), String>,
}

/// One of the things that may come in any order.
pub struct Member {
    pub rule: String,
    pub is_required: bool,
}

impl Lark {
    pub fn rule(&mut self, definition: impl Into<String>) -> String {
        self.named('r', definition.into())
    }

    /// One that is matched as a single regular expression.
    pub fn terminal(&mut self, definition: impl Into<String>) -> String {
        self.named('T', definition.into())
    }

    pub fn any_of(&mut self, choices: impl IntoIterator<Item = String>) -> String {
        self.rule(Vec::from_iter(choices).join(" | "))
    }

    /// llguidance's own rules for a schema.
    pub fn json(&mut self, mut schema: Value) -> String {
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "json_allow_general_unicode_escapes": true});
        self.rule(format!("%json {schema}"))
    }

    /// A name for a rule that refers to itself. `define` must follow.
    pub fn declare(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, definition: &str) {
        writeln!(self.text, "{name}: {definition}").expect("a string takes any text");
    }

    /// Each member at most once and the required ones surely, with any number of `other` among them.
    pub fn in_any_order(
        &mut self,
        mut members: Vec<Member>,
        other: Option<String>,
        separator: &str,
    ) -> String {
        members.sort_by_key(|member| !member.is_required);
        let required = members.iter().filter(|member| member.is_required).count();
        // Required ones that have no bit come first. Others that have none may repeat.
        let first: Vec<_> = members.drain(..required.saturating_sub(MOST_COUNTED)).collect();
        let required = required - first.len();
        let uncounted = members.split_off(members.len().min(MOST_COUNTED));
        let others: Vec<_> = uncounted.into_iter().map(|member| member.rule).chain(other).collect();
        let other = (!others.is_empty()).then(|| self.any_of(others));
        let more = other.as_ref().map(|other| self.rule(format!("({separator} {other})*")));
        let more = more.unwrap_or_default();
        if members.is_empty() {
            return self.rule(other.map_or(NOTHING.into(), |other| format!("({other} {more})?")));
        }

        let rest = self.declare();
        let end = match required {
            0 => NOTHING.to_owned(),
            _ => format!("{NOTHING} %if is_ones([0:{required}])"),
        };
        let later = members.iter().enumerate().map(|(bit, Member { rule, .. })| {
            format!("{separator} {rule} {more} {rest}::set_bit({bit}) %if bit_clear({bit})")
        });
        self.define(
            &format!("{rest}::_"),
            &Vec::from_iter([end].into_iter().chain(later)).join(" | "),
        );

        let counted = members.iter().enumerate().map(|(bit, member)| (&member.rule, 1u64 << bit));
        let starts = counted.chain(other.iter().map(|other| (other, 0)));
        let starts =
            self.any_of(starts.map(|(rule, bits)| format!("{rule} {more} {rest}::{bits:#x}")));
        let first: String =
            first.iter().map(|member| format!("{} {separator} ", member.rule)).collect();
        self.rule(format!("{first}{starts}{}", if required == 0 { "?" } else { "" }))
    }

    pub fn into_text(mut self, start: &str) -> String {
        self.define("start", start);
        [HEADER, &self.text].concat()
    }

    fn named(&mut self, initial: char, definition: String) -> String {
        let key = (initial, definition);
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        self.count += 1;
        let name = format!("{initial}{}", self.count);
        self.define(&name, &key.1);
        self.names.insert(key, name.clone());
        name
    }
}

pub fn literal(text: &str) -> String {
    // Lark takes no raw DEL.
    json!(text).to_string().replace('\x7f', "\\u007f")
}

/// For the inside of a regular expression, or of a class in one.
pub fn escaped(text: &str) -> String {
    let escape = |c: char| match c.is_alphanumeric() {
        true => c.to_string(),
        false => format!("\\x{{{:x}}}", c as u32),
    };
    text.chars().map(escape).collect()
}
