//! The prompt cache: KV on disk, found again by its tokens. It moves bytes and knows no llama.cpp.

mod file;
mod fingerprint;
mod index;
mod key;
mod lookup;
mod notes;
mod store;
#[cfg(test)]
mod tests;
mod thinning;
mod upkeep;
mod writer;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use tracing::warn;

use self::file::{Header, Kind};
use self::index::Record;
pub use self::key::{Chain, GRID, Key};
pub use self::lookup::{Found, StoredPrefix};
pub use self::notes::Notes;
pub use self::store::Store;
pub use self::writer::Ticket;
use self::writer::{Task, Writer};
use crate::protocol::{CacheSettings, Compute, Token};

/// One model's view of the store. No fault of the disk is an error here: it is logged, and a miss.
pub struct PromptCache {
    store: Store,
    pub writer: Writer,
    fingerprint: Key,
    label: String,
}

/// The store was damaged. That has been logged and mended, so another lookup may do better.
pub struct Corrupt;

impl PromptCache {
    pub fn open(
        settings: &CacheSettings,
        weights: &[PathBuf],
        compute: &Compute,
        has_long_rope: bool,
    ) -> Result<Self> {
        let store = Store::new(&settings.folder, settings.bytes);
        if let Err(error) = store.repair() {
            warn!("cannot write the prompt cache in {}: {error}", settings.folder.display());
        }
        let fingerprint = fingerprint::fingerprint(&store, weights, compute, has_long_rope)?;
        let name = weights[0].file_stem().unwrap_or_default().to_string_lossy();
        let label =
            format!("{name} (KV {}, {:.8})", compute.kv_type.name(), fingerprint.to_string());
        Ok(Self { writer: Writer::spawn(store.clone()), store, fingerprint, label })
    }

    pub fn cap(&self) -> u64 {
        self.store.cap
    }

    pub fn chain<'a>(&self, tokens: &'a [Token]) -> Chain<'a> {
        Chain::new(self.fingerprint, tokens)
    }

    pub fn find(&self, chain: &Chain) -> Found {
        let after_repair = |_| {
            self.writer.wait_for(self.writer.submit(Task::Repair));
            self.store.find(chain)
        };
        self.store.find(chain).or_else(after_repair).unwrap_or_default()
    }

    /// Hands an entry's verified bytes to `load`, and returns their size.
    pub fn read(
        &self,
        part: &Record,
        chain: &Chain,
        load: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<u64, Corrupt> {
        let loaded = self.store.open(part, chain).and_then(|entry| {
            let payload = entry.verified_payload()?;
            load(payload).map(|()| payload.len() as u64)
        });
        loaded.map_err(|fault| {
            self.store.report(part.key, &fault);
            self.writer.wait_for(self.writer.submit(Task::Discard(part.key)));
            Corrupt
        })
    }

    /// Protects the entries that gave a request its first `reused` tokens from eviction.
    pub fn count_reuse(&self, prefix: &StoredPrefix, reused: usize) {
        // Every chat shares a few opening tokens with any other; that is no reason to keep a block.
        let mostly_used =
            |block: &&Record| block.end <= reused + 1 && block.end - block.start >= 16;
        let checkpoint = prefix.checkpoints.iter().filter(|checkpoint| checkpoint.end == reused);
        let used = prefix.blocks.iter().filter(mostly_used).chain(checkpoint);
        let keys: Vec<_> = used.map(|record| record.key).collect();
        if !keys.is_empty() {
            self.writer.submit(Task::CountReuse(keys));
        }
    }

    /// Extends `trail` to `end`, which must not lie past the next multiple of `GRID`.
    pub fn add_block(
        &self,
        prefix: &mut StoredPrefix,
        chain: &Chain,
        end: usize,
        rows: Vec<u8>,
    ) -> Ticket {
        let header = self.header(Kind::Block, prefix, chain, prefix.end()..end);
        self.put(header, Arc::new(rows), &mut prefix.blocks)
    }

    /// `trail` must already reach `length`.
    pub fn add_checkpoint(
        &self,
        prefix: &mut StoredPrefix,
        chain: &Chain,
        length: usize,
        shared: bool,
        state: Arc<Vec<u8>>,
    ) -> Ticket {
        let header = self.header(Kind::Checkpoint, prefix, chain, length..length);
        let ticket = self.put(Header { shared, ..header }, state, &mut prefix.checkpoints);
        prefix.checkpoints.sort_by_key(|checkpoint| checkpoint.end);
        ticket
    }

    fn header(
        &self,
        kind: Kind,
        prefix: &StoredPrefix,
        chain: &Chain,
        range: Range<usize>,
    ) -> Header {
        let parent = prefix.blocks.iter().rfind(|block| block.start < range.start);
        Header::new(kind, &self.label, chain, range, parent.map(|block| block.key))
    }

    fn put(&self, header: Header, payload: Arc<Vec<u8>>, records: &mut Vec<Record>) -> Ticket {
        let Header { parent, start, end, shared, .. } = header;
        let bytes = payload.len() as u64;
        records.push(Record {
            key: header.key(),
            parent,
            start,
            end,
            stored_tokens: end - start,
            bytes,
            shared,
            hits: 0,
        });
        self.writer.submit(Task::Put(header, payload))
    }
}
