//! Cuts work into tasks that shrink to a quarter from round to round. Few tasks mean few meetings over the next
//! one, and small last ones let the threads end together.

use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Shares {
    items: usize,
    threads: usize,
    rounds: usize,
}

impl Shares {
    pub fn of(items: usize, threads: usize) -> Self {
        Self { items, threads, rounds: 1 + (items / threads).max(1).ilog2() as usize / 2 }
    }

    pub fn count(self) -> usize {
        self.rounds * self.threads
    }

    /// A task may have no items.
    pub fn at(self, task: usize) -> Range<usize> {
        let round = task / self.threads;
        let left = self.items >> (2 * round);
        let size = if round + 1 == self.rounds { left } else { left - left / 4 };
        let start_of = |place: usize| self.items - left + place * size / self.threads;
        start_of(task % self.threads)..start_of(task % self.threads + 1)
    }
}
