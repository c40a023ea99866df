//! A piece of markup with holes for names, such as `<tool_call>\n<function={name}>\n`. The parser
//! matches it, and the grammar is written from it.

use std::ops::Range;

/// More space than this is not part of any markup.
const LONGEST_SPACE: usize = 256;
/// Of a key that no tool lists, of an id, and of anything else in a hole.
pub const LONGEST_WORD: usize = 128;
const HOLES: [(&str, Part); 4] =
    [("{name}", Part::Name), ("{key}", Part::Key), ("{id}", Part::Id), ("{any}", Part::Any)];

/// The kind of token that a byte came in.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Text,
    /// Markup that a tokeniser also finds in text, so a model may only be mentioning it.
    Tag,
    Control,
}

#[derive(Debug, Clone, Copy)]
pub struct Byte {
    pub value: u8,
    pub origin: Origin,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Text(String),
    /// A tag or a control token. `is_token` says that the model has a token for it.
    Marker {
        text: String,
        is_token: bool,
    },
    /// Any space or none. It holds what the template writes.
    Space(String),
    Name,
    Key,
    Id,
    /// A call's place among the calls.
    Index,
    /// ASCII up to the next part.
    Any,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pattern {
    pub parts: Vec<Part>,
}

/// What may fill the holes, and whether a marker may be spelled in pieces.
#[derive(Clone, Copy, Default)]
pub struct Setting<'a> {
    pub names: &'a [String],
    pub keys: &'a [String],
    pub may_be_spelled: bool,
}

pub enum Fit {
    No,
    /// All the bytes fit, and more must come.
    SoFar,
    Whole(Found),
}

#[derive(Default)]
pub struct Found {
    pub length: usize,
    /// Its place among the names.
    pub name: Option<usize>,
    pub key: Range<usize>,
    pub id: Option<Range<usize>>,
    /// The last marker came in pieces, although it has a token.
    pub is_spelled: bool,
}

impl Byte {
    pub fn all(bytes: &[u8], origin: Origin) -> impl Iterator<Item = Self> {
        bytes.iter().map(move |&value| Self { value, origin })
    }

    pub fn is_space(self) -> bool {
        is_space(self.value)
    }
}

pub fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

pub fn values(bytes: &[Byte]) -> Vec<u8> {
    bytes.iter().map(|byte| byte.value).collect()
}

/// Cuts text into the model's `tokens` of markup, holes, other tags, words and single characters.
pub fn atoms<'a>(mut text: &'a str, tokens: &[String]) -> Vec<&'a str> {
    let mut atoms = Vec::new();
    while let Some(first) = text.chars().next() {
        let known = tokens.iter().map(String::as_str).chain(HOLES.map(|(hole, _)| hole));
        let known = known.filter(|known| text.starts_with(known)).map(str::len).max();
        let word = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        let length = known.or_else(|| tag_length(text)).unwrap_or(word.max(first.len_utf8()));
        atoms.push(&text[..length]);
        text = &text[length..];
    }
    atoms
}

pub fn is_marker(atom: &str, tokens: &[String]) -> bool {
    tag_length(atom).is_some() || tokens.iter().any(|token| token == atom)
}

/// Of `<a_tag>` or `[A_TAG]` at the start.
fn tag_length(text: &str) -> Option<usize> {
    let (closer, is_inside): (_, fn(char) -> bool) = match text.chars().next()? {
        '<' => ('>', |c| !c.is_whitespace() && !matches!(c, '<' | '>' | '{')),
        '[' => (']', |c| c.is_ascii_uppercase() || matches!(c, '_' | '/')),
        _ => return None,
    };
    let inside = text[1..].find(|c| !is_inside(c)).filter(|&length| length > 0)?;
    text[1 + inside..].starts_with(closer).then_some(inside + 2)
}

impl Pattern {
    /// Space may come wherever `text` has some, and around its markers and JSON's punctuation.
    pub fn new(text: &str, tokens: &[String]) -> Self {
        let mut pattern = Self::default();
        for atom in atoms(text, tokens) {
            let part = match HOLES.iter().find(|(hole, _)| *hole == atom) {
                Some((_, hole)) => hole.clone(),
                None if atom.bytes().all(is_space) => Part::Space(atom.into()),
                None if atom.bytes().all(|byte| byte.is_ascii_digit()) => Part::Index,
                None if is_marker(atom, tokens) => {
                    Part::Marker { text: atom.into(), is_token: tokens.iter().any(|t| t == atom) }
                }
                None => Part::Text(atom.into()),
            };
            if pattern.parts.last().is_some_and(|last| last.may_be_parted_from(&part)) {
                pattern.push(Part::Space(String::new()));
            }
            pattern.push(part);
        }
        pattern
    }

    pub fn after_any_space(self) -> Self {
        let mut pattern = Self { parts: vec![Part::Space(String::new())] };
        self.parts.into_iter().for_each(|part| pattern.push(part));
        pattern
    }

    /// For markup before text, of which any further space is a part.
    pub fn with_exact_end(mut self) -> Self {
        if let Some(Part::Space(usual)) = self.parts.pop_if(|last| matches!(last, Part::Space(_))) {
            self.push(Part::Text(usual));
        }
        self
    }

    /// As the template writes it, up to the first hole.
    pub fn lead(&self) -> String {
        let text = |part: &Part| match part {
            Part::Space(usual) => Some(usual.clone()),
            _ => part.literal().map(String::from),
        };
        self.parts.iter().map_while(text).collect()
    }

    /// Whether `bytes` begin with it. Space at its end is left to what follows.
    pub fn fit(&self, bytes: &[Byte], setting: Setting) -> Fit {
        let mut found = Found::default();
        for (at, part) in self.parts.iter().enumerate() {
            let later = &self.parts[at + 1..];
            let rest = &bytes[found.length..];
            let length = match part {
                Part::Space(_) if later.is_empty() => Ok(0),
                Part::Space(_) => run(rest, 0, LONGEST_SPACE, is_space),
                Part::Text(text) => literal(rest, text),
                Part::Marker { text, is_token } => {
                    found.is_spelled =
                        *is_token && rest.first().is_some_and(|byte| byte.origin == Origin::Text);
                    if found.is_spelled && !setting.may_be_spelled {
                        return Fit::No;
                    }
                    literal(rest, text)
                }
                Part::Name => one_of(rest, setting.names, None).map(|name| {
                    found.name = Some(name);
                    setting.names[name].len()
                }),
                Part::Key => key(rest, setting.keys, first_byte(later)),
                Part::Id => run(rest, 1, LONGEST_WORD, is_in_id),
                Part::Index => run(rest, 1, LONGEST_WORD, |byte| byte.is_ascii_digit()),
                Part::Any => up_to(rest, later.first().and_then(Part::literal).unwrap_or_default()),
            };
            let span = match length {
                Ok(length) => found.length..found.length + length,
                Err(fit) => return fit,
            };
            found.length = span.end;
            match part {
                Part::Key => found.key = span,
                Part::Id => found.id = Some(span),
                _ => {}
            }
        }
        Fit::Whole(found)
    }

    fn push(&mut self, part: Part) {
        match (self.parts.last_mut(), &part) {
            (Some(Part::Space(text)), Part::Space(more))
            | (Some(Part::Text(text)), Part::Text(more)) => *text += more,
            _ => self.parts.push(part),
        }
    }
}

impl Part {
    pub fn literal(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Marker { text, .. } => Some(text),
            _ => None,
        }
    }

    fn may_be_parted_from(&self, next: &Self) -> bool {
        match (self, next) {
            (Self::Marker { .. }, Self::Text(_) | Self::Marker { .. })
            | (Self::Text(_) | Self::Name, Self::Marker { .. }) => true,
            (Self::Text(before), Self::Text(after)) => {
                before.ends_with(['{', '[', ',', ':']) || after.starts_with(['}', ']', ',', ':'])
            }
            _ => false,
        }
    }
}

/// The byte that ends a key, when these parts follow it.
pub fn first_byte(parts: &[Part]) -> Option<u8> {
    parts.iter().find_map(Part::literal)?.bytes().next()
}

fn is_in_id(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

fn shared(bytes: &[Byte], text: &str) -> usize {
    bytes.iter().zip(text.bytes()).take_while(|(byte, other)| byte.value == *other).count()
}

// Each of the following gives what it has matched, or else how the whole pattern fits.

fn literal(bytes: &[Byte], text: &str) -> Result<usize, Fit> {
    match shared(bytes, text) {
        length if length == text.len() => Ok(length),
        length if length == bytes.len() => Err(Fit::SoFar),
        _ => Err(Fit::No),
    }
}

fn run(
    bytes: &[Byte],
    least: usize,
    most: usize,
    is_in: impl Fn(u8) -> bool,
) -> Result<usize, Fit> {
    match bytes.iter().take_while(|byte| is_in(byte.value)).count() {
        length if length > most => Err(Fit::No),
        length if length == bytes.len() => Err(Fit::SoFar),
        length if length < least => Err(Fit::No),
        length => Ok(length),
    }
}

fn up_to(bytes: &[Byte], text: &str) -> Result<usize, Fit> {
    let ascii = bytes.iter().take(LONGEST_WORD).take_while(|byte| byte.value.is_ascii()).count();
    (0..=ascii).find(|&at| !matches!(literal(&bytes[at..], text), Err(Fit::No))).ok_or(Fit::No)
}

/// The place of the longest word that the bytes begin with, and that any `end` follows.
fn one_of(bytes: &[Byte], words: &[String], end: Option<u8>) -> Result<usize, Fit> {
    let mut longest: Option<usize> = None;
    for (at, word) in words.iter().enumerate() {
        let length = shared(bytes, word);
        let Some(next) = bytes.get(length) else { return Err(Fit::SoFar) };
        let is_whole = length == word.len() && end.is_none_or(|end| next.value == end);
        if is_whole && longest.is_none_or(|other| words[other].len() < length) {
            longest = Some(at);
        }
    }
    longest.ok_or(Fit::No)
}

fn key(bytes: &[Byte], listed: &[String], end: Option<u8>) -> Result<usize, Fit> {
    match one_of(bytes, listed, end) {
        Ok(key) => Ok(listed[key].len()),
        Err(Fit::No) => run(bytes, 1, LONGEST_WORD, |byte| Some(byte) != end),
        Err(fit) => Err(fit),
    }
}
