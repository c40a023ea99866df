//! Keeps a client's text that spells markup, such as `<|im_end|>` or `</think>`, from acting as it.
//!
//! A rendered prompt does not say which text came from the messages, and tokenising it in pieces
//! would change merges. So such spellings are swapped for placeholders before rendering. Every
//! spelling left afterwards is the template's, and the runs between them are tokenised whole.

use std::collections::BTreeSet;

use aho_corasick::{AhoCorasick, MatchKind};
use serde_json::Value;

use super::parser::Origin;
use super::token_cache::TokenCache;
use crate::shared::llama::{SpecialToken, Vocab};
use crate::shared::protocol::{Message, Role, Token};

const INDEX_DIGITS: usize = 7;
const LONGEST_TAG: usize = 32;
/// Gemma has a user-defined token for each of these, and reads web pages best with them.
const HTML_TAGS: &str = "a b bbox blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 \
    html i iframe img li s span strong sub sup table tbody td tfoot th thead tr u ul";

pub trait Tokenizer {
    fn encode_plain(&self, text: &str) -> Vec<Token>;
    fn encode_inside(&self, text: &str) -> Vec<Token>;
}

impl Tokenizer for Vocab<'_> {
    fn encode_plain(&self, text: &str) -> Vec<Token> {
        Vocab::encode_plain(self, text)
    }

    fn encode_inside(&self, text: &str) -> Vec<Token> {
        Vocab::encode_inside(self, text)
    }
}

pub struct Markup {
    /// In the order of their ids.
    pub tokens: Vec<SpecialToken>,
    token_finder: AhoCorasick,
    /// For the tokens that the tokeniser would find even in plain text.
    user_defined_finder: AhoCorasick,
    /// The tokens' spellings, and the tags and switches that the template may look for in a message.
    spellings: Vec<String>,
    spelling_finder: AhoCorasick,
    /// Opens each placeholder. Random, so that no message holds it; digits, so that no template
    /// filter changes it.
    marker: String,
}

impl Markup {
    pub fn new(mut tokens: Vec<SpecialToken>, template: &str) -> Self {
        tokens.retain(|token| !token.is_user_defined || is_tag(&token.text));
        let texts = || tokens.iter().map(|token| token.text.as_str());
        let user_defined = tokens.iter().filter(|token| token.is_user_defined);
        let spellings: BTreeSet<_> =
            texts().chain(tags_in(template)).chain(switches_in(template)).collect();
        Self {
            token_finder: finder(texts()),
            user_defined_finder: finder(user_defined.map(|token| token.text.as_str())),
            spelling_finder: finder(spellings.iter().copied()),
            spellings: spellings.into_iter().map(String::from).collect(),
            marker: new_marker(),
            tokens,
        }
    }

    pub fn hide_in_message(&self, message: &mut Message) {
        let Message { content, reasoning, name, tool_call_id, tool_calls, role } = message;
        let optional = [reasoning, name, tool_call_id].into_iter().flatten();
        optional.for_each(|text| *text = self.hide_in(text));
        *content = self.hide(content, *role == Role::System);
        for call in tool_calls {
            // Parsed, so that a spelling that is written with JSON escapes is hidden too.
            let hidden = self.hide_in_json(&call.object());
            // The text is kept where it can be, since it has every digit of an integer.
            if !serde_json::from_str(&call.arguments).is_ok_and(|given: Value| given == hidden) {
                call.arguments = hidden.to_string();
            }
            call.id = self.hide_in(&call.id);
            call.name = self.hide_in(&call.name);
        }
    }

    pub fn hide_in_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => Value::String(self.hide_in(text)),
            Value::Array(items) => items.iter().map(|item| self.hide_in_json(item)).collect(),
            Value::Object(fields) => fields
                .iter()
                .map(|(key, item)| (self.hide_in(key), self.hide_in_json(item)))
                .collect(),
            other => other.clone(),
        }
    }

    /// Tokenises a rendered prompt.
    pub fn encode(&self, rendered: &str, vocab: &impl Tokenizer, runs: &TokenCache) -> Vec<Token> {
        let mut tokens = Vec::new();
        let mut start = 0;
        let mut previous: Option<&SpecialToken> = None;
        for found in self.token_finder.find_iter(rendered).map(Some).chain([None]) {
            let next = found.map(|found| &self.tokens[found.pattern().as_usize()]);
            let mut run = &rendered[start..found.map_or(rendered.len(), |found| found.start())];
            if previous.is_some_and(|token| token.strips_right) {
                run = run.trim_ascii_start();
            }
            if next.is_some_and(|token| token.strips_left) {
                run = run.trim_ascii_end();
            }
            tokens.extend(
                &*runs.tokens(&self.reveal(run), |text| self.encode_text(text, true, vocab)),
            );
            tokens.extend(next.map(|token| token.token));
            start = found.map_or(start, |found| found.end());
            previous = next;
        }
        tokens
    }

    /// Tokenises a reply's markup, which goes on from other text.
    pub fn encode_inside(&self, text: &str, vocab: &impl Tokenizer) -> Vec<Token> {
        let mut tokens = Vec::new();
        let mut start = 0;
        for found in self.token_finder.find_iter(text) {
            tokens.extend(self.encode_text(&text[start..found.start()], false, vocab));
            tokens.push(self.tokens[found.pattern()].token);
            start = found.end();
        }
        [tokens, self.encode_text(&text[start..], false, vocab)].concat()
    }

    pub fn token_for(&self, spelling: &str) -> Option<Token> {
        let found =
            self.token_finder.find(spelling).filter(|found| found.len() == spelling.len())?;
        Some(self.tokens[found.pattern()].token)
    }

    pub fn origin(&self, token: Token) -> Origin {
        match self.tokens.binary_search_by_key(&token, |special| special.token) {
            Ok(at) if self.tokens[at].is_user_defined => Origin::Tag,
            Ok(_) => Origin::Control,
            Err(_) => Origin::Text,
        }
    }

    /// Tokenises text that holds no markup, whatever it spells. It is cut inside each spelling of a
    /// user-defined token, after the bracket.
    pub fn encode_text(&self, text: &str, is_start: bool, vocab: &impl Tokenizer) -> Vec<Token> {
        let mut tokens = Vec::new();
        let mut rest = text;
        while !rest.is_empty() {
            let cut = self.user_defined_finder.find(rest).map_or(rest.len(), |at| at.start() + 1);
            tokens.extend(match is_start && rest.len() == text.len() {
                true => vocab.encode_plain(&rest[..cut]),
                false => vocab.encode_inside(&rest[..cut]),
            });
            rest = &rest[cut..];
        }
        tokens
    }

    pub fn hide_in(&self, text: &str) -> String {
        self.hide(text, false)
    }

    /// A template deletes a switch, so one is left only where no markup can form across the gap.
    fn hide(&self, text: &str, may_switch: bool) -> String {
        let mut hidden = String::with_capacity(text.len());
        self.spelling_finder.replace_all_with(text, &mut hidden, |found, spelling, hidden| {
            let ends_word =
                !text[found.end()..].starts_with(|c: char| !c.is_whitespace() && c != '.');
            if may_switch
                && ends_word
                && spelling.starts_with('/')
                && !self.token_finder.is_match(spelling)
            {
                *hidden += spelling;
                return true;
            }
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
            let spelling = index.parse().ok().and_then(|index: usize| self.spellings.get(index));
            text.extend([spelling.map_or(index, String::as_str), rest]);
        }
        text
    }
}

/// Digits that no text holds.
pub fn new_marker() -> String {
    format!("{:039}", rand::random::<u128>())
}

/// Other user-defined tokens are ordinary text, such as runs of spaces.
fn is_tag(text: &str) -> bool {
    let inside = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    inside('<', '>').or(inside('[', ']')).is_some_and(|name| {
        !name.is_empty() && !HTML_TAGS.split(' ').any(|html| html == name.trim_start_matches('/'))
    })
}

fn tags_in(template: &str) -> impl Iterator<Item = &str> {
    template.match_indices('<').filter_map(|(start, _)| {
        let is_past_name = |c: char| matches!(c, '<' | '>') || c.is_whitespace();
        let end = start + 1 + template[start + 1..].find(is_past_name)?;
        template.get(start..=end).filter(|tag| tag.len() <= LONGEST_TAG && is_tag(tag))
    })
}

/// Such as SmolLM3's `/no_think`, with which a system prompt chooses how the model thinks.
fn switches_in(template: &str) -> impl Iterator<Item = &str> {
    let is_word =
        |word: &str| word.len() > 1 && word.bytes().all(|c| c.is_ascii_lowercase() || c == b'_');
    template.split(['"', '\'']).filter(move |quoted| quoted.strip_prefix('/').is_some_and(is_word))
}

fn finder<'a>(spellings: impl Iterator<Item = &'a str>) -> AhoCorasick {
    AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostLongest)
        .build(spellings)
        .expect("a vocabulary is far below the automaton's limits")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const END: Token = 1000;
    const THINK: Token = 1003;

    /// A token for each byte. As llama.cpp does, it finds a user-defined token in plain text.
    struct Bytes;

    impl Tokenizer for Bytes {
        fn encode_plain(&self, text: &str) -> Vec<Token> {
            text.split("<t>").map(bytes).collect::<Vec<_>>().join(&THINK)
        }

        fn encode_inside(&self, text: &str) -> Vec<Token> {
            self.encode_plain(text)
        }
    }

    fn markup(strips: bool) -> Markup {
        let tokens = (END..).zip(["<e>", "<e>>", "é", "<t>", "<td>", "  "]);
        let tokens = tokens.map(|(token, text)| SpecialToken {
            token,
            text: text.into(),
            is_user_defined: token >= THINK,
            strips_left: strips,
            strips_right: strips,
        });
        Markup::new(tokens.collect(), "{{ text.split('</e>') if a < b > c }}")
    }

    fn bytes(text: &str) -> Vec<Token> {
        text.bytes().map(Token::from).collect()
    }

    #[test]
    fn a_stripping_token_eats_the_space_beside_it() {
        assert_eq!(
            markup(true).encode(" a \n<e> b ", &Bytes, &TokenCache::default()),
            [32, 97, END, 98, 32]
        );
    }

    #[test]
    fn markup_is_the_control_tokens_and_the_tags_but_not_html_or_spaces() {
        assert_eq!(markup(false).spellings, ["</e>", "<e>", "<e>>", "<t>", "é"]);
    }

    proptest! {
        #![proptest_config(crate::shared::testing::seeded(256))]

        #[test]
        fn a_message_stays_text_whatever_it_spells(message in "(<e>|</e>|<t>|<|e|t|é|0|1| |>){0,12}") {
            let markup = markup(false);
            let rendered = format!("<t>:{}<e>", markup.hide_in(&message));
            let expected = [vec![THINK], bytes(&format!(":{message}")), vec![END]].concat();
            prop_assert_eq!(markup.encode(&rendered, &Bytes, &TokenCache::default()), expected);
        }
    }
}
