//! What has lately been removed from the store, so that every process can forget it too, and none
//! writes it back.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::store::Store;
use crate::shared::files;
use crate::shared::protocol::{ConversationId, Label, Partition};

/// A request that has missed more is taken to be among them.
const REMEMBERED: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Removals {
    pub count: u64,
    /// The newest first.
    latest: Vec<Removed>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Removed {
    Conversation(ConversationId),
    /// Some conversation in it, which no request knows by its id.
    Unknown(Partition),
    Everything,
}

impl Removals {
    pub fn cover(&self, label: &Label) -> bool {
        let missed = self.count.checked_sub(label.removals_seen);
        let missed = missed.and_then(|missed| self.latest.get(..missed as usize));
        let covers = |removed: &Removed| match *removed {
            Removed::Conversation(id) => label.conversation_id() == Some(id),
            Removed::Unknown(partition) => label.partition == partition,
            Removed::Everything => true,
        };
        missed.is_none_or(|missed| missed.iter().any(covers))
    }
}

impl Store {
    pub fn read_removals(&self) -> Removals {
        files::read_json(&self.removals_path()).unwrap_or_default()
    }

    /// The caller holds the lock.
    pub(super) fn announce_removal(&self, removed: &[Removed]) -> Result<()> {
        let Removals { count, latest } = self.read_removals();
        let latest = removed.iter().copied().chain(latest).take(REMEMBERED).collect();
        let removals = Removals { count: count + removed.len() as u64, latest };
        files::write_json(&self.removals_path(), &removals)
    }

    fn removals_path(&self) -> PathBuf {
        self.folder.join("removals.json")
    }
}
