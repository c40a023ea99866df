//! The API keys that a server takes, and whose part of the prompt cache each has.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::Result;
use tracing::warn;

use crate::shared::cache::{Owners, Store};
use crate::shared::protocol::Owner;

/// Another server may give what is stored to a key, and `cache rekey` may move it.
const OWNERS_CHECK: Duration = Duration::from_millis(250);

pub struct Keys {
    /// Each with the key whose part it has. Without any, everybody has that of the empty key.
    accepted: Vec<(String, String)>,
    owners: Arc<RwLock<Owners>>,
}

impl Keys {
    /// The first key that is ever named gets what has been stored until then.
    pub fn new(keys: Vec<String>, store: Option<Store>) -> Result<Self> {
        let known = store.as_ref().map(Store::owners).transpose()?;
        let owners = match (keys.first(), &store) {
            (None, _) => known.unwrap_or_default(),
            (Some(_), None) => Owners::without_heir(),
            (Some(first), Some(store)) => store.claim(first).unwrap_or_else(|error| {
                warn!("no key gets the stored prompts, since that cannot be recorded: {error:#}");
                Owners::without_heir()
            }),
        };
        Ok(Self::following(keys.into_iter().map(|key| (key.clone(), key)).collect(), owners, store))
    }

    /// Takes only `key`, which has the part of `own_key`.
    pub fn standing_for(key: &str, own_key: &str, store: Option<Store>) -> Result<Self> {
        let owners = store.as_ref().map(Store::owners).transpose()?.unwrap_or_default();
        Ok(Self::following(vec![(key.into(), own_key.into())], owners, store))
    }

    pub(super) fn owner<'a>(&self, mut offered: impl Iterator<Item = &'a str>) -> Option<Owner> {
        // Hashes compare in constant time.
        let whose = |offered: &str| {
            let offered = blake3::hash(offered.as_bytes());
            let found =
                self.accepted.iter().find(|(key, _)| blake3::hash(key.as_bytes()) == offered);
            found.map(|(_, whose)| whose.as_str())
        };
        let key = if self.accepted.is_empty() { "" } else { offered.find_map(whose)? };
        Some(self.owners.read().unwrap_or_else(PoisonError::into_inner).of(key))
    }

    /// A thread does the reading, so that no request waits for a disk that is stuck.
    fn following(accepted: Vec<(String, String)>, owners: Owners, store: Option<Store>) -> Self {
        let owners = Arc::new(RwLock::new(owners));
        let shared = Arc::downgrade(&owners);
        if let Some(store) = store {
            std::thread::spawn(move || {
                while let Some(owners) = shared.upgrade() {
                    if let Some(latest) = store.owners().ok().filter(Owners::is_settled) {
                        *owners.write().unwrap_or_else(PoisonError::into_inner) = latest;
                    }
                    std::thread::sleep(OWNERS_CHECK);
                }
            });
        }
        Self { accepted, owners }
    }
}
