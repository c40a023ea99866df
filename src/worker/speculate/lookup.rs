//! Drafts by copying: what followed the same tokens in the prompt, the reply or a recent reply.
//!
//! Each token shows whether a guess would have been right, so this learns its odds without drafting.

use std::collections::HashMap;

use super::automaton::Automaton;
use super::controller::Odds;
use crate::shared::protocol::{PromptCell, Token, common_prefix};

/// Stands after each recent reply, so that no match or draft runs on into the next. It is no token.
pub const BOUNDARY: PromptCell = PromptCell::from_bits(-1);
/// A long prompt is indexed over several steps, so that no reply pauses for it.
const INDEXED_PER_STEP: usize = 8192;
/// So much before the place where a turn leaves the last one is indexed again, to match across it.
const OVERLAP: usize = 32;
/// A copy that was interrupted may go on within this many tokens, of the source and of the reply.
const LONGEST_GAP: usize = 8;
/// A shorter match is chance, not a copy that is worth finding again.
const SHORTEST_COPY: usize = 3;
/// The odds of the next token before anything is learnt, by the shortest match that they apply to.
const PRIORS: [(usize, f64); 7] =
    [(1, 0.15), (2, 0.3), (3, 0.45), (4, 0.55), (6, 0.7), (10, 0.85), (20, 0.93)];
/// The same for a copy that has been taken up again: with one token to show for it, and with more.
const PRIORS_AFTER_A_GAP: [f64; 2] = [0.65, 0.88];
/// The odds at a kind of place where copies keep breaking off.
const CHANCE_AT_A_SEAM: f64 = 0.15;

/// Where in the text the reply may be copying from.
#[derive(Clone, Copy)]
struct Guess {
    next: usize,
    /// How many tokens before that agree with the reply.
    matched: usize,
    /// It takes up a copy that was interrupted, so even a short match counts for much.
    resumes: bool,
}

pub struct Lookup {
    /// Recent replies, any earlier turns with their replies, and then the rest of the sequence.
    text: Vec<PromptCell>,
    sequence: Vec<PromptCell>,
    automaton: Automaton,
    indexed: usize,
    longest: Option<Guess>,
    copy: Option<Guess>,
    /// Where a copy broke off, and how many tokens ago.
    gap: Option<(usize, usize)>,
    /// By `class`.
    odds: Vec<Odds>,
    /// How much more often copies have broken off than gone on: after a token, and at a token. An
    /// edit repeats itself, such as dropping the number after each line break, or renaming a word.
    breaks: [HashMap<PromptCell, u32>; 2],
}

impl Lookup {
    pub fn new(recent: Vec<PromptCell>) -> Self {
        let priors = PRIORS.map(|(_, prior)| prior).into_iter().chain(PRIORS_AFTER_A_GAP);
        Self {
            sequence: Vec::new(),
            text: recent,
            automaton: Automaton::new(),
            indexed: 0,
            longest: None,
            copy: None,
            gap: None,
            odds: priors.map(Odds::new).collect(),
            breaks: Default::default(),
        }
    }

    /// How many of `tokens` it has indexed. That counts for none once most of its text is of no use.
    pub fn known(&self, tokens: &[PromptCell]) -> usize {
        let common = common_prefix(&self.sequence, tokens);
        if 2 * common > self.text.len() { common } else { 0 }
    }

    /// Readies it for a sequence that has its first `known` tokens. It keeps only the index, which
    /// cannot unlearn the rest, so that stays as one more of the `recent` replies.
    pub fn resume(mut self, known: usize, recent: impl Iterator<Item = PromptCell>) -> Self {
        self.sequence.truncate(known.saturating_sub(OVERLAP));
        self.text.extend([BOUNDARY].into_iter().chain(recent));
        let Self { text, sequence, automaton, indexed, .. } = self;
        Self { sequence, automaton, indexed, ..Self::new(text) }
    }

    pub fn sequence_length(&self) -> usize {
        self.sequence.len()
    }

    /// `tokens` extend those of the last call. Only the `reply` among them teaches it anything.
    pub fn update(&mut self, tokens: &[PromptCell], reply: usize) {
        let new = &tokens[self.sequence.len()..];
        self.text.extend(new);
        self.sequence.extend(new);
        for at in (self.indexed..self.text.len()).take(INDEXED_PER_STEP) {
            if at + reply >= self.text.len() {
                self.follow(at);
            }
            let repeat = self.automaton.push(self.text[at]);
            self.longest = repeat.map(|repeat| Guess {
                next: repeat.end,
                matched: repeat.length,
                resumes: false,
            });
            self.indexed += 1;
        }
    }

    /// Up to `max_length` tokens, each with the chance that it and all before it are right.
    pub fn propose(&self, max_length: usize) -> (Vec<Token>, Vec<f64>) {
        let Some(guess) = self.best().filter(|_| self.indexed == self.text.len()) else {
            return Default::default();
        };
        // A copy that catches up with itself is a loop.
        let source = self.text[guess.next..].iter().cycle().take(max_length);
        let mut chance = 1.0;
        let with_chance = |(ahead, token)| {
            let next = guess.next + ahead % (self.text.len() - guess.next);
            chance *= self.chance(Guess { next, matched: guess.matched + ahead, ..guess });
            (token, chance)
        };
        source.map_while(|cell| cell.token()).enumerate().map(with_chance).unzip()
    }

    /// Learns from the token at `at`, and moves the copy past it.
    fn follow(&mut self, at: usize) {
        let token = self.text[at];
        for guess in [self.longest, self.copy.filter(|copy| copy.resumes)].into_iter().flatten() {
            if !self.is_seam(guess.next) {
                self.odds[class(guess)].learn(self.text[guess.next] == token);
            }
        }
        let is_copy = |guess: &Guess| guess.matched >= SHORTEST_COPY;
        let copying = self.copy.or(self.longest.filter(is_copy).filter(|_| self.gap.is_none()));
        if let Some(copy) = copying.filter(is_copy) {
            self.count_break(copy.next, self.text[copy.next] != token);
        }
        match copying {
            Some(copy) if self.text[copy.next] == token => {
                self.copy = Some(Guess { next: copy.next + 1, matched: copy.matched + 1, ..copy });
                return;
            }
            Some(copy) => self.gap = Some((copy.next, 0)),
            None => {}
        }
        self.copy = None;
        if let Some((start, age)) = self.gap.take() {
            match self.text[start..at].iter().take(LONGEST_GAP).position(|&source| source == token)
            {
                Some(skipped) => {
                    self.copy = Some(Guess { next: start + skipped + 1, matched: 1, resumes: true })
                }
                None => self.gap = (age < LONGEST_GAP).then_some((start, age + 1)),
            }
        }
    }

    fn best(&self) -> Option<Guess> {
        let guesses = [self.longest, self.copy].into_iter().flatten();
        guesses.max_by(|&a, &b| self.chance(a).total_cmp(&self.chance(b)))
    }

    fn chance(&self, guess: Guess) -> f64 {
        if self.is_seam(guess.next) { CHANCE_AT_A_SEAM } else { self.odds[class(guess)].chance() }
    }

    fn count_break(&mut self, place: usize, has_broken: bool) {
        for (breaks, token) in self.breaks.iter_mut().zip(&self.text[place - 1..]) {
            match has_broken {
                true => *breaks.entry(*token).or_default() += 1,
                false => {
                    _ = breaks.entry(*token).and_modify(|count| *count = count.saturating_sub(1))
                }
            }
        }
    }

    fn is_seam(&self, place: usize) -> bool {
        self.breaks
            .iter()
            .zip(&self.text[place - 1..])
            .any(|(breaks, token)| breaks.get(token) >= Some(&2))
    }
}

fn class(guess: Guess) -> usize {
    match guess.resumes {
        true => PRIORS.len() + usize::from(guess.matched > 1),
        false => PRIORS.partition_point(|&(shortest, _)| shortest <= guess.matched) - 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proposal(recent: &[Token], prompt: &[Token], reply: &[Token]) -> Vec<Token> {
        let mut lookup = Lookup::new(PromptCell::of_text(recent).into());
        lookup.update(PromptCell::of_text(&[prompt, reply].concat()), reply.len());
        lookup.propose(4).0
    }

    #[test]
    fn it_copies_from_the_prompt_from_itself_and_from_recent_replies() {
        assert_eq!(proposal(&[], &[1, 2, 3, 9, 2, 4, 5, 6, 7], &[1, 2]), [3, 9, 2, 4]);
        assert_eq!(proposal(&[], &[9], &[1, 2, 1, 2]), [1, 2, 1, 2]);
        assert_eq!(proposal(&[5, 6, 7, BOUNDARY.to_bits()], &[9], &[5]), [6, 7]);
        assert!(proposal(&[], &[1, 2], &[3]).is_empty());
    }

    #[test]
    fn the_next_turn_indexes_only_what_is_new_and_copies_from_all_of_it() {
        let history: Vec<_> = (0..3 * INDEXED_PER_STEP as Token).map(PromptCell::from).collect();
        let mut lookup = Lookup::new(Vec::new());
        (0..4)
            .for_each(|_| lookup.update(&[&history[..], PromptCell::of_text(&[7, 7])].concat(), 2));
        assert_eq!(lookup.known(&history[..100]), 0);

        let next = [&history[..], PromptCell::of_text(&[9, 9, 500])].concat();
        let mut lookup = Lookup::resume(lookup, history.len(), [].into_iter());
        lookup.update(&next, 1);
        assert_eq!(lookup.propose(3).0, [501, 502, 503]);
        assert_eq!(lookup.known(&next), next.len());
    }

    #[test]
    fn a_copy_is_taken_up_again_after_a_dropped_number() {
        let list = [10, 1, 2, 3, 4, 0, 11, 1, 5, 6, 7, 0, 12, 1, 8, 99];
        assert_eq!(proposal(&[], &list, &[1, 2, 3, 4, 0, 1]), [5, 6, 7, 0]);
    }

    #[test]
    fn a_draft_is_doubted_from_where_the_copy_has_kept_breaking_off() {
        let line = |at: Token| [at * 10, at * 10 + 1, at * 10 + 2, at * 10 + 3, 0];
        let list: Vec<_> = (1..6).flat_map(|at| [at].into_iter().chain(line(at))).collect();
        let reply: Vec<_> = (1..4).flat_map(line).take(12).collect();
        let mut lookup = Lookup::new(Vec::new());
        lookup.update(PromptCell::of_text(&[list, reply].concat()), 12);
        let (tokens, chances) = lookup.propose(4);
        assert_eq!(tokens, [32, 33, 0, 4]);
        assert!(chances[2] > 0.5 && chances[3] < 0.1, "{chances:?}");
    }
}
