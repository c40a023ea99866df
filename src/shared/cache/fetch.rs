//! Looks a prompt up and reads what a sequence lacks of it, away from the engine's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle, Thread};

use tracing::warn;

use super::buffers::{Allocator, Buffers};
use super::file::{ReadError, Record};
use super::key::{Chain, GRID};
use super::lookup::{self, Hit, Tree};
use super::prompt_cache::PromptCache;
use super::queue::{Overlay, Unwritten};
use super::storage::{Change, CheckpointPart};
use crate::shared::protocol::{Payload, Prompt};

/// How far reading gets ahead of an engine that is busy with a batch.
const READ_AHEAD_BYTES: u64 = 128 << 20;
const PREPARED_BYTES: u64 = 256 << 20;
/// More than a block has beside its rows.
const BLOCK_FRAMING_BYTES: u64 = 16 << 10;
/// A core reads and hashes about 3 GB a second, so these keep up with any link but the newest.
const MOST_READERS: usize = 6;

/// A fetch gives `Found`, then blocks in order, then at most one checkpoint.
pub enum Fetched {
    Found {
        hit: Hit,
        has_news: bool,
    },
    /// The rows of the tokens up to the record's `end`, and perhaps of more.
    Block(Record, Payload),
    /// Its entries and what they hold, by rising position.
    Checkpoint(Vec<Record>, Vec<CheckpointPart>),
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
    reader: Arc<Reader>,
    blocks: VecDeque<Record>,
    /// The first of the blocks, each on a thread of its own.
    under_way: VecDeque<JoinHandle<Result<Payload, ReadError>>>,
    threads: usize,
    /// The entries of each, by rising length. The last that can be read is the one that is used.
    checkpoints: Vec<Vec<Record>>,
    /// The last of them, which is read beside the blocks.
    checkpoint_under_way: Option<JoinHandle<Result<Vec<CheckpointPart>, Lost>>>,
}

type Lost = (Record, ReadError);

struct Reader {
    cache: Arc<PromptCache>,
    chain: Chain,
    unwritten: Unwritten,
    buffers: Arc<Buffers>,
}

/// Gives each fetch a thread of its own, so that a slow read holds up no other request. That has
/// several blocks read and checked at once, while the engine uploads those before them.
pub fn on_threads(engine: Thread, kv_bytes_per_token: u64, allocator: Allocator) -> Fetcher {
    let block_bytes = GRID as u64 * kv_bytes_per_token + BLOCK_FRAMING_BYTES;
    let read_ahead = (READ_AHEAD_BYTES / block_bytes).clamp(2, 1024);
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_READERS);
    // The longest restore is the first after a start, so its memory is pinned while the model loads.
    let mut next_buffers = Buffers::new(Arc::clone(&allocator));
    let prepared = (PREPARED_BYTES / block_bytes).min(2 * MOST_READERS as u64);
    next_buffers.prepare(prepared as usize, block_bytes as usize);
    Box::new(move |fetch| {
        let (sender, receiver) = mpsc::sync_channel(read_ahead as usize);
        let woken = engine.clone();
        let buffers =
            Arc::new(std::mem::replace(&mut next_buffers, Buffers::new(Arc::clone(&allocator))));
        let work = move || {
            let send = |next| sender.send(next).map(|()| woken.unpark()).ok();
            _ = fetch.run(Arc::clone(&buffers), threads).try_for_each(send);
            drop(sender);
            woken.unpark();
            Arc::into_inner(buffers).into_iter().for_each(Buffers::close);
        };
        if let Err(error) = thread::Builder::new().spawn(work) {
            warn!("cannot read the prompt cache: {error}");
            engine.unpark();
        }
        receiver
    })
}

impl Fetch {
    /// Makes each read as it is asked for, on the calling thread.
    #[cfg(test)]
    pub fn run_here(self) -> impl Iterator<Item = Fetched> {
        self.run(Arc::new(Buffers::on_the_heap()), 0)
    }

    /// Makes the lookup at once, and reads blocks ahead on so many threads.
    fn run(self, buffers: Arc<Buffers>, threads: usize) -> impl Iterator<Item = Fetched> {
        let chain = self.cache.chain(&self.prompt);
        let unwritten = self.cache.queue.unwritten(&self.cache.removals());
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
        let reader = Arc::new(Reader { cache: self.cache, chain, unwritten, buffers });
        let checkpoint_under_way = checkpoints.last().filter(|_| threads > 0).and_then(|entries| {
            let reader = Arc::clone(&reader);
            let entries = entries.clone();
            thread::Builder::new().spawn(move || reader.read_checkpoint(&entries)).ok()
        });
        let under_way = VecDeque::new();
        let reading =
            Reading { reader, blocks, under_way, threads, checkpoints, checkpoint_under_way };
        [found].into_iter().chain(reading)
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

impl Reader {
    /// An entry that cannot be read is a miss, and only one that is damaged is dropped.
    fn read(&self, entry: &Record) -> Result<Payload, ReadError> {
        let cache = &self.cache;
        let from_disk = || cache.storage.read(entry, &self.chain, &self.buffers);
        self.unwritten.payload(entry).map_or_else(from_disk, Ok).inspect_err(|error| match error {
            ReadError::Corrupt(fault) => cache.discard(entry.key, fault),
            ReadError::Unreadable(error) => {
                let key = entry.key;
                let place = cache.storage.place();
                warn!("cannot read the cache entry {key} in {place}, so it is a miss: {error}");
            }
        })
    }

    fn read_checkpoint(&self, entries: &[Record]) -> Result<Vec<CheckpointPart>, Lost> {
        let part = |&entry: &Record| match self.read(&entry) {
            Ok(state) => Ok(CheckpointPart { range: entry.start..entry.end, state }),
            Err(error) => Err((entry, error)),
        };
        entries.iter().map(part).collect()
    }
}

impl Reading {
    fn read_first_block(&mut self) -> Result<Payload, ReadError> {
        // One more than there are cores, since the first may not be the first to be done.
        let ahead = if self.threads > 0 { self.threads + 1 } else { 0 };
        for &block in self.blocks.iter().take(ahead).skip(self.under_way.len()) {
            let reader = Arc::clone(&self.reader);
            let Ok(thread) = thread::Builder::new().spawn(move || reader.read(&block)) else {
                break;
            };
            self.under_way.push_back(thread);
        }
        match self.under_way.pop_front() {
            Some(thread) => thread.join().expect("reading an entry does not panic"),
            None => self.reader.read(&self.blocks[0]),
        }
    }
}

impl Iterator for Reading {
    type Item = Fetched;

    fn next(&mut self) -> Option<Fetched> {
        let fetched = match self.blocks.front() {
            Some(&block) => {
                let rows = self.read_first_block();
                rows.map(|rows| Fetched::Block(block, rows)).map_err(|error| (block, error))
            }
            None => {
                let entries = self.checkpoints.last()?;
                let parts = match self.checkpoint_under_way.take() {
                    Some(thread) => thread.join().expect("reading an entry does not panic"),
                    None => self.reader.read_checkpoint(entries),
                };
                parts.map(|parts| Fetched::Checkpoint(entries.clone(), parts))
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
                self.under_way.clear();
                self.checkpoint_under_way = None;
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
