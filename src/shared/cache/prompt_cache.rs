//! One model's view of the store. No fault of the disk is an error here: it is logged, and a miss.

use std::fmt::Display;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use tracing::warn;

use super::file::{Header, Kind, Record};
use super::fingerprint::{KvFormat, fingerprint};
use super::key::{Chain, Key};
use super::lookup::StoredPrefix;
use super::queue::WriteQueue;
use super::removals::Removals;
use super::storage::{Change, CheckpointPart, Storage};
use super::store::Store;
use crate::shared::protocol::{CacheSettings, Label, Payload, Prompt};

const QUEUE_BYTES: usize = 256 << 20;

/// Once it is open, only `look_for_removals` waits: a `StoreWriter` and `Fetch`es do the rest for it.
pub struct PromptCache {
    pub(super) storage: Arc<dyn Storage>,
    pub(super) fingerprint: Key,
    pub queue: WriteQueue,
    pub cap: u64,
    model: String,
    /// As they were when it last looked.
    removals: Mutex<Arc<Removals>>,
    /// It is held while it looks, so that nobody goes on before all have been told.
    listeners: Mutex<Vec<Box<dyn Fn() + Send>>>,
}

impl PromptCache {
    pub fn open(settings: &CacheSettings, weights: &[PathBuf], format: &KvFormat) -> Result<Self> {
        let store = Store::new(&settings.folder, settings.bytes);
        let queue = WriteQueue::new(QUEUE_BYTES);
        match store.repair_unless_locked() {
            Ok(true) => {}
            Ok(false) => queue.push(Change::Repair),
            Err(error) => {
                warn!("cannot write the prompt cache in {}: {error}", settings.folder.display())
            }
        }
        let fingerprint = fingerprint(&store, weights, format)?;
        let name = weights[0].file_stem().unwrap_or_default().to_string_lossy();
        let model = format!(
            "{name} (KV {}, {:.8})",
            format.compute.kv_type.name(),
            fingerprint.to_string()
        );
        Ok(Self {
            removals: Mutex::new(Arc::new(store.removals())),
            listeners: Mutex::default(),
            storage: Arc::new(store),
            fingerprint,
            queue,
            cap: settings.bytes,
            model,
        })
    }

    #[cfg(test)]
    pub fn over(storage: Arc<dyn Storage>, cap: u64, queue_bytes: usize) -> Self {
        let queue = WriteQueue::new(queue_bytes);
        Self {
            storage,
            fingerprint: Key([1; 16]),
            queue,
            cap,
            model: "model".into(),
            removals: Mutex::default(),
            listeners: Mutex::default(),
        }
    }

    pub fn chain(&self, prompt: &Prompt) -> Chain {
        Chain::new(self.fingerprint, prompt)
    }

    pub fn removals(&self) -> Arc<Removals> {
        Arc::clone(&held(&self.removals))
    }

    pub fn on_removal(&self, listener: impl Fn() + Send + 'static) {
        held(&self.listeners).push(Box::new(listener));
    }

    /// Tells the listeners if there are new ones. Returns how many there have been.
    pub fn look_for_removals(&self) -> u64 {
        let listeners = held(&self.listeners);
        let latest = self.storage.removals();
        let count = latest.count;
        if count != self.removals().count {
            *held(&self.removals) = Arc::new(latest);
            listeners.iter().for_each(|listener| listener());
        }
        count
    }

    pub fn discard(&self, key: Key, fault: &dyn Display) {
        warn!("dropping the corrupt cache entry {key} in {}: {fault:#}", self.storage.place());
        self.queue.push(Change::Discard(key));
    }

    /// Protects the entries that gave a request its first `reused` tokens from eviction.
    pub fn count_reuse(&self, prefix: &StoredPrefix, reused: usize, window: usize, label: &Label) {
        // Every chat shares a few opening tokens with any other; that is no reason to keep a block.
        let mostly_used =
            |block: &&Record| block.end <= reused + 1 && block.end - block.start >= 16;
        let mut checkpoint = prefix.checkpoint_at(reused, window).unwrap_or_default();
        // Every short turn reuses the same rows of a window, which is no reason to keep them for good.
        if checkpoint.last().is_some_and(|last| !last.shared) {
            checkpoint.drain(..checkpoint.len() - 1);
        }
        // An agent goes back to its system prompt when it summarises its history.
        let passed = prefix.checkpoints.iter().filter(|last| last.shared && last.end < reused);
        checkpoint
            .extend(passed.filter_map(|last| prefix.checkpoint_at(last.end, window)).flatten());
        let used = prefix.blocks.iter().filter(mostly_used).chain(&checkpoint);
        let mut keys: Vec<_> = used.map(|record| record.key).collect();
        keys.sort_by_key(|key| key.0);
        keys.dedup();
        if reused > 0 {
            self.queue.push(Change::CountReuse(keys, label.clone()));
        }
    }

    /// Extends `prefix` to `end`, which must not lie past the next multiple of `GRID`.
    pub fn add_block(&self, prefix: &mut StoredPrefix, chain: &Chain, end: usize, rows: Payload) {
        let header = self.header(Kind::Block, prefix, chain, prefix.end()..end);
        prefix.beyond.clear();
        prefix.blocks.push(self.put(header, rows));
    }

    /// `prefix` must already reach the end of the part.
    pub fn add_checkpoint(
        &self,
        prefix: &mut StoredPrefix,
        chain: &Chain,
        CheckpointPart { range, state }: CheckpointPart,
        window: usize,
        shared: bool,
    ) {
        let kind = if range.is_empty() { Kind::Checkpoint } else { Kind::Window };
        let header = Header { shared, window, ..self.header(kind, prefix, chain, range) };
        prefix.add_checkpoint(self.put(header, state));
    }

    fn header(
        &self,
        kind: Kind,
        prefix: &StoredPrefix,
        chain: &Chain,
        range: Range<usize>,
    ) -> Header {
        let after = if kind == Kind::Block { range.start } else { range.end };
        let parent = prefix.blocks.iter().rfind(|block| block.start < after);
        Header::new(kind, &self.model, chain, range, parent.map(|block| block.key))
    }

    fn put(&self, header: Header, payload: Payload) -> Record {
        let record = header.record(payload.len() as u64);
        self.queue.push(Change::Put(header, payload));
        record
    }
}

fn held<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while holding it")
}
