//! Which program last vouched for a model's stored KV, and a sample by which another can judge it.

use anyhow::{Context as _, Result};
use rusqlite::params;

use super::file::{Entry, Header, Kind};
use super::fingerprint::content_hash;
use super::key::{GRID, Key};
use super::prompt_cache::PromptCache;
use super::store::Store;
use crate::shared::files::own_executable;
use crate::shared::protocol::{Namespace, Prompt};

/// Of all that are tried, a few may have images, or be damaged.
const MOST_CANDIDATES: i64 = 64;

/// A stored first block or, for a model without rows, its shortest stored checkpoint.
pub struct Sample {
    pub prompt: Prompt,
    pub state: Vec<u8>,
}

/// One model's entries.
pub struct Provenance<'a> {
    pub cache: &'a PromptCache,
    pub store: &'a Store,
}

impl Provenance<'_> {
    /// Whether this very program has written or checked them.
    pub fn is_vouched_for(&self) -> Result<bool> {
        let program = self.program()?;
        Ok(self.store.index(false)?.weights_hash(self.key())? == Some(program))
    }

    pub fn vouch(&self) -> Result<()> {
        let program = self.program()?;
        let index = self.store.index(true)?;
        index.remember_weights(self.key(), program)?;
        Ok(index.commit()?)
    }

    /// `adapters` are those that the model has now.
    pub fn sample(&self, has_rows: bool, adapters: &[Namespace]) -> Result<Option<Sample>> {
        let keys = self.keys(
            match has_rows {
                true => "parent IS NULL ORDER BY end DESC LIMIT ?2",
                false => "kind = 1 ORDER BY end < 32, end LIMIT ?2",
            },
            MOST_CANDIDATES,
        )?;
        Ok(keys.into_iter().find_map(|key| self.read(key, adapters).ok()))
    }

    /// Removes them all.
    pub fn retire(&self) -> Result<()> {
        self.keys("parent IS NULL LIMIT ?2", -1)?
            .into_iter()
            .try_for_each(|key| self.store.discard(key))
    }

    fn program(&self) -> Result<Key> {
        content_hash(self.store, &own_executable()?)
    }

    /// The index keeps the voucher among its hashes of files.
    fn key(&self) -> Key {
        Key::of(&[b"vouched", &self.cache.fingerprint.0])
    }

    fn keys(&self, condition: &str, limit: i64) -> Result<Vec<Key>> {
        let index = self.store.index(false)?;
        let mut query = index
            .0
            .prepare(&format!("SELECT key FROM entries WHERE model LIKE ?1 AND {condition}"))?;
        let model = format!("%, {:.8})", self.cache.fingerprint.to_string());
        Ok(query.query_map(params![model, limit], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    fn read(&self, key: Key, adapters: &[Namespace]) -> Result<Sample> {
        let entry = Entry::open(&self.store.path(key))?;
        let Header { anchor, end, mut parent, mut tokens, label, .. } = entry.header.clone();
        while let Some(key) = parent {
            let block = Entry::open(&self.store.path(key))?.header;
            if block.kind == Kind::Block
                && block.end.is_multiple_of(GRID)
                && block.end + tokens.len() == end
            {
                tokens.splice(..0, block.tokens);
            }
            parent = block.parent;
        }
        let is_text = tokens.len() == end && !tokens.iter().any(|cell| cell.is_image());
        let namespaces = [None].into_iter().chain(adapters.iter().copied().map(Some));
        let prompt = |namespace| Prompt {
            namespace,
            label: label.clone(),
            cells: tokens.clone(),
            ..Prompt::default()
        };
        let fits = |prompt: &Prompt| is_text && self.cache.chain(prompt).address(end).0 == anchor;
        let prompt = namespaces.map(prompt).find(fits).context("it cannot be computed here")?;
        Ok(Sample { prompt, state: entry.verified_payload()? })
    }
}
