//! The product of quantised weights and a batch's activations, on x86. ggml has fast ones for Arm.
//!
//! A panel of weights is turned so that each lane has a row, and is then used for many tokens. That
//! is done on the fly, so the weights stay a mapped file. Activations are rounded to eight bits in
//! the weights' blocks, as in ggml. A block's sums are whole numbers, so every kernel gives the
//! same bits.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_imports, unused_macros))]
#![allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]

mod formats;
mod integers;
mod kernels;
mod panel;
mod shares;
mod sums;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::iter;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice::from_raw_parts;

pub use self::formats::Quant;
pub use self::kernels::Kernels;
use self::panel::{MOST_USES, Panel, Use};
use self::shares::Shares;
use self::sums::{Rounded, UNIT};
use super::Team;

/// A `for` that the compiler cannot leave a loop, as it would one with a long body.
macro_rules! unrolled {
    (for $at:ident in [$($number:literal),*] $body:block) => {$({
        let $at: usize = $number;
        $body
    })*};
}
use unrolled;

/// The rows of the tallest panel.
pub const FEWEST_ROWS: usize = 32;
/// So much of the activations stays in the second-level cache while the weights pass by.
const CACHED_BYTES: usize = 300 << 10;
/// Fewer would not pay for turning a panel.
const FEWEST_USES: usize = 64;
/// The inputs of one token, in all but the widest layers.
const MOST_OWN_UNITS: usize = 256;
/// The places from which a panel is fetched should lie in different pages.
const SMALLEST_PANEL: usize = 16 << 10;
/// Memory serves a first panel faster in order than by its rows.
const FIRST_PREFETCH: usize = 8 << 10;

pub struct Matmul {
    pub quant: Quant,
    /// At least `FEWEST_ROWS`.
    pub rows: usize,
    /// Of a row and of an input, in whole blocks of the quant.
    pub width: usize,
    /// By expert and then by row, without gaps.
    pub weights: *const u8,
    pub inputs: Inputs,
    /// Without it there is one matrix, which every input uses.
    pub routing: Option<Routing>,
    /// By input, or by token and chosen expert, without gaps.
    pub output: *mut f32,
}

/// The activations, as a table of vectors. In a mixture each line of that is a token, with one
/// vector for all its experts or one for each.
pub struct Inputs {
    pub data: *const f32,
    pub per_line: usize,
    pub lines: usize,
    /// In floats, from one vector to the next, and from one line to the next.
    pub strides: [usize; 2],
}

/// The experts that each token has chosen.
pub struct Routing {
    pub chosen: *const i32,
    pub per_token: usize,
    /// In numbers, from one token to the next.
    pub stride: usize,
    pub experts: usize,
}

impl Matmul {
    /// The memory that `compute` needs in common for its threads.
    pub fn shared_bytes(&self) -> usize {
        self.inputs.count() * self.rounded_bytes() + align_of::<Rounded>()
    }

    /// # Safety
    /// Every thread of the team calls this with the same product, whose pointers are good for its
    /// shape. Nothing else uses its output meanwhile, nor the `shared_bytes` at `shared`.
    pub unsafe fn compute(&self, kernels: &Kernels, team: &impl Team, shared: *mut u8) {
        let uses = self.uses();
        let batches = self.batches(&uses);
        let row_bytes = self.quant.row_bytes(self.width);
        let mut height = kernels.height;
        while height * row_bytes < SMALLEST_PANEL && self.rows.is_multiple_of(2 * height) {
            height *= 2;
        }
        let per_matrix = self.rows / height;
        // What is left over is a panel that overlaps the one before, so one thread has both.
        let panels_of = |place: usize| {
            let uses = batches[place / per_matrix];
            let row = place % per_matrix * height;
            let is_followed = row + height < self.rows && row + 2 * height > self.rows;
            iter::once((uses, row)).chain(is_followed.then_some((uses, self.rows - height)))
        };
        let weights_of = |&(uses, row): &(&[Use], usize)| {
            self.weights.add((uses[0].expert * self.rows + row) * row_bytes)
        };
        let shares = Shares::of(batches.len() * per_matrix, team.size());
        let places = team.tasks(shares.count()).flat_map(|task| shares.at(task));
        let mut panels = places.flat_map(panels_of).peekable();
        if let Some(first) = panels.peek() {
            (kernels.prefetch)(weights_of(first), (height * row_bytes).min(FIRST_PREFETCH));
        }

        let mut own = [const { MaybeUninit::<Rounded>::uninit() }; MOST_OWN_UNITS];
        let rounded = self.round_inputs(kernels, team, &mut own, shared);
        while let Some(this @ (uses, row)) = panels.next() {
            (kernels.of(self.quant).multiply)(&Panel {
                weights: weights_of(&this),
                next_weights: weights_of(panels.peek().unwrap_or(&this)),
                rows: height,
                width: self.width,
                rounded,
                uses,
                output: self.output.add(row),
                output_stride: self.rows,
            });
        }
    }

    /// Of one input.
    fn rounded_bytes(&self) -> usize {
        self.width / UNIT * size_of::<Rounded>()
    }

    /// Returns where they are. Each thread rounds all of a few inputs, which is quicker than to wait
    /// for the others and to fetch their shares.
    unsafe fn round_inputs(
        &self,
        kernels: &Kernels,
        team: &impl Team,
        own: &mut [MaybeUninit<Rounded>],
        shared: *mut u8,
    ) -> *const Rounded {
        let floats = self.inputs.count() * self.width;
        if floats / UNIT <= own.len() {
            self.round(kernels, 0..floats, own.as_mut_ptr().cast());
            return own.as_ptr().cast();
        }
        let rounded = shared.add(shared.align_offset(align_of::<Rounded>())).cast();
        let block = self.quant.block_weights();
        let start_of = |rank: usize| rank * (floats / block) / team.size() * block;
        self.round(kernels, start_of(team.rank())..start_of(team.rank() + 1), rounded);
        team.wait();
        rounded
    }

    /// The range is of all inputs' floats, and has whole blocks.
    unsafe fn round(&self, kernels: &Kernels, floats: Range<usize>, rounded: *mut Rounded) {
        let Range { start: mut at, end } = floats;
        while at < end {
            let column = at % self.width;
            let count = (self.width - column).min(end - at);
            let floats = from_raw_parts(self.inputs.at(at / self.width).add(column), count);
            (kernels.of(self.quant).round)(floats, rounded.add(at / UNIT));
            at += count;
        }
    }

    /// By expert.
    unsafe fn uses(&self) -> Vec<Use> {
        let Some(Routing { chosen, per_token, stride, experts }) = self.routing else {
            let own = |input| Use { expert: 0, input, output: input };
            return (0..self.inputs.count()).map(own).collect();
        };
        let Inputs { per_line, lines, .. } = self.inputs;
        let mut uses = Vec::with_capacity(lines * per_token);
        for token in 0..lines {
            for place in 0..per_token {
                let expert = chosen.add(token * stride + place).read() as usize;
                assert!(expert < experts, "a token has chosen an expert that does not exist");
                let input = token * per_line + place % per_line;
                uses.push(Use { expert, input, output: uses.len() });
            }
        }
        uses.sort_by_key(|one| one.expert);
        uses
    }

    /// Each has the uses of one expert, or an equal part of them if they would outgrow the cache.
    fn batches<'a>(&self, uses: &'a [Use]) -> Vec<&'a [Use]> {
        let most = (CACHED_BYTES / self.rounded_bytes()).clamp(FEWEST_USES, MOST_USES);
        let parts = |uses: &'a [Use]| {
            let equal = uses.len().div_ceil(uses.len().div_ceil(most));
            uses.chunks(equal.next_multiple_of(4))
        };
        uses.chunk_by(|a, b| a.expert == b.expert).flat_map(parts).collect()
    }
}

impl Inputs {
    fn count(&self) -> usize {
        self.per_line * self.lines
    }

    unsafe fn at(&self, input: usize) -> *const f32 {
        let [within, between] = self.strides;
        self.data.add(input % self.per_line * within + input / self.per_line * between)
    }
}
