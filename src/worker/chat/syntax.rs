//! Holds a reply to the grammar of its calls, a JSON schema, a regular expression or a Lark grammar,
//! through llguidance. That limits its own work for each token, and knows which text must come next.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokTrie;
use serde_json::{Value, json};

use super::lexicon::Lexicon;
use super::parser::Origin;
use super::schema::{closed, with_exact_patterns};
use crate::shared::protocol::Token;

/// No more is worked out ahead than a draft could take.
const MAX_EXPECTED_BYTES: usize = 256;

/// A grammar, with the place that a reply has reached in it. A question leaves that place as it is,
/// and takes `&mut` only because llguidance builds its lexer on demand.
#[derive(Clone)]
pub struct Syntax {
    matcher: Matcher,
    /// For calls in the template's own layout, for as long as the reply keeps to that.
    usual: Option<Matcher>,
    lexicon: Arc<Lexicon>,
    markup: MarkupAsText,
    expected: VecDeque<Token>,
    json: Option<JsonPlace>,
}

/// Which tokens of markup stand for their spelling, as within a string.
#[derive(Clone)]
enum MarkupAsText {
    /// A user's grammar may name tokens itself.
    None,
    Tags,
    /// All but those that delimit strings. `markers` are those of the call format.
    OfCalls {
        markers: Arc<[Token]>,
        delimiters: Arc<[Token]>,
    },
}

/// Enough of a JSON text to tell where its one choice of layout is: a space after `,` and `:`.
#[derive(Clone, Copy, Default)]
struct JsonPlace {
    is_in_string: bool,
    is_escaped: bool,
    follows_separator: bool,
    is_compact: bool,
}

impl Syntax {
    pub fn of_schema(lexicon: &Arc<Lexicon>, schema: &Value) -> Result<Self> {
        let mut schema = with_exact_patterns(closed(schema));
        // Free layout would let a model write spaces for ever, and leave no text certain.
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        let syntax = Self::of_answer(lexicon, TopLevelGrammar::from_json_schema(schema))?;
        Ok(Self { json: Some(JsonPlace::default()), markup: MarkupAsText::Tags, ..syntax })
    }

    pub fn of_regex(lexicon: &Arc<Lexicon>, regex: &str) -> Result<Self> {
        Self::of_answer(lexicon, TopLevelGrammar::from_regex(regex))
    }

    pub fn of_lark(lexicon: &Arc<Lexicon>, rules: &str) -> Result<Self> {
        Self::of_answer(lexicon, TopLevelGrammar::from_lark(rules.into()))
    }

    pub fn of_calls(
        lexicon: &Arc<Lexicon>,
        [any, usual]: [String; 2],
        markers: Arc<[Token]>,
        delimiters: Arc<[Token]>,
    ) -> Result<Self> {
        Ok(Self {
            usual: Some(Self::new(lexicon, TopLevelGrammar::from_lark(usual))?.matcher),
            markup: MarkupAsText::OfCalls { markers, delimiters },
            json: Some(JsonPlace::default()),
            ..Self::new(lexicon, TopLevelGrammar::from_lark(any))?
        })
    }

    fn of_answer(lexicon: &Arc<Lexicon>, grammar: TopLevelGrammar) -> Result<Self> {
        let mut syntax = Self::new(lexicon, grammar)?;
        // Some faults show only in use, and here they can still be refused.
        syntax.matcher.compute_mask_or_eos().map_err(briefly)?;
        Ok(syntax)
    }

    fn new(lexicon: &Arc<Lexicon>, grammar: TopLevelGrammar) -> Result<Self> {
        Ok(Self {
            matcher: Matcher::new(Ok(lexicon.factory().create_parser(grammar).map_err(briefly)?)),
            usual: None,
            lexicon: Arc::clone(lexicon),
            markup: MarkupAsText::None,
            expected: VecDeque::new(),
            json: None,
        })
    }

    /// A clone shares its lexer, whose states have a limit. This one has its own.
    pub fn unshared(&self) -> Self {
        let usual = self.usual.as_ref().map(Matcher::deep_clone);
        Self { matcher: self.matcher.deep_clone(), usual, ..self.clone() }
    }

    pub fn may_end(&mut self) -> bool {
        self.matcher.is_accepting().unwrap_or(false)
    }

    pub fn allows(&mut self, token: Token) -> bool {
        if self.lexicon.model.vocab().is_end(token) {
            return self.may_end();
        }
        let tokens = self.as_read(token);
        self.expected.front() == Some(&token) || allows(&mut self.matcher, &tokens)
    }

    /// Copies the logits of the tokens that may come next into `masked`. A reply that has to be
    /// steered is steered to the usual layout.
    pub fn unmask(&mut self, logits: &[f32], masked: &mut [f32]) -> Result<()> {
        let markers = match &self.markup {
            MarkupAsText::OfCalls { markers, .. } => &markers[..],
            _ => &[],
        };
        let markers: Vec<_> = markers.iter().map(|&token| (token, self.as_read(token))).collect();
        let matcher = self.steering();
        let mut unmask = |token: usize| masked[token] = logits[token];
        matcher.compute_mask_or_eos().map_err(briefly)?.iter_set_entries(&mut unmask);
        let allowed = markers.into_iter().filter(|(_, tokens)| allows(matcher, tokens));
        allowed.for_each(|(token, _)| unmask(token as usize));
        Ok(())
    }

    pub fn accept(&mut self, token: Token, spelling: &[u8]) -> Result<()> {
        if self.expected.pop_front() != Some(token) {
            self.expected.clear();
        }
        self.consume(&self.as_read(token), spelling)
    }

    pub fn accept_text(&mut self, text: &[u8]) -> Result<()> {
        self.consume(&self.lexicon.as_text(text), text)
    }

    /// The text that must come next, in the tokens that the tokeniser would make of it.
    pub fn expected(&mut self) -> &[Token] {
        if self.expected.is_empty() {
            let bytes = self.certain_bytes();
            let mut read = Vec::new();
            for token in self.tokens_of(&bytes) {
                read.extend(self.as_read(token));
                if !allows(self.steering(), &read) {
                    break;
                }
                self.expected.push_back(token);
            }
        }
        self.expected.make_contiguous()
    }

    fn steering(&mut self) -> &mut Matcher {
        self.usual.as_mut().unwrap_or(&mut self.matcher)
    }

    fn consume(&mut self, tokens: &[u32], spelling: &[u8]) -> Result<()> {
        self.json = self.json.map(|place| place.after(spelling));
        self.usual.take_if(|usual| !allows(usual, tokens) || usual.consume_tokens(tokens).is_err());
        self.matcher.consume_tokens(tokens).map_err(briefly)
    }

    fn as_read(&self, token: Token) -> Vec<u32> {
        let vocab = self.lexicon.model.vocab();
        let is_text = match (&self.markup, self.lexicon.markup.origin(token)) {
            (_, Origin::Text) | (MarkupAsText::None, _) => false,
            (MarkupAsText::Tags, origin) => origin == Origin::Tag,
            (MarkupAsText::OfCalls { delimiters, .. }, _) => !delimiters.contains(&token),
        };
        match is_text && !vocab.is_end(token) {
            true => self.lexicon.as_text(&vocab.spelling(token)),
            false => vec![token as u32],
        }
    }

    /// llguidance writes a token that a grammar names as a marker and then `[ID]`.
    fn tokens_of(&self, bytes: &[u8]) -> Vec<Token> {
        let Lexicon { model, markup, .. } = &*self.lexicon;
        let mut tokens = Vec::new();
        for (at, run) in bytes.split(|&byte| byte == TokTrie::SPECIAL_TOKEN_MARKER).enumerate() {
            let mut text = run.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            if at > 0 {
                let named = text.strip_prefix('[').and_then(|text| text.split_once(']'));
                let Some((Ok(token), rest)) = named.map(|(id, rest)| (id.parse::<Token>(), rest))
                else {
                    break;
                };
                tokens.push(token);
                text = rest;
            }
            tokens.extend(match self.markup {
                MarkupAsText::OfCalls { .. } => markup.encode_inside(text, &model.vocab()),
                _ => markup.encode_text(text, false, &model.vocab()),
            });
        }
        tokens
    }

    /// A space after a separator counts as certain, unless the reply has left one out before.
    fn certain_bytes(&mut self) -> Vec<u8> {
        let matcher = self.usual.as_mut().unwrap_or(&mut self.matcher);
        let mut bytes = Vec::new();
        let mut tried = 0;
        while bytes.len() < MAX_EXPECTED_BYTES && !matcher.is_stopped() {
            let mut more = matcher.compute_ff_bytes();
            bytes.extend(&more);
            let place = self.json.map(|place| place.after(&bytes));
            let is_named = more.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
            if is_named || !place.is_some_and(|place| place.follows_separator && !place.is_compact)
            {
                break;
            }
            more.push(b' ');
            let tokens = self.lexicon.as_text(&more);
            if !allows(matcher, &tokens) || matcher.consume_tokens(&tokens).is_err() {
                break;
            }
            tried += tokens.len();
            bytes.push(b' ');
        }
        if tried > 0 {
            // A failure shows at the next token.
            _ = matcher.rollback(tried);
        }
        // A space usually belongs to the token after it.
        bytes.pop_if(|last| *last == b' ');
        bytes
    }
}

/// Whether all of them may come next.
fn allows(matcher: &mut Matcher, tokens: &[u32]) -> bool {
    !tokens.is_empty()
        && !matcher.is_stopped()
        && matcher.validate_tokens(tokens).is_ok_and(|count| count == tokens.len())
}

impl JsonPlace {
    fn after(self, bytes: &[u8]) -> Self {
        bytes.iter().fold(self, |place, &byte| Self {
            is_in_string: place.is_in_string ^ (byte == b'"' && !place.is_escaped),
            is_escaped: byte == b'\\' && !place.is_escaped,
            follows_separator: !place.is_in_string && matches!(byte, b',' | b':'),
            is_compact: place.is_compact || (place.follows_separator && byte != b' '),
        })
    }
}

/// On one line, and with the keyword, which llguidance leaves out for a regular expression.
fn briefly(error: anyhow::Error) -> anyhow::Error {
    let words = error.to_string().replace("regex parse error", "a pattern cannot be followed");
    anyhow!("{:.300}", words.split_whitespace().collect::<Vec<_>>().join(" "))
}
