//! Responses that a later request may name. They have a database of their own, and a share of the cap.
//!
//! Each item names the one before it, so a conversation's items are stored once, however many
//! responses it has. A response names its last item.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result};
use rusqlite::{Connection, ErrorCode, OptionalExtension, Row, params};
use serde_json::{Value, json};
use tracing::warn;

use super::conversations::{Listed, seconds_since};
use super::eviction::Newcomer;
use super::index::{Index, micros, read_partition};
use super::key::Key;
use super::store::Store;
use crate::shared::files::remove_if_present;
use crate::shared::protocol::{Conversation, ConversationId, Label, Owner, Partition, opening_of};

const MOST_BYTES: u64 = 1 << 30;
/// A reply waits for another process no longer than this, and is then not stored.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

const SETUP: &str = "
    PRAGMA auto_vacuum = FULL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS items (
        key BLOB NOT NULL UNIQUE, parent BLOB, name BLOB, owner INT, salt BLOB, bytes INT, json TEXT);
    CREATE INDEX IF NOT EXISTS items_by_owner ON items (owner, bytes);
    CREATE INDEX IF NOT EXISTS items_by_parent ON items (parent);
    CREATE INDEX IF NOT EXISTS items_by_name ON items (name);
    CREATE TABLE IF NOT EXISTS responses (
        key BLOB NOT NULL UNIQUE, last BLOB, outputs INT, owner INT, salt BLOB, conversation INT,
        opening TEXT, model TEXT, bytes INT, last_used INT, pinned INT, body TEXT);
    CREATE INDEX IF NOT EXISTS responses_by_last ON responses (last);
    PRAGMA user_version = 1;
    COMMIT;";

#[derive(Clone)]
pub struct Responses(Store);

pub struct NewResponse {
    pub label: Label,
    /// All that it answers, from the start of its conversation.
    pub input: Vec<Value>,
    /// As it was sent.
    pub body: Value,
}

impl Store {
    pub fn responses(&self) -> Responses {
        Responses(self.clone())
    }
}

impl Responses {
    /// Returns false if it is too large, or its conversation has been removed meanwhile. Older ones make way for it, the largest holder's first.
    pub fn keep(&self, response: &NewResponse) -> Result<bool> {
        let id = response.body["id"].as_str().unwrap_or_default();
        let key = key_of_id(id);
        let attempt = || {
            let database = self.open()?;
            database.execute_batch("BEGIN IMMEDIATE")?;
            insert(&database, key, response)?;
            let fits = !self.0.read_removals().cover(&response.label)
                && fit(&database, key, (self.0.cap / 8).min(MOST_BYTES))?;
            database.execute_batch(if fits { "COMMIT" } else { "ROLLBACK" })?;
            anyhow::Ok(fits)
        };
        let fits = attempt().or_else(|error| {
            let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
            if !matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) {
                return Err(error);
            }
            warn!("dropping the corrupt responses in {}: {error}", self.path().display());
            self.clear().and_then(|_| attempt())
        })?;
        // Whoever holds the lock will make the room at its own next write.
        let owner = response.label.partition.owner;
        let make_room =
            |_lock| self.0.make_room(Newcomer { owner: Some(owner), ..Newcomer::default() });
        if fits && matches!(self.0.lock_soon()?.map(make_room), Some(Ok(false))) {
            return self.delete(owner, id).map(|_| false);
        }
        Ok(fits)
    }

    /// The items of a response's conversation, its own output last.
    pub fn items(&self, partition: Partition, id: &str) -> Result<Option<Vec<Value>>> {
        let Some(database) = self.existing()? else { return Ok(None) };
        let query = "SELECT last FROM responses WHERE key = ?1 AND owner = ?2 AND salt IS ?3";
        let values = params![key_of_id(id), partition.owner.0, partition.salt];
        let last = database.query_row(query, values, |row| row.get(0)).optional()?;
        last.map(|last| items_up_to(&database, last, usize::MAX)).transpose()
    }

    /// An item of some response's output.
    pub fn item(&self, partition: Partition, id: &str) -> Result<Option<Value>> {
        let Some(database) = self.existing()? else { return Ok(None) };
        let query = "SELECT json FROM items WHERE name = ?1 AND owner = ?2 AND salt IS ?3";
        let values = params![key_of_id(id), partition.owner.0, partition.salt];
        let json = database.query_row(query, values, |row| row.get::<_, String>(0)).optional()?;
        Ok(json.map(|json| serde_json::from_str(&json)).transpose()?)
    }

    pub fn get(&self, owner: Owner, id: &str) -> Result<Option<Value>> {
        let Some(database) = self.existing()? else { return Ok(None) };
        let query = "SELECT last, outputs, body FROM responses WHERE key = ?1 AND owner = ?2";
        let read = |row: &Row| <(Option<Key>, u32, String)>::try_from(row);
        let found = database.query_row(query, params![key_of_id(id), owner.0], read).optional()?;
        let Some((last, outputs, body)) = found else { return Ok(None) };
        let mut body: Value = serde_json::from_str(&body)?;
        body["id"] = id.into();
        body["output"] = items_up_to(&database, last, outputs as usize)?.into();
        Ok(Some(body))
    }

    /// Returns whether there was such a response.
    pub fn delete(&self, owner: Owner, id: &str) -> Result<bool> {
        let Some(database) = self.existing()? else { return Ok(false) };
        database.execute_batch("BEGIN IMMEDIATE")?;
        let count =
            delete_where(&database, "key = ?1 AND owner = ?2", params![key_of_id(id), owner.0])?;
        Ok(database.execute_batch("COMMIT").map(|()| count > 0)?)
    }

    pub(super) fn conversations(&self) -> Result<Vec<Listed>> {
        let Some(database) = self.existing()? else { return Ok(Vec::new()) };
        let query = "SELECT conversation, owner, salt, opening, model, max(bytes) AS bytes,
            count(*) AS count, max(last_used) AS latest, sum(pinned) > 0 AS pinned
            FROM responses GROUP BY conversation";
        let read = |row: &Row| {
            Ok(Listed {
                id: ConversationId(row.get("conversation")?),
                partition: read_partition(row)?,
                opening: row.get("opening")?,
                model: row.get("model")?,
                tokens: 0,
                bytes: row.get::<_, i64>("bytes")?.unsigned_abs(),
                responses: row.get::<_, u32>("count")? as usize,
                idle_seconds: seconds_since(row.get("latest")?),
                pinned: row.get("pinned")?,
                is_retained: false,
            })
        };
        Ok(database.prepare(query)?.query_map([], read)?.collect::<Result<_, _>>()?)
    }

    pub(super) fn pin(&self, id: ConversationId, is_pinned: bool) -> Result<()> {
        let Some(database) = self.existing()? else { return Ok(()) };
        let pin = "UPDATE responses SET pinned = ?2 WHERE conversation = ?1";
        Ok(database.execute(pin, params![id.0, is_pinned]).map(drop)?)
    }

    pub(super) fn remove_conversations(&self, ids: &[ConversationId]) -> Result<()> {
        let Some(database) = self.existing()? else { return Ok(()) };
        database.execute_batch("BEGIN IMMEDIATE")?;
        for id in ids {
            delete_where(&database, "conversation = ?1", params![id.0])?;
        }
        Ok(database.execute_batch("COMMIT")?)
    }

    /// Returns the bytes freed.
    pub(super) fn clear(&self) -> Result<u64> {
        let bytes = self.bytes();
        remove_if_present(&self.path().with_extension("sqlite-journal"))?;
        Ok(remove_if_present(&self.path()).map(|()| bytes)?)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.path().metadata().map_or(0, |file| file.len())
    }

    /// The first version of the index had responses among its notes: each item as JSON, and each
    /// response as a list of its items' keys. Every other note begins with a checksum.
    pub(super) fn move_from(&self, index: &Index) -> Result<()> {
        let mut notes = index.0.prepare("SELECT key, value FROM notes ORDER BY written_to")?;
        let notes = notes.query_map([], |row| <(Key, Vec<u8>)>::try_from(row))?;
        let parse =
            |(key, value): (Key, Vec<u8>)| Some((key, serde_json::from_slice(&value).ok()?));
        let notes: Vec<(Key, Value)> =
            notes.collect::<Result<Vec<_>, _>>()?.into_iter().filter_map(parse).collect();
        if notes.is_empty() {
            return Ok(());
        }
        let by_key: HashMap<_, _> = notes.iter().map(|(key, value)| (*key, value)).collect();
        let database = self.open()?;
        database.execute_batch("BEGIN IMMEDIATE")?;
        for (key, note) in &notes {
            if let Some(response) = from_notes(note, &by_key) {
                insert(&database, *key, &response)?;
            }
            index.0.execute("DELETE FROM notes WHERE key = ?1", [key])?;
        }
        Ok(database.execute_batch("COMMIT")?)
    }

    fn existing(&self) -> Result<Option<Connection>> {
        if self.0.index(false).and_then(|index| index.is_outdated()).unwrap_or(false) {
            self.0.repair()?;
        }
        self.path().exists().then(|| self.open()).transpose()
    }

    fn open(&self) -> Result<Connection> {
        if !self.path().exists() {
            self.0.create_private("responses.sqlite")?;
        }
        let database = Connection::open(self.path())?;
        database.busy_timeout(LONGEST_WAIT)?;
        database.pragma_update(None, "secure_delete", true)?;
        if database.pragma_query_value(None, "user_version", |row| row.get(0)) == Ok(0) {
            database.execute_batch(SETUP)?;
        }
        Ok(database)
    }

    fn path(&self) -> PathBuf {
        self.0.folder.join("responses.sqlite")
    }
}

fn insert(database: &Connection, key: Key, response: &NewResponse) -> Result<()> {
    let NewResponse { label: Label { partition, conversation, .. }, input, body } = response;
    let conversation = conversation.as_ref().context("a response has a conversation")?;
    let mut body = body.clone();
    let output = body["output"].take();
    let output = output.as_array().map_or(&[][..], Vec::as_slice);
    let items = input.iter().map(|item| (item, None));
    let items = items.chain(output.iter().map(|item| (item, item["id"].as_str().map(key_of_id))));
    let root = partition.distinction().unwrap_or_default();
    let model = body["model"].as_str().unwrap_or_default();
    let body = body.to_string();
    let mut bytes = body.len();
    let mut last = None::<Key>;
    for (item, name) in items {
        let json = item.to_string();
        let key = Key::of(&[last.as_ref().map_or(&root[..], |last| &last.0), json.as_bytes()]);
        let add = "INSERT OR IGNORE INTO items VALUES (?1, ?2, ?3, ?4, ?5, octet_length(?6), ?6)";
        let values = params![key, last, name, partition.owner.0, partition.salt, json];
        database.prepare_cached(add)?.execute(values)?;
        bytes += json.len();
        last = Some(key);
    }
    let add = "INSERT OR REPLACE INTO responses VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10,
        EXISTS (SELECT 1 FROM responses WHERE conversation = ?6 AND pinned), ?11)";
    let values = params![
        key,
        last,
        output.len() as i64,
        partition.owner.0,
        partition.salt,
        conversation.id.0,
        conversation.opening,
        model,
        bytes as i64,
        micros(SystemTime::now()),
        body
    ];
    Ok(database.execute(add, values).map(drop)?)
}

/// Deletes responses other than the `new` one until the rest fit. Returns false if they never do.
fn fit(database: &Connection, new: Key, share: u64) -> Result<bool> {
    let used = "SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
    let oldest = "key = (SELECT key FROM responses WHERE key != ?1
        AND owner = (SELECT owner FROM (SELECT owner, bytes FROM items
            UNION ALL SELECT owner, octet_length(body) FROM responses)
            GROUP BY owner ORDER BY sum(bytes) DESC LIMIT 1)
        ORDER BY pinned, last_used LIMIT 1)";
    while database.query_row(used, [], |row| row.get::<_, i64>(0))?.unsigned_abs() > share {
        if delete_where(database, oldest, params![new])? == 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

/// With the items that no other response needs. Returns how many responses there were.
fn delete_where(
    database: &Connection,
    test: &str,
    values: &[&dyn rusqlite::ToSql],
) -> Result<usize> {
    let mut delete =
        database.prepare(&format!("DELETE FROM responses WHERE {test} RETURNING last"))?;
    let lasts: Vec<Option<Key>> =
        delete.query_map(values, |row| row.get(0))?.collect::<Result<_, _>>()?;
    let unused =
        "DELETE FROM items WHERE key = ?1 AND NOT EXISTS (SELECT 1 FROM items WHERE parent = ?1)
        AND NOT EXISTS (SELECT 1 FROM responses WHERE last = ?1) RETURNING parent";
    for mut next in lasts.iter().copied() {
        while let Some(key) = next {
            let parent = database.prepare_cached(unused)?.query_row([key], |row| row.get(0));
            next = parent.optional()?.flatten();
        }
    }
    Ok(lasts.len())
}

/// At most `count`, of which that is the last.
fn items_up_to(database: &Connection, mut last: Option<Key>, count: usize) -> Result<Vec<Value>> {
    let mut query = database.prepare("SELECT parent, json FROM items WHERE key = ?1")?;
    let mut items = Vec::new();
    while items.len() < count
        && let Some(key) = last
    {
        let (parent, json) = query.query_row([key], |row| <(_, String)>::try_from(row))?;
        items.push(serde_json::from_str(&json)?);
        last = parent;
    }
    items.reverse();
    Ok(items)
}

/// `None` unless the note is a response's, and all its items are there.
fn from_notes(note: &Value, notes: &HashMap<Key, &Value>) -> Option<NewResponse> {
    let keys: Vec<Key> = serde_json::from_value(note.clone()).ok()?;
    let items = keys.iter().map(|key| notes.get(key).map(|&item| item.clone()));
    let mut input: Vec<_> = items.collect::<Option<_>>()?;
    let is_output =
        |(item, key): &(&Value, &Key)| item["id"].as_str().map(key_of_id) == Some(**key);
    let outputs = input.iter().zip(&keys).rev().take_while(is_output).count();
    let output = input.split_off(input.len() - outputs);
    let question = input.iter().find(|item| item["role"] == "user").map(|item| &item["content"]);
    let text = question.and_then(|content| content.as_str().or(content[0]["text"].as_str()));
    let start =
        Key::of(&[input.first()?.to_string().as_bytes(), json!(question).to_string().as_bytes()]);
    let conversation = Conversation {
        id: ConversationId(start.first_number()),
        opening: opening_of(text.unwrap_or_default()),
        retention: Duration::ZERO,
    };
    let body =
        json!({"object": "response", "status": "completed", "store": true, "output": output});
    let label = Label { conversation: Some(Arc::new(conversation)), ..Label::default() };
    Some(NewResponse { label, input, body })
}

fn key_of_id(id: &str) -> Key {
    Key::of(&[b"response id", id.as_bytes()])
}
