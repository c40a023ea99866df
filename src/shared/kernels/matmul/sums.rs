//! The arithmetic of one block: from weights and activations as bytes to a float.

use super::formats::{Factors, Format};
use super::integers::Integers;
use super::unrolled;

/// Activations are kept in units of so many, whatever the size of a block.
pub const UNIT: usize = 32;
const QUADS: usize = UNIT / 4;
/// Of a format whose weights take all eight bits.
pub const BYTE_CENTRE: i32 = 128;

#[repr(C)]
pub struct Rounded {
    pub quads: [i32; QUADS],
    /// For each group, the sum to start from. In a format with minimums, the first holds the sums
    /// of the unit before and of this one instead.
    pub offsets: [i32; 2],
    /// That of its block.
    pub scale: f32,
}

/// Without VNNI, a group of small weights is summed in the two `i16` of a lane. Those may wrap on
/// the way, but what they come to always fits.
pub const fn sums_in_i16<F: Format, const VNNI: bool>() -> bool {
    !VNNI && F::CENTRE != BYTE_CENTRE
}

/// A quad of weights in the form that `add_group` takes. VNNI needs them unsigned.
#[inline(always)]
pub unsafe fn as_factor<V: Integers, F: Format, const VNNI: bool>(quad: V) -> V {
    if VNNI && F::CENTRE == BYTE_CENTRE { quad.xor(V::table([i8::MIN; 16])) } else { quad }
}

/// The same for a group's scale, which is one signed byte of each lane.
#[inline(always)]
pub unsafe fn as_scale<V: Integers, F: Format, const VNNI: bool>(bytes: V, place: usize) -> V {
    let repeated = bytes.pick([Some(place); 4]);
    if sums_in_i16::<F, VNNI>() { repeated.top_bytes_as_i16() } else { repeated.top_bytes_as_i32() }
}

/// The sums of a block, for `TOKENS` inputs and `DEPTH` registers of rows.
pub struct Sums<V, const DEPTH: usize, const TOKENS: usize> {
    totals: [[V; DEPTH]; TOKENS],
    /// The block's first unit in each input.
    inputs: [*const Rounded; TOKENS],
}

impl<V: Integers, const DEPTH: usize, const TOKENS: usize> Sums<V, DEPTH, TOKENS> {
    #[inline(always)]
    pub unsafe fn new(inputs: [*const Rounded; TOKENS]) -> Self {
        Self { totals: [[V::splat_i32(0); DEPTH]; TOKENS], inputs }
    }

    /// `quads` has the weights of this group of the block.
    #[inline(always)]
    pub unsafe fn add_group<F: Format, const VNNI: bool>(
        &mut self,
        group: usize,
        quads: *const [V; DEPTH],
        scales: *const [V; DEPTH],
    ) {
        let unit = group * F::GROUP / QUADS;
        let half = group % (QUADS / F::GROUP);
        let ones = V::splat_i32(0x0001_0001);
        let in_i16 = sums_in_i16::<F, VNNI>();
        let mut sums = [[V::splat_i32(0); DEPTH]; TOKENS];
        if F::CENTRE != 0 && (VNNI || in_i16) {
            for token in 0..TOKENS {
                sums[token] = [V::splat_i32((*self.inputs[token].add(unit)).offsets[half]); DEPTH];
            }
        }
        unrolled!(for quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            if quad < F::GROUP {
                let weights = quads.add(quad).read();
                for token in 0..TOKENS {
                    let input =
                        V::splat_i32((*self.inputs[token].add(unit)).quads[4 * half + quad]);
                    for at in 0..DEPTH {
                        let sum = sums[token][at];
                        sums[token][at] = if VNNI {
                            sum.add_dot_quads(weights[at], input)
                        } else if in_i16 {
                            sum.add_i16(weights[at].dot_bytes(input))
                        } else {
                            sum.add_i32(weights[at].dot_signed_bytes(input).dot_i16(ones))
                        };
                        if TOKENS > 1 {
                            sums[token][at] = sums[token][at].in_order();
                        }
                    }
                }
            }
        });
        for token in 0..TOKENS {
            for at in 0..DEPTH {
                let sum = sums[token][at];
                let scaled = match (in_i16, F::HAS_SCALES) {
                    (true, true) => sum.dot_i16((*scales)[at]),
                    (true, false) => sum.dot_i16(ones),
                    (false, true) => sum.mul_i32((*scales)[at]),
                    (false, false) => sum,
                };
                self.totals[token][at] = self.totals[token][at].add_i32(scaled);
            }
        }
    }

    /// Adds the block's products to `results`.
    #[inline(always)]
    pub unsafe fn finish<F: Format>(
        self,
        factors: *const [Factors<V>; DEPTH],
        results: &mut [[V; DEPTH]; TOKENS],
    ) {
        for token in 0..TOKENS {
            let input = self.inputs[token];
            for at in 0..DEPTH {
                let mut value = self.totals[token][at].i32_to_floats().mul((*factors)[at].scale);
                if F::HAS_MINS {
                    let mut mins = V::splat_i32(0);
                    for pair in 0..4 {
                        let sums = V::splat_i32((*input.add(2 * pair + 1)).offsets[0]);
                        mins = mins.add_i32((*factors)[at].mins[pair].dot_i16(sums));
                    }
                    value = mins.i32_to_floats().mul_add((*factors)[at].min_scale, value);
                }
                results[token][at] = value.mul_add(V::splat((*input).scale), results[token][at]);
            }
        }
    }
}
