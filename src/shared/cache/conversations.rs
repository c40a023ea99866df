//! The store as its owner sees it: conversations, which can be listed and pinned.

use std::collections::HashMap;
use std::time::SystemTime;

use anyhow::Result;
use rusqlite::{OptionalExtension, Row, params};
use serde::Serialize;

use super::forest::Forest;
use super::index::{Index, micros};
use super::store::Store;
use crate::shared::protocol::{ConversationId, Partition};

#[derive(Debug, Serialize)]
pub struct Listed {
    #[serde(serialize_with = "as_text")]
    pub id: ConversationId,
    #[serde(skip)]
    pub partition: Partition,
    /// Empty if the index does not know it.
    pub opening: String,
    pub model: String,
    pub tokens: usize,
    pub bytes: u64,
    /// How many stored responses it has.
    pub responses: usize,
    pub idle_seconds: f64,
    pub pinned: bool,
    /// A request has asked for it to be kept until a time that is still to come.
    #[serde(skip)]
    pub is_retained: bool,
}

/// A row of the index's `conversations`.
#[derive(Default)]
struct Facts {
    opening: String,
    last_used: i64,
    kept_until: i64,
    pinned: bool,
}

impl Store {
    /// Those of one partition, or all. The most recently used comes first.
    pub fn conversations(&self, within: Option<Partition>) -> Result<Vec<Listed>> {
        if !self.exists() {
            return Ok(Vec::new());
        }
        let mut all = self.mending(|| {
            let index = self.index(false)?;
            let forest = Forest::read(&index)?;
            let describe = |id| Ok((id, describe(id, &forest, &index)?));
            forest.conversations().map(describe).collect::<Result<HashMap<_, _>>>()
        })?;
        for stored in self.responses().conversations()? {
            match all.get_mut(&stored.id) {
                Some(listed) => {
                    listed.bytes += stored.bytes;
                    listed.responses = stored.responses;
                    listed.idle_seconds = listed.idle_seconds.min(stored.idle_seconds);
                }
                None => _ = all.insert(stored.id, stored),
            }
        }
        let is_wanted = |listed: &Listed| within.is_none_or(|within| within == listed.partition);
        let mut wanted: Vec<_> = all.into_values().filter(is_wanted).collect();
        wanted.sort_by(|a, b| a.idle_seconds.total_cmp(&b.idle_seconds));
        Ok(wanted)
    }

    pub fn pin(&self, id: ConversationId, is_pinned: bool) -> Result<()> {
        let _lock = self.lock()?;
        let index = self.index(true)?;
        let forest = Forest::read(&index)?;
        // Eviction goes by an entry's writer, which an older entry lacks.
        let adopt = "UPDATE entries SET conversation = ?1 WHERE key = ?2 AND conversation IS NULL";
        for entry in forest.entries(id) {
            index.0.prepare_cached(adopt)?.execute(params![id.0, entry.key])?;
        }
        let pin = "INSERT INTO conversations (id, opening, pinned) VALUES (?1, '', ?2)
            ON CONFLICT DO UPDATE SET pinned = ?2";
        if forest.ends(id).next().is_some() {
            index.0.execute(pin, params![id.0, is_pinned])?;
        }
        index.commit()?;
        self.responses().pin(id, is_pinned)
    }
}

fn describe(id: ConversationId, forest: &Forest, index: &Index) -> Result<Listed> {
    let read = |row: &Row| {
        Ok(Facts {
            opening: row.get("opening")?,
            last_used: row.get("last_used")?,
            kept_until: row.get("kept_until")?,
            pinned: row.get("pinned")?,
        })
    };
    let mut query = index.0.prepare_cached("SELECT * FROM conversations WHERE id = ?1")?;
    let facts = query.query_row([id.0], read).optional()?.unwrap_or_default();
    let latest = forest.ends(id).max_by_key(|end| end.last_used).expect("it has an end");
    Ok(Listed {
        id,
        partition: latest.partition,
        opening: facts.opening,
        model: latest.model.clone(),
        tokens: forest.ends(id).map(|end| end.record.end).max().unwrap_or(0),
        bytes: forest.entries(id).iter().map(|entry| entry.bytes).sum(),
        responses: 0,
        idle_seconds: seconds_since(facts.last_used.max(latest.last_used)),
        pinned: facts.pinned,
        is_retained: facts.kept_until > micros(SystemTime::now()),
    })
}

pub(super) fn seconds_since(time: i64) -> f64 {
    (micros(SystemTime::now()) - time).max(0) as f64 / 1e6
}

/// JavaScript's numbers cannot hold an id.
fn as_text<S: serde::Serializer>(id: &ConversationId, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(id)
}
