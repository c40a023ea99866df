//! The whole tree of entries, seen as conversations.
//!
//! A block whose last token no other block continues is an end. A conversation is the ends that it
//! wrote, with all that leads to them. One that is pinned or retained still ends where another goes on.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use rusqlite::Result;

use super::file::Record;
use super::index::{Index, micros, read_partition, read_record};
use super::key::{GRID, Key};
use crate::shared::protocol::{ConversationId, Partition, PromptCell};

pub struct Node {
    pub record: Record,
    pub model: String,
    pub partition: Partition,
    /// An index that was rebuilt or upgraded does not know it.
    pub writer: Option<ConversationId>,
    pub last_used: i64,
}

#[derive(Default)]
pub struct Forest {
    blocks: HashMap<Key, Node>,
    /// By their parents.
    checkpoints: HashMap<Key, Vec<Record>>,
    ends: HashMap<ConversationId, Vec<Key>>,
}

/// How much of a block some conversations need.
#[derive(Clone, Copy)]
pub struct Need {
    pub end: usize,
    /// One that needs that much.
    pub by: ConversationId,
}

impl Forest {
    pub fn read(index: &Index) -> Result<Self> {
        let query = "SELECT key, parent, start, end, bytes, shared, hits, kind,
            model, owner, salt, conversation, last_used FROM entries";
        let mut forest = Self::default();
        let mut statement = index.0.prepare(query)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let record = read_record(row)?;
            match record.parent {
                Some(parent) if record.is_checkpoint() => {
                    forest.checkpoints.entry(parent).or_default().push(record)
                }
                _ => {
                    let node = Node {
                        record,
                        model: row.get("model")?,
                        partition: read_partition(row)?,
                        writer: row.get::<_, Option<_>>("conversation")?.map(ConversationId),
                        last_used: row.get("last_used")?,
                    };
                    forest.blocks.insert(record.key, node);
                }
            }
        }
        let mut kept =
            index.0.prepare("SELECT id FROM conversations WHERE pinned OR kept_until > ?1")?;
        let kept =
            kept.query_map([micros(SystemTime::now())], |row| row.get(0).map(ConversationId))?;
        forest.find_ends(&kept.collect::<Result<_>>()?);
        Ok(forest)
    }

    pub fn conversations(&self) -> impl Iterator<Item = ConversationId> {
        self.ends.keys().copied()
    }

    pub fn ends(&self, id: ConversationId) -> impl Iterator<Item = &Node> {
        self.ends.get(&id).into_iter().flatten().map(|key| &self.blocks[key])
    }

    pub fn block(&self, key: Key) -> &Node {
        &self.blocks[&key]
    }

    pub fn checkpoints(&self, block: Key) -> &[Record] {
        self.checkpoints.get(&block).map_or(&[], Vec::as_slice)
    }

    /// The blocks that lead to the ends of these.
    pub fn needs(&self, ids: impl IntoIterator<Item = ConversationId>) -> HashMap<Key, Need> {
        let mut needs = HashMap::<Key, Need>::new();
        let ends = ids.into_iter().flat_map(|id| self.ends(id).map(move |end| (id, end)));
        for (by, last) in ends {
            let mut next = Some((last, last.record.end));
            while let Some((Node { record, .. }, end)) = next.take() {
                let earlier = needs.get(&record.key).copied();
                if earlier.is_none_or(|earlier| earlier.end < end) {
                    needs.insert(record.key, Need { end, by });
                }
                if earlier.is_none() {
                    next = self.parent(record).map(|parent| (parent, record.start));
                }
            }
        }
        needs
    }

    /// All that a conversation would be restored from, whether or not others share it.
    pub fn entries(&self, id: ConversationId) -> Vec<&Record> {
        let with_checkpoints = |(key, need): (Key, Need)| {
            let checkpoints = self.checkpoints(key).iter().filter(move |it| it.end <= need.end);
            checkpoints.chain([&self.block(key).record])
        };
        self.needs([id]).into_iter().flat_map(with_checkpoints).collect()
    }

    /// Of all the tokens up to this block's last, as the index has them.
    pub fn token_bytes(&self, last: &Node, index: &Index) -> Result<Vec<u8>> {
        let mut query = index.0.prepare_cached("SELECT tokens FROM entries WHERE key = ?1")?;
        let mut cells = Vec::new();
        let mut end = last.record.end;
        for Node { record, .. } in
            std::iter::successors(Some(last), |block| self.parent(&block.record))
        {
            let start = record.start / GRID * GRID;
            if start < end {
                let mut tokens: Vec<u8> = query.query_row([record.key], |row| row.get(0))?;
                tokens.truncate((end - start) * size_of::<PromptCell>());
                cells.push(tokens);
                end = start;
            }
        }
        Ok(cells.into_iter().rev().flatten().collect())
    }

    fn parent(&self, block: &Record) -> Option<&Node> {
        self.blocks.get(&block.parent?).filter(|parent| parent.record.start < block.start)
    }

    fn find_ends(&mut self, kept: &HashSet<ConversationId>) {
        let mut ends: HashMap<_, _> = self.blocks.iter().collect();
        for Node { record, writer, .. } in self.blocks.values() {
            let is_continued = |parent: &&Node| {
                let is_kept = parent.writer.is_some_and(|id| kept.contains(&id));
                parent.record.end == record.start && (parent.writer == *writer || !is_kept)
            };
            if let Some(parent) = self.parent(record).filter(is_continued) {
                ends.remove(&parent.record.key);
            }
        }
        for (&key, end) in ends {
            let id = end.writer.unwrap_or(ConversationId(key.first_number()));
            self.ends.entry(id).or_default().push(key);
        }
    }
}
