//! The index's tables. A new index is made by the same steps that bring an older one up to date.

use std::path::Path;

use rusqlite::{Connection, Result};

use super::index::Index;

/// Small pages keep a turn's index writes far below its KV.
const FIRST: &str = "
    PRAGMA page_size = 2048;
    PRAGMA auto_vacuum = FULL;
    BEGIN;
    CREATE TABLE entries (
        key BLOB NOT NULL UNIQUE, parent BLOB, start INT, end INT, bytes INT, shared INT, hits INT,
        kind INT, last_used INT, worth INT, model TEXT, anchor BLOB, tokens BLOB);
    CREATE INDEX by_tokens ON entries (anchor, tokens) WHERE kind = 0;
    CREATE INDEX by_parent ON entries (parent, kind, end);
    CREATE TABLE weights (identity BLOB PRIMARY KEY, hash BLOB) WITHOUT ROWID;
    CREATE TABLE notes (written_to INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, value BLOB);";

/// An entry's conversation is the one that wrote it. A conversation's row and its notes last as long
/// as any such entry does. `holdings` has each owner's bytes, now and in all.
const OWNERS_AND_CONVERSATIONS: &str = "
    DROP TRIGGER IF EXISTS added;
    DROP TRIGGER IF EXISTS removed;
    DROP TABLE IF EXISTS total;
    DROP INDEX IF EXISTS by_worth;
    ALTER TABLE entries ADD owner INT NOT NULL DEFAULT 0;
    ALTER TABLE entries ADD salt BLOB;
    ALTER TABLE entries ADD conversation INT;
    ALTER TABLE notes ADD conversation INT;
    ALTER TABLE notes ADD written INT NOT NULL DEFAULT 0;
    UPDATE notes SET written = unixepoch() * 1000000;
    CREATE INDEX by_worth ON entries (owner, worth);
    CREATE INDEX by_conversation ON entries (conversation);
    CREATE INDEX notes_by_conversation ON notes (conversation);
    CREATE TABLE conversations (id INTEGER PRIMARY KEY, opening TEXT NOT NULL,
        last_used INT NOT NULL DEFAULT 0, kept_until INT NOT NULL DEFAULT 0, pinned INT NOT NULL DEFAULT 0);
    CREATE TABLE holdings (owner INTEGER PRIMARY KEY, bytes INT, written INT);
    INSERT INTO holdings SELECT owner, sum(bytes), sum(bytes) FROM entries GROUP BY owner;
    CREATE TRIGGER added AFTER INSERT ON entries BEGIN
        INSERT INTO holdings VALUES (new.owner, new.bytes, new.bytes)
        ON CONFLICT DO UPDATE SET bytes = bytes + new.bytes, written = written + new.bytes;
    END;
    CREATE TRIGGER cut AFTER UPDATE OF bytes ON entries BEGIN
        UPDATE holdings SET bytes = bytes - old.bytes + new.bytes WHERE owner = old.owner;
    END;
    CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
        UPDATE holdings SET bytes = bytes - old.bytes WHERE owner = old.owner;
        DELETE FROM conversations WHERE id = old.conversation
        AND NOT EXISTS (SELECT 1 FROM entries WHERE conversation = old.conversation);
    END;
    CREATE TRIGGER forgotten AFTER DELETE ON conversations BEGIN
        DELETE FROM notes WHERE conversation = old.id;
    END;
    PRAGMA user_version = 1;";

/// They go with their block, and when that is cut.
const SCORES: &str = "
    CREATE TABLE IF NOT EXISTS scores (
        block BLOB PRIMARY KEY, alternatives INT, length INT, checksum BLOB, value BLOB);
    CREATE TRIGGER IF NOT EXISTS unscored AFTER DELETE ON entries BEGIN
        DELETE FROM scores WHERE block = old.key;
    END;
    CREATE TRIGGER IF NOT EXISTS renamed AFTER UPDATE OF key ON entries BEGIN
        DELETE FROM scores WHERE block = old.key;
    END;";

impl Index {
    pub fn create(path: &Path) -> Result<()> {
        Connection::open(path)?
            .execute_batch(&[FIRST, OWNERS_AND_CONVERSATIONS, SCORES, "COMMIT"].concat())
    }

    pub fn is_outdated(&self) -> Result<bool> {
        self.0.query_row("SELECT user_version = 0 FROM pragma_user_version", [], |row| row.get(0))
    }

    pub fn upgrade(&self) -> Result<()> {
        self.0.execute_batch(OWNERS_AND_CONVERSATIONS)
    }

    pub fn add_scores_if_absent(&self) -> Result<()> {
        self.0.execute_batch(SCORES)
    }
}
