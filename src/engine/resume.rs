//! Starts a sequence from the longest usable prefix, over live sequences and the store together.

use std::time::Instant;

use anyhow::{Context as _, Result};

use super::memory::{Memory, QUICK_TO_RESTORE, Saved};
use super::sequence::{Mark, Sequence};
use crate::cache::{Chain, Corrupt, Found, GRID, PromptCache, StoredPrefix};
use crate::kv::{Match, SlotId, Slots};
use crate::protocol::{Divergence, MissReason, Stats, Token, millis};

/// Losing a tail this short, such as a rewritten opening, is no reason to keep a second copy.
const TRIVIAL: usize = 32;

/// The longest agreement of a prompt with anything known, and where that known sequence ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Agreement {
    common: usize,
    known: usize,
}

impl Memory {
    /// Finds the sequence a slot that holds as much of it as possible, with room for the rest and
    /// `headroom` more. An error means that there is no such room now.
    pub fn resume(&mut self, sequence: &mut Sequence, headroom: usize) -> Result<SlotId> {
        let started = Instant::now();
        let reads = sequence.uses_cache() && sequence.snapshot.is_none();
        let matches = if reads { self.slots.matches(&sequence.tokens) } else { Vec::new() };
        let closest = matches.iter().max_by_key(|live| live.common);
        let mut agreement = closest.map_or_else(Agreement::default, |live| Agreement {
            common: live.common,
            known: self.slots[live.slot].tokens.len(),
        });
        let mut inherited =
            closest.map_or_else(Saved::default, |live| self.saved[live.slot].clone());
        inherited.prefix.truncate(agreement.common);

        let source = matches.into_iter().filter(|live| live.resumable > 0);
        let slot = self.claim(
            source.max_by_key(|live| (live.resumable, self.slots[live.slot].reserved.is_none())),
        )?;
        self.release_stored(QUICK_TO_RESTORE);
        let length = sequence.tokens.len();
        self.slots.set_reserved(slot, Some(sequence.limit.min(length + headroom)));
        if let Err(reason) = self.fit_reservations() {
            self.slots.set_reserved(slot, None);
            return Err(reason);
        }

        let mut stats = Stats::default();
        if let Some(snapshot) = sequence.snapshot.take() {
            self.slots
                .restore(slot, &sequence.tokens, &snapshot)
                .expect("room was made for the snapshot");
        }
        if sequence.uses_cache() {
            let found = self.extend_from_store(slot, &sequence.tokens, &mut stats);
            agreement =
                agreement.max(Agreement { common: found.prefix.end(), known: found.entry_end });
            // The index is the truth, except about writes that it has not seen yet.
            let is_pending =
                self.cache.as_ref().is_some_and(|cache| !cache.writer.is_done(inherited.ticket));
            let trusts_inherited = is_pending && inherited.prefix.end() > found.prefix.end();
            self.saved[slot] = if trusts_inherited {
                inherited
            } else {
                Saved { prefix: found.prefix, ticket: inherited.ticket }
            };
        }
        if !sequence.was_parked() {
            stats.cache_restore_ms = millis(started.elapsed());
            self.account(slot, sequence, agreement, &stats);
        }
        Ok(slot)
    }

    /// Reserves a slot, and gives it the source's resumable prefix.
    fn claim(&mut self, source: Option<Match>) -> Result<SlotId> {
        let idle_source = source.filter(|source| self.slots[source.slot].reserved.is_none());
        let lost = |source: Match| self.slots[source.slot].tokens.len() - source.resumable;
        let continues = idle_source.is_some_and(|source| {
            lost(source) <= TRIVIAL.min(source.resumable)
                || self.can_restore(source.slot, QUICK_TO_RESTORE)
        });
        let mostly_continues = idle_source.filter(|&source| lost(source) <= source.resumable);
        let others = self
            .slots
            .idle()
            .into_iter()
            .filter(|&slot| Some(slot) != source.map(|source| source.slot));
        let others: Vec<_> = others.collect();

        let slot = idle_source
            .filter(|_| continues)
            .map(|source| source.slot)
            .or_else(|| {
                others.iter().copied().find(|&slot| self.can_restore(slot, QUICK_TO_RESTORE))
            })
            .or_else(|| self.slots.vacant())
            .or(mostly_continues.map(|source| source.slot))
            .or(others.first().copied())
            .or(idle_source.map(|source| source.slot))
            .context("there is no memory for another sequence")?;
        match source {
            Some(source) if source.slot == slot => {
                self.save(slot, true, &mut Stats::default());
                if source.resumable < self.slots[slot].tokens.len() {
                    self.released = self.released.max(self.saved[slot].ticket);
                }
                self.slots.rewind(slot, source.resumable);
            }
            Some(source) => {
                self.evict(slot);
                self.slots.make_room_for_window(slot, source.resumable);
                self.slots.fork(source.slot, slot, source.resumable);
                self.saved[slot] = self.saved[source.slot].clone();
            }
            None => self.evict(slot),
        }
        self.saved[slot].prefix.truncate(self.slots[slot].tokens.len());
        self.slots.set_reserved(slot, Some(0));
        Ok(slot)
    }

    /// Loads whatever the store has beyond the slot's tokens, and returns what it has of `tokens`.
    fn extend_from_store(&mut self, slot: SlotId, tokens: &[Token], stats: &mut Stats) -> Found {
        const ATTEMPTS: usize = 4;
        let Self { slots, cache: Some(cache), released, .. } = self else {
            return Found::default();
        };
        cache.writer.wait_for(*released);
        let chain = cache.chain(tokens);
        let live = slots[slot].tokens.len();
        for _ in 0..ATTEMPTS {
            let found = cache.find(&chain);
            let held = slots[slot].tokens.len();
            match load(slots, slot, cache, &chain, &found.prefix) {
                Ok(bytes) => {
                    stats.cache_restore_bytes += bytes;
                    stats.cache_disk_hit = slots[slot].tokens.len() > live;
                    cache.count_reuse(&found.prefix, slots[slot].tokens.len());
                    return found;
                }
                Err(Corrupt) => stats.cache_miss_reason = Some(MissReason::Corrupt),
            }
            if slots.layout().needs_checkpoints() {
                slots.truncate_rows(slot, held);
            }
        }
        Found::default()
    }

    /// Fills in what was reused and why not more, and chooses where to take checkpoints.
    fn account(
        &self,
        slot: SlotId,
        sequence: &mut Sequence,
        agreement: Agreement,
        restore: &Stats,
    ) {
        let (prompt, reused) = (&sequence.job.prompt, self.slots[slot].tokens.len());
        let Agreement { common, known } = agreement;
        let history_end = prompt.landmarks.history_end.unwrap_or(prompt.tokens.len() - 1);
        let diverged = common < known && common < prompt.tokens.len();
        let reason = match () {
            () if !sequence.uses_cache() => Some(MissReason::Disabled),
            () if known == 0 => Some(MissReason::NoCheckpoint),
            () if reused + TRIVIAL.min(reused) < common.min(history_end) => {
                Some(MissReason::NoCompatibleBoundary)
            }
            () => diverged.then_some(MissReason::PrefixChanged),
        };
        let mut messages = prompt.landmarks.message_ends.iter().enumerate().filter(|_| diverged);
        let message = messages.find(|(_, (_, end))| *end >= common);

        sequence.usage.cached_tokens = reused;
        sequence.usage.stats = Stats {
            cache_hit: reused > 0,
            cache_disk_hit: restore.cache_disk_hit,
            cache_miss_reason: restore.cache_miss_reason.or(reason),
            cache_common_prefix_tokens: common,
            cache_checkpoint_tokens: known,
            cache_diverged_at: message.map(|(index, &(role, _))| Divergence { index, role }),
            cache_restore_bytes: restore.cache_restore_bytes,
            cache_restore_ms: if reused > 0 { restore.cache_restore_ms } else { 0.0 },
            cache_shared_bytes: if self.slots.layout().has_rows() {
                self.saved[slot].prefix.bytes()
            } else {
                0
            },
            ..std::mem::take(&mut sequence.usage.stats)
        };
        if sequence.uses_cache() && self.slots.layout().needs_checkpoints() {
            // Where this prompt left a known one, the next may well leave it too.
            let branch = (common >= reused + TRIVIAL && common < history_end).then_some(common);
            let lasting = prompt
                .landmarks
                .lasting_end
                .filter(|&end| end >= reused + TRIVIAL && end < history_end);
            let grid = grid_points(history_end).filter(|_| self.cache.is_some());
            let private = grid
                .chain(branch)
                .chain(lasting)
                .chain([history_end])
                .map(|length| Mark { length, shared: false });
            let shared = prompt.landmarks.system_end.map(|length| Mark { length, shared: true });
            sequence.marks =
                shared.into_iter().chain(private).filter(|mark| mark.length > reused).collect();
        }
    }
}

/// Loads the trail as far as the sequence can resume from it. Returns the bytes read.
fn load(
    slots: &mut Slots,
    slot: SlotId,
    cache: &PromptCache,
    chain: &Chain,
    prefix: &StoredPrefix,
) -> Result<u64, Corrupt> {
    let limit = chain.tokens.len() - 1;
    let checkpoint = prefix.checkpoints.iter().rfind(|checkpoint| checkpoint.end <= limit);
    let end = match slots.layout().needs_checkpoints() {
        true => checkpoint.map_or(0, |checkpoint| checkpoint.end),
        false => prefix.end().min(limit),
    };
    let held = slots[slot].tokens.len();
    if end <= held {
        return Ok(0);
    }
    let mut bytes = 0;
    for block in prefix.blocks.iter().filter(|block| block.end > held && block.start < end) {
        // A block is loaded whole and then cut, which a context filled to the brim may not allow.
        if slots.free_cells() < block.stored_tokens {
            if slots.layout().needs_checkpoints() {
                slots.truncate_rows(slot, held);
            }
            return Ok(bytes);
        }
        let tokens = &chain.tokens[..block.end.min(end)];
        bytes += cache.read(block, chain, |rows| slots.load_rows(slot, tokens, rows))?;
    }
    if let Some(checkpoint) = checkpoint {
        bytes += cache.read(checkpoint, chain, |state| slots.load_checkpoint(slot, state))?;
    }
    Ok(bytes)
}

/// A coarse grid below `end` that widens with depth, since every point may cost hundreds of MiB.
fn grid_points(end: usize) -> impl Iterator<Item = usize> {
    let next = |&point: &usize| Some(point + ((point + 1).next_power_of_two() / 8).max(1024));
    std::iter::successors(Some(1024), next).take_while(move |&point| point + GRID <= end)
}
