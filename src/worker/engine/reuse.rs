//! What a sequence learns when it starts: how much it has reused and why no more, and where to take
//! checkpoints so that later prompts can reuse more of it.

use super::sequence::{Generator, Sequence};
use crate::shared::cache::GRID;
use crate::shared::protocol::{Culprit, Divergence, MissReason, millis};
use crate::worker::chat::Landmarks;
use crate::worker::kv::{Mark, Reuse};

/// The store keeps so many checkpoints of one conversation, beside its latest.
const MOST_EVEN_POINTS: usize = 20;

pub fn account(sequence: &mut Sequence<impl Generator>, reuse: Reuse) {
    let Reuse { tokens: reused, common, known, .. } = reuse;
    let landmarks = &sequence.landmarks;
    let length = sequence.history.len();
    let diverged = common < known && common < length;
    let reason = match () {
        () if !sequence.uses_cache() => Some(MissReason::Disabled),
        () if reuse.met_corruption => Some(MissReason::Corrupt),
        () if known == 0 => Some(MissReason::NoCheckpoint),
        () if reused + Reuse::TRIVIAL.min(reused) < common.min(history_end(landmarks, length)) => {
            Some(MissReason::NoCompatibleBoundary)
        }
        () => diverged.then_some(MissReason::PrefixChanged),
    };
    let mut messages = landmarks.message_ends.iter().enumerate().filter(|_| diverged);
    let message = messages.find(|(_, (_, end))| *end >= common);

    sequence.usage.cached_tokens = reused;
    let stats = &mut sequence.usage.stats;
    stats.cache_hit = reused > 0;
    stats.cache_disk_hit = reuse.is_from_disk;
    stats.cache_miss_reason = reason;
    stats.cache_common_prefix_tokens = common;
    stats.cache_checkpoint_tokens = known;
    stats.cache_diverged_at = match &landmarks.tools {
        Some((tools, index)) if diverged && tools.contains(&common) => {
            Some(Divergence { index: *index, role: Culprit::Tools })
        }
        _ => message.map(|(index, &(role, _))| Divergence { index, role: Culprit::Message(role) }),
    };
    stats.cache_restore_bytes = reuse.read_bytes;
    stats.cache_shared_bytes = reuse.stored_bytes;
    if reused > 0 {
        stats.cache_restore_ms = millis(sequence.origin.received.elapsed()) - stats.queue_ms;
    }
}

/// For a layout with checkpoints. Those of the grid are of use only on disk, which has a `spacing`.
pub fn marks(
    sequence: &Sequence<impl Generator>,
    reuse: Reuse,
    spacing: Option<usize>,
) -> Vec<Mark> {
    let landmarks = &sequence.landmarks;
    let end = history_end(&sequence.landmarks, sequence.history.len());
    // Where this prompt left a known one, the next may well leave it too.
    // One that is scored goes on from a token earlier, whose logits it needs.
    let common = reuse.common.saturating_sub(usize::from(sequence.is_scoring()));
    let branches = [Some(common), landmarks.lasting_end].into_iter().flatten();
    let branches = branches.filter(|length| (reuse.tokens + Reuse::TRIVIAL..end).contains(length));
    let private = |length, is_on_grid| Mark {
        length: sequence.history.whole_up_to(length),
        shared: false,
        is_on_grid,
    };
    let likely = branches.chain([end]).map(|length| private(length, false));
    let is_even = sequence.is_scoring();
    let grid = spacing.into_iter().flat_map(|spacing| grid_points(end, spacing, is_even));
    let shared =
        landmarks.system_end.map(|length| Mark { length, shared: true, is_on_grid: false });
    let all = shared.into_iter().chain(grid.map(|length| private(length, true))).chain(likely);
    all.filter(|mark| mark.length > reuse.tokens).collect()
}

fn history_end(landmarks: &Landmarks, prompt_length: usize) -> usize {
    landmarks.history_end.unwrap_or(prompt_length - 1)
}

/// A coarse grid below `end` that widens with depth, since every point may cost hundreds of MiB. That
/// of a scored prompt `is_even`, since a variant of it may differ anywhere.
fn grid_points(end: usize, spacing: usize, is_even: bool) -> impl Iterator<Item = usize> {
    let even_step = (end / MOST_EVEN_POINTS).next_power_of_two();
    let closest = spacing.next_multiple_of(GRID).max(1024).max(if is_even { even_step } else { 0 });
    let widened = move |point: usize| if is_even { 0 } else { (point + 1).next_power_of_two() / 8 };
    let next = move |&point: &usize| Some(point + widened(point).max(closest));
    std::iter::successors(Some(closest), next)
        .take_while(move |&point| point + spacing.max(GRID) <= end)
}
