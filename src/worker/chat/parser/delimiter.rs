//! Finds the end of a string in which nothing is escaped.

use super::pattern::{Byte, Origin};

pub struct Delimiter {
    text: Vec<u8>,
    needs_token: bool,
    /// How much of it the latest bytes match.
    matched: usize,
    /// How many of those came before the string.
    borrowed: usize,
}

impl Delimiter {
    pub fn new(text: Vec<u8>, needs_token: bool) -> Self {
        Self { text, needs_token, matched: 0, borrowed: 0 }
    }

    /// For a string that follows the delimiter's first byte.
    pub fn after_first_byte(self) -> Self {
        Self { matched: 1, borrowed: 1, ..self }
    }

    /// Returns whether the string has ended. What has turned out to be its text goes to `write`.
    pub fn push(&mut self, byte: Byte, mut write: impl FnMut(&[u8])) -> bool {
        let counts = !self.needs_token || byte.origin != Origin::Text;
        let held = &self.text[..self.matched];
        let restarts = |&start: &usize| {
            counts
                && self.text[held.len() - start] == byte.value
                && held.starts_with(&held[start..])
        };
        let start = (0..=held.len()).find(restarts);
        let passed = start.unwrap_or(held.len());
        write(&held[self.borrowed.min(passed)..passed]);
        self.borrowed = self.borrowed.saturating_sub(passed);
        self.matched = start.map_or(0, |start| held.len() - start + 1);
        if start.is_none() {
            write(&[byte.value]);
        }
        self.matched == self.text.len()
    }

    /// The latest bytes, which may be its start.
    pub fn held(&self) -> &[u8] {
        &self.text[self.borrowed..self.matched]
    }
}
