//! The text of a reply's reasoning and answer, without the space that belongs to its markup.

use super::code::Code;
use super::events::Events;
use super::pattern::is_space;

#[derive(Default)]
pub struct Prose {
    /// It belongs to the markup if markup follows.
    space: Vec<u8>,
    /// The section's last byte that is not space.
    last: Option<u8>,
    /// That byte opens a quotation, a parenthesis or a span of code.
    has_opened: bool,
    code: Code,
    has_reasoned: bool,
    has_answered: bool,
}

impl Prose {
    /// For a reply that goes on from text in the prompt, so that its first space is its own.
    pub fn continued() -> Self {
        Self { last: Some(b'.'), ..Self::default() }
    }

    pub fn begin_section(&mut self) {
        let Self { has_reasoned, has_answered, .. } = *self;
        *self = Self { has_reasoned, has_answered, ..Self::default() };
    }

    pub fn hold_space(&mut self, byte: u8) {
        self.space.push(byte);
        self.note(byte);
    }

    /// Models put line breaks after their thinking tags, but the last line's indentation is the answer's.
    pub fn drop_line_breaks(&mut self) {
        let breaks = self.space.iter().rposition(|&byte| byte == b'\n');
        self.space.drain(..breaks.map_or(0, |last| last + 1));
    }

    pub fn add_reasoning(&mut self, byte: u8, events: &mut Events) {
        if is_space(byte) {
            return self.hold_space(byte);
        }
        if self.last.is_none() {
            self.space = Vec::from_iter(self.has_reasoned.then_some(b'\n'));
        }
        self.has_reasoned = true;
        self.write(byte, events.reasoning());
    }

    pub fn add_answer(&mut self, byte: u8, may_call: bool, events: &mut Events) {
        if may_call && is_space(byte) {
            return self.hold_space(byte);
        }
        if self.last.is_none() && self.has_answered {
            self.space.splice(..0, *b"\n\n");
        }
        self.has_answered |= !is_space(byte);
        self.write(byte, events.answer());
    }

    pub fn finish_answer(&mut self, events: &mut Events) {
        events.answer().append(&mut self.space);
    }

    /// Whether markup that came next would be quoted, or stand within a sentence.
    pub fn would_mention(&self) -> bool {
        let Some(last) = self.last else { return false };
        self.code.is_open()
            || match &self.space[..] {
                [] => self.has_opened,
                [.., b'\n'] => false,
                _ => !b".!?".contains(&last),
            }
    }

    /// Whether markup that came next would stand right after an opening quote or backtick.
    pub fn would_quote(&self) -> bool {
        self.has_opened && self.last != Some(b'(')
    }

    pub fn end_quotation(&mut self) {
        self.has_opened = false;
    }

    fn write(&mut self, byte: u8, text: &mut Vec<u8>) {
        self.note(byte);
        text.append(&mut self.space);
        text.push(byte);
        self.last = Some(byte);
    }

    fn note(&mut self, byte: u8) {
        let begins_word =
            !self.space.is_empty() || self.last.is_none_or(|last| last == b'(' || is_space(last));
        self.code.push(byte);
        self.has_opened = match byte {
            b'"' | b'\'' => begins_word,
            _ => byte == b'(' || self.code.has_just_opened(),
        };
    }
}
