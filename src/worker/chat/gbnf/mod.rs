//! Holds a reply to a user's GBNF grammar.
//!
//! llama.cpp parses it. Its own matcher is not used, since that has no limit on its work. Nor is
//! llguidance, whose lexer is greedy and would refuse texts that such a grammar allows.

mod automaton;
mod size;

use std::sync::Arc;

use anyhow::Result;

pub use self::automaton::TooCostly;
use self::automaton::{Automaton, DEAD, State};
use crate::shared::llama::{Model, Vocab, parse_gbnf};
use crate::shared::protocol::{Token, common_prefix};

/// Every token's bytes, ready for the many times that a mask goes through them all.
pub struct Spellings {
    pub bytes: Vec<Box<[u8]>>,
    ends: Vec<Token>,
    /// The tokens in the order of their bytes, each with how many it shares with the one before.
    sorted: Vec<(Token, usize)>,
}

/// A grammar, with the place that a reply has reached in it. A question leaves that place as it is,
/// and takes `&mut` only because the automaton's states are made on demand.
#[derive(Clone)]
pub struct Grammar {
    automaton: Automaton,
    cursor: Cursor,
    spellings: Arc<Spellings>,
}

#[derive(Clone, Copy)]
struct Cursor {
    state: State,
    /// A token may end inside a character: its bits so far, and how many bytes it lacks.
    partial: u32,
    missing_bytes: u32,
}

impl Spellings {
    pub fn of(vocab: &Vocab) -> Self {
        let bytes = (0..vocab.size() as Token).map(|token| vocab.spelling(token).into()).collect();
        Self::new(bytes, vocab.end_tokens())
    }

    fn new(bytes: Vec<Box<[u8]>>, ends: Vec<Token>) -> Self {
        let of = |token: Token| &bytes[token as usize][..];
        let mut tokens: Vec<_> = (0..bytes.len() as Token).collect();
        tokens.retain(|&token| of(token).first() > Some(&0) && !ends.contains(&token));
        tokens.sort_unstable_by_key(|&token| of(token));
        let mut before = &[][..];
        let with_shared =
            |token| (token, common_prefix(std::mem::replace(&mut before, of(token)), of(token)));
        let sorted = tokens.into_iter().map(with_shared).collect();
        Self { bytes, ends, sorted }
    }
}

impl Grammar {
    pub fn new(model: Option<&Model>, spellings: &Arc<Spellings>, rules: &str) -> Result<Self> {
        size::check(rules)?;
        let (automaton, start) = Automaton::new(parse_gbnf(model, rules)?)?;
        let spellings = Arc::clone(spellings);
        Ok(Self { automaton, cursor: Cursor::at(start), spellings })
    }

    /// A token that is too costly to follow is not allowed; `mask` then says so.
    pub fn allows(&mut self, token: Token) -> bool {
        self.automaton.refuel();
        let by_name = self.automaton.expects_a_token(self.cursor.state);
        self.admits(token, by_name).unwrap_or(false)
    }

    /// The logits, with minus infinity for each token that may not come next.
    pub fn mask(&mut self, logits: &[f32]) -> Result<Vec<f32>, TooCostly> {
        self.automaton.refuel();
        let by_name = self.automaton.expects_a_token(self.cursor.state);
        if !by_name {
            return self.mask_by_prefix(logits);
        }
        let masked = |(token, &logit)| {
            Ok(if self.admits(token, by_name)? { logit } else { f32::NEG_INFINITY })
        };
        (0..).zip(logits).map(masked).collect()
    }

    /// Returns whether the token was allowed. If it was not, the grammar is of no further use.
    pub fn accept(&mut self, token: Token) -> bool {
        self.automaton.refuel();
        let spelling = &self.spellings.bytes[token as usize];
        let next = self.cursor.after(token, spelling, true, &mut self.automaton);
        self.cursor = next.unwrap_or(Cursor::at(DEAD));
        self.cursor.state != DEAD
    }

    /// Tokens that begin alike share the work, and a beginning that is not allowed ends it.
    fn mask_by_prefix(&mut self, logits: &[f32]) -> Result<Vec<f32>, TooCostly> {
        let spellings = Arc::clone(&self.spellings);
        let mut masked = vec![f32::NEG_INFINITY; logits.len()];
        // After each byte of the latest token, for as long as those were allowed.
        let mut cursors = vec![self.cursor];
        for &(token, shared) in &spellings.sorted {
            if shared >= cursors.len() {
                continue;
            }
            cursors.truncate(shared + 1);
            let spelling = &spellings.bytes[token as usize];
            for &byte in &spelling[shared..] {
                let next = cursors[cursors.len() - 1].after_bytes(&[byte], &mut self.automaton)?;
                if next.state == DEAD {
                    break;
                }
                cursors.push(next);
            }
            if cursors.len() > spelling.len() {
                masked[token as usize] = logits[token as usize];
            }
        }
        for &end in &spellings.ends {
            if self.admits(end, false)? {
                masked[end as usize] = logits[end as usize];
            }
        }
        Ok(masked)
    }

    fn admits(&mut self, token: Token, by_name: bool) -> Result<bool, TooCostly> {
        let Self { automaton, cursor, spellings, .. } = self;
        let spelling = &spellings.bytes[token as usize];
        match spelling.first() {
            _ if spellings.ends.contains(&token) => {
                Ok(cursor.missing_bytes == 0 && automaton.may_end(cursor.state))
            }
            None | Some(0) => Ok(false),
            Some(_) => Ok(cursor.after(token, spelling, by_name, automaton)?.state != DEAD),
        }
    }
}

impl Cursor {
    fn at(state: State) -> Self {
        Self { state, partial: 0, missing_bytes: 0 }
    }

    /// `by_name` says that the grammar may name a token here.
    fn after(
        self,
        token: Token,
        bytes: &[u8],
        by_name: bool,
        automaton: &mut Automaton,
    ) -> Result<Self, TooCostly> {
        let spelled = self.after_bytes(bytes, automaton)?;
        if !by_name || self.missing_bytes > 0 {
            return Ok(spelled);
        }
        match automaton.after_token(self.state, token)? {
            DEAD => Ok(spelled),
            named if spelled.missing_bytes > 0 => Ok(Self::at(named)),
            named => automaton.either(named, spelled.state).map(Self::at),
        }
    }

    fn after_bytes(mut self, bytes: &[u8], automaton: &mut Automaton) -> Result<Self, TooCostly> {
        for &byte in bytes {
            let bits = u32::from(byte & (0x7f >> byte.leading_ones().min(7)));
            (self.partial, self.missing_bytes) = match (self.missing_bytes, byte) {
                (0, ..0x80) => (bits, 0),
                (0, 0xc2..=0xf4) => (bits, byte.leading_ones() - 1),
                (missing @ 1.., 0x80..0xc0) => (self.partial << 6 | bits, missing - 1),
                _ => return Ok(Self::at(DEAD)),
            };
            if self.missing_bytes == 0 {
                self.state = automaton.after_character(self.state, self.partial)?;
            }
            if self.state == DEAD {
                return Ok(Self::at(DEAD));
            }
        }
        let unknown_bits = 6 * self.missing_bytes;
        let low = self.partial << unknown_bits;
        // A character has only its shortest encoding, so one of several bytes is not a small one.
        let smallest = [0, 0x80, 0x800, 0x1_0000][self.missing_bytes as usize];
        let possible = low.max(smallest)..=low | ((1 << unknown_bits) - 1);
        let may_complete = self.missing_bytes == 0
            || (!possible.is_empty() && automaton.admits_any(self.state, possible)?);
        Ok(if may_complete { self } else { Self::at(DEAD) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const END: Token = 256;

    /// Each byte is a token.
    fn grammar(rules: &str) -> Result<Grammar> {
        let bytes = (0..=255).map(|byte| [byte].into()).chain([(*b"</s>").into()]).collect();
        Grammar::new(None, &Arc::new(Spellings::new(bytes, vec![END])), rules)
    }

    fn matches(rules: &str, text: &str) -> bool {
        let mut grammar = grammar(rules).unwrap();
        let mut follows = |token| {
            let is_unmasked = grammar.mask(&[0.0; 257]).unwrap()[token as usize] == 0.0;
            assert_eq!(is_unmasked, grammar.allows(token));
            is_unmasked && (token == END || grammar.accept(token))
        };
        text.bytes().map(Token::from).chain([END]).all(&mut follows)
    }

    #[test]
    fn each_form_of_gbnf() {
        for (rules, good, bad) in [
            ("# note\n\nroot ::= word (\" \" word)*\nword ::= [a-c]+", "ab c", "ab  c"),
            (r#"root ::= [^a-cé]{2,3} ."#, "xèé", "xéé"),
            (r#"root ::= [α-ω😀] "é"?"#, "😀é", "😁"),
            (r#"root ::= <[97]> !<[98]> "c""#, "acc", "abc"),
            (r#"root ::= ("a"?)* "b""#, "aab", "aa"),
        ] {
            assert_eq!([good, bad].map(|text| matches(rules, text)), [true, false], "{rules}");
        }
    }

    #[test]
    fn an_ambiguous_grammar_is_followed_to_any_depth() {
        let rules = r#"root ::= "a" root "b" | "a" root "c" | "!""#;
        let text = |closers| format!("{}!{}", "a".repeat(300), "bc".repeat(closers));
        assert_eq!([149, 150, 151].map(|count| matches(rules, &text(count))), [false, true, false]);
    }

    #[test]
    fn a_grammar_that_would_take_all_memory_is_refused() {
        let doubling = (0..40).map(|at| format!("r{at} ::= r{0} \"a\" | r{0} \"b\"\n", at + 1));
        let doubling = format!("root ::= r0\n{}r40 ::= \"c\"", doubling.collect::<String>());
        for (rules, cause) in [
            (doubling, "too many ways"),
            (r#"root ::= root "a" | "b""#.into(), "left recursion"),
            ("root ::= [x] sum\nsum ::= term [+] | [1]\nterm ::= sum".into(), "left recursion"),
            (format!("root ::= \"{}\" {{1999}}", "a".repeat(9000)), "repetitions"),
            (format!("root ::= \"a\"{}", "+".repeat(5000)), "repetitions"),
            (r#"root ::= "a"{5,2}"#.into(), "wrong order"),
            (r#"other ::= "a""#.into(), "no rule named root"),
        ] {
            let error = grammar(&rules).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_mask_of_a_large_vocabulary_stays_within_the_limit_on_work() {
        const SIZE: usize = 262_144;
        let bytes = (0..SIZE).map(|token| format!("{token}").into_bytes().into()).collect();
        let spellings = Arc::new(Spellings::new(bytes, vec![END]));
        let mut grammar =
            Grammar::new(None, &spellings, "root ::= (!<[7]> | [0-5]+)* <[7]> .*").unwrap();
        let masked = grammar.mask(&vec![0.0; SIZE]).unwrap();
        assert_eq!(masked.iter().filter(|logit| logit.is_finite()).count(), SIZE - 1);
    }

    proptest! {
        #![proptest_config(crate::shared::testing::seeded(256))]

        #[test]
        fn a_mask_has_just_the_tokens_that_are_allowed(
            words in prop::collection::vec(prop::collection::vec(prop::sample::select(&b"ab(\xc3\xa9\0"[..]), 0..5), 1..200),
            taken in 0..200 as Token,
        ) {
            let bytes: Vec<Box<[u8]>> = words.into_iter().map(Vec::into).collect();
            let tokens = 0..bytes.len() as Token;
            let spellings = Arc::new(Spellings::new(bytes, vec![0]));
            let mut grammar = Grammar::new(None, &spellings, r#"root ::= ("a" "b"? | "(" "é"+)*"#).unwrap();
            if taken > 0 && tokens.contains(&taken) && grammar.allows(taken) {
                grammar.accept(taken);
            }
            let masked = grammar.mask(&vec![0.0; tokens.len()]).unwrap();
            let allowed: Vec<_> = tokens.map(|token| grammar.allows(token)).collect();
            prop_assert_eq!(masked.iter().map(|logit| logit.is_finite()).collect::<Vec<_>>(), allowed);
        }

        #[test]
        fn brackets_match_exactly_when_they_balance(text in prop::collection::vec(any::<bool>(), 0..12)) {
            let depths = text.iter().scan(0, |depth, &opens| {
                *depth += if opens { 1 } else { -1 };
                Some(*depth)
            });
            let balances = depths.clone().all(|depth| depth >= 0) && depths.last().unwrap_or(0) == 0;
            let text: String = text.iter().map(|&opens| if opens { '(' } else { ')' }).collect();
            let ambiguous = r#"root ::= ("(" root ")" root)* | "()" root"#;
            prop_assert_eq!(matches(ambiguous, &text), balances);
        }
    }
}
