//! Keeps a message that spells a control token, such as `<|im_end|>`, from becoming that token.
//!
//! A rendered prompt does not say which text came from the messages, and tokenising it in pieces
//! would change merges. So such spellings are swapped for placeholders before rendering. Every
//! spelling left afterwards is the template's, and the runs between them are tokenised whole.

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::Value;

use crate::llama::ControlToken;
use crate::protocol::{Chat, Message, Thinking, Token};

const INDEX_DIGITS: usize = 7;

pub struct ControlTokens {
    tokens: Vec<ControlToken>,
    finder: AhoCorasick,
    /// Opens each placeholder. Random, so that no message holds it; digits, so that no template
    /// filter changes it.
    marker: String,
}

impl ControlTokens {
    pub fn new(tokens: Vec<ControlToken>) -> Self {
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|token| &token.text))
            .expect("a vocabulary is far below the automaton's limits");
        Self { tokens, finder, marker: rand::random::<u128>().to_string() }
    }

    /// Swaps the spellings for placeholders, in all that a client has written.
    pub fn hide(&self, mut chat: Chat) -> Chat {
        for message in &mut chat.messages {
            let Message { content, reasoning, name, tool_call_id, tool_calls, role: _ } = message;
            let optional = [reasoning, name, tool_call_id].into_iter().flatten();
            optional.chain([content]).for_each(|text| *text = self.hide_in(text));
            for call in tool_calls {
                // Parsed, so that a spelling that is written with JSON escapes is hidden too.
                call.arguments = self.hide_in_json(call.object()).to_string();
                (call.id, call.name) = (self.hide_in(&call.id), self.hide_in(&call.name));
            }
        }
        for value in chat.tools.iter_mut().chain(chat.variables.values_mut()) {
            *value = self.hide_in_json(value.take());
        }
        if let Some(Thinking::Effort(effort)) = &mut chat.thinking {
            *effort = self.hide_in(effort);
        }
        chat
    }

    /// Tokenises a rendered prompt, with `encode_plain` for the text between control tokens.
    pub fn encode(&self, rendered: &str, encode_plain: impl Fn(&str) -> Vec<Token>) -> Vec<Token> {
        let mut tokens = Vec::new();
        let mut start = 0;
        let mut previous: Option<&ControlToken> = None;
        for found in self.finder.find_iter(rendered).map(Some).chain([None]) {
            let next = found.map(|found| &self.tokens[found.pattern().as_usize()]);
            let mut run = &rendered[start..found.map_or(rendered.len(), |found| found.start())];
            if previous.is_some_and(|token| token.strips_right) {
                run = run.trim_ascii_start();
            }
            if next.is_some_and(|token| token.strips_left) {
                run = run.trim_ascii_end();
            }
            if !run.is_empty() {
                tokens.extend(encode_plain(&self.reveal(run)));
            }
            tokens.extend(next.map(|token| token.token));
            (start, previous) = (found.map_or(start, |found| found.end()), next);
        }
        tokens
    }

    fn hide_in_json(&self, value: Value) -> Value {
        match value {
            Value::String(text) => Value::String(self.hide_in(&text)),
            Value::Array(items) => items.into_iter().map(|item| self.hide_in_json(item)).collect(),
            Value::Object(fields) => fields
                .into_iter()
                .map(|(key, item)| (self.hide_in(&key), self.hide_in_json(item)))
                .collect(),
            other => other,
        }
    }

    fn hide_in(&self, text: &str) -> String {
        let mut hidden = String::with_capacity(text.len());
        self.finder.replace_all_with(text, &mut hidden, |found, _, hidden| {
            *hidden += &format!("{}{:0INDEX_DIGITS$}", self.marker, found.pattern().as_usize());
            true
        });
        hidden
    }

    fn reveal(&self, run: &str) -> String {
        let mut parts = run.split(&self.marker);
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            // A template that cuts text short may have cut a placeholder too.
            let (index, rest) = part.split_at_checked(INDEX_DIGITS).unwrap_or(("", part));
            let token = index.parse().ok().and_then(|index: usize| self.tokens.get(index));
            text.extend([token.map_or(index, |token| &token.text), rest]);
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const END: Token = 1000;

    fn controls(strips: bool) -> ControlTokens {
        let token = |token, text: &str| ControlToken {
            token,
            text: text.into(),
            strips_left: strips,
            strips_right: strips,
        };
        ControlTokens::new(vec![token(END, "<e>"), token(1001, "<e>>"), token(1002, "é")])
    }

    fn bytes(text: &str) -> Vec<Token> {
        text.bytes().map(Token::from).collect()
    }

    #[test]
    fn a_stripping_token_eats_the_space_beside_it() {
        assert_eq!(controls(true).encode(" a \n<e> b ", bytes), [32, 97, END, 98, 32]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn a_message_stays_text_whatever_it_spells(message in "(<e>|<|e|é|0|1| |>){0,12}") {
            let controls = controls(false);
            let rendered = format!("<e>:{}<e>", controls.hide_in(&message));
            let expected = [vec![END], bytes(&format!(":{message}")), vec![END]].concat();
            prop_assert_eq!(controls.encode(&rendered, bytes), expected);
        }
    }
}
