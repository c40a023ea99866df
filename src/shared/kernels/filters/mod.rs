//! The filters of Evo2's Hyena layers. Each channel is filtered alone, along its sequence.
//!
//! They change a sequence's state where it lies. In ggml's operations a step passes over that state
//! five times, and sixteen sequences have a tenth as much of it as the model has weights.
#![allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]

#[cfg(test)]
mod tests;

use std::ops::Range;

use super::vector::{self, Vector};
use super::{Instructions, LINE, compiled};

/// Of each channel in a recurrence.
pub const POLES: usize = 16;
/// So many tokens share each load of a tap.
const TOKENS_AT_ONCE: usize = 8;
/// A thread's part of a row is about a page, and the CPU does not look beyond one by itself.
const ROWS_AHEAD: usize = 2;

/// Every row here has a value for each channel, and nothing between it and the next.
pub struct Signal {
    /// A multiple of `LINE`.
    pub channels: usize,
    /// Of each sequence.
    pub tokens: usize,
    pub sequences: usize,
    /// A row for each token, by sequence.
    pub inputs: *const f32,
    pub outputs: *mut f32,
    /// Of the first sequence.
    pub state: *mut f32,
    /// In floats, from one sequence to the next.
    pub state_stride: usize,
}

pub enum Filter {
    /// The last row of taps meets the newest token. The state is the last `count - 1` inputs.
    Convolution { taps: *const f32, count: usize },
    /// These and the state have `POLES` rows. At each token the state is multiplied by the poles, and
    /// the input is added. The output is the sum of the state times the residues.
    Recurrence { poles: *const f32, residues: *const f32 },
}

/// There are only those that this CPU can run.
pub struct Kernels {
    pub instructions: Instructions,
    filter: unsafe fn(&Signal, &Filter, Range<usize>),
}

macro_rules! kernels {
    ($instructions:ident, $features:literal, $vector:ty) => {
        Kernels {
            instructions: Instructions::$instructions,
            filter: compiled!($features, apply::<$vector>, signal: &Signal, filter: &Filter, channels: Range<usize>),
        }
    };
}

impl Kernels {
    /// With the fastest last.
    pub fn available() -> Vec<Self> {
        let mut available = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if vector::avx2::is_present() {
            available.push(kernels!(Avx2, "avx2,fma,f16c", vector::avx2::Avx2));
            if is_x86_feature_detected!("avx512f") {
                available.push(kernels!(Avx512, "avx512f", vector::avx512::Avx512));
            }
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            available.push(kernels!(Neon, "neon", vector::neon::Neon));
        }
        available
    }

    /// Computes the channels that fall to the thread of this `rank`, among so many `threads`.
    ///
    /// # Safety
    /// The pointers are good for the signal's shape, and only the other ranks use them meanwhile.
    pub unsafe fn compute(&self, signal: &Signal, filter: &Filter, rank: usize, threads: usize) {
        let start_of = |rank: usize| signal.channels / LINE * rank / threads * LINE;
        (self.filter)(signal, filter, start_of(rank)..start_of(rank + 1))
    }
}

/// One sequence of a signal.
struct Sequence {
    inputs: *const f32,
    outputs: *mut f32,
    state: *mut f32,
    tokens: usize,
    /// In floats, from one row to the next.
    stride: usize,
}

#[inline(always)]
unsafe fn apply<V: Vector>(signal: &Signal, filter: &Filter, channels: Range<usize>) {
    for at in 0..signal.sequences {
        let start = at * signal.tokens * signal.channels;
        let sequence = Sequence {
            inputs: signal.inputs.add(start),
            outputs: signal.outputs.add(start),
            state: signal.state.add(at * signal.state_stride),
            tokens: signal.tokens,
            stride: signal.channels,
        };
        let channels = channels.clone();
        match *filter {
            Filter::Convolution { taps, count } if signal.tokens == 1 => {
                sequence.convolve_one::<V>(taps, count, channels)
            }
            Filter::Convolution { taps, count } => {
                sequence.convolve_many::<V>(taps, count, channels)
            }
            Filter::Recurrence { poles, residues } => {
                sequence.recur::<V>(poles, residues, channels)
            }
        }
    }
}

impl Sequence {
    /// Memory limits it, so it reads the state in order, and moves each row up as it goes.
    #[inline(always)]
    unsafe fn convolve_one<V: Vector>(
        &self,
        taps: *const f32,
        count: usize,
        channels: Range<usize>,
    ) {
        self.outputs.add(channels.start).write_bytes(0, channels.len());
        for tap in 0..count {
            let is_newest = tap + 1 == count;
            let row = if is_newest { self.inputs } else { self.state.add(tap * self.stride) };
            for channel in channels.clone().step_by(V::LANES) {
                V::prefetch(row.wrapping_add(ROWS_AHEAD * self.stride + channel).cast());
                let value = V::load(row.add(channel));
                let weight = V::load(taps.add(tap * self.stride + channel));
                let sum = self.outputs.add(channel);
                value.mul_add(weight, V::load(sum)).store(sum);
                if tap > 0 {
                    value.store(self.state.add((tap - 1) * self.stride + channel));
                }
            }
        }
    }

    /// It first copies a vector's channels together. Rows may lie a power of two apart, so the
    /// caches could not hold them.
    #[inline(always)]
    unsafe fn convolve_many<V: Vector>(
        &self,
        taps: *const f32,
        count: usize,
        channels: Range<usize>,
    ) {
        let earlier = count - 1;
        let mut weights = vec![V::splat(0.0); count];
        let mut values =
            vec![V::splat(0.0); earlier + self.tokens.next_multiple_of(TOKENS_AT_ONCE)];
        for channel in channels.step_by(V::LANES) {
            let at = |row: usize| row * self.stride + channel;
            for tap in 0..count {
                weights[tap] = V::load(taps.add(at(tap)));
            }
            for row in 0..earlier {
                values[row] = V::load(self.state.add(at(row)));
            }
            for token in 0..self.tokens {
                values[earlier + token] = V::load(self.inputs.add(at(token)));
            }
            for first in (0..self.tokens).step_by(TOKENS_AT_ONCE) {
                let mut sums = [V::splat(0.0); TOKENS_AT_ONCE];
                for (weight, met) in weights.iter().zip(values[first..].windows(TOKENS_AT_ONCE)) {
                    for token in 0..TOKENS_AT_ONCE {
                        sums[token] = met[token].mul_add(*weight, sums[token]);
                    }
                }
                for (token, sum) in (first..self.tokens).zip(sums) {
                    sum.store(self.outputs.add(at(token)));
                }
            }
            for row in 0..earlier {
                values[self.tokens + row].store(self.state.add(at(row)));
            }
        }
    }

    #[inline(always)]
    unsafe fn recur<V: Vector>(
        &self,
        poles: *const f32,
        residues: *const f32,
        channels: Range<usize>,
    ) {
        for channel in channels.step_by(V::LANES) {
            let at = |row: usize| row * self.stride + channel;
            let mut rows = [[V::splat(0.0); POLES]; 3];
            for (rows, from) in rows.iter_mut().zip([self.state.cast_const(), poles, residues]) {
                for pole in 0..POLES {
                    rows[pole] = V::load(from.add(at(pole)));
                }
            }
            let [mut state, poles, residues] = rows;
            for token in 0..self.tokens {
                let input = V::load(self.inputs.add(at(token)));
                let mut sum = V::splat(0.0);
                for pole in 0..POLES {
                    state[pole] = state[pole].mul_add(poles[pole], input);
                    sum = state[pole].mul_add(residues[pole], sum);
                }
                sum.store(self.outputs.add(at(token)));
            }
            for pole in 0..POLES {
                state[pole].store(self.state.add(at(pole)));
            }
        }
    }
}
