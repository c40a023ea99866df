//! Looks a prompt up and reads what a sequence lacks of it, away from the engine's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, Thread};

use tracing::warn;

use super::file::{ReadError, Record};
use super::key::{Chain, GRID};
use super::lookup::{self, Hit, Tree};
use super::prompt_cache::PromptCache;
use super::queue::{Overlay, Unwritten};
use super::storage::{Change, Payload, Piece};
use crate::protocol::Prompt;

/// How far reading gets ahead of an engine that is busy with a batch.
const READ_AHEAD_BYTES: u64 = 256 << 20;

/// A fetch gives `Found`, then blocks in order, then at most one checkpoint.
pub enum Fetched {
    Found {
        hit: Hit,
        has_news: bool,
    },
    /// The rows of the tokens up to the record's `end`, and perhaps of more.
    Block(Record, Payload),
    /// Its entries and what they hold, by rising position.
    Checkpoint(Vec<Record>, Vec<Piece>),
    /// It is being dropped from the store, and the fetch does without.
    Corrupt(Record),
}

/// Starts a fetch somewhere that may wait. The channel closes when it is over.
pub type Fetcher = Box<dyn FnMut(Fetch) -> Receiver<Fetched>>;

/// Where a model's sequence can go on from.
#[derive(Clone, Copy)]
pub enum Resumes {
    Anywhere,
    /// `window` is zero unless they are made of a window's rows.
    AtCheckpoints {
        window: usize,
    },
}

pub struct Fetch {
    pub cache: Arc<PromptCache>,
    pub prompt: Prompt,
    /// How many tokens the sequence can go on from already, and how many it has the rows of.
    pub held: usize,
    pub held_rows: usize,
    pub resumes: Resumes,
}

/// What is still to be read.
struct Reading {
    cache: Arc<PromptCache>,
    chain: Chain,
    unwritten: Unwritten,
    blocks: VecDeque<Record>,
    /// The entries of each, by rising length. The last that can be read is the one that is used.
    checkpoints: Vec<Vec<Record>>,
}

/// Gives each fetch a thread of its own, so that a slow read holds up no other request.
pub fn on_threads(engine: Thread, kv_bytes_per_token: u64) -> Fetcher {
    let read_ahead = (READ_AHEAD_BYTES / (GRID as u64 * kv_bytes_per_token).max(1)).clamp(2, 1024);
    Box::new(move |fetch| {
        let ((sender, receiver), woken) = (mpsc::sync_channel(read_ahead as usize), engine.clone());
        let work = move || {
            _ = fetch.run().try_for_each(|next| sender.send(next).map(|()| woken.unpark()).ok());
            drop(sender);
            woken.unpark();
        };
        if let Err(error) = thread::Builder::new().spawn(work) {
            warn!("cannot read the prompt cache: {error}");
            engine.unpark();
        }
        receiver
    })
}

impl Fetch {
    /// Makes the lookup at once, and each read as it is asked for.
    pub fn run(self) -> impl Iterator<Item = Fetched> {
        let chain = self.cache.chain(&self.prompt);
        let unwritten = self.cache.queue.unwritten();
        let hit = self.look_up(&chain, &unwritten);
        let limit = self.prompt.whole_up_to(hit.prefix.end().min(self.prompt.reusable_length()));
        let (checkpoints, end) = match self.resumes {
            Resumes::Anywhere => (Vec::new(), limit),
            Resumes::AtCheckpoints { window } => {
                let ends = hit.prefix.checkpoints.iter().map(|entry| entry.end);
                let ends = ends.filter(|end| (self.held + 1..=limit).contains(end));
                let whole: Vec<_> =
                    ends.filter_map(|end| hit.prefix.checkpoint_at(end, window)).collect();
                let end = whole.last().map_or(0, |entries| length_of(entries));
                (whole, end)
            }
        };
        let is_needed = |block: &&Record| block.start.max(self.held_rows) < block.end.min(end);
        let cut = |block: &Record| Record { end: block.end.min(end), ..*block };
        let blocks: VecDeque<_> = hit.prefix.blocks.iter().filter(is_needed).map(cut).collect();
        let found = Fetched::Found { hit, has_news: end > self.held };
        [found].into_iter().chain(Reading {
            cache: self.cache,
            chain,
            unwritten,
            blocks,
            checkpoints,
        })
    }

    fn look_up(&self, chain: &Chain, unwritten: &Unwritten) -> Hit {
        let find_in = |tree: &dyn Tree| {
            let mut hit = lookup::find(tree, chain)?;
            if let Resumes::AtCheckpoints { window } = self.resumes {
                hit.prefix.adopt_checkpoint(tree, chain, self.prompt.reusable_length(), window)?;
            }
            anyhow::Ok(hit)
        };
        let find = || {
            let stored = self.cache.storage.tree()?;
            // A queued entry's parent may have been evicted, which is no damage to the store.
            find_in(&Overlay(unwritten, &*stored)).or_else(|_| find_in(&*stored))
        };
        find().inspect_err(|_| self.cache.queue.push(Change::Repair)).unwrap_or_default()
    }
}

impl Reading {
    /// An entry that cannot be read is a miss, and only one that is damaged is dropped.
    fn read(&self, entry: &Record) -> Result<Payload, ReadError> {
        let cache = &self.cache;
        let from_disk = || cache.storage.read(entry, &self.chain);
        self.unwritten.payload(entry).map_or_else(from_disk, Ok).inspect_err(|error| match error {
            ReadError::Corrupt(fault) => cache.discard(entry.key, fault),
            ReadError::Unreadable(error) => {
                let (key, place) = (entry.key, cache.storage.place());
                warn!("cannot read the cache entry {key} in {place}, so it is a miss: {error}");
            }
        })
    }
}

impl Iterator for Reading {
    type Item = Fetched;

    fn next(&mut self) -> Option<Fetched> {
        let read = |entry: Record| {
            self.read(&entry).map(|state| (entry, state)).map_err(|error| (entry, error))
        };
        let fetched = match self.blocks.front() {
            Some(&block) => read(block).map(|(block, rows)| Fetched::Block(block, rows)),
            None => {
                let entries = self.checkpoints.last()?;
                let piece =
                    |(entry, state): (Record, _)| Piece { range: entry.start..entry.end, state };
                let pieces: Result<_, _> =
                    entries.iter().map(|&entry| read(entry).map(piece)).collect();
                pieces.map(|pieces| Fetched::Checkpoint(entries.clone(), pieces))
            }
        };
        match fetched {
            Ok(fetched) => {
                if self.blocks.pop_front().is_none() {
                    self.checkpoints.clear();
                }
                Some(fetched)
            }
            Err((lost, error)) => {
                self.blocks.clear();
                self.checkpoints.retain(|entries| match lost.is_checkpoint() {
                    true => !entries.contains(&lost),
                    false => length_of(entries) <= lost.start,
                });
                match error {
                    ReadError::Corrupt(_) => Some(Fetched::Corrupt(lost)),
                    ReadError::Unreadable(_) => self.next(),
                }
            }
        }
    }
}

fn length_of(checkpoint: &[Record]) -> usize {
    checkpoint.last().map_or(0, |last| last.end)
}
