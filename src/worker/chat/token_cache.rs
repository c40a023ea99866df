//! Texts that were tokenised lately, so that a turn tokenises only what is new in it.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::shared::llama::Vocab;
use crate::shared::protocol::{Token, common_prefix};

/// Each of the two generations holds this much, which is about a million tokens with their text.
const GENERATION_BYTES: usize = 8 << 20;
const ENTRY_BYTES: usize = 96;
/// A text that has less in common with a known one is simply tokenised.
const MIN_SHARED_BYTES: usize = 4096;
/// So much before a change is tokenised again, and so many tokens of that must come out as before.
const OVERLAP_BYTES: usize = 1024;
const MIN_AGREEMENT: usize = 16;

type Entry = (Arc<str>, Arc<[Token]>);

/// For one way of tokenising.
#[derive(Default)]
pub struct TokenCache {
    generations: Mutex<Generations>,
    /// A repeat in DNA would look as if a part that begins in the wrong place had fallen into step.
    takes_texts_whole: bool,
}

#[derive(Default)]
struct Generations {
    /// The newer one, and the older one that it will replace. A text's neighbours share most with it.
    texts: [BTreeMap<Arc<str>, Arc<[Token]>>; 2],
    newer_bytes: usize,
}

impl TokenCache {
    pub fn new(vocab: &Vocab) -> Self {
        Self { takes_texts_whole: vocab.is_dna(), ..Self::default() }
    }

    /// What `tokenize(text)` gives.
    pub fn tokens(&self, text: &str, tokenize: impl Fn(&str) -> Vec<Token>) -> Arc<[Token]> {
        if let Some(tokens) = self.lock().get(text) {
            return tokens;
        }
        let nearest = if self.takes_texts_whole { None } else { self.lock().nearest(text) };
        let continued =
            nearest.and_then(|(shared, known)| continued(&known, shared, text, &tokenize));
        let tokens: Arc<[Token]> = continued.unwrap_or_else(|| tokenize(text)).into();
        self.lock().insert((text.into(), Arc::clone(&tokens)));
        tokens
    }

    fn lock(&self) -> MutexGuard<'_, Generations> {
        self.generations.lock().expect("nothing panics while holding the texts")
    }
}

impl Generations {
    fn get(&mut self, text: &str) -> Option<Arc<[Token]>> {
        if let Some(older) = self.texts[1].remove_entry(text) {
            self.insert(older);
        }
        self.texts[0].get(text).cloned()
    }

    /// With the number of bytes that it has in common with `text`.
    fn nearest(&self, text: &str) -> Option<(usize, Entry)> {
        let neighbours = self.texts.iter().flat_map(|texts| {
            let before = texts.range::<str, _>((Unbounded, Excluded(text))).next_back();
            before.into_iter().chain(texts.range::<str, _>((Excluded(text), Unbounded)).next())
        });
        let shared =
            neighbours.map(|known| (common_prefix(known.0.as_bytes(), text.as_bytes()), known));
        let (shared, (known, tokens)) = shared.max_by_key(|&(shared, _)| shared)?;
        Some((shared, (Arc::clone(known), Arc::clone(tokens))))
    }

    fn insert(&mut self, (text, tokens): Entry) {
        let bytes = ENTRY_BYTES + text.len() + size_of_val(&*tokens);
        if bytes > GENERATION_BYTES {
            return;
        }
        if self.newer_bytes + bytes > GENERATION_BYTES {
            self.texts[1] = std::mem::take(&mut self.texts[0]);
            self.newer_bytes = 0;
        }
        self.newer_bytes += bytes;
        self.texts[0].insert(text, tokens);
    }
}

/// The tokens of a text whose first `shared` bytes are a known one's. The ends of both are tokenised
/// from the same place before they part. That may be inside a word, so the result counts only if
/// the known end has fallen back into step with its true tokens well before the parting.
fn continued(
    (known, known_tokens): &Entry,
    shared: usize,
    text: &str,
    tokenize: impl Fn(&str) -> Vec<Token>,
) -> Option<Vec<Token>> {
    if shared < MIN_SHARED_BYTES.max(known.len() / 2) {
        return None;
    }
    let start = (0..shared - OVERLAP_BYTES).rfind(|&at| text.is_char_boundary(at))?;
    let known_end = tokenize(&known[start..]);
    let end = tokenize(&text[start..]);
    let parting = common_prefix(&known_end, &end);
    let in_step = &known_end[parting.checked_sub(MIN_AGREEMENT)?..];
    Some([known_tokens.strip_suffix(in_step)?, &end[parting - MIN_AGREEMENT..]].concat())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    /// Marks both ends, and cuts each word into threes from its start, so a wrong cut shows.
    fn tokenize(text: &str) -> Vec<Token> {
        let pieces = text.split_inclusive(' ').flat_map(|word| word.as_bytes().chunks(3));
        let token =
            |piece: &[u8]| piece.iter().fold(0, |token, &byte| token << 8 | Token::from(byte));
        [-1].into_iter().chain(pieces.map(token)).chain([-2]).collect()
    }

    #[test]
    fn only_what_is_new_is_tokenised() {
        let cache = TokenCache::default();
        let read = Cell::new(0);
        let cost = |text: &str| {
            let counted = |text: &str| {
                read.set(read.get() + text.len());
                tokenize(text)
            };
            assert_eq!(*cache.tokens(text, counted), tokenize(text));
            read.take()
        };
        let history = "a word ".repeat(50_000);
        assert_eq!([cost(&history), cost(&history)], [history.len(), 0]);
        assert_eq!(cost(&format!("{history}and more")), 2 * (OVERLAP_BYTES + 1) + 8);
    }

    #[test]
    fn what_stays_in_use_outlasts_the_rest() {
        let cache = TokenCache::default();
        let kept = "a system prompt";
        cache.tokens(kept, tokenize);
        for other in 0..40 {
            cache.tokens(&format!("{other} {}", "x".repeat(1 << 20)), |_| Vec::new());
            cache.tokens(kept, |_| panic!("it was dropped"));
        }
        assert!(cache.lock().texts.iter().map(BTreeMap::len).sum::<usize>() <= 16);
    }

    proptest! {
        #![proptest_config(crate::shared::testing::seeded(64))]

        #[test]
        fn an_edited_text_gets_the_tokens_that_it_would_alone(
            start in "([aé]{1,9} ){800}",
            edits in prop::collection::vec((0..2000usize, "a{0,2000}[aé ]{0,40}"), 1..8),
        ) {
            let cache = TokenCache::default();
            let mut text = start;
            for (dropped, added) in edits {
                text = text.chars().take(text.chars().count().saturating_sub(dropped / 4)).collect();
                text += &added;
                prop_assert_eq!(&*cache.tokens(&text, tokenize), tokenize(&text));
            }
        }
    }
}
