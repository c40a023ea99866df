//! Which part of the store each API key has.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::key::Key;
use super::store::Store;
use crate::shared::files;
use crate::shared::protocol::Owner;

/// By a hash of the key. A key that is not here has an owner that follows from that hash, and the
/// empty key stands for a server that asks for none.
#[derive(Default, Serialize, Deserialize)]
pub struct Owners(BTreeMap<String, Owner>);

impl Owners {
    pub fn of(&self, key: &str) -> Owner {
        let hash = hash(key);
        match self.0.get(&hash.to_string()) {
            Some(&owner) => owner,
            None if !self.is_settled() => Owner::default(),
            None => Owner(hash.first_number() | 1),
        }
    }

    /// Until it is, every key and every server without one has what was stored before.
    pub fn is_settled(&self) -> bool {
        !self.0.is_empty()
    }

    /// For keys of which none may have what was stored before.
    pub fn without_heir() -> Self {
        Self([(String::new(), Owner::default())].into())
    }
}

impl Store {
    pub fn owners(&self) -> Result<Owners> {
        let path = self.owners_path();
        if path.exists() { files::read_json(&path) } else { Ok(Owners::default()) }
    }

    /// Gives this key what was stored before any was named, unless another key has that.
    pub fn claim(&self, key: &str) -> Result<Owners> {
        let claim = |owners: &mut Owners| {
            if !owners.is_settled() {
                owners.0.insert(hash(key).to_string(), Owner::default());
            }
        };
        Some(self.owners()?)
            .filter(Owners::is_settled)
            .map_or_else(|| self.change_owners(claim), Ok)
    }

    /// Gives the `new` key all that the `old` one has stored.
    pub fn rekey(&self, old: &str, new: &str) -> Result<()> {
        ensure!(old != new, "the two keys are the same");
        let before = self.owners()?;
        ensure!(
            before.is_settled() || old.is_empty(),
            "no key has the cache yet; the first that a server is given will get it"
        );
        let listed = self.conversations(None)?;
        let has_any = |key| listed.iter().any(|listed| listed.partition.owner == before.of(key));
        ensure!(has_any(old), "nothing is stored for the old key");
        ensure!(
            !before.is_settled() || !has_any(new),
            "the new key has conversations of its own, which it would lose; choose another"
        );
        let change = |owners: &mut Owners| {
            owners.0.insert(hash(new).to_string(), before.of(old));
            owners.0.insert(hash(old).to_string(), Owner(rand::random::<i64>() | 1));
        };
        self.change_owners(change).map(drop)
    }

    fn change_owners(&self, change: impl FnOnce(&mut Owners)) -> Result<Owners> {
        let _lock = self.lock()?;
        let mut owners = self.owners()?;
        change(&mut owners);
        files::write_json(&self.owners_path(), &owners).map(|()| owners)
    }

    fn owners_path(&self) -> PathBuf {
        self.folder.join("owners.json")
    }
}

fn hash(key: &str) -> Key {
    Key::of(&[b"api key", key.as_bytes()])
}
