//! The inner loops: `LINE` rows of weights, for some tokens.
#![allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]

use std::mem::MaybeUninit;

use super::super::LINE;
use super::super::vector::Vector;
use super::{BLOCK, BLOCK_BYTES};

/// The tokens whose activations lie together.
pub const TILE: usize = 8;
/// A lane takes four bytes at a time.
pub const QUADS: usize = BLOCK / 4;
/// So many turned blocks fill a part of the first-level cache.
const TURNED_AT_ONCE: usize = 24;

/// A register that multiplies bytes, and holds their sums as `i32`.
///
/// # Safety
/// As for `Vector`.
pub trait Bytes: Vector {
    /// Each quad of `LANES` rows of one block, in the form that `dot` takes.
    unsafe fn turn(items: *const u8, stride: usize) -> [Self; QUADS];
    /// The sum to start a block with.
    unsafe fn start(activations: &Rounded) -> Self;
    unsafe fn dot(self, weights: Self, activations: i32) -> Self;
    unsafe fn to_floats(self) -> Self;
}

/// A block of one token's activations.
#[repr(C)]
pub struct Rounded {
    quads: [i32; QUADS],
    scale: f32,
    /// Makes up for weights that were made unsigned by adding 128.
    pub offset: i32,
}

pub struct Panel {
    pub weights: *const u8,
    /// Those of the panel that follows, to prefetch.
    pub next_weights: *const u8,
    pub blocks: usize,
    pub activations: *const Rounded,
    pub tokens: usize,
    /// With the floats from one token to the next.
    pub output: (*mut f32, usize),
}

#[repr(C)]
struct Turned<V> {
    quads: [V; QUADS],
    scales: [u16; LINE],
}

/// # Safety
/// `to` has room for a block at every `TILE` places.
#[inline(always)]
pub unsafe fn round(activations: &[f32], to: *mut Rounded) {
    // Adding this leaves the nearest whole number in a float's lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    for (at, block) in activations.as_chunks::<BLOCK>().0.iter().enumerate() {
        // By their bits, so that a NaN is the largest, and spoils the scale.
        let largest = block.iter().fold(0, |largest, item| item.abs().to_bits().max(largest));
        let scale = f32::from_bits(largest) / 127.0;
        let factor = if scale.is_normal() { scale.recip() } else { 0.0 };
        let (mut bytes, mut sum) = ([0; BLOCK], 0);
        for (byte, item) in bytes.iter_mut().zip(block) {
            *byte = item.mul_add(factor, ROUNDER).to_bits() as i8;
            sum += i32::from(*byte);
        }
        let quads = std::mem::transmute::<[i8; BLOCK], [i32; QUADS]>(bytes);
        to.add(at * TILE).write(Rounded { quads, scale, offset: -128 * sum });
    }
}

/// # Safety
/// The CPU has `V`, and the panel's pointers are good for its shape.
#[inline(always)]
pub unsafe fn multiply<V: Bytes>(panel: &Panel) {
    let (stride, mut prefetched) = (panel.blocks * BLOCK_BYTES, 0);
    let mut turned = [const { MaybeUninit::<Turned<V>>::uninit() }; TURNED_AT_ONCE];
    for row in (0..LINE).step_by(V::LANES) {
        for first in (0..panel.blocks).step_by(TURNED_AT_ONCE) {
            let count = TURNED_AT_ONCE.min(panel.blocks - first);
            for at in 0..count {
                // From eight places at once, which memory serves faster than one.
                if prefetched < 2 * stride {
                    for place in 0..8 {
                        V::prefetch(
                            panel.next_weights.wrapping_add(place * 2 * stride + prefetched),
                        );
                    }
                    prefetched += 4 * LINE;
                }
                let block = panel.weights.add(row * stride + (first + at) * BLOCK_BYTES);
                let to = turned[at].as_mut_ptr();
                (&raw mut (*to).quads).write(V::turn(block.add(2), stride));
                for lane in 0..V::LANES {
                    let scale = block.add(lane * stride).cast::<u16>().read_unaligned();
                    (&raw mut (*to).scales[lane]).write_volatile(scale);
                }
            }
            let run = Run { panel, turned: turned.as_ptr().cast::<Turned<V>>(), count, row, first };
            let mut token = 0;
            while token < panel.tokens {
                token += match panel.tokens - token {
                    8.. if V::REGISTERS > 16 => run.patch::<8>(token),
                    4.. => run.patch::<4>(token),
                    2.. => run.patch::<2>(token),
                    _ => run.patch::<1>(token),
                };
            }
        }
    }
}

/// `count` turned blocks from `first` on, of `V::LANES` rows from `row` on.
struct Run<'a, V> {
    panel: &'a Panel,
    turned: *const Turned<V>,
    count: usize,
    row: usize,
    first: usize,
}

impl<V: Bytes> Run<'_, V> {
    /// Adds to the output of `TOKENS` tokens, which lie in one tile, and returns their number.
    #[inline(always)]
    unsafe fn patch<const TOKENS: usize>(&self, first_token: usize) -> usize {
        let Panel { blocks, activations, output: (output, stride), .. } = *self.panel;
        let tile = (first_token / TILE * blocks + self.first) * TILE;
        let activations = activations.add(tile + first_token % TILE);
        let output = output.add(first_token * stride + self.row);

        let mut totals = [V::splat(0.0); TOKENS];
        if self.first > 0 {
            for token in 0..TOKENS {
                totals[token] = V::load(output.add(token * stride));
            }
        }
        for block in 0..self.count {
            let weights = self.turned.add(block);
            let rounded = &*activations.add(block * TILE).cast::<[Rounded; TOKENS]>();
            let mut sums = totals;
            for token in 0..TOKENS {
                sums[token] = V::start(&rounded[token]);
            }
            for quad in 0..QUADS {
                for token in 0..TOKENS {
                    sums[token] =
                        sums[token].dot((*weights).quads[quad], rounded[token].quads[quad]);
                }
            }
            let scales = V::load_f16((&raw const (*weights).scales).cast());
            for token in 0..TOKENS {
                let scale = scales.mul(V::splat(rounded[token].scale));
                totals[token] = sums[token].to_floats().mul_add(scale, totals[token]);
            }
        }
        for token in 0..TOKENS {
            totals[token].store(output.add(token * stride));
        }
        TOKENS
    }
}
