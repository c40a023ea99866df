//! A model's tokens, in the forms that prompts and grammars need.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::gbnf::{Grammar, Spellings};
use super::markup::Markup;
use super::parser::Byte;
use super::token_cache::TokenCache;
use crate::shared::llama::Model;
use crate::shared::protocol::{PromptCell, Token};

pub struct Lexicon {
    pub model: Arc<Model>,
    pub markup: Markup,
    // These are built at their first use, which takes a moment for a large vocabulary.
    factory: OnceLock<ParserFactory>,
    spellings: OnceLock<Arc<Spellings>>,
}

impl Lexicon {
    pub fn new(model: Arc<Model>, template: &str) -> Self {
        let markup = Markup::new(model.vocab().special_tokens(), template);
        Self { model, markup, factory: OnceLock::new(), spellings: OnceLock::new() }
    }

    pub fn gbnf(&self, rules: &str) -> Result<Grammar> {
        Grammar::new(Some(&self.model), self.spellings(), rules)
    }

    /// The cells' text, and where each begins in it. An image spells nothing.
    pub fn spell(&self, cells: &[PromptCell]) -> (Vec<u8>, Vec<usize>) {
        let vocab = self.model.vocab();
        let mut text = Vec::new();
        // For a short prompt, making the table would take longer than doing without.
        let table = (cells.len() > vocab.size() / 8).then(|| self.spellings());
        let add = |cell: &PromptCell| {
            let start = text.len();
            match (cell.token(), table) {
                (Some(token), Some(table)) => text.extend_from_slice(&table.bytes[token as usize]),
                (Some(token), None) => vocab.spell_into(token, &mut text),
                (None, _) => {}
            }
            start
        };
        let starts = cells.iter().map(add).collect();
        (text, starts)
    }

    fn spellings(&self) -> &Arc<Spellings> {
        self.spellings.get_or_init(|| Arc::new(Spellings::of(&self.model.vocab())))
    }

    /// Tokenises what a template has written.
    pub fn encode(&self, rendered: &str) -> Vec<Token> {
        self.encode_with(rendered, &TokenCache::new(&self.model.vocab()))
    }

    pub(super) fn encode_with(&self, rendered: &str, runs: &TokenCache) -> Vec<Token> {
        self.markup.encode(rendered, &self.model.vocab(), runs)
    }

    /// With a control token spelled out.
    pub fn bytes(&self, token: Token) -> Vec<Byte> {
        Byte::all(&self.model.vocab().spelling(token), self.markup.origin(token)).collect()
    }

    pub fn can_compile(&self, lark: String) -> bool {
        self.factory().create_parser(TopLevelGrammar::from_lark(lark)).is_ok()
    }

    /// Tokens that spell the bytes for llguidance, which reads only their text.
    pub fn as_text(&self, bytes: &[u8]) -> Vec<u32> {
        self.factory().tok_env().tok_trie().greedy_tokenize(bytes)
    }

    pub fn factory(&self) -> &ParserFactory {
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
            let limits = factory.quiet().limits_mut();
            limits.verbose_errors = false;
            // Keys in any order make a row as wide as all the keys that may come next.
            limits.max_items_in_row = limits.step_max_items;
            factory
        })
    }
}
