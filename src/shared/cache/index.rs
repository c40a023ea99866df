//! The SQLite index of the store's files.
//!
//! Blocks form a tree through `parent`; checkpoints are leaves of it. Every entry's parent exists.
//! The index only proposes: what it finds is checked against the file before it is used.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rusqlite::types::{Assign, FromSql, FromSqlResult, ValueRef};
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Result, Row, ToSql, params};
use serde::Serialize;

use super::file::{Header, Kind, Record};
use super::key::{Key, token_bytes};
use super::lookup::Tree;
use crate::shared::protocol::{Label, Owner, Partition, PromptCell};

macro_rules! select {
    ($rest:literal) => {
        concat!("SELECT key, parent, start, end, bytes, shared, hits, kind FROM entries ", $rest)
    };
}

const BY_KEY: &str = select!("WHERE key = ?1");
const CHECKPOINTS: &str = select!("WHERE parent = ?1 AND kind > 0 AND end <= ?2 ORDER BY end");
const BEFORE: &str = "SELECT key, tokens FROM entries
    WHERE kind = 0 AND anchor = ?1 AND tokens < ?2 ORDER BY tokens DESC LIMIT 1";
const AFTER: &str = "SELECT key, tokens FROM entries
    WHERE kind = 0 AND anchor = ?1 AND tokens >= ?2 ORDER BY tokens LIMIT 1";

/// Each doubling of an entry's reuse count protects it as much as being used this much later.
const REUSE_BONUS: Duration = Duration::from_secs(3600);

/// What the store holds for one model.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub model: String,
    pub tokens: i64,
    pub blocks: i64,
    pub checkpoints: i64,
    pub bytes: i64,
    pub idle_seconds: i64,
}

pub struct Index(pub(super) Connection);

impl Index {
    /// Opens an existing file and starts a transaction, which lasts until `commit` or the drop.
    /// A connection is never kept, since another process may replace the file.
    pub fn open(path: &Path, writes: bool) -> Result<Self> {
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(Duration::from_secs(5))?;
        // No fsync: what a power cut damages is rebuilt from the files.
        connection.execute_batch(if writes {
            "PRAGMA synchronous = OFF; PRAGMA secure_delete = FAST; BEGIN IMMEDIATE"
        } else {
            "BEGIN"
        })?;
        Ok(Self(connection))
    }

    pub fn commit(self) -> Result<()> {
        self.0.execute_batch("COMMIT")
    }

    /// Rewrites the file, so that nothing is left of the rows that have been deleted.
    pub fn scrub(self) -> Result<()> {
        self.0.execute_batch("COMMIT; PRAGMA temp_store = MEMORY; VACUUM")
    }

    /// What is wrong with the index, if anything.
    pub fn fault(&self) -> Result<Option<String>> {
        let verdict: String =
            self.0.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        let sums =
            "SELECT (SELECT ifnull(sum(bytes), 0) FROM holdings) IS (SELECT ifnull(sum(bytes), 0) FROM entries),
            (SELECT count(hash) FROM weights), (SELECT max(written_to) FROM notes), (SELECT count(*) FROM sqlite_schema)";
        let adds_up: bool = self.is_outdated()? || self.0.query_row(sums, [], |row| row.get(0))?;
        Ok(match verdict.as_str() {
            "ok" if adds_up => None,
            "ok" => Some("its sizes do not add up".into()),
            _ => Some("it fails SQLite's integrity check".into()),
        })
    }

    /// Parents come before their children.
    pub fn all(&self) -> Result<Vec<Record>> {
        self.records(select!("ORDER BY kind, start"), [])
    }

    pub fn children(&self, parent: Key) -> Result<Vec<Record>> {
        self.records(select!("WHERE parent = ?1"), [parent])
    }

    pub fn total_bytes(&self) -> Result<u64> {
        let sum = "SELECT ifnull(sum(bytes), 0) FROM holdings";
        self.0.query_row(sum, [], |row| row.get(0)).map(i64::unsigned_abs)
    }

    /// Of all the entries that it has ever had.
    pub fn written_bytes(&self) -> Result<u64> {
        let sum = "SELECT ifnull(sum(written), 0) FROM holdings";
        self.0.query_row(sum, [], |row| row.get(0)).map(i64::unsigned_abs)
    }

    pub fn count_written(&self, bytes: u64) -> Result<()> {
        self.0.execute("INSERT INTO holdings VALUES (0, 0, ?1)", [bytes as i64]).map(drop)
    }

    pub fn insert(&self, header: &Header, bytes: u64, used: SystemTime) -> Result<()> {
        let sql = "INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5, ?6, 0, ?7, ?8, ?8, ?9, ?10, ?11, ?12, ?13, ?14)";
        let values = params![
            header.key(),
            header.parent,
            header.start as i64,
            header.end as i64,
            bytes as i64,
            header.shared,
            header.kind as u8,
            micros(used),
            header.model,
            header.anchor,
            token_bytes(&header.tokens),
            header.label.partition.owner.0,
            header.label.partition.salt,
            header.label.conversation_id().map(|id| id.0),
        ];
        self.0.prepare_cached(sql)?.execute(values)?;
        self.count_use(&header.label)
    }

    /// Of the label's conversation, if that has written any entry.
    pub fn count_use(&self, label: &Label) -> Result<()> {
        let Some(conversation) = &label.conversation else { return Ok(()) };
        let sql = "INSERT INTO conversations SELECT ?1, ?2, ?3, ?4, 0
            WHERE EXISTS (SELECT 1 FROM entries WHERE conversation = ?1)
            ON CONFLICT DO UPDATE SET opening = ?2, last_used = ?3, kept_until = max(kept_until, ?4)";
        let now = SystemTime::now();
        let kept_until = micros(now + conversation.retention);
        let values = params![conversation.id.0, conversation.opening, micros(now), kept_until];
        self.0.prepare_cached(sql)?.execute(values).map(drop)
    }

    pub fn remove(&self, key: Key) -> Result<()> {
        self.0.prepare_cached("DELETE FROM entries WHERE key = ?1")?.execute([key]).map(drop)
    }

    pub fn count_reuse(&self, record: &Record) -> Result<()> {
        let now = SystemTime::now();
        let hits = record.hits.saturating_add(1);
        let worth = now + REUSE_BONUS.mul_f64(f64::from(hits).log2());
        let sql = "UPDATE entries SET hits = ?2, last_used = ?3, worth = ?4 WHERE key = ?1";
        let values = params![record.key, hits, micros(now), micros(worth)];
        self.0.prepare_cached(sql)?.execute(values).map(drop)
    }

    /// Of one partition, or of all.
    pub fn summaries(&self, within: Option<Partition>) -> Result<Vec<Summary>> {
        let sql = "SELECT model, sum((end - start) * (kind = 0)), sum(kind = 0), sum(kind > 0), sum(bytes),
            (?1 - max(last_used)) / 1000000 FROM entries
            WHERE ?2 IS NULL OR owner = ?2 AND salt IS ?3 GROUP BY model ORDER BY 5 DESC";
        let read = |row: &Row| {
            Ok(Summary {
                model: row.get(0)?,
                tokens: row.get(1)?,
                blocks: row.get(2)?,
                checkpoints: row.get(3)?,
                bytes: row.get(4)?,
                idle_seconds: row.get(5)?,
            })
        };
        let owner = within.map(|partition| partition.owner.0);
        let salt = within.and_then(|partition| partition.salt);
        self.0
            .prepare(sql)?
            .query_map(params![micros(SystemTime::now()), owner, salt], read)?
            .collect()
    }

    pub fn weights_hash(&self, identity: Key) -> Result<Option<Key>> {
        let sql = "SELECT hash FROM weights WHERE identity = ?1";
        self.0.query_row(sql, [identity], |row| row.get(0)).optional()
    }

    pub fn remember_weights(&self, identity: Key, hash: Key) -> Result<()> {
        self.0.execute("INSERT OR REPLACE INTO weights VALUES (?1, ?2)", [identity, hash]).map(drop)
    }

    pub fn note(&self, key: Key) -> Result<Option<Vec<u8>>> {
        self.0
            .prepare_cached("SELECT value FROM notes WHERE key = ?1")?
            .query_row([key], |row| row.get(0))
            .optional()
    }

    /// Whether it has this value, and fewer than `bytes` of notes have been written since.
    pub fn has_recent_note(&self, key: Key, value: &[u8], bytes: u64) -> Result<bool> {
        let recent = "SELECT 1 FROM notes
            WHERE key = ?1 AND value = ?2 AND written_to > (SELECT max(written_to) FROM notes) - ?3";
        self.0.prepare_cached(recent)?.exists(params![key, value, bytes as i64])
    }

    /// A note's id counts the bytes of all notes so far, so the oldest can be dropped without a scan.
    pub fn insert_note(
        &self,
        key: Key,
        value: &[u8],
        label: &Label,
        kept_bytes: u64,
    ) -> Result<()> {
        let insert = "INSERT OR REPLACE INTO notes
            VALUES ((SELECT ifnull(max(written_to), 0) FROM notes) + 64 + length(?2), ?1, ?2, ?3, ?4)";
        let conversation = label.conversation_id().map(|id| id.0);
        self.0.execute(insert, params![key, value, conversation, micros(SystemTime::now())])?;
        let trim = "DELETE FROM notes WHERE written_to < (SELECT max(written_to) FROM notes) - ?1";
        self.0.execute(trim, [kept_bytes as i64]).map(drop)
    }

    /// The virtual-machine steps that lookups have taken on this connection.
    #[cfg(test)]
    pub fn lookup_steps(&self) -> i32 {
        let steps =
            |sql| self.0.prepare_cached(sql).unwrap().get_status(rusqlite::StatementStatus::VmStep);
        [BY_KEY, CHECKPOINTS, BEFORE, AFTER].map(steps).iter().sum()
    }

    fn records(&self, query: &str, values: impl Params) -> Result<Vec<Record>> {
        self.0.prepare_cached(query)?.query_map(values, read_record)?.collect()
    }
}

impl Tree for Index {
    fn get(&self, key: Key) -> anyhow::Result<Option<Record>> {
        Ok(self.records(BY_KEY, [key])?.pop())
    }

    fn checkpoints(&self, block: Key, up_to: usize) -> anyhow::Result<Vec<Record>> {
        Ok(self.records(CHECKPOINTS, params![block, up_to as i64])?)
    }

    /// The two that sort next to `tokens`, so a lookup costs the same however many conversations
    /// branch there.
    fn neighbours(
        &self,
        anchor: Key,
        tokens: &[PromptCell],
    ) -> anyhow::Result<Vec<(Key, Vec<PromptCell>)>> {
        let mut found = Vec::new();
        for query in [BEFORE, AFTER] {
            let read = |row: &Row| {
                let bytes: Vec<u8> = row.get(1)?;
                let tokens = bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&cell| PromptCell::from_bits(i32::from_be_bytes(cell)));
                Ok((row.get(0)?, tokens.collect()))
            };
            let mut statement = self.0.prepare_cached(query)?;
            found.extend(
                statement.query_row(params![anchor, token_bytes(tokens)], read).optional()?,
            );
        }
        Ok(found)
    }
}

/// From the columns that `select!` begins with.
pub fn read_record(row: &Row) -> Result<Record> {
    Ok(Record {
        key: row.get(0)?,
        kind: match row.get(7)? {
            0 => Kind::Block,
            1 => Kind::Checkpoint,
            _ => Kind::Window,
        },
        parent: row.get(1)?,
        start: row.get::<_, u32>(2)? as usize,
        end: row.get::<_, u32>(3)? as usize,
        bytes: row.get::<_, i64>(4)?.unsigned_abs(),
        shared: row.get(5)?,
        hits: row.get(6)?,
    })
}

pub fn read_partition(row: &Row) -> Result<Partition> {
    Ok(Partition { owner: Owner(row.get("owner")?), salt: row.get("salt")? })
}

pub fn micros(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

impl ToSql for Key {
    fn to_sql(&self, target: Assign) -> Result<()> {
        self.0.to_sql(target)
    }
}

impl FromSql for Key {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        FromSql::column_result(value).map(Self)
    }
}
