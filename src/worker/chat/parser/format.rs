//! How a family of models writes its replies, as data. `probe` finds it, the parser reads by it,
//! and `grammar` holds calls to it.

use std::collections::HashMap;

use super::pattern::{Part, Pattern, is_space};

#[derive(Debug, Clone, Default)]
pub struct ReplyFormat {
    pub thought: Section,
    /// Most formats have no markup around an answer.
    pub answer: Section,
    /// What may stand between two sections, such as a new message's header.
    pub gaps: Vec<Pattern>,
    /// Every section has an opening, so that only markup stands between them.
    pub is_framed: bool,
    pub calls: CallFormat,
}

#[derive(Debug, Clone, Default)]
pub struct Section {
    pub openings: Vec<Pattern>,
    pub closings: Vec<Pattern>,
}

/// Calls are an opening and arguments; then `next` and arguments, any number of times; then the closing.
#[derive(Debug, Clone, Default)]
pub struct CallFormat {
    pub openings: Vec<Opening>,
    pub arguments: Arguments,
    /// `None` if a reply has only one call.
    pub next: Option<Pattern>,
    pub closing: Pattern,
}

#[derive(Debug, Clone)]
pub struct Opening {
    pub pattern: Pattern,
    /// It may follow text. Otherwise it stands only between sections.
    pub follows_text: bool,
}

#[derive(Debug, Clone)]
pub enum Arguments {
    Object(Notation),
    /// `(key=value, key=value)`, with Python's values.
    Keywords,
    /// Each has markup of its own. A string stands in that as it is, and other values are in the notation.
    Tagged(Vec<Parameter>, Notation),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Notation {
    Json,
    Python,
    /// JSON with bare keys, and with this marker around each string, in which nothing is escaped.
    Marked {
        quote: String,
    },
}

/// The markup around a value of some kinds.
#[derive(Debug, Clone)]
pub struct Parameter {
    pub kinds: Kinds,
    pub opening: Pattern,
    pub closing: Pattern,
    /// The start of the closing, which ends a string. It may have a hole for the key.
    pub delimiter: String,
    /// That is a token, and so is the end of the opening.
    pub is_token: bool,
    /// What may stand around a string that holds markup, as CDATA does.
    pub wrapper: Option<(String, String)>,
}

/// A set of JSON's types.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Kinds(u8);

/// What the parser must know of the tools that may be called.
#[derive(Debug, Default)]
pub struct Tools {
    pub names: Vec<String>,
    /// One for each name.
    pub signatures: Vec<Signature>,
}

#[derive(Debug, Default)]
pub struct Signature {
    /// At any depth.
    pub keys: Vec<String>,
    pub parameters: HashMap<Vec<u8>, Kinds>,
    /// Of a parameter that is not listed.
    pub others: Kinds,
}

impl Default for Arguments {
    fn default() -> Self {
        Self::Object(Notation::Json)
    }
}

impl Arguments {
    pub fn notation(&self) -> Notation {
        match self {
            Self::Object(notation) | Self::Tagged(_, notation) => notation.clone(),
            Self::Keywords => Notation::Python,
        }
    }

    pub fn parameters(&self) -> &[Parameter] {
        match self {
            Self::Tagged(parameters, _) => parameters,
            _ => &[],
        }
    }
}

impl Parameter {
    /// The opening's line break then serves the closing of an empty string too.
    pub fn closes_on_own_line(&self) -> bool {
        !self.is_token && self.delimiter.starts_with('\n')
    }

    pub fn repeats_key(&self) -> bool {
        self.delimiter.contains("{key}")
    }
}

impl Opening {
    /// How many bytes of it, not counting space, show that a call is meant: two past its first
    /// marker, or one if the name follows that. `None` if it has no marker before its name.
    pub fn telling_length(&self) -> Option<usize> {
        let length = |parts: &[Part]| parts.iter().filter_map(Part::literal).map(str::len).sum();
        let lead = self.lead();
        let marker = lead.iter().position(|part| matches!(part, Part::Marker { .. }))?;
        let after: usize = length(&lead[marker + 1..]);
        Some(length(&lead[..=marker]) + after.clamp(1, 2))
    }

    /// The parts before the first hole.
    pub fn lead(&self) -> &[Part] {
        let is_fixed = |part: &&Part| part.literal().is_some() || matches!(part, Part::Space(_));
        &self.pattern.parts[..self.pattern.parts.iter().take_while(is_fixed).count()]
    }

    pub fn is_end_of(&self, longer: &Self) -> bool {
        let parts = &self.pattern.parts;
        let others = &longer.pattern.parts;
        parts.len() < others.len() && others.ends_with(parts)
    }

    /// Of the lead, not counting space.
    pub fn lead_length(&self) -> usize {
        self.pattern.lead().bytes().filter(|&byte| !is_space(byte)).count()
    }
}

impl Kinds {
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// Integers too.
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn has(self, all: Self) -> bool {
        self.and(all) == all
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl Signature {
    pub fn kinds_of(&self, key: &[u8]) -> Kinds {
        self.parameters.get(key).copied().unwrap_or(self.others)
    }
}
