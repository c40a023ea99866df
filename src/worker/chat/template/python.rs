//! Where transformers' Jinja differs from minijinja in what it writes.

use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::value::RawValue;

use crate::shared::protocol::ToolCall;

/// A number that minijinja would not write as Python does.
#[derive(Debug)]
struct Numeral(String);

/// The arguments of Python's `json.dumps`.
struct Layout {
    ensure_ascii: bool,
    indent: Option<String>,
    after_item: String,
    after_key: String,
    sort_keys: bool,
}

pub fn add_to(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", string);
    environment.set_formatter(|out, _, value| Ok(write!(out, "{}", string(value))?));
    environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("number", |value: &Value| {
        minijinja::tests::is_number(value) || numeral(value).is_some()
    });
    environment.add_test("float", |value: &Value| {
        minijinja::tests::is_float(value) || numeral(value).is_some_and(|text| text.contains('e'))
    });
}

pub fn from_json(value: &serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match value {
        Json::Null => Value::from(()),
        Json::Bool(value) => Value::from(*value),
        Json::Number(number) => from_number(&number.to_string()),
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => items.iter().map(from_json).collect(),
        Json::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, value)| (key.as_str(), from_json(value))))
        }
    }
}

/// A `serde_json::Value` would round a long integer.
fn from_json_text(text: &RawValue) -> serde_json::Result<Value> {
    let text = text.get();
    match text.as_bytes()[0] {
        b'-' | b'0'..=b'9' => Ok(from_number(text)),
        b'[' => serde_json::from_str::<Vec<_>>(text)?.into_iter().map(from_json_text).collect(),
        b'{' => {
            let fields: indexmap::IndexMap<String, _> = serde_json::from_str(text)?;
            let fields = fields.into_iter().map(|(key, value)| Ok((key, from_json_text(value)?)));
            Ok(Value::from_pairs(fields.collect::<serde_json::Result<Vec<_>>>()?))
        }
        _ => Ok(from_json(&serde_json::from_str(text)?)),
    }
}

fn from_number(text: &str) -> Value {
    if !text.contains(['.', 'e', 'E']) {
        return text
            .parse::<i64>()
            .map_or_else(|_| Value::from_object(Numeral(text.into())), Value::from);
    }
    let float = text.parse().expect("it is a JSON number");
    match python_float(float) {
        text if text.contains('e') => Value::from_object(Numeral(text)),
        _ => Value::from(float),
    }
}

/// Rust has the same digits, and turns to an exponent at the same sizes.
pub fn python_float(float: f64) -> String {
    let text = format!("{float:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

/// A call's arguments as an object, with every digit of their integers.
pub fn arguments_of(call: &ToolCall) -> Value {
    let exact = serde_json::from_str(&call.arguments).and_then(from_json_text);
    exact.ok().filter(minijinja::tests::is_mapping).unwrap_or_else(|| from_json(&call.object()))
}

/// For a value that came from JSON. `separators` follow an item and a key.
pub fn dumps(value: &Value, separators: [&str; 2]) -> String {
    let named = Kwargs::from_iter([("separators", Value::from_iter(separators))]);
    tojson(value, None, named).expect("JSON is nested less deep than the limit")
}

/// Python escapes what does not print in a list's or a dict's strings. Rust has the same table of that.
fn string(value: &Value) -> Value {
    let escape = |c: char| match c as u32 {
        _ if c.is_ascii() || format!("a{c}").escape_debug().count() == 2 => c.to_string(),
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x10000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    match value.kind() {
        ValueKind::String => value.clone(),
        _ => value.to_string().chars().map(escape).collect::<String>().into(),
    }
}

fn numeral(value: &Value) -> Option<&str> {
    value.downcast_object_ref::<Numeral>().map(|numeral| numeral.0.as_str())
}

fn tojson(value: &Value, ensure_ascii: Option<bool>, named: Kwargs) -> Result<String, Error> {
    let indent = named.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(64)),
        None => indent.to_string(),
    });
    let separators = named.get::<Option<Vec<String>>>("separators")?.unwrap_or_default();
    let [after_item, after_key] = separators
        .try_into()
        .unwrap_or_else(|_| [if indent.is_some() { "," } else { ", " }, ": "].map(String::from));
    let layout = Layout {
        ensure_ascii: ensure_ascii.or(named.get("ensure_ascii")?).unwrap_or(false),
        sort_keys: named.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        after_item,
        after_key,
    };
    named.assert_all_used()?;
    let mut text = String::new();
    layout.write(value, 0, &mut text)?;
    Ok(text)
}

impl Layout {
    fn write(&self, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
        const DEEPEST: usize = 256;
        let (brackets, mut items): (_, Vec<_>) = match value.kind() {
            _ if depth > DEEPEST => {
                return Err(Error::new(ErrorKind::InvalidOperation, "a value holds itself"));
            }
            ValueKind::Map => (['{', '}'], value.try_iter()?.collect()),
            ValueKind::Seq | ValueKind::Iterable => (['[', ']'], value.try_iter()?.collect()),
            _ => return self.write_scalar(value, text),
        };
        let is_map = value.kind() == ValueKind::Map;
        if is_map && self.sort_keys {
            items.sort();
        }
        text.push(brackets[0]);
        for (at, item) in items.iter().enumerate() {
            *text += if at == 0 { "" } else { &self.after_item };
            self.break_line(depth + 1, text);
            if is_map {
                self.write_string(&item.to_string(), text);
                *text += &self.after_key;
                self.write(&value.get_item(item)?, depth + 1, text)?;
            } else {
                self.write(item, depth + 1, text)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth, text);
        }
        text.push(brackets[1]);
        Ok(())
    }

    fn write_scalar(&self, value: &Value, text: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None | ValueKind::Undefined => *text += "null",
            ValueKind::Bool => write!(text, "{}", value.is_true())?,
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default(), text),
            _ => write!(text, "{value}")?,
        }
        Ok(())
    }

    fn write_string(&self, string: &str, text: &mut String) {
        let quoted = serde_json::to_string(string).expect("any string is JSON");
        *text += &if self.ensure_ascii { ascii_only(&quoted) } else { quoted };
    }

    fn break_line(&self, depth: usize, text: &mut String) {
        if let Some(indent) = &self.indent {
            text.extend(["\n", &indent.repeat(depth)]);
        }
    }
}

/// JSON with escapes for all but printable ASCII.
pub fn ascii_only(json: &str) -> String {
    let escape = |c: char| match c < '\x7f' {
        true => c.to_string(),
        false => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    json.chars().map(escape).collect()
}

impl Object for Numeral {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(&self.0)
    }
}
