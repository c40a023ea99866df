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
pub mod matmul;
#[cfg(test)]
mod testing;
mod vector;

/// The floats in a cache line, and in the widest vector.
pub const LINE: usize = 16;

/// The threads that compute an operation together, as one of them sees it.
pub trait Team {
    fn size(&self) -> usize;
    /// This thread's place in it.
    fn rank(&self) -> usize;
    /// The number of a task that no thread has had, counting from zero.
    fn claim(&self) -> usize;
    /// Returns when all have called it.
    fn wait(&self);

    /// Those of `count` tasks that fall to this thread.
    fn tasks(&self, count: usize) -> impl Iterator<Item = usize> {
        std::iter::repeat_with(|| self.claim()).take_while(move |&task| task < count)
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
