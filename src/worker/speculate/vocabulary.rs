//! Which tokens a head may draft, when it reads only some rows of its output matrix.
//!
//! Three quarters of the rows hold the lowest tokens, which a tokenizer gives to the commonest
//! pieces. The rest follow the conversations. A sequence drafts from those only what it holds itself,
//! so its acceptance tells nothing of what others have said.

use std::collections::{HashMap, HashSet};

use crate::shared::protocol::{Candidate, PromptCell, Token};

/// Below this share of known tokens, the drafts that are lost outweigh the time that is saved.
const LEAST_COVERAGE: f64 = 0.88;
/// The coverage is a mean over about so many tokens.
const COVERAGE_TOKENS: f64 = 64.0;
/// Each takes a launch, so a long prompt's are spread over several drafts.
const COPIES_FOR_A_DRAFT: usize = 128;

pub struct Vocabulary {
    /// The rows below this hold the tokens of their own numbers.
    fixed: Token,
    /// The rows after those.
    rows: Vec<Row>,
    places: HashMap<Token, usize>,
    /// The row that is next looked at for eviction.
    hand: usize,
    /// By slot.
    readers: HashMap<usize, Reader>,
}

struct Row {
    token: Token,
    /// It has come since the hand last passed.
    is_recent: bool,
}

#[derive(Default)]
struct Reader {
    read: usize,
    /// Its tokens that have no fixed row.
    own: HashSet<Token>,
    /// Those that may have no row at all, the latest last.
    waiting: Vec<Token>,
    /// The share of its latest tokens that it could not have drafted.
    misses: f64,
}

impl Vocabulary {
    /// For rows that hold the first `size` tokens.
    pub fn new(size: usize) -> Self {
        let fixed = (size - size / 4) as Token;
        let tokens = fixed..size as Token;
        Self {
            fixed,
            rows: tokens.clone().map(|token| Row { token, is_recent: false }).collect(),
            places: tokens.zip(0..).collect(),
            hand: 0,
            readers: HashMap::new(),
        }
    }

    /// Reads what is new in the sequence. Returns rows, each with the token that it must now be given.
    pub fn follow(&mut self, slot: usize, cells: &[PromptCell]) -> Vec<(usize, Token)> {
        let mut reader = self.readers.remove(&slot).unwrap_or_default();
        for token in PromptCell::text_of(&cells[reader.read.min(cells.len())..]) {
            let is_miss = token >= self.fixed && reader.own.insert(token);
            reader.misses += (f64::from(is_miss) - reader.misses) / COVERAGE_TOKENS;
            if token >= self.fixed && !self.refresh(token) {
                reader.waiting.push(token);
            }
        }
        reader.read = cells.len();
        reader.waiting.drain(..reader.waiting.len().saturating_sub(self.rows.len()));
        let mut copies = Vec::new();
        while copies.len() < COPIES_FOR_A_DRAFT
            && let Some(token) = reader.waiting.pop()
        {
            if !self.refresh(token) {
                copies.push((self.fixed as usize + self.admit(token), token));
            }
        }
        self.readers.insert(slot, reader);
        copies
    }

    /// Whether it has had nearly all of the sequence's latest tokens. It has few of a new script.
    pub fn covers(&self, slot: usize) -> bool {
        self.readers.get(&slot).is_some_and(|reader| 1.0 - reader.misses >= LEAST_COVERAGE)
    }

    /// Turns candidates that name rows into those tokens that the sequence may draft.
    pub fn tokens_of(&self, slot: usize, rows: &[Candidate]) -> Vec<Candidate> {
        let token_of = |row: Token| match usize::try_from(row - self.fixed) {
            Err(_) => Some(row),
            Ok(place) => self.readers.get(&slot)?.own.get(&self.rows.get(place)?.token).copied(),
        };
        let named = |row: &Candidate| Some(Candidate { token: token_of(row.token)?, ..*row });
        rows.iter().filter_map(named).collect()
    }

    pub fn forget(&mut self, slot: usize) {
        self.readers.remove(&slot);
    }

    /// Whether the token has a row.
    fn refresh(&mut self, token: Token) -> bool {
        self.places.get(&token).map(|&place| self.rows[place].is_recent = true).is_some()
    }

    /// Returns its place, which is that of a token that has not come for a round of the hand.
    fn admit(&mut self, token: Token) -> usize {
        while std::mem::take(&mut self.rows[self.hand].is_recent) {
            self.hand = (self.hand + 1) % self.rows.len();
        }
        let place = self.hand;
        let evicted = std::mem::replace(&mut self.rows[place], Row { token, is_recent: true });
        self.places.remove(&evicted.token);
        self.places.insert(token, place);
        self.hand = (place + 1) % self.rows.len();
        place
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draftable(vocabulary: &Vocabulary, slot: usize) -> Vec<Token> {
        let rows: Vec<_> = (0..16).map(|token| Candidate { token, logit: 0.0 }).collect();
        vocabulary.tokens_of(slot, &rows).iter().map(|candidate| candidate.token).skip(11).collect()
    }

    #[test]
    fn a_sequence_drafts_the_common_tokens_and_its_own_but_none_of_another() {
        let mut vocabulary = Vocabulary::new(16);
        assert_eq!(
            vocabulary.follow(0, PromptCell::of_text(&[3, 500, 600, 500])),
            [(12, 500), (13, 600)]
        );
        assert_eq!(vocabulary.follow(1, PromptCell::of_text(&[600, 700])), [(14, 700)]);
        assert_eq!(draftable(&vocabulary, 0), [11, 500, 600]);
        assert_eq!(draftable(&vocabulary, 1), [11, 600, 700]);
        vocabulary.forget(1);
        assert_eq!(draftable(&vocabulary, 1), [11]);
    }

    #[test]
    fn text_of_ever_new_tokens_is_not_covered_until_they_come_again() {
        let mut vocabulary = Vocabulary::new(1024);
        let tokens: Vec<Token> = (5000..5100).cycle().take(300).collect();
        assert_eq!(vocabulary.follow(0, PromptCell::of_text(&tokens[..100])).len(), 100);
        assert!(!vocabulary.covers(0));
        assert!(
            vocabulary.follow(0, PromptCell::of_text(&tokens)).is_empty() && vocabulary.covers(0)
        );
    }
}
