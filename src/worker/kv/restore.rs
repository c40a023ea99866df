//! Loads what a fetch brings into a slot, as it arrives and a little at each step.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::warn;

use super::context::{KvContext, SlotId};
use super::saver::Disk;
use super::slots::{Slot, Slots};
use crate::shared::cache::{
    CheckpointPart, Fetch, Fetched, GRID, Hit, PromptCache, Record, Resumes, StoredPrefix,
};
use crate::shared::llama::Layout;
use crate::shared::protocol::Prompt;

/// A disk that has gone to sleep wakes well within this.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// What a sequence starts from, and how it came by it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reuse {
    pub tokens: usize,
    /// Its longest agreement with anything known, and where that known sequence ends.
    pub common: usize,
    pub known: usize,
    pub is_from_disk: bool,
    pub met_corruption: bool,
    pub read_bytes: u64,
    /// The size of the rows that the store has of it.
    pub stored_bytes: u64,
}

impl Reuse {
    /// So few tokens, such as a rewritten opening, are quicker to compute again than to keep.
    pub const TRIVIAL: usize = 32;
}

pub struct Restore {
    cache: Arc<PromptCache>,
    arrivals: Receiver<Fetched>,
    last_arrival: Instant,
    reuse: Reuse,
    /// `None` until the lookup has answered.
    stored: Option<StoredPrefix>,
    is_reading: bool,
    checkpoint: Option<ArrivedCheckpoint>,
}

struct ArrivedCheckpoint {
    entries: Vec<Record>,
    parts: Vec<CheckpointPart>,
    /// The slot has the rows of the window up to here.
    staged_to: usize,
}

#[derive(PartialEq)]
pub enum Status {
    /// The fetch wakes the engine when it has more.
    Waiting,
    /// It has used up its share of this step.
    Unfinished,
    Finished,
}

impl Restore {
    /// `live` is what `slot` holds already.
    pub fn start(
        disk: &mut Disk,
        prompt: &Prompt,
        live: Reuse,
        slot: &Slot,
        layout: Layout,
    ) -> Self {
        let cache = Arc::clone(&disk.cache);
        let resumes = match layout.needs_checkpoints() {
            true => Resumes::AtCheckpoints { window: layout.window() },
            false => Resumes::Anywhere,
        };
        let fetch = Fetch {
            cache: Arc::clone(&cache),
            prompt: prompt.clone(),
            held: slot.len(),
            held_rows: slot.rows(),
            resumes,
        };
        Self {
            cache,
            arrivals: (disk.fetcher)(fetch),
            last_arrival: Instant::now(),
            reuse: live,
            stored: None,
            is_reading: false,
            checkpoint: None,
        }
    }

    /// Whether it is past the lookup, and has entries to read.
    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    /// Loads what has arrived, until that comes to `max_bytes`.
    pub fn advance(
        &mut self,
        slots: &mut Slots<impl KvContext>,
        slot: SlotId,
        prompt: &Prompt,
        max_bytes: u64,
    ) -> Status {
        let mut copied = 0;
        while copied < max_bytes {
            if let Some(mut arrived) = self.checkpoint.take() {
                match arrived.load_more(slots, slot, prompt) {
                    Ok(Some(bytes)) => (copied, self.checkpoint) = (copied + bytes, Some(arrived)),
                    Ok(None) => return Status::Finished,
                    Err(fault) => return self.reject(&arrived.entries, &fault),
                }
                continue;
            }
            match self.arrivals.try_recv().inspect(|_| self.last_arrival = Instant::now()) {
                Err(TryRecvError::Empty) if self.last_arrival.elapsed() > LONGEST_SILENCE => {
                    warn!(
                        "computing the rest of a prompt: the cache's disk has not answered for {LONGEST_SILENCE:?}"
                    );
                    return Status::Finished;
                }
                Err(TryRecvError::Empty) => return Status::Waiting,
                Err(TryRecvError::Disconnected) => return Status::Finished,
                Ok(Fetched::Found { hit, has_news }) => self.note_hit(hit, has_news),
                Ok(Fetched::Corrupt(entry)) => self.forget(&entry),
                Ok(Fetched::Block(block, rows)) => {
                    if let Err(fault) = slots.load_rows(slot, &prompt.cells[..block.end], &rows) {
                        return self.reject(&[block], &fault);
                    }
                    copied += rows.len() as u64;
                    self.reuse.read_bytes += rows.len() as u64;
                }
                Ok(Fetched::Checkpoint(entries, parts)) => {
                    self.reuse.read_bytes +=
                        parts.iter().map(|part| part.state.len() as u64).sum::<u64>();
                    self.checkpoint = Some(ArrivedCheckpoint { entries, parts, staged_to: 0 });
                }
            }
        }
        Status::Unfinished
    }

    /// Ends it wherever it has got to. Also returns what the store has of the prompt, if that is known.
    pub fn finish(
        self,
        slots: &mut Slots<impl KvContext>,
        slot: SlotId,
    ) -> (Reuse, Option<StoredPrefix>) {
        slots.drop_staged_rows(slot);
        let tokens = slots[slot].len();
        let mut reuse = Reuse { tokens, is_from_disk: tokens > self.reuse.tokens, ..self.reuse };
        if let Some(stored) = &self.stored {
            self.cache.count_reuse(
                stored,
                tokens,
                slots.layout().window(),
                &slots[slot].computed.label,
            );
            reuse.stored_bytes = if slots.layout().has_rows() { stored.bytes() } else { 0 };
        }
        (reuse, self.stored)
    }

    fn note_hit(&mut self, hit: Hit, has_news: bool) {
        let Reuse { common, known, .. } = &mut self.reuse;
        (*common, *known) = (*common, *known).max((hit.prefix.end(), hit.entry_end));
        self.stored = Some(hit.prefix);
        self.is_reading = has_news;
    }

    /// For entries that the context would not take.
    fn reject(&mut self, entries: &[Record], fault: &anyhow::Error) -> Status {
        for entry in entries {
            self.cache.discard(entry.key, fault);
            self.forget(entry);
        }
        Status::Finished
    }

    fn forget(&mut self, entry: &Record) {
        self.reuse.met_corruption = true;
        self.stored.iter_mut().for_each(|stored| stored.remove(entry));
    }
}

impl ArrivedCheckpoint {
    /// A window is too large for one step. Returns the bytes of it that this has loaded, or `None`
    /// once the slot can go on from the checkpoint.
    fn load_more(
        &mut self,
        slots: &mut Slots<impl KvContext>,
        slot: SlotId,
        prompt: &Prompt,
    ) -> Result<Option<u64>> {
        let length = self.parts.last().map_or(0, |last| last.range.end);
        let start = self.staged_to.max(length.saturating_sub(slots.layout().window()));
        let Some(CheckpointPart { range, state }) =
            self.parts.iter().find(|part| part.range.contains(&start))
        else {
            return slots
                .load_checkpoint(slot, &prompt.cells[..length], &self.parts)
                .map(|()| None);
        };
        self.staged_to = range.end.min(start + GRID);
        slots.stage_window(slot, length, start..self.staged_to, state)?;
        Ok(Some((state.len() / range.len() * (self.staged_to - start)) as u64))
    }
}
