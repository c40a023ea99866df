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
use super::storage::{Change, Payload};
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
    Checkpoint(Record, Payload),
    /// It is being dropped from the store, and the fetch does without.
    Corrupt(Record),
}

/// Starts a fetch somewhere that may wait. The channel closes when it is over.
pub type Fetcher = Box<dyn FnMut(Fetch) -> Receiver<Fetched>>;

pub struct Fetch {
    cache: Arc<PromptCache>,
    prompt: Prompt,
    /// How many tokens the sequence has already.
    held: usize,
    needs_checkpoint: bool,
}

/// What is still to be read.
struct Reading {
    cache: Arc<PromptCache>,
    chain: Chain,
    unwritten: Unwritten,
    blocks: VecDeque<Record>,
    /// By rising position. The last that can be read is the one that is used.
    checkpoints: Vec<Record>,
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
    pub fn new(
        cache: Arc<PromptCache>,
        prompt: Prompt,
        held: usize,
        needs_checkpoint: bool,
    ) -> Self {
        Self { cache, prompt, held, needs_checkpoint }
    }

    /// Makes the lookup at once, and each read as it is asked for.
    pub fn run(self) -> impl Iterator<Item = Fetched> {
        let chain = self.cache.chain(&self.prompt);
        let unwritten = self.cache.queue.unwritten();
        let hit = self.look_up(&chain, &unwritten);
        let limit = self.prompt.whole_up_to(hit.prefix.end().min(self.prompt.reusable_length()));
        let mut checkpoints = hit.prefix.checkpoints.clone();
        checkpoints.retain(|checkpoint| (self.held + 1..=limit).contains(&checkpoint.end));
        let end = match self.needs_checkpoint {
            true => checkpoints.last().map_or(0, |checkpoint| checkpoint.end),
            false => limit,
        };
        let is_needed = |block: &&Record| block.start.max(self.held) < block.end.min(end);
        let cut = |block: &Record| Record { end: block.end.min(end), ..*block };
        let blocks: VecDeque<_> = hit.prefix.blocks.iter().filter(is_needed).map(cut).collect();
        let found = Fetched::Found { hit, has_news: !blocks.is_empty() };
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
            if self.needs_checkpoint {
                hit.prefix.adopt_checkpoint(tree, chain, self.prompt.reusable_length())?;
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
        self.unwritten.payload(entry.key).map_or_else(from_disk, Ok).inspect_err(
            |error| match error {
                ReadError::Corrupt(fault) => cache.discard(entry.key, fault),
                ReadError::Unreadable(error) => {
                    let (key, place) = (entry.key, cache.storage.place());
                    warn!("cannot read the cache entry {key} in {place}, so it is a miss: {error}");
                }
            },
        )
    }
}

impl Iterator for Reading {
    type Item = Fetched;

    fn next(&mut self) -> Option<Fetched> {
        let entry = self.blocks.pop_front().or_else(|| self.checkpoints.pop())?;
        match self.read(&entry) {
            Ok(state) if entry.is_checkpoint() => {
                self.checkpoints.clear();
                Some(Fetched::Checkpoint(entry, state))
            }
            Ok(rows) => Some(Fetched::Block(entry, rows)),
            Err(error) => {
                self.blocks.clear();
                self.checkpoints.retain(|checkpoint| checkpoint.end <= entry.start);
                match error {
                    ReadError::Corrupt(_) => Some(Fetched::Corrupt(entry)),
                    ReadError::Unreadable(_) => self.next(),
                }
            }
        }
    }
}
