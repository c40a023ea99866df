//! What the kernels' tests have in common.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Team;

/// SplitMix64, since this folder is also compiled without any crate.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed >> 32) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Between -1 and 1.
    pub fn float(&mut self) -> f32 {
        self.below(1 << 20) as f32 / (1 << 19) as f32 - 1.0
    }

    /// An `f16` of either sign, below two to the power of `power`.
    pub fn half(&mut self, power: i32) -> u16 {
        let exponent = (14 + power) as usize - self.below(3);
        (self.below(2) << 15 | exponent << 10 | self.below(1024)) as u16
    }
}

/// Of an `f16` that is not denormal.
pub fn value_of(half: u16) -> f64 {
    let size = (1.0 + f64::from(half & 1023) / 1024.0) * 2f64.powi(i32::from(half >> 10 & 31) - 15);
    match half {
        0 => 0.0,
        0xfc00 => f64::NEG_INFINITY,
        0x8000.. => -size,
        _ => size,
    }
}

/// Gives each thread the same output of `floats` and the same shared bytes, both full of NaN.
pub fn on_threads(
    size: usize,
    floats: usize,
    shared_bytes: usize,
    compute: impl Fn(&Threads, *mut f32, *mut u8) + Sync,
) -> Vec<f32> {
    let mut output = vec![f32::NAN; floats];
    let mut shared = vec![u8::MAX; shared_bytes];
    let addresses = (output.as_mut_ptr() as usize, shared.as_mut_ptr() as usize);
    let tasks = &AtomicUsize::new(0);
    let barrier = &Barrier::new(size);
    let compute = &compute;
    std::thread::scope(|scope| {
        for rank in 0..size {
            let team = Threads { rank, size, tasks, barrier };
            scope.spawn(move || compute(&team, addresses.0 as _, addresses.1 as _));
        }
    });
    assert_eq!(tasks.load(Ordering::Relaxed), 0);
    output
}

pub struct Threads<'a> {
    rank: usize,
    size: usize,
    tasks: &'a AtomicUsize,
    barrier: &'a Barrier,
}

impl Team for Threads<'_> {
    fn size(&self) -> usize {
        self.size
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn finished_tasks(&self) -> &AtomicUsize {
        self.tasks
    }

    fn wait(&self) {
        self.barrier.wait();
    }
}
