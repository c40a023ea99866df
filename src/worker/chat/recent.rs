//! What one partition's requests leave behind to make its next ones quicker. If partitions shared
//! it, the time that a request takes would tell of another's text.

use serde_json::Value;

use super::grammar::Callable;
use super::images::SoundImages;
use super::memo::Memo;
use super::token_cache::TokenCache;
use crate::shared::cache::Notes;
use crate::shared::llama::Vocab;

pub struct Recent {
    /// Of the runs of text between a chat's tokens of markup.
    pub(super) runs: TokenCache,
    /// Of raw prompts, without the tokens that open and close a text and with them.
    pub(super) texts: [TokenCache; 2],
    // Agents send the same tools at every turn, and both of these take a while to make.
    pub(super) shown_tools: Memo<Value, 2048>,
    pub(super) callables: Memo<Callable, 16>,
    pub(super) images: SoundImages,
    pub(super) notes: Notes,
}

impl Recent {
    pub fn new(vocab: &Vocab, notes: Notes) -> Self {
        Self {
            runs: TokenCache::new(vocab),
            texts: [(); 2].map(|()| TokenCache::new(vocab)),
            shown_tools: Memo::default(),
            callables: Memo::default(),
            images: SoundImages::default(),
            notes,
        }
    }
}
