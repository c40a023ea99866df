//! Turns a value in any notation into JSON, a byte at a time. It checks nothing, since the grammar
//! does, and it copies numbers digit for digit.

use super::delimiter::Delimiter;
use super::format::Notation;
use super::pattern::{Byte, Origin, is_space};

/// Clients send a call back in a request, whose nesting has a limit of twice this.
pub const DEEPEST: usize = 64;
/// A `'` ends a Python string only before one of these. Some templates escape no quote.
pub const AFTER_QUOTE: &[u8] = b",:)]}\n";

pub struct Values {
    notation: Notation,
    /// The opening bracket of each value that is not closed yet.
    open: Vec<u8>,
    state: State,
    /// The word, key or escape that is under way.
    held: Vec<u8>,
}

enum State {
    Between {
        awaits_key: bool,
    },
    Word,
    BareKey,
    Quoted(u8),
    Escape(u8),
    AfterQuote,
    /// In the marker that opens a string.
    Marker {
        is_spelled: bool,
    },
    Marked(Delimiter),
}

#[derive(PartialEq)]
pub enum ValueState {
    More,
    Done,
    /// The byte is not part of the value, which had ended.
    DoneBefore,
    TooDeep,
}

impl Values {
    pub fn new(notation: Notation) -> Self {
        let state = State::Between { awaits_key: false };
        Self { notation, open: Vec::new(), state, held: Vec::new() }
    }

    /// `keys` are those that the tool lists.
    pub fn push(&mut self, byte: Byte, keys: &[String], json: &mut Vec<u8>) -> ValueState {
        // A word, an escape and a Python string end only at the byte after them.
        let has_ended = match self.state {
            State::Word if !is_in_word(byte.value) => {
                self.write_word(json);
                true
            }
            State::AfterQuote if AFTER_QUOTE.contains(&byte.value) => {
                json.push(b'"');
                true
            }
            State::AfterQuote => {
                json.push(b'\'');
                self.state = State::Quoted(b'\'');
                false
            }
            State::Escape(quote) if self.held.len() > 1 && !byte.value.is_ascii_hexdigit() => {
                self.write_as_text(json);
                self.state = State::Quoted(quote);
                false
            }
            _ => false,
        };
        if has_ended && self.end_value() == ValueState::Done {
            return ValueState::DoneBefore;
        }
        self.read(byte, keys, json)
    }

    /// Writes what is held, when no more comes.
    pub fn finish(&mut self, json: &mut Vec<u8>) {
        match &mut self.state {
            State::Word => self.write_word(json),
            State::AfterQuote => json.push(b'"'),
            State::Marked(delimiter) => escape_into(delimiter.held(), json),
            _ => self.write_as_text(json),
        }
    }

    fn read(&mut self, byte: Byte, keys: &[String], json: &mut Vec<u8>) -> ValueState {
        match (&mut self.state, byte.value) {
            (&mut State::Between { awaits_key }, _) => {
                return self.begin(byte, awaits_key, keys, json);
            }
            (State::Word, value) => self.held.push(value),
            (State::BareKey, _) => return self.read_key(byte, keys, json),
            (State::Quoted(b'\''), b'\'') => self.state = State::AfterQuote,
            (State::Quoted(b'"'), b'"') => {
                json.push(b'"');
                return self.end_value();
            }
            (&mut State::Quoted(quote), b'\\') => {
                self.held.push(b'\\');
                self.state = State::Escape(quote);
            }
            (State::Quoted(_) | State::AfterQuote, value) => escape_into(&[value], json),
            (&mut State::Escape(quote), value) => self.read_escape(value, quote, json),
            (&mut State::Marker { is_spelled }, value) => self.read_marker(value, is_spelled, json),
            (State::Marked(delimiter), _) => {
                if delimiter.push(byte, |text| escape_into(text, json)) {
                    json.push(b'"');
                    return self.end_value();
                }
            }
        }
        ValueState::More
    }

    fn begin(
        &mut self,
        byte: Byte,
        awaits_key: bool,
        keys: &[String],
        json: &mut Vec<u8>,
    ) -> ValueState {
        let is_marked = matches!(self.notation, Notation::Marked { .. });
        let begins_listed = || keys.iter().any(|key| key.as_bytes().starts_with(&[byte.value]));
        let is_quote = matches!(byte.value, b'"' | b'\'')
            || (self.quote().first() == Some(&byte.value) && !begins_listed());
        let is_bare_key =
            awaits_key && ((is_marked && !is_quote) || self.open.last() == Some(&b'('));
        match byte.value {
            value if is_space(value) => json.extend((!self.open.is_empty()).then_some(value)),
            closer @ (b'}' | b']' | b')') => {
                json.push(if closer == b']' { b']' } else { b'}' });
                self.open.pop();
                return self.end_value();
            }
            value if is_bare_key => {
                self.held.push(value);
                self.state = State::BareKey;
            }
            b'{' | b'[' | b'(' if self.open.len() == DEEPEST => return ValueState::TooDeep,
            opener @ (b'{' | b'[' | b'(') => {
                json.push(if opener == b'[' { b'[' } else { b'{' });
                self.open.push(opener);
                self.state = State::Between { awaits_key: opener != b'[' };
            }
            separator @ (b',' | b':') => {
                json.push(separator);
                let awaits_key = separator == b',' && self.open.last() != Some(&b'[');
                self.state = State::Between { awaits_key };
            }
            value if self.quote().first() == Some(&value) => {
                let is_spelled = byte.origin == Origin::Text;
                self.state = State::Marker { is_spelled };
                self.read_marker(value, is_spelled, json);
            }
            quote @ (b'"' | b'\'') => {
                json.push(b'"');
                self.state = State::Quoted(quote);
            }
            value => {
                self.held.push(value);
                self.state = State::Word;
            }
        }
        ValueState::More
    }

    fn end_value(&mut self) -> ValueState {
        self.state = State::Between { awaits_key: false };
        if self.open.is_empty() { ValueState::Done } else { ValueState::More }
    }

    fn quote(&self) -> &[u8] {
        match &self.notation {
            Notation::Marked { quote, .. } => quote.as_bytes(),
            _ => &[],
        }
    }

    fn read_marker(&mut self, byte: u8, is_spelled: bool, json: &mut Vec<u8>) {
        self.held.push(byte);
        if self.held == self.quote() {
            json.push(b'"');
            self.state = State::Marked(Delimiter::new(std::mem::take(&mut self.held), !is_spelled));
        } else if !self.quote().starts_with(&self.held) {
            self.state = State::Word;
        }
    }

    /// A separator is part of the key for as long as a listed key that holds it may be meant.
    fn read_key(&mut self, byte: Byte, keys: &[String], json: &mut Vec<u8>) -> ValueState {
        let separator = if self.open.last() == Some(&b'(') { b'=' } else { b':' };
        self.held.push(byte.value);
        let listed = || keys.iter().map(String::as_bytes);
        if listed().any(|key| key.starts_with(&self.held)) {
            return ValueState::More;
        }
        // Of a key that no listed one begins with, all but the last byte were seen before.
        let longest = listed().map(<[u8]>::len).max().unwrap_or(0);
        let first = if self.held.len() > longest + 1 { self.held.len() - 1 } else { 0 };
        let mut ends = (first..self.held.len()).filter(|&at| self.held[at] == separator);
        let of_listed = ends.clone().rfind(|&at| listed().any(|key| key == &self.held[..at]));
        let Some(end) = of_listed.or_else(|| ends.next()) else { return ValueState::More };

        let mut value: Vec<_> = Byte::all(&self.held.split_off(end)[1..], Origin::Text).collect();
        value.last_mut().into_iter().for_each(|last| *last = byte);
        json.push(b'"');
        self.write_as_text(json);
        json.extend(b"\":");
        self.state = State::Between { awaits_key: false };
        value.into_iter().fold(ValueState::More, |_, byte| self.push(byte, keys, json))
    }

    /// As in Python, a backslash that escapes nothing is itself text.
    fn read_escape(&mut self, byte: u8, quote: u8, json: &mut Vec<u8>) {
        self.held.push(byte);
        let is_python = self.notation == Notation::Python;
        match self.held[1..] {
            [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't'] | [b'u', _, _, _, _] => {
                json.append(&mut self.held)
            }
            [b'u', ..] => return,
            [b'\''] => json.extend(self.held.drain(..).next_back()),
            [kind @ (b'x' | b'U'), ref digits @ ..] if is_python => {
                if digits.len() < if kind == b'x' { 2 } else { 8 } {
                    return;
                }
                let code = u32::from_str_radix(&String::from_utf8_lossy(digits), 16);
                if let Some(character) = code.ok().and_then(char::from_u32) {
                    self.held = character.to_string().into();
                }
                self.write_as_text(json);
            }
            _ => self.write_as_text(json),
        }
        self.state = State::Quoted(quote);
    }

    fn write_as_text(&mut self, json: &mut Vec<u8>) {
        escape_into(&self.held, json);
        self.held.clear();
    }

    fn write_word(&mut self, json: &mut Vec<u8>) {
        json.extend(match &self.held[..] {
            b"True" => &b"true"[..],
            b"False" => b"false",
            b"None" => b"null",
            word => word,
        });
        self.held.clear();
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'+' | b'-')
}

/// As the inside of a JSON string. The bytes may end within a character.
pub fn escape_into(text: &[u8], json: &mut Vec<u8>) {
    for &byte in text {
        match byte {
            b'"' | b'\\' => json.extend([b'\\', byte]),
            b'\n' => json.extend(b"\\n"),
            b'\r' => json.extend(b"\\r"),
            b'\t' => json.extend(b"\\t"),
            ..b' ' => json.extend(format!("\\u{byte:04x}").bytes()),
            _ => json.push(byte),
        }
    }
}
