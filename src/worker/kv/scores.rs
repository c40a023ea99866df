//! A slot's logprobs, until the store has the blocks that they are kept with.

use crate::shared::cache::{BlockScores, GRID, PromptCache, Score, StoredPrefix};
use crate::shared::protocol::{Owner, TokenLogprobs};

/// Of the first tokens of a prompt.
pub struct Scoring<'a> {
    pub scores: &'a [TokenLogprobs],
    pub alternatives: usize,
    /// The store had so many of them when the request came.
    pub stored: usize,
}

#[derive(Clone, Default)]
pub struct SlotScores {
    scores: Vec<Score>,
    alternatives: usize,
    stored: usize,
}

impl SlotScores {
    /// Takes those that are new.
    pub fn follow(&mut self, scoring: Scoring) {
        self.scores.extend(scoring.scores.iter().skip(self.scores.len()).map(Score::of));
        self.alternatives = scoring.alternatives;
        self.stored = self.stored.max(scoring.stored);
    }

    /// Hands the store those of the `saved` blocks.
    pub fn save(&mut self, cache: &PromptCache, saved: &StoredPrefix, owner: Owner) {
        let first = saved.blocks.partition_point(|block| block.end <= self.stored);
        for block in &saved.blocks[first..] {
            let end = block.end.min(self.scores.len());
            if end <= self.stored {
                break;
            }
            let scores = self.scores[block.start / GRID * GRID..end].to_vec();
            let alternatives = self.alternatives;
            cache.add_scores(BlockScores { block: block.key, owner, alternatives, scores });
            self.stored = end;
        }
    }
}
