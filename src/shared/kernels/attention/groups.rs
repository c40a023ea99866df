//! Reads the mask: which tokens see nearly the same cells, and so can share one pass over them.

use std::ops::Range;

use super::{Attention, TILE};

pub const HIDDEN: u16 = 0xfc00;
const SHORTEST_SEGMENT: usize = 4 * TILE;

/// Neighbouring tokens of the batch. Other sequences' cells cost them nothing.
pub struct Group {
    pub tokens: Range<usize>,
    /// Those that any of them sees, in order.
    pub cells: Vec<u32>,
    /// Those of `cells` where some token's mask is not zero.
    masked: Vec<u32>,
}

/// A bit for each cell.
struct Sight {
    seen: Vec<u64>,
    unmasked: Vec<u64>,
}

impl Attention {
    /// # Safety
    /// The mask can be read.
    pub(super) unsafe fn mask_of(&self, token: usize) -> Option<&[u16]> {
        Some(std::slice::from_raw_parts(self.mask?.row(token, 0).cast(), self.cells))
    }

    /// # Safety
    /// As for `mask_of`.
    pub(super) unsafe fn groups(&self, tokens: Range<usize>) -> Vec<Group> {
        let mut sights: Vec<(Range<usize>, Sight)> = Vec::new();
        for token in tokens {
            let sight = self.mask_of(token).map_or_else(|| Sight::of_all(self.cells), Sight::of);
            match sights.last_mut() {
                Some((tokens, shared)) if shared.is_like(&sight) => {
                    shared.join(&sight);
                    tokens.end += 1;
                }
                _ => sights.push((token..token + 1, sight)),
            }
        }
        let group = |(tokens, Sight { seen, unmasked })| Group {
            tokens,
            cells: cells_in(seen.iter().copied()),
            masked: cells_in(seen.iter().zip(unmasked).map(|(seen, unmasked)| seen & !unmasked)),
        };
        sights.into_iter().map(group).collect()
    }
}

impl Group {
    /// `cells` is a run of the group's.
    pub fn masks_any(&self, cells: &[u32]) -> bool {
        let first = self.masked.partition_point(|&cell| cell < cells[0]);
        self.masked.get(first).is_some_and(|cell| Some(cell) <= cells.last())
    }
}

/// The runs of a group's `count` cells that are tallied apart, so that threads can share them. They
/// lengthen with depth, to keep the tallies few, but where they start does not depend on `count`.
pub fn segments(count: usize) -> impl Iterator<Item = Range<usize>> {
    let end = |start: usize| start + ((start + 1).next_power_of_two() / 16).max(SHORTEST_SEGMENT);
    std::iter::successors(Some(0), move |&start| Some(end(start)))
        .take_while(move |&start| start < count)
        .map(move |start| start..end(start).min(count))
}

impl Sight {
    fn of(mask: &[u16]) -> Self {
        let (whole, rest) = mask.as_chunks::<64>();
        let mut last = [HIDDEN; 64];
        last[..rest.len()].copy_from_slice(rest);
        let words = |mask: &[u16; 64]| match mask.iter().fold(true, |all, &item| all & (item == 0))
        {
            true => (u64::MAX, u64::MAX),
            false => (bits(mask, |item| item != HIDDEN), bits(mask, |item| item == 0)),
        };
        let (seen, unmasked) = whole.iter().chain([&last]).map(words).unzip();
        Self { seen, unmasked }
    }

    fn of_all(cells: usize) -> Self {
        let mut seen = vec![u64::MAX; cells / 64];
        seen.push((1 << (cells % 64)) - 1);
        Self { unmasked: seen.clone(), seen }
    }

    /// Whether at least half of what either sees is seen by both.
    fn is_like(&self, other: &Self) -> bool {
        let count = |(both, either), (ours, theirs): (&u64, &u64)| match ours & theirs {
            u64::MAX => (both + 64, either + 64),
            common => (both + common.count_ones(), either + (ours | theirs).count_ones()),
        };
        let (both, either) = self.seen.iter().zip(&other.seen).fold((0, 0), count);
        2 * both >= either
    }

    fn join(&mut self, other: &Self) {
        self.seen.iter_mut().zip(&other.seen).for_each(|(ours, theirs)| *ours |= theirs);
        self.unmasked.iter_mut().zip(&other.unmasked).for_each(|(ours, theirs)| *ours &= theirs);
    }
}

fn bits(mask: &[u16; 64], is_set: impl Fn(u16) -> bool) -> u64 {
    // The product gathers the lowest bit of each of eight bytes in the top byte.
    let pack = |flags: [u8; 8]| u64::from_le_bytes(flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    let flags = mask.map(|item| u8::from(is_set(item)));
    flags.as_chunks().0.iter().rfold(0, |word, &flags| word << 8 | pack(flags))
}

fn cells_in(words: impl Iterator<Item = u64>) -> Vec<u32> {
    let mut cells = Vec::new();
    for (first, mut word) in (0..).step_by(64).zip(words) {
        if word == u64::MAX {
            cells.extend(first..first + 64);
            continue;
        }
        while word != 0 {
            cells.push(first + word.trailing_zeros());
            word &= word - 1;
        }
    }
    cells
}
