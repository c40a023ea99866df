//! Chooses the entry that makes way when the store is full.

use std::time::SystemTime;

use rusqlite::{OptionalExtension, Result, params};

use super::index::{Index, micros};
use super::key::Key;
use crate::shared::protocol::Owner;

/// It bounds the work of one eviction.
const MOST_NEW_ENTRIES: i64 = 256;

/// What the room is wanted for.
#[derive(Clone, Copy, Default)]
pub struct Newcomer {
    pub owner: Option<Owner>,
    pub bytes: u64,
    pub parent: Option<Key>,
}

/// Why a leaf may outlast others that are worth more, from the weakest reason.
#[derive(Clone, Copy)]
enum Shelter {
    None,
    /// A chat's next writes would evict its new checkpoints, which have had no time to be reused.
    /// This is also that of the shared checkpoints that are still in demand.
    Checkpoint,
    Retention,
    Pin,
}

impl Index {
    /// The largest holder's leaf that is least worth keeping. A checkpoint is new while it is among
    /// the latest `new_bytes`.
    pub fn next_victim(&self, newcomer: Newcomer, new_bytes: u64) -> Result<Option<Key>> {
        let largest = "SELECT owner FROM holdings WHERE bytes > 0
            ORDER BY bytes + ?2 * (owner IS ?1) DESC LIMIT 1";
        let values = params![newcomer.owner.map(|owner| owner.0), newcomer.bytes as i64];
        let holder = self.0.prepare_cached(largest)?.query_row(values, |row| row.get(0));
        let Some(holder) = holder.optional()?.map(Owner) else { return Ok(None) };

        let first_new = "SELECT min(id) FROM (SELECT id, sum(bytes) OVER (ORDER BY id DESC) AS since
            FROM (SELECT rowid AS id, bytes FROM entries ORDER BY rowid DESC LIMIT ?1)) WHERE since <= ?2";
        let first_new: Option<i64> = (self.0.prepare_cached(first_new)?)
            .query_row([MOST_NEW_ENTRIES, new_bytes as i64], |row| row.get(0))?;
        let least = "SELECT key FROM entries AS leaf LEFT JOIN conversations ON id = conversation
            WHERE owner = ?1 AND key IS NOT ?2
            AND CASE WHEN pinned THEN 3 WHEN kept_until > ?4 THEN 2
                ELSE kind > 0 AND (leaf.rowid >= ?3 OR shared AND worth > ?4) END <= ?5
            AND NOT EXISTS (SELECT 1 FROM entries WHERE parent = leaf.key) ORDER BY worth LIMIT 1";
        // A pin holds against its owner's own prompts, but gives no claim to another key's room.
        let pin = (newcomer.owner != Some(holder)).then_some(Shelter::Pin);
        for shelter in
            [Shelter::None, Shelter::Checkpoint, Shelter::Retention].into_iter().chain(pin)
        {
            let values = params![
                holder.0,
                newcomer.parent,
                first_new.unwrap_or(i64::MAX),
                micros(SystemTime::now()),
                shelter as u8
            ];
            let victim = self.0.prepare_cached(least)?.query_row(values, |row| row.get(0));
            if let Some(victim) = victim.optional()? {
                return Ok(Some(victim));
            }
        }
        Ok(None)
    }
}
