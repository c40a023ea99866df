//! The product of `Q8_0` weights and a batch's activations, on x86. ggml has a fast one for Arm.
//!
//! A panel of weights is turned so that each lane has a row, and is then used for many tokens. That
//! is done on the fly, so the weights stay a mapped file. Activations are rounded to eight bits in
//! blocks, as in ggml.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_imports))]

mod panel;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::slice::from_raw_parts;

use self::panel::{Panel, Rounded, TILE};
use super::{LINE, Team, compiled};

pub const BLOCK: usize = 32;
/// An `f16` scale, and then the items.
const BLOCK_BYTES: usize = 2 + BLOCK;
/// So much of the activations stays in the second-level cache while the weights pass by.
const CACHED_BYTES: usize = 400 << 10;
/// Fewer would not pay for turning a panel.
const MIN_TILES_PER_TASK: usize = 8;
const TASKS_PER_THREAD: usize = 4;

pub struct Matmul {
    /// A multiple of `LINE`.
    pub rows: usize,
    /// In a row of weights, and in a token's activations.
    pub blocks: usize,
    pub tokens: usize,
    /// By row, without gaps.
    pub weights: *const u8,
    /// By token, with the floats from one to the next.
    pub activations: (*const f32, usize),
    /// By token, without gaps.
    pub output: *mut f32,
}

/// There are only those that this CPU can run.
pub struct Kernels {
    pub name: &'static str,
    round: unsafe fn(&[f32], *mut Rounded),
    multiply: unsafe fn(&Panel),
}

impl Kernels {
    /// With the fastest last.
    pub fn available() -> Vec<Self> {
        #[allow(unused_macros)]
        macro_rules! kernels {
            ($name:literal, $features:literal, $vector:ty) => {
                Self {
                    name: $name,
                    round: compiled!($features, panel::round, from: &[f32], to: *mut Rounded),
                    multiply: compiled!($features, panel::multiply::<$vector>, panel: &Panel),
                }
            };
        }
        #[allow(unused_mut)]
        let mut available = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if super::vector::avx2::is_present() {
            available.push(kernels!("AVX2", "avx2,fma,f16c", super::vector::avx2::Avx2));
            if is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw") {
                available.push(kernels!(
                    "AVX-512",
                    "avx512bw,avx512vnni",
                    super::vector::avx512::Avx512
                ));
            }
        }
        available
    }
}

impl Matmul {
    /// The memory that `compute` needs in common for its threads.
    pub fn shared_bytes(&self) -> usize {
        self.tokens.next_multiple_of(TILE) * self.blocks * size_of::<Rounded>()
            + align_of::<Rounded>()
    }

    /// # Safety
    /// Every thread of the team calls this with the same product, whose pointers are good for its
    /// shape. Nothing else uses its output meanwhile, nor the `shared_bytes` at `shared`.
    pub unsafe fn compute(&self, kernels: &Kernels, team: &impl Team, shared: *mut u8) {
        // By tile of tokens, then by block, then by token.
        let rounded = shared.add(shared.align_offset(align_of::<Rounded>())).cast::<Rounded>();
        let rounded_of =
            |token: usize| rounded.add(token / TILE * TILE * self.blocks + token % TILE);
        let share = self.tokens.div_ceil(team.size());
        for token in (team.rank() * share..self.tokens).take(share) {
            let activations = self.activations.0.add(token * self.activations.1);
            (kernels.round)(from_raw_parts(activations, self.blocks * BLOCK), rounded_of(token));
        }
        team.wait();

        let tile_bytes = TILE * self.blocks * size_of::<Rounded>();
        let tokens_per_task = TILE * (CACHED_BYTES / tile_bytes).max(MIN_TILES_PER_TASK);
        let rows_per_task =
            self.rows.div_ceil(TASKS_PER_THREAD * team.size()).next_multiple_of(LINE);
        let runs_of_rows = self.rows.div_ceil(rows_per_task);
        let panels = |task: usize| {
            let (token, row) =
                (task / runs_of_rows * tokens_per_task, task % runs_of_rows * rows_per_task);
            (row..self.rows.min(row + rows_per_task)).step_by(LINE).map(move |row| (token, row))
        };
        let tasks = team.tasks(runs_of_rows * self.tokens.div_ceil(tokens_per_task));
        let mut panels = tasks.flat_map(panels).peekable();
        let weights_of = |row: usize| self.weights.add(row * self.blocks * BLOCK_BYTES);
        while let Some((token, row)) = panels.next() {
            (kernels.multiply)(&Panel {
                weights: weights_of(row),
                next_weights: weights_of(panels.peek().map_or(row, |&(_, row)| row)),
                blocks: self.blocks,
                activations: rounded_of(token),
                tokens: tokens_per_task.min(self.tokens - token),
                output: (self.output.add(token * self.rows + row), self.rows),
            });
        }
    }
}
