//! Keeps a scored prompt's logprobs in the store, without which its KV could not be reused to score.
//!
//! They are notes, each with the scores from the start of a block up to some length, and named after
//! the tokens up to there. One ends with each block, one with the prompt, and one just after each
//! checkpoint, since the logits before a checkpoint score the token after it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::shared::cache::{Chain, GRID, Key, Notes, PromptCache, Urgency, token_bytes};
use crate::shared::protocol::{Logprob, Prompt, PromptCell, Token, TokenLogprobs};
use crate::worker::kv::Mark;

/// Those of one prompt.
pub struct StoredScores {
    cache: Arc<PromptCache>,
    notes: Notes,
    chain: Chain,
    alternatives: usize,
    /// What the store had, until it is taken.
    pub found: Vec<TokenLogprobs>,
    /// So many scores need not be written.
    kept: usize,
}

#[derive(Serialize, Deserialize)]
struct Note {
    alternatives: usize,
    scores: Vec<Score>,
}

/// A token's logprob, its rank, and the alternatives to it.
#[derive(Serialize, Deserialize)]
struct Score(f32, usize, Vec<(Token, f32)>);

impl StoredScores {
    /// It waits for the disk. The prompt must be text.
    pub fn look_up(
        cache: &Arc<PromptCache>,
        prompt: &Prompt,
        alternatives: usize,
        spelling: impl Fn(Token) -> Vec<u8>,
    ) -> Self {
        let mut stored = Self {
            cache: Arc::clone(cache),
            notes: Notes::new(Some(Arc::clone(cache)), prompt.label.partition),
            chain: cache.chain(prompt),
            alternatives,
            found: Vec::new(),
            kept: 0,
        };
        let described = |(token, logprob)| Logprob { token, bytes: spelling(token), logprob };
        let scores = PromptCell::text_of(&prompt.cells).into_iter().zip(stored.read());
        let found = scores.map(|(token, Score(logprob, rank, top))| TokenLogprobs {
            chosen: described((token, logprob)),
            rank,
            top: top.into_iter().take(alternatives).map(described).collect(),
        });
        stored.found = found.collect();
        stored.kept = stored.found.len();
        stored
    }

    /// Hands the store what is new of the prompt's first `scores`. It waits for nothing.
    pub fn write(&mut self, scores: &[TokenLogprobs], marks: &[Mark]) {
        if !self.cache.queue.has_room(Urgency::LastChance) {
            return;
        }
        let is_end = |end: &usize| {
            end.is_multiple_of(GRID)
                || *end == self.chain.cells.len()
                || marks.iter().any(|mark| mark.length + 1 == *end)
        };
        let score = |TokenLogprobs { chosen, rank, top }: &TokenLogprobs| {
            Score(chosen.logprob, *rank, top.iter().map(|it| (it.token, it.logprob)).collect())
        };
        for end in (self.kept + 1..=scores.len()).filter(is_end) {
            let scores = scores[(end - 1) / GRID * GRID..end].iter().map(score).collect();
            let note = Note { alternatives: self.alternatives, scores };
            self.notes.write(self.key(end), &note, &self.chain.label);
        }
        self.kept = self.kept.max(scores.len());
    }

    /// For as many of the prompt's first tokens as the store has.
    fn read(&self) -> Vec<Score> {
        let length = self.chain.cells.len();
        let mut all = Vec::new();
        while all.len() < length {
            let block_end = length.min(all.len() + GRID);
            match self.longest_of([block_end]) {
                Some(scores) => all.extend(scores),
                None => {
                    all.extend(self.longest_of(all.len() + 1..block_end).unwrap_or_default());
                    break;
                }
            }
        }
        all
    }

    /// The scores of the last of these notes that will do.
    fn longest_of(&self, ends: impl IntoIterator<Item = usize>) -> Option<Vec<Score>> {
        let keys = Vec::from_iter(ends.into_iter().map(|end| self.key(end)));
        let mut notes = self.notes.read::<Note>(&keys).into_iter().flatten();
        Some(notes.rfind(|note| note.alternatives >= self.alternatives)?.scores)
    }

    fn key(&self, end: usize) -> Key {
        let (anchor, tokens) = self.chain.address(end);
        Key::of(&[b"scores", &anchor.0, &token_bytes(tokens)])
    }
}
