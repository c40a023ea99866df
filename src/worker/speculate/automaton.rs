//! A suffix automaton: after each token, the longest suffix that has occurred before, in constant
//! amortised time.

use crate::shared::protocol::PromptCell;

const ROOT: usize = 0;

/// All the substrings that end at the same set of places.
#[derive(Clone, Default)]
struct State {
    /// Of the longest of them.
    length: u32,
    /// The state of their longest suffix that also ends elsewhere.
    link: u32,
    /// One of those places: the latest that was noticed.
    end: u32,
    /// Sorted by token.
    next: Vec<(PromptCell, u32)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Repeat {
    pub length: usize,
    /// Where the earlier occurrence ends, and so where its continuation starts.
    pub end: usize,
}

pub struct Automaton {
    states: Vec<State>,
    last: usize,
}

impl State {
    fn search(&self, token: PromptCell) -> Result<usize, usize> {
        self.next.binary_search_by_key(&token, |&(token, _)| token)
    }
}

impl Automaton {
    pub fn new() -> Self {
        Self { states: vec![State::default()], last: ROOT }
    }

    pub fn push(&mut self, token: PromptCell) -> Option<Repeat> {
        let new = self.states.len();
        let end = self.states[self.last].length + 1;
        self.states.push(State { length: end, end, ..State::default() });
        let mut suffix = std::mem::replace(&mut self.last, new);
        let known = loop {
            let state = &mut self.states[suffix];
            match state.search(token) {
                Ok(at) => break state.next[at].1 as usize,
                Err(at) => state.next.insert(at, (token, new as u32)),
            }
            if suffix == ROOT {
                return None;
            }
            suffix = state.link as usize;
        };
        let length = self.states[suffix].length + 1;
        let link = if self.states[known].length == length {
            known
        } else {
            self.split(known, suffix, token)
        };
        self.states[new].link = link as u32;
        let earlier = std::mem::replace(&mut self.states[link].end, end);
        Some(Repeat { length: length as usize, end: earlier as usize })
    }

    /// Gives the shorter strings of `known`, which now end in one more place, a state of their own.
    fn split(&mut self, known: usize, mut suffix: usize, token: PromptCell) -> usize {
        let shorter = self.states.len();
        self.states
            .push(State { length: self.states[suffix].length + 1, ..self.states[known].clone() });
        self.states[known].link = shorter as u32;
        // The root links to itself, and by then leads to `shorter`.
        while let Ok(at) = self.states[suffix].search(token)
            && self.states[suffix].next[at].1 == known as u32
        {
            self.states[suffix].next[at].1 = shorter as u32;
            suffix = self.states[suffix].link as usize;
        }
        shorter
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::shared::testing::seeded(256))]
        #[test]
        fn it_finds_the_longest_suffix_that_occurred_before(tokens in prop::collection::vec((0..3).prop_map(PromptCell::from), 1..80)) {
            let mut automaton = Automaton::new();
            for length in 1..=tokens.len() {
                let seen = &tokens[..length];
                let earlier = &tokens[..length - 1];
                let repeats = |&size: &usize| earlier.windows(size).any(|part| seen.ends_with(part));
                let found = automaton.push(tokens[length - 1]);
                prop_assert_eq!(found.map(|found| found.length), (1..length).rfind(repeats));
                if let Some(Repeat { length: size, end }) = found {
                    prop_assert!(end < length && seen.ends_with(&tokens[end - size..end]));
                }
            }
        }
    }
}
