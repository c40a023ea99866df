//! Storage for the simulation: entries in RAM or in the real store, behind faults on demand.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Result, bail};

use super::buffers::Buffers;
use super::file::{Header, Kind, ReadError, Record};
use super::key::{Chain, Key};
use super::lookup::Tree;
use super::storage::Change;
pub use super::storage::Storage;
use crate::shared::protocol::{Payload, PromptCell};

/// Keeps the tree whole, and evicts its oldest leaves to stay within `max_entries`.
pub struct InRam {
    entries: Mutex<Entries>,
    max_entries: usize,
}

#[derive(Default)]
struct Entries {
    /// With the number of entries that came before each.
    by_key: BTreeMap<[u8; 16], (Header, Payload, usize)>,
    count: usize,
}

impl InRam {
    pub fn new(max_entries: usize) -> Self {
        Self { entries: Mutex::default(), max_entries }
    }
}

impl Entries {
    fn children(&self, parent: Key) -> impl Iterator<Item = (Key, &Header, &Payload)> {
        let all =
            self.by_key.iter().map(|(&key, (header, payload, _))| (Key(key), header, payload));
        all.filter(move |(_, header, _)| header.parent == Some(parent))
    }

    fn discard(&mut self, key: Key) {
        self.by_key.remove(&key.0);
        let children: Vec<_> = self.children(key).map(|(key, ..)| key).collect();
        children.into_iter().for_each(|child| self.discard(child));
    }

    fn put(&mut self, header: &Header, payload: &Payload, max_entries: usize) -> bool {
        if header.parent.is_some_and(|parent| !self.by_key.contains_key(&parent.0)) {
            return false;
        }
        if self.by_key.len() >= max_entries {
            let is_spare = |key| Some(key) != header.parent && self.children(key).next().is_none();
            let leaves = self.by_key.iter().filter(|&(&key, _)| is_spare(Key(key)));
            let Some((&oldest, _)) = leaves.min_by_key(|(_, (.., age))| *age) else { return false };
            self.by_key.remove(&oldest);
        }
        self.count += 1;
        let entry = (header.clone(), Payload::new(payload.to_vec()), self.count);
        if self.by_key.get(&header.key().0).is_none_or(|(held, ..)| held.start > header.start) {
            self.by_key.insert(header.key().0, entry);
        }
        true
    }
}

impl Tree for MutexGuard<'_, Entries> {
    fn get(&self, key: Key) -> Result<Option<Record>> {
        Ok(self.by_key.get(&key.0).map(|(header, payload, _)| header.record(payload.len() as u64)))
    }

    fn checkpoints(&self, block: Key, up_to: usize) -> Result<Vec<Record>> {
        let children = self.children(block).map(|(_, header, _)| header.record(0));
        let mut found: Vec<_> =
            children.filter(|child| child.is_checkpoint() && child.end <= up_to).collect();
        found.sort_by_key(|checkpoint| checkpoint.end);
        Ok(found)
    }

    fn neighbours(&self, anchor: Key, _: &[PromptCell]) -> Result<Vec<(Key, Vec<PromptCell>)>> {
        let headers = self.by_key.iter().map(|(&key, (header, ..))| (Key(key), header));
        let there =
            headers.filter(|(_, header)| header.kind == Kind::Block && header.anchor == anchor);
        Ok(there.map(|(key, header)| (key, header.tokens.clone())).collect())
    }
}

impl Storage for InRam {
    fn tree(&self) -> Result<Box<dyn Tree + '_>> {
        Ok(Box::new(self.entries.lock().unwrap()))
    }

    fn read(&self, part: &Record, _: &Chain, _: &Buffers) -> Result<Payload, ReadError> {
        let entries = self.entries.lock().unwrap();
        // As in the store, less of a window may have taken the place of more.
        let entry =
            entries.by_key.get(&part.key.0).filter(|(header, ..)| header.start <= part.start);
        let payload = entry.map(|(_, payload, _)| payload.clone());
        payload.ok_or(ReadError::Corrupt("it is missing"))
    }

    fn apply(&self, change: &Change) -> Result<bool> {
        let mut entries = self.entries.lock().unwrap();
        match change {
            Change::Put(header, payload) => {
                return Ok(entries.put(header, payload, self.max_entries));
            }
            Change::Discard(key) => entries.discard(*key),
            Change::CountReuse(..) | Change::Note(..) | Change::Scores(_) | Change::Repair => {}
        }
        Ok(true)
    }

    fn notes(&self, keys: &[Key]) -> Result<Vec<Option<Vec<u8>>>> {
        Ok(vec![None; keys.len()])
    }

    fn place(&self) -> String {
        "RAM".into()
    }
}

/// Each flag makes the next such operation go wrong.
pub struct Faulty {
    inner: Box<dyn Storage>,
    pub lookup_fails: AtomicBool,
    pub write_fails: AtomicBool,
    pub read_fails: AtomicBool,
    pub read_is_corrupt: AtomicBool,
    /// The entry passes its checksum, but the context will not take it.
    pub read_is_foreign: AtomicBool,
}

impl Faulty {
    pub fn new(inner: Box<dyn Storage>) -> Self {
        let [lookup_fails, write_fails, read_fails, read_is_corrupt, read_is_foreign] =
            Default::default();
        Self { inner, lookup_fails, write_fails, read_fails, read_is_corrupt, read_is_foreign }
    }
}

impl Storage for Faulty {
    fn tree(&self) -> Result<Box<dyn Tree + '_>> {
        if self.lookup_fails.swap(false, Relaxed) { bail!("no index") } else { self.inner.tree() }
    }

    fn read(&self, part: &Record, chain: &Chain, buffers: &Buffers) -> Result<Payload, ReadError> {
        match () {
            () if self.read_fails.swap(false, Relaxed) => Err(io::Error::other("EIO").into()),
            () if self.read_is_corrupt.swap(false, Relaxed) => Err(ReadError::Corrupt("damaged")),
            () if self.read_is_foreign.swap(false, Relaxed) => Ok(Payload::new(vec![0])),
            () => self.inner.read(part, chain, buffers),
        }
    }

    fn apply(&self, change: &Change) -> Result<bool> {
        if self.write_fails.swap(false, Relaxed) {
            bail!("ENOSPC")
        } else {
            self.inner.apply(change)
        }
    }

    fn notes(&self, keys: &[Key]) -> Result<Vec<Option<Vec<u8>>>> {
        self.inner.notes(keys)
    }

    fn place(&self) -> String {
        self.inner.place()
    }
}
