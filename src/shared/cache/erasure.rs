//! Removes conversations, so that the folder keeps nothing of them but what others share.

use std::time::{Duration, SystemTime};

use aho_corasick::AhoCorasick;
use anyhow::{Context as _, Result};
use rusqlite::params;
use tracing::warn;

use super::conversations::Listed;
use super::file::{Entry, Header};
use super::forest::{Forest, Need, Node};
use super::index::{Index, micros};
use super::key::{Key, token_bytes};
use super::lookup::Tree;
use super::removals::Removed;
use super::store::Store;
use crate::shared::llama::without_last_rows;
use crate::shared::protocol::{ConversationId, Partition, PromptCell};

impl Store {
    pub fn remove(&self, ids: &[ConversationId]) -> Result<()> {
        let _lock = self.lock()?;
        let index = self.index(true)?;
        let forest = Forest::read(&index)?;
        let removed = ids.iter().map(|&id| as_announced(id, &forest, &index));
        let removed: Vec<_> = removed.collect::<Result<_>>()?;
        let ends = ids.iter().flat_map(|&id| forest.ends(id));
        remove_unlabelled_notes(
            ends.filter(|end| end.partition == Partition::default()),
            &forest,
            &index,
        )?;
        let kept = forest.needs(forest.conversations().filter(|id| !ids.contains(id)));
        let mut dropped = Vec::new();
        let mut cuts = Vec::new();
        for block in forest.needs(ids.iter().copied()).into_keys() {
            let need = kept.get(&block);
            let end = need.map_or(0, |need| need.end);
            let beyond = forest.checkpoints(block).iter().filter(|it| it.end > end);
            dropped.extend(beyond.map(|checkpoint| checkpoint.key));
            match end {
                0 => dropped.push(block),
                end if end < forest.block(block).record.end => cuts.push((end, block)),
                _ => {}
            }
        }
        dropped.iter().try_for_each(|&key| index.remove(key))?;
        let bequeath = "UPDATE entries SET conversation = ?1
            WHERE (key = ?2 OR parent = ?2 AND kind > 0) AND conversation = ?3";
        for (block, Need { by, .. }) in kept {
            if let Some(writer) = forest.block(block).writer.filter(|writer| ids.contains(writer)) {
                index.0.prepare_cached(bequeath)?.execute(params![by.0, block, writer.0])?;
            }
        }
        for id in ids {
            index.0.execute("DELETE FROM conversations WHERE id = ?1", [id.0])?;
            index.0.execute("DELETE FROM notes WHERE conversation = ?1", [id.0])?;
        }
        self.commit_removal(index, &dropped)?;

        // From the shortest, so that no block is cut after another has become the same as it.
        cuts.sort_by_key(|&(end, _)| end);
        for (end, block) in cuts {
            if let Err(error) = self.cut(block, end) {
                warn!("dropping all that goes on from {}: {error:#}", self.path(block).display());
                self.discard_holding_lock(block)?;
            }
        }
        self.announce_removal(&removed)?;
        self.responses().remove_conversations(ids)?;
        Ok(self.index(false)?.scrub()?)
    }

    /// Removes the conversations that have not been used for so long, and returns how many.
    pub fn expire(&self, age: Duration, within: Option<Partition>) -> Result<usize> {
        let is_due = |listed: &Listed| {
            listed.idle_seconds >= age.as_secs_f64() && !listed.pinned && !listed.is_retained
        };
        let due = self.conversations(within)?.into_iter().filter(is_due);
        let ids: Vec<_> = due.map(|listed| listed.id).collect();
        if !ids.is_empty() {
            self.remove(&ids)?;
        }
        if within.is_none() && self.exists() {
            self.expire_stray_notes(age)?;
        }
        Ok(ids.len())
    }

    /// Those of a conversation whose KV never reached the disk.
    fn expire_stray_notes(&self, age: Duration) -> Result<()> {
        let stray = "DELETE FROM notes WHERE written < ?1
            AND NOT EXISTS (SELECT 1 FROM conversations WHERE id = conversation)";
        let index = self.index(true)?;
        index.0.execute(stray, [SystemTime::now().checked_sub(age).map_or(0, micros)])?;
        Ok(index.commit()?)
    }

    /// Replaces a block by its rows up to `end`, which gives it another key.
    fn cut(&self, old: Key, end: usize) -> Result<()> {
        let (mut header, rows) = self.read_whole(old)?;
        let dropped = header.end - end;
        let rows = without_last_rows(&rows, dropped).context("its rows cannot be cut")?;
        header.tokens.truncate(header.tokens.len() - dropped);
        header.end = end;
        let new = header.key();
        let index = self.index(true)?;
        if index.get(new)?.is_some() {
            index.remove(old)?;
        } else {
            let bytes = self.write_file(&header, &rows)?;
            let sql =
                "UPDATE entries SET key = ?2, end = ?3, bytes = ?4, tokens = ?5 WHERE key = ?1";
            let tokens = token_bytes(&header.tokens);
            index.0.execute(sql, params![old, new, end as i64, bytes as i64, tokens])?;
        }
        for child in index.children(old)? {
            let (header, payload) = self.read_whole(child.key)?;
            self.write_file(&Header { parent: Some(new), ..header }, &payload)?;
        }
        index.0.execute("UPDATE entries SET parent = ?2 WHERE parent = ?1", [old, new])?;
        self.commit_removal(index, &[old])
    }

    fn read_whole(&self, key: Key) -> Result<(Header, Vec<u8>)> {
        let entry = Entry::open(&self.path(key))?;
        Ok((entry.header.clone(), entry.verified_payload()?))
    }
}

/// A process knows a conversation only by the id that its requests give it.
fn as_announced(id: ConversationId, forest: &Forest, index: &Index) -> Result<Removed> {
    let requested = "SELECT 1 FROM conversations WHERE id = ?1 AND last_used > 0";
    let is_known = index.0.prepare_cached(requested)?.exists([id.0])?;
    let unknown = if is_known { None } else { forest.ends(id).next() };
    Ok(unknown.map_or(Removed::Conversation(id), |end| Removed::Unknown(end.partition)))
}

/// The first version's notes name no conversation. Those go whose reply lies before one of these ends.
fn remove_unlabelled_notes<'a>(
    ends: impl Iterator<Item = &'a Node>,
    forest: &Forest,
    index: &Index,
) -> Result<()> {
    let reply_of = |(key, note): (Key, Vec<u8>)| {
        let mut note: serde_json::Value =
            serde_json::from_slice(note.get(size_of::<Key>()..)?).ok()?;
        let reply: Vec<PromptCell> = serde_json::from_value(note.get_mut("reply")?.take()).ok()?;
        // Its last token was never computed.
        Some((key, token_bytes(reply.split_last().filter(|(_, rest)| !rest.is_empty())?.1)))
    };
    let mut notes = index.0.prepare("SELECT key, value FROM notes WHERE conversation IS NULL")?;
    let notes = notes.query_map([], |row| row.try_into())?.collect::<Result<Vec<_>, _>>()?;
    let (keys, replies): (Vec<_>, Vec<_>) = notes.into_iter().filter_map(reply_of).unzip();
    let finder = AhoCorasick::new(replies)?;
    if !keys.is_empty() {
        for end in ends {
            for found in finder.find_overlapping_iter(&forest.token_bytes(end, index)?) {
                index.0.execute(
                    "DELETE FROM notes WHERE key = ?1",
                    [keys[found.pattern().as_usize()]],
                )?;
            }
        }
    }
    Ok(())
}
