//! What the prompt cache needs of the place where it keeps entries. `Store` is the one on disk, and
//! the simulation has one that fails when it is told to.

use std::ops::Range;

use anyhow::Result;

use super::buffers::Buffers;
use super::file::{Header, ReadError, Record};
use super::key::{Chain, Key};
use super::lookup::Tree;
use super::removals::Removals;
use super::scores::{BlockScores, Score};
use crate::shared::protocol::{Label, Payload};

/// A checkpoint, or a part of one.
#[derive(Clone)]
pub struct CheckpointPart {
    /// The tokens whose rows of a sliding window it has. For a whole checkpoint it is empty, and lies
    /// at its length.
    pub range: Range<usize>,
    pub state: Payload,
}

pub enum Change {
    Put(Header, Payload),
    CountReuse(Vec<Key>, Label),
    Note(Key, Vec<u8>, Label),
    Scores(BlockScores),
    /// Removes an entry, and all that continue it.
    Discard(Key),
    Repair,
}

/// Any of these may wait for long, so the engine's thread calls none of them.
pub trait Storage: Send + Sync {
    /// A view that stays the same for as long as it is held.
    fn tree(&self) -> Result<Box<dyn Tree + '_>>;
    /// The entry's verified bytes, if it really is the given part of `chain`. A block lies in one of
    /// the `buffers`, and is not for keeping.
    fn read(&self, part: &Record, chain: &Chain, buffers: &Buffers) -> Result<Payload, ReadError>;
    /// Returns false for an entry that lacks its parent, or room beside its ancestors.
    fn apply(&self, change: &Change) -> Result<bool>;
    fn notes(&self, keys: &[Key]) -> Result<Vec<Option<Vec<u8>>>>;
    /// Of as many of the chain's first tokens as it has with so many alternatives.
    fn scores(&self, _chain: &Chain, _alternatives: usize) -> Result<Vec<Score>> {
        Ok(Vec::new())
    }
    fn removals(&self) -> Removals {
        Removals::default()
    }
    /// For messages.
    fn place(&self) -> String;
}
