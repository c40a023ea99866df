//! Which live sequence a prompt starts from, and which slot it gets.

use anyhow::anyhow;

use super::context::{KvContext, SlotId};
use super::growth::Growth;
use super::resize::NoRoom;
use super::restore::Reuse;
use super::saver::Saver;
use super::slots::{Match, Slots};
use crate::shared::protocol::Prompt;

/// An idle sequence this short is a side request's, and not worth adding a slot for.
const SHORT: usize = 1024;

/// The live sequence that has the most to give, among the `matches` of `prompt`.
pub fn source(
    matches: &[Match],
    prompt: &Prompt,
    slots: &Slots<impl KvContext>,
    saver: &Saver,
) -> Option<Match> {
    let with_stored_checkpoint = |live: &Match| {
        let limit = live.common.min(prompt.reusable_length());
        let stored = saver.saved(live.slot).latest_checkpoint(limit, slots.layout().window());
        let rows = stored.filter(|_| slots.layout().has_rows()).unwrap_or(0).max(live.resumable);
        Match { rows, ..*live }
    };
    let sources = matches.iter().map(with_stored_checkpoint).filter(|live| live.rows > 0);
    sources.max_by_key(|live| (live.rows, live.resumable, slots[live.slot].reserved.is_none()))
}

/// The slot that it costs least to give to a sequence that starts from `source`.
pub fn slot(
    source: Option<Match>,
    prompt: &Prompt,
    slots: &Slots<impl KvContext>,
    saver: &Saver,
    growth: &mut Growth,
) -> Result<SlotId, NoRoom> {
    let idle_source = source.filter(|source| slots[source.slot].reserved.is_none());
    let lost = |source: &Match| slots[source.slot].len() - source.rows;
    let mostly_continued = idle_source.filter(|source| {
        // A reply that is asked for again may have been longer than its prompt.
        lost(source) <= source.rows || (lost(source) < SHORT && 2 * source.rows > prompt.len())
    });
    if let Some(source) =
        mostly_continued.filter(|source| lost(source) <= Reuse::TRIVIAL || saver.is_reliable())
    {
        return Ok(source.slot);
    }
    let idle = slots.idle();
    let shortest = idle.iter().copied().min_by_key(|&slot| slots[slot].len());
    let is_full = slots.occupied().count() == slots.shape().sequences;
    // One idle sequence alone is the conversation, however short.
    let may_go = |&slot: &SlotId| {
        is_full && idle.len() > 1 && slots[slot].len() < SHORT && saver.is_reliable()
    };
    if let Some(slot) = shortest.filter(may_go) {
        return Ok(slot);
    }
    let slot_of = |source: Option<Match>| source.map(|source| source.slot);
    let least_used = idle.into_iter().find(|&slot| Some(slot) != slot_of(source));
    let slot =
        growth.vacant(slots)?.or(slot_of(mostly_continued)).or(least_used).or(slot_of(idle_source));
    slot.ok_or_else(|| NoRoom::Full(anyhow!("there is no memory for another sequence")))
}
