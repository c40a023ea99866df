//! The logprobs of scored prompts, without which their KV could not be reused to score.
//!
//! The index keeps them with a block, for its tokens from the last anchor on, and drops them with it.

use anyhow::Result;
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::eviction::Newcomer;
use super::index::Index;
use super::key::{Chain, GRID, Key, token_bytes};
use super::prompt_cache::PromptCache;
use super::storage::Change;
use super::store::Store;
use crate::shared::protocol::{Logprob, Owner, Prompt, Token, TokenLogprobs, common_prefix};

/// A token's logprob, its rank, and the alternatives to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Score(f32, usize, Vec<(Token, f32)>);

pub struct BlockScores {
    pub block: Key,
    pub owner: Owner,
    pub alternatives: usize,
    /// They may end before the block does.
    pub scores: Vec<Score>,
}

impl Score {
    pub fn of(TokenLogprobs { chosen, rank, top }: &TokenLogprobs) -> Self {
        Self(chosen.logprob, *rank, top.iter().map(|it| (it.token, it.logprob)).collect())
    }
}

impl BlockScores {
    /// About what they take, in RAM or in the index.
    pub(super) fn bytes(&self) -> usize {
        20 * self.scores.len() * (1 + self.alternatives)
    }
}

impl PromptCache {
    /// The block must have been added before.
    pub fn add_scores(&self, scores: BlockScores) {
        self.queue.push(Change::Scores(scores));
    }

    /// For as many of a text's first tokens as the store has. It waits for the disk.
    pub fn scores(
        &self,
        prompt: &Prompt,
        alternatives: usize,
        spelling: impl Fn(Token) -> Vec<u8>,
    ) -> Vec<TokenLogprobs> {
        let found = self.storage.scores(&self.chain(prompt), alternatives).unwrap_or_default();
        let described = |(token, logprob)| Logprob { token, bytes: spelling(token), logprob };
        let tokens = prompt.cells.iter().map_while(|cell| cell.token());
        let expanded = |(token, Score(logprob, rank, top))| TokenLogprobs {
            chosen: described((token, logprob)),
            rank,
            top: top.into_iter().take(alternatives).map(described).collect(),
        };
        tokens.zip(found).map(expanded).collect()
    }
}

impl Store {
    /// Returns whether there was room.
    pub(super) fn put_scores(&self, new: &BlockScores) -> Result<bool> {
        let _lock = self.lock()?;
        let BlockScores { block, owner, alternatives, ref scores } = *new;
        let sizes = [alternatives, scores.len()].map(|size| size as i64);
        let wanting = "SELECT 1 FROM entries WHERE key = ?1 AND NOT EXISTS
            (SELECT 1 FROM scores WHERE block = ?1 AND alternatives >= ?2 AND length >= ?3)";
        if !self.index(false)?.0.prepare(wanting)?.exists(params![block, sizes[0], sizes[1]])? {
            return Ok(true);
        }
        let value = serde_json::to_vec(scores)?;
        let bytes = value.len() as u64;
        if !self.make_room(Newcomer { owner: Some(owner), bytes, parent: Some(block) })? {
            return Ok(false);
        }
        let index = self.index(true)?;
        let values = params![block, sizes[0], sizes[1], checksum(block, &value), value];
        index.0.execute("INSERT OR REPLACE INTO scores VALUES (?1, ?2, ?3, ?4, ?5)", values)?;
        index.commit()?;
        Ok(true)
    }

    pub(super) fn read_scores(&self, chain: &Chain, alternatives: usize) -> Result<Vec<Score>> {
        let index = self.index(false)?;
        let mut all = Vec::new();
        for start in (0..chain.cells.len()).step_by(GRID) {
            if all.len() < start {
                break;
            }
            let (anchor, tokens) = chain.address(chain.cells.len().min(start + GRID));
            let tokens = token_bytes(tokens);
            let before = index.scores_beside(anchor, &tokens, "<", "DESC", alternatives)?;
            let after = index.scores_beside(anchor, &tokens, ">=", "ASC", alternatives)?;
            all.extend(std::cmp::max_by_key(before, after, Vec::len));
        }
        Ok(all)
    }
}

impl Index {
    /// Those that hold for `tokens`, of the scored block that sorts next to them on one `side`.
    fn scores_beside(
        &self,
        anchor: Key,
        tokens: &[u8],
        side: &str,
        order: &str,
        alternatives: usize,
    ) -> Result<Vec<Score>> {
        let sql = format!(
            "SELECT tokens, block, checksum, value FROM entries CROSS JOIN scores ON block = key
            WHERE kind = 0 AND anchor = ?1 AND tokens {side} ?2 AND alternatives >= ?3
            ORDER BY tokens {order} LIMIT 1"
        );
        let found: Option<(Vec<u8>, Key, Key, Vec<u8>)> = (self.0.prepare_cached(&sql)?)
            .query_row(params![anchor, tokens, alternatives as i64], |row| row.try_into())
            .optional()?;
        let sound = found.filter(|(_, block, sum, value)| checksum(*block, value) == *sum);
        let Some((own, .., value)) = sound else { return Ok(Vec::new()) };
        let mut scores: Vec<Score> = serde_json::from_slice(&value)?;
        scores.truncate(common_prefix(&own, tokens) / size_of::<Token>());
        Ok(scores)
    }
}

fn checksum(block: Key, value: &[u8]) -> Key {
    Key::of(&[&block.0, value])
}
