//! Our own kernels for the CPU.
//!
//! Each sums a token's results in the same order whatever the batch, the number of threads or the
//! cell at which its sequence starts, so a resumed prompt gives the bits of a cold one. The order does
//! change past a sliding window, among forks that share cells, and where cells are out of order.
//!
//! Nothing here imports from outside this folder, so that scripts/test-neon can compile it alone.

// Nearly every line of a kernel is an intrinsic, so the notes on safety are on the functions.
#![allow(unsafe_op_in_unsafe_fn)]

pub mod attention;
pub mod filters;
pub mod matmul;
#[cfg(test)]
mod testing;
mod vector;

use std::sync::atomic::{AtomicUsize, Ordering};

/// The floats in a cache line, and in the widest vector.
pub const LINE: usize = 16;

/// What a set of kernels is written in, with the wider after the narrower.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
#[allow(dead_code, reason = "each CPU has only its own")]
pub enum Instructions {
    Neon,
    Avx2,
    AvxVnni,
    Avx512,
}

impl Instructions {
    pub fn name(self) -> &'static str {
        match self {
            Self::Neon => "NEON",
            Self::Avx2 => "AVX2",
            Self::AvxVnni => "AVX-VNNI",
            Self::Avx512 => "AVX-512",
        }
    }
}

/// The threads that compute an operation together, as one of them sees it.
pub trait Team {
    fn size(&self) -> usize;
    /// This thread's place in it.
    fn rank(&self) -> usize;
    /// It is zero between operations.
    fn finished_tasks(&self) -> &AtomicUsize;
    /// Returns when all have called it.
    fn wait(&self);

    /// Those of `count` tasks that fall to this thread, which must take them all. Its first is that
    /// of its rank, and whoever finishes the last sets the count back, so no thread waits to begin.
    fn tasks(&self, count: usize) -> impl Iterator<Item = usize> {
        let mut is_first = true;
        let next = move || {
            if std::mem::take(&mut is_first) {
                return self.rank();
            }
            let earlier = self.finished_tasks().fetch_add(1, Ordering::Relaxed);
            if earlier + 1 == count {
                self.finished_tasks().store(0, Ordering::Relaxed);
            }
            self.size() + earlier
        };
        std::iter::repeat_with(next).take_while(move |&task| task < count).fuse()
    }
}

/// A function that has the CPU's `$features`, with `$kernel` inlined into it.
macro_rules! compiled {
    ($features:literal, $kernel:expr, $($argument:ident: $type:ty),*) => {{
        #[target_feature(enable = $features)]
        unsafe fn compiled($($argument: $type),*) {
            $kernel($($argument),*)
        }
        compiled
    }};
}
use compiled;
