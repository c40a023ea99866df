//! A value that stands between tags without quotes, where a string is one of the things that it may be.

use serde::de::IgnoredAny;

use super::delimiter::Delimiter;
use super::format::{Kinds, Notation, Parameter};
use super::pattern::{Byte, Origin};
use super::values::{ValueState, Values, escape_into};

const WORDS: [(&str, Kinds); 6] = [
    ("null", Kinds::NULL),
    ("None", Kinds::NULL),
    ("true", Kinds::BOOLEAN),
    ("True", Kinds::BOOLEAN),
    ("false", Kinds::BOOLEAN),
    ("False", Kinds::BOOLEAN),
];

pub struct BareValue {
    kinds: Kinds,
    delimiter: Vec<u8>,
    finder: Delimiter,
    wrapper: Option<(String, String)>,
    /// All of it so far, while it may be something else than a plain string.
    undecided: Option<Vec<u8>>,
}

impl BareValue {
    pub fn new(parameter: &Parameter, key: &[u8], kinds: Kinds, is_spelled: bool) -> Self {
        let delimiter = parameter.delimiter.replace("{key}", &String::from_utf8_lossy(key));
        let finder = Delimiter::new(delimiter.clone().into(), parameter.is_token && !is_spelled);
        Self {
            kinds,
            finder: if parameter.closes_on_own_line() { finder.after_first_byte() } else { finder },
            delimiter: delimiter.into(),
            wrapper: parameter.wrapper.clone(),
            undecided: Some(Vec::new()),
        }
    }

    /// Once the value has ended, returns the delimiter that it has taken too.
    pub fn push(&mut self, byte: Byte, notation: &Notation, json: &mut Vec<u8>) -> Option<&[u8]> {
        let has_ended = match &mut self.undecided {
            Some(undecided) => self.finder.push(byte, |text| undecided.extend(text)),
            None => self.finder.push(byte, |text| escape_into(text, json)),
        };
        if !has_ended {
            self.decide(json);
            return None;
        }
        let other = self.undecided.as_ref().and_then(|text| self.as_other(text, notation));
        match other {
            Some(other) => json.extend(other),
            None => {
                self.begin_string(json);
                json.push(b'"');
            }
        }
        Some(&self.delimiter)
    }

    /// Writes what is held, when no more comes.
    pub fn finish(&mut self, json: &mut Vec<u8>) {
        self.begin_string(json);
        escape_into(self.finder.held(), json);
    }

    fn decide(&mut self, json: &mut Vec<u8>) {
        let Some(text) = &self.undecided else { return };
        match self.wrapper.as_ref().filter(|(start, _)| start.as_bytes().starts_with(text)) {
            Some((start, end)) if start.len() == text.len() => {
                self.finder = Delimiter::new([end.as_bytes(), &self.delimiter].concat(), false);
                self.undecided = None;
                json.push(b'"');
            }
            Some(_) => {}
            None if self.may_be_other(text) => {}
            None => self.begin_string(json),
        }
    }

    fn begin_string(&mut self, json: &mut Vec<u8>) {
        if let Some(text) = self.undecided.take() {
            json.push(b'"');
            escape_into(&text, json);
        }
    }

    /// It is asked at each byte, so it need not look at a number's earlier ones.
    fn may_be_other(&self, start: &[u8]) -> bool {
        match start {
            [] => true,
            [b'[', ..] => self.kinds.has(Kinds::ARRAY),
            [b'{', ..] => self.kinds.has(Kinds::OBJECT),
            [b'-' | b'0'..=b'9', ..] => {
                self.kinds.has(Kinds::INTEGER)
                    && b"0123456789.eE+-".contains(&start[start.len() - 1])
            }
            _ => self.words().any(|word| word.starts_with(start)),
        }
    }

    fn words(&self) -> impl Iterator<Item = &[u8]> {
        WORDS.iter().filter(|(_, kind)| self.kinds.has(*kind)).map(|(word, _)| word.as_bytes())
    }

    /// As JSON, if it is a whole value of a kind that is allowed.
    fn as_other(&self, text: &[u8], notation: &Notation) -> Option<Vec<u8>> {
        let is_fraction = matches!(text.first()?, b'-' | b'0'..=b'9')
            && text.iter().any(|byte| b".eE".contains(byte));
        if !self.may_be_other(text) || (is_fraction && !self.kinds.has(Kinds::NUMBER)) {
            return None;
        }
        let mut values = Values::new(notation.clone());
        let mut json = Vec::new();
        let mut bytes = Byte::all(text, Origin::Text);
        let end = bytes.by_ref().map(|byte| values.push(byte, &[], &mut json));
        let end = end.into_iter().find(|progress| *progress != ValueState::More);
        values.finish(&mut json);
        let is_all = matches!(end, None | Some(ValueState::Done)) && bytes.next().is_none();
        // Reading is lenient, which must not make JSON of a string that only resembles it.
        let is_as_written =
            *notation != Notation::Json || json == text || text[0].is_ascii_uppercase();
        let is_valid = serde_json::from_slice::<IgnoredAny>(&json).is_ok();
        (is_all && is_as_written && is_valid).then_some(json)
    }
}
