//! Holds an answer to a JSON schema, a regular expression or a Lark grammar, through llguidance.
//! It limits its own work for each token, and knows which text must come next.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::gbnf::{Grammar, Spellings};
use super::markup::Markup;
use super::schema::closed;
use super::token_cache::TokenCache;
use crate::llama::Model;
use crate::protocol::Token;

/// No more is worked out ahead than a draft could take.
const MAX_EXPECTED_BYTES: usize = 256;

/// A model's tokens.
pub struct Lexicon {
    pub model: Arc<Model>,
    pub markup: Markup,
    // These are built at their first use, which takes a moment for a large vocabulary.
    factory: OnceLock<ParserFactory>,
    spellings: OnceLock<Arc<Spellings>>,
}

/// A grammar, with the place that a reply has reached in it.
#[derive(Clone)]
pub struct Syntax {
    matcher: Matcher,
    lexicon: Arc<Lexicon>,
    expected: VecDeque<Token>,
    json: Option<JsonPlace>,
}

/// Enough of a JSON text to tell where its one choice of layout is: a space after `,` and `:`.
#[derive(Clone, Copy, Default)]
struct JsonPlace {
    is_in_string: bool,
    is_escaped: bool,
    follows_separator: bool,
    is_compact: bool,
}

impl Lexicon {
    pub fn new(model: Arc<Model>, template: &str) -> Self {
        let markup =
            Markup::new(model.vocab().special_tokens(), TokenCache::new(&model.vocab()), template);
        Self { model, markup, factory: OnceLock::new(), spellings: OnceLock::new() }
    }

    pub fn gbnf(&self, rules: &str) -> Result<Grammar> {
        Grammar::new(Some(&self.model), self.spellings(), rules)
    }

    /// The tokens' text, and where each begins in it.
    pub fn spell(&self, tokens: &[Token]) -> (Vec<u8>, Vec<usize>) {
        let (vocab, mut text) = (self.model.vocab(), Vec::new());
        // For a short prompt, making the table would take longer than doing without.
        let table = (tokens.len() > vocab.size() / 8).then(|| self.spellings());
        let add = |&token: &Token| {
            let start = text.len();
            match table.filter(|_| token >= 0) {
                Some(table) => text.extend_from_slice(&table.bytes[token as usize]),
                None => vocab.spell_into(token, &mut text),
            }
            start
        };
        let starts = tokens.iter().map(add).collect();
        (text, starts)
    }

    fn spellings(&self) -> &Arc<Spellings> {
        self.spellings.get_or_init(|| Arc::new(Spellings::of(&self.model.vocab())))
    }

    /// Tokenises what a template has written.
    pub fn encode(&self, rendered: &str) -> Vec<Token> {
        self.markup.encode(rendered, &self.model.vocab())
    }

    fn factory(&self) -> &ParserFactory {
        self.factory.get_or_init(|| {
            let vocab = self.model.vocab();
            let mut words: Vec<_> =
                (0..vocab.size() as Token).map(|token| vocab.spelling(token)).collect();
            let ends = vocab.end_tokens();
            // Marked as special, they are no part of any text.
            for token in self.markup.tokens.iter().map(|markup| markup.token).chain(ends.clone()) {
                words[token as usize].insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
            let sizes =
                TokRxInfo::new(words.len() as u32, ends.first().map_or(0, |&end| end as u32));
            let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&sizes, &words)));
            let mut factory =
                ParserFactory::new_simple(&tokens).expect("its own patterns are valid");
            factory.quiet().limits_mut().verbose_errors = false;
            factory
        })
    }
}

impl Syntax {
    pub fn of_schema(lexicon: &Arc<Lexicon>, schema: &Value) -> Result<Self> {
        let mut schema = closed(schema);
        // Free layout would let a model write spaces for ever, and leave no text certain.
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        let syntax = Self::new(lexicon, TopLevelGrammar::from_json_schema(schema))?;
        Ok(Self { json: Some(JsonPlace::default()), ..syntax })
    }

    pub fn of_regex(lexicon: &Arc<Lexicon>, regex: &str) -> Result<Self> {
        Self::new(lexicon, TopLevelGrammar::from_regex(regex))
    }

    pub fn of_lark(lexicon: &Arc<Lexicon>, rules: &str) -> Result<Self> {
        Self::new(lexicon, TopLevelGrammar::from_lark(rules.into()))
    }

    fn new(lexicon: &Arc<Lexicon>, grammar: TopLevelGrammar) -> Result<Self> {
        let mut matcher = Matcher::new(lexicon.factory().create_parser(grammar));
        // Some faults show only in use, and here they can still be refused.
        matcher.compute_mask_or_eos().map_err(briefly)?;
        Ok(Self { matcher, lexicon: Arc::clone(lexicon), expected: VecDeque::new(), json: None })
    }

    pub fn may_end(&mut self) -> bool {
        self.matcher.is_accepting().unwrap_or(false)
    }

    pub fn allows(&mut self, token: Token) -> bool {
        self.expected.front() == Some(&token) || self.allowed_of(&[token as u32]) == 1
    }

    /// Copies the logits of the tokens that may come next into `masked`.
    pub fn unmask(&mut self, logits: &[f32], masked: &mut [f32]) -> Result<()> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(briefly)?;
        allowed.iter_set_entries(|token| masked[token] = logits[token]);
        Ok(())
    }

    pub fn accept(&mut self, token: Token, spelling: &[u8]) -> Result<()> {
        if self.expected.pop_front() != Some(token) {
            self.expected.clear();
        }
        self.json = self.json.map(|place| place.after(spelling));
        self.matcher.consume_token(token as u32).map_err(briefly)
    }

    /// The text that must come next, in the tokens that the tokeniser would make of it.
    pub fn expected(&mut self) -> &[Token] {
        if self.expected.is_empty() {
            let bytes = self.certain_bytes();
            let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            let Lexicon { model, markup, .. } = &*self.lexicon;
            let tokens = markup.encode_text(text, false, &model.vocab());
            let allowed =
                self.allowed_of(&tokens.iter().map(|&token| token as u32).collect::<Vec<_>>());
            self.expected.extend(&tokens[..allowed]);
        }
        self.expected.make_contiguous()
    }

    /// A space after a separator counts as certain, unless the reply has left one out before.
    fn certain_bytes(&mut self) -> Vec<u8> {
        let (mut bytes, mut tried) = (Vec::new(), 0);
        while bytes.len() < MAX_EXPECTED_BYTES && !self.matcher.is_stopped() {
            let mut more = self.matcher.compute_ff_bytes();
            bytes.extend(&more);
            let place = self.json.map(|place| place.after(&bytes));
            if !place.is_some_and(|place| place.follows_separator && !place.is_compact) {
                break;
            }
            more.push(b' ');
            let tokens = self.lexicon.factory().tok_env().tok_trie().greedy_tokenize(&more);
            if self.matcher.consume_tokens(&tokens).is_err() {
                break;
            }
            tried += tokens.len();
            bytes.push(b' ');
        }
        if tried > 0 {
            // A failure shows at the next token.
            _ = self.matcher.rollback(tried);
        }
        // A space usually belongs to the token after it.
        bytes.pop_if(|last| *last == b' ');
        bytes
    }

    /// How many of the first tokens may come next.
    fn allowed_of(&mut self, tokens: &[u32]) -> usize {
        match tokens.is_empty() || self.matcher.is_stopped() {
            true => 0,
            false => self.matcher.validate_tokens(tokens).unwrap_or(0),
        }
    }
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
