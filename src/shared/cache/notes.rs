//! Small values that are kept with the cache and, like it, may be lost at any time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::key::Key;
use super::prompt_cache::PromptCache;
use super::storage::Change;
use crate::shared::protocol::{Label, Partition};

/// Each of the two generations in memory holds this many.
const GENERATION: usize = 2048;

type Generation = HashMap<Key, Vec<u8>>;

/// Those of one partition.
#[derive(Clone, Default)]
pub struct Notes {
    partition: Partition,
    /// The newer generation, and the older one that it will replace.
    recent: Arc<Mutex<[Generation; 2]>>,
    cache: Option<Arc<PromptCache>>,
}

impl Notes {
    /// Without a cache, they are kept in memory only.
    pub fn new(cache: Option<Arc<PromptCache>>, partition: Partition) -> Self {
        Self { cache, partition, ..Self::default() }
    }

    pub fn read<T: DeserializeOwned>(&self, keys: &[Key]) -> Vec<Option<T>> {
        let keys: Vec<_> = keys.iter().map(|&key| self.of_this_model(key)).collect();
        let recent = self.recent();
        let held: Vec<_> = keys
            .iter()
            .map(|key| recent.iter().find_map(|notes| notes.get(key)).cloned())
            .collect();
        drop(recent);
        let cache = if held.contains(&None) { self.cache.as_ref() } else { None };
        let stored = cache.and_then(|cache| cache.storage.notes(&keys).ok());
        let mut stored = stored.into_iter().flatten();
        let read = |(key, held): (Key, Option<Vec<u8>>)| {
            let bytes = held.or(stored.next().flatten())?;
            let (checksum, value) = bytes.split_first_chunk()?;
            (Key::of(&[&key.0, value]) == Key(*checksum))
                .then(|| serde_json::from_slice(value).ok())?
        };
        keys.into_iter().zip(held).map(read).collect()
    }

    pub fn write(&self, key: Key, value: &impl Serialize, label: &Label) {
        let key = self.of_this_model(key);
        let value = serde_json::to_vec(value).expect("a note is plain data");
        let bytes = [&Key::of(&[&key.0, &value]).0[..], &value].concat();
        if let Some(cache) = &self.cache {
            cache.queue.push(Change::Note(key, bytes.clone(), label.clone()));
        }
        let mut recent = self.recent();
        if recent[0].len() == GENERATION {
            recent[1] = std::mem::take(&mut recent[0]);
        }
        recent[0].insert(key, bytes);
    }

    fn of_this_model(&self, key: Key) -> Key {
        let own = self.cache.as_ref().map_or(key, |cache| Key::of(&[&cache.fingerprint.0, &key.0]));
        own.within(self.partition)
    }

    fn recent(&self) -> MutexGuard<'_, [Generation; 2]> {
        self.recent.lock().expect("nothing panics while holding the notes")
    }
}
