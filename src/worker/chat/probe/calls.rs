//! Finds a call format in sample calls. Their names, keys and values are known, so all else is markup.

use serde_json::{Value, json};

use super::reply::Scribe;
use crate::shared::protocol::ToolCall;
use crate::worker::chat::parser::{
    Arguments, CallFormat, Kinds, Notation, Opening, Parameter, Part, Pattern,
};

const NAMES: [&str; 2] = ["its_name", "other_name"];
/// Nine letters and digits is what the strictest templates accept.
const IDS: [&str; 2] = ["callfirst", "callother"];
/// In order, for templates that sort them.
const KEYS: [&str; 2] = ["its_argument", "last_argument"];
const VALUE: &str = "its_value";
const SAID: &str = "its_text";

/// Gives what a model would write for some text and calls, up to the end of its reply.
pub type Write<'a> = &'a dyn Fn(&str, Vec<ToolCall>) -> Option<String>;

pub struct Analyst<'a> {
    pub scribe: &'a Scribe<'a>,
    pub write: Write<'a>,
    /// The template writes a call's id, and counts on that to hold its name.
    pub has_name_in_id: bool,
}

/// What stands around the arguments of a lone call, and how it writes a sample one.
struct Around {
    head: String,
    argument: String,
    tail: String,
}

impl Analyst<'_> {
    /// Also returns what stands between text and a call, if the template shows both.
    pub fn format(&self) -> Option<(CallFormat, Option<String>)> {
        let one = self.written("", &[json!({KEYS[0]: VALUE})])?;
        let (arguments, Around { head, argument, tail }) =
            self.object(&one).or_else(|| self.tagged(&one))?;
        if !head.contains("{name}") || self.scribe.before_end(&head).is_some() {
            return None;
        }
        let both = self.written("", &[json!({KEYS[0]: VALUE}), json!({KEYS[0]: VALUE})]);
        let next = both.as_deref().and_then(|both| {
            both.split(argument.trim()).nth(1).filter(|_| both.matches(VALUE).count() == 2)
        });
        let next = next.map(|next| next.strip_prefix(trailing_space(&argument)).unwrap_or(next));
        let next =
            next.filter(|next| next.contains("{name}") && self.scribe.before_end(next).is_none());
        let with_text = self.written(SAID, &[json!({KEYS[0]: VALUE})]).unwrap_or_default();
        let after_text =
            with_text.split_once(SAID).and_then(|(_, rest)| rest.split_once(argument.trim()));
        let format = CallFormat {
            openings: vec![self.opening(&head)],
            arguments,
            next: next.map(|next| self.scribe.pattern(next).after_any_space()),
            closing: self.scribe.pattern(tail.trim_end()).after_any_space(),
        };
        Some((format, after_text.map(|(head, _)| head.into())))
    }

    /// Bare JSON, or a bare name, would be mistaken for a call in any text.
    pub fn opening(&self, head: &str) -> Opening {
        let is_in_header =
            head.strip_prefix(' ').is_some_and(|rest| rest.starts_with(char::is_alphabetic));
        let head = if is_in_header { head } else { head.trim_start() };
        let pattern = self.scribe.pattern(head);
        let is_marked = matches!(pattern.parts.first(), Some(Part::Marker { .. }));
        Opening { follows_text: is_marked || head.starts_with(['<', '>', ']']), pattern }
    }

    /// With holes for the names and the ids.
    fn written(&self, said: &str, arguments: &[Value]) -> Option<String> {
        let call = |(at, arguments): (usize, &Value)| ToolCall {
            id: if self.has_name_in_id { id_with_name(NAMES[at], at) } else { IDS[at].into() },
            name: NAMES[at].into(),
            arguments: arguments.to_string(),
        };
        let text = (self.write)(said, arguments.iter().enumerate().map(call).collect())?;
        let text = NAMES.iter().fold(text, |text, name| text.replace(name, "{name}"));
        Some(IDS.iter().fold(text, |text, id| text.replace(id, "{id}")))
    }

    /// Arguments in one pair of brackets.
    fn object(&self, one: &str) -> Option<(Arguments, Around)> {
        let (before, between, after) = split(one, VALUE)?;
        let quote = between.trim_start_matches(['"', ':', '=', ' ']);
        let (arguments, start, [opener, closer], quote) = match between.chars().next()? {
            '"' if between.replace(' ', "") == "\":\"" => {
                (Arguments::Object(Notation::Json), before.strip_suffix('"')?, ['{', '}'], "\"")
            }
            ':' if !quote.is_empty() => (
                Arguments::Object(Notation::Marked { quote: quote.into() }),
                before,
                ['{', '}'],
                quote,
            ),
            '=' => (Arguments::Keywords, before, ['(', ')'], &between[1..]),
            _ => return None,
        };
        let head = start.trim_end().strip_suffix(opener)?;
        let tail = after.strip_prefix(quote)?.trim_start().strip_prefix(closer)?;
        let argument = one[head.len()..one.len() - tail.len()].into();
        Some((arguments, Around { head: head.into(), argument, tail: tail.into() }))
    }

    /// A call without arguments shows where its own markup ends and theirs begins.
    fn tagged(&self, one: &str) -> Option<(Arguments, Around)> {
        let none = self.written("", &[json!({})])?;
        let head = self.scribe.common_start(&[split(one, VALUE)?.0, &none]);
        let tail = none[head.len()..].trim_start();
        let argument = |value: &Value| {
            let text = self.written("", &[json!({KEYS[0]: value})])?;
            Some(text.strip_prefix(head)?.strip_suffix(tail)?.to_owned())
        };

        let samples = [
            (Kinds::STRING, json!(VALUE), &[VALUE][..]),
            (Kinds::INTEGER, json!(12345), &["12345"]),
            (Kinds::NUMBER, json!(1.5), &["1.5"]),
            (Kinds::BOOLEAN, json!(true), &["true", "True"]),
            (Kinds::NULL, json!(null), &["null", "None"]),
            (Kinds::ARRAY, json!([12345]), &["[12345]"]),
            (Kinds::OBJECT, json!({}), &["{}"]),
        ];
        let mut parameters: Vec<Parameter> = Vec::new();
        for (kinds, value, spellings) in samples {
            let text = argument(&value).unwrap_or_default();
            let own = spellings.iter().find_map(|value| self.parameter(&text, value, kinds));
            // A kind that the template writes in no known way has the markup of a number.
            let own = own.or_else(|| Some(Parameter { kinds, ..parameters.last()?.clone() }))?;
            match parameters.iter_mut().find(|other| other.opening == own.opening) {
                Some(same) => same.kinds = same.kinds.or(kinds),
                None => parameters.push(own),
            }
        }

        let plain = argument(&json!(VALUE))?;
        let awkward = format!("{VALUE}<\n");
        parameters[0].wrapper = argument(&json!(awkward)).and_then(|text| {
            let (before, after) = plain.split_once(VALUE)?;
            let (start, end) =
                text.strip_prefix(before)?.strip_suffix(after)?.split_once(&awkward)?;
            (!start.is_empty() && !end.is_empty()).then(|| (start.into(), end.into()))
        });
        let is_python =
            argument(&json!([VALUE])).is_some_and(|text| text.contains(&format!("['{VALUE}']")));
        let notation = if is_python { Notation::Python } else { Notation::Json };
        let around = Around { head: head.into(), argument: plain, tail: tail.into() };
        Some((Arguments::Tagged(parameters, notation), around))
    }

    fn parameter(&self, text: &str, value: &str, kinds: Kinds) -> Option<Parameter> {
        let (before, between, after) = split(text, value)?;
        let after = after.replace(KEYS[0], "{key}");
        let opening = self.scribe.pattern(&format!("{before}{{key}}{between}")).with_exact_end();
        let closing = self.scribe.pattern(&after).after_any_space();
        let token = |part: Option<&Part>| match part {
            Some(Part::Marker { text, is_token: true }) => Some(text.clone()),
            _ => None,
        };
        let closing_token = token(closing.parts.get(1)).filter(|token| after.starts_with(token));
        let closing_token = token(opening.parts.last()).and(closing_token);
        (!between.is_empty() && !after.trim().is_empty()).then(|| Parameter {
            kinds,
            opening: Pattern::after_any_space(opening),
            closing,
            is_token: closing_token.is_some(),
            delimiter: closing_token.unwrap_or(after),
            wrapper: None,
        })
    }
}

/// Kimi's form of an id.
pub fn id_with_name(name: &str, place: usize) -> String {
    format!("functions.{name}:{place}")
}

/// What stands before the first key, between that and its value, and after the value.
fn split<'t>(text: &'t str, value: &str) -> Option<(&'t str, &'t str, &'t str)> {
    let (before, rest) = text.split_once(KEYS[0])?;
    let (between, after) = rest.rsplit_once(value)?;
    Some((before, between, after))
}

fn trailing_space(text: &str) -> &str {
    &text[text.trim_end().len()..]
}
