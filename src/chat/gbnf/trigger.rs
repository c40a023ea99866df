//! Watches a free reply for the beginning of a tool call.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use memchr::memmem;

use crate::llama::{Pattern, Vocab};
use crate::protocol::Token;

/// Only this much of the reply's end is searched, so a token costs the same however long that is.
const WINDOW_BYTES: usize = 256;
/// Stands for what has left the window, so that `^` matches only at the reply's true start.
const ELIDED: u8 = 0;

#[derive(Clone)]
pub struct Trigger {
    tokens: Vec<Token>,
    words: Vec<String>,
    patterns: Arc<[Pattern]>,
    window: VecDeque<(Token, Vec<u8>)>,
    has_elided: bool,
}

impl Trigger {
    pub fn new(words: &[String], patterns: &[String], vocab: &Vocab) -> Result<Self> {
        let (mut tokens, mut spelled) = (Vec::new(), Vec::new());
        for word in words {
            // Markup begins a call only as its own token. Spelled in pieces, it is text.
            match vocab.encode(word, false)[..] {
                [token] if word.len() > 4 => tokens.push(token),
                _ => spelled.push(word.clone()),
            }
        }
        let patterns = patterns.iter().map(|source| Pattern::new(source)).collect::<Result<_>>()?;
        Ok(Self { tokens, words: spelled, patterns, window: VecDeque::new(), has_elided: false })
    }

    /// If a call has now begun, returns its tokens so far, each with its bytes that belong to it.
    pub fn push(&mut self, token: Token, spelling: &[u8]) -> Option<Vec<(Token, Vec<u8>)>> {
        if self.tokens.contains(&token) {
            return Some(vec![(token, spelling.to_vec())]);
        }
        if self.words.is_empty() && self.patterns.is_empty() {
            return None;
        }
        self.window.push_back((token, spelling.to_vec()));
        let mut text = Vec::from_iter(self.has_elided.then_some(ELIDED));
        self.window.iter().for_each(|(_, bytes)| text.extend(bytes));
        let words = self.words.iter().filter_map(|word| memmem::find(&text, word.as_bytes()));
        let patterns = self.patterns.iter().filter_map(|pattern| pattern.find(&text));
        if let Some(start) = patterns.chain(words).next() {
            return Some(self.last_bytes(text.len() - start));
        }
        if text.len() > WINDOW_BYTES {
            (self.window, self.has_elided) = (self.last_bytes(WINDOW_BYTES).into(), true);
        }
        None
    }

    fn last_bytes(&mut self, mut count: usize) -> Vec<(Token, Vec<u8>)> {
        let mut kept = Vec::new();
        while count > 0
            && let Some((token, mut bytes)) = self.window.pop_back()
        {
            bytes.drain(..bytes.len().saturating_sub(count));
            count -= bytes.len();
            kept.push((token, bytes));
        }
        kept.reverse();
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_searched_with_no_more_text_after_125_kib_and_a_call_is_still_found() {
        let patterns = [r"^\s+to$", r"<\|start\|>assistant(\s+to)"]
            .map(|source| Pattern::new(source).unwrap());
        let (tokens, words, window) = Default::default();
        let mut trigger =
            Trigger { tokens, words, patterns: patterns.into(), window, has_elided: false };
        // The reply's end is now all that the first pattern asks of a whole reply.
        let text = ["word "; 25 << 10].into_iter().chain([" "; 2 * WINDOW_BYTES]).chain(["to"]);
        for piece in text.chain(["<|start|>", "assistant "]) {
            assert_eq!(trigger.push(1, piece.as_bytes()), None);
            assert!(
                trigger.window.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() <= WINDOW_BYTES
            );
        }
        assert_eq!(trigger.push(2, b"to="), Some(vec![(1, b" ".into()), (2, b"to=".into())]));
    }
}
