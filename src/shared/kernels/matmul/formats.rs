//! How each quant keeps its weights in a block.
//!
//! A weight is its block's scale, times its group's, times a number less the format's centre. Q4_K
//! and Q5_K then take off a minimum for each 32 weights.

use super::integers::Integers;
use super::sums::BYTE_CENTRE;
use super::unrolled;

/// Calls `$apply!` with the names of all formats.
macro_rules! with_formats {
    ($apply:ident $(, $argument:tt)*) => {
        $apply!($($argument,)* [Q4_0, Q5_0, Q8_0, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Mxfp4])
    };
}
pub(super) use with_formats;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Quant {
    Q4_0,
    Q5_0,
    Q8_0,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

impl Quant {
    pub fn block_weights(self) -> usize {
        self.block().0
    }

    pub fn row_bytes(self, width: usize) -> usize {
        let (weights, bytes) = self.block();
        width / weights * bytes
    }

    fn block(self) -> (usize, usize) {
        macro_rules! sizes {
            ([$($format:ident),*]) => {
                match self { $(Self::$format => ($format::WEIGHTS, $format::BYTES),)* }
            };
        }
        with_formats!(sizes)
    }
}

pub trait Format {
    /// Of a block.
    const WEIGHTS: usize;
    const BYTES: usize;
    /// The quads that are summed before they are scaled: as many as have one scale and fit an `i16`.
    const GROUP: usize = 8;
    /// What its unsigned numbers have in excess. With `BYTE_CENTRE` they are signed instead.
    const CENTRE: i32;
    const HAS_SCALES: bool = Self::WEIGHTS == 256;
    const HAS_MINS: bool = false;

    /// Gives the sink every group of the blocks, in any order.
    ///
    /// # Safety
    /// The CPU has `V`, and there are `V::LANES` rows.
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V>;
}

/// The same block in several rows.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub first: *const u8,
    pub row_bytes: usize,
}

pub trait Sink<V> {
    /// The group's scale, if it has one, is the byte at `place` in each lane of `scales`.
    unsafe fn take<const QUADS: usize>(
        &mut self,
        group: usize,
        quads: [V; QUADS],
        scales: V,
        place: usize,
    );
}

/// What holds for a whole block.
#[derive(Clone, Copy)]
pub struct Factors<V> {
    pub scale: V,
    /// The negative of what the minimums are multiplied by.
    pub min_scale: V,
    /// In pairs of `i16`.
    pub mins: [V; 4],
}

impl Blocks {
    /// Sixteen bytes of each.
    #[inline(always)]
    unsafe fn at<V: Integers>(self, offset: usize) -> [V; 4] {
        V::turn(self.first.add(offset), self.row_bytes)
    }

    /// The numbers in the lower halves of 16 bytes, and then those in the upper.
    #[inline(always)]
    unsafe fn nibbles<V: Integers>(self, offset: usize) -> [V; 8] {
        let packed = self.at::<V>(offset);
        let mut quads = [packed[0]; 8];
        for at in 0..8 {
            quads[at] = packed[at % 4].bits(-4 * (at / 4) as i32, 0x0f);
        }
        quads
    }

    /// The same, for numbers that stand for entries of a table.
    #[inline(always)]
    unsafe fn entries<V: Integers>(self, offset: usize, table: [i8; 16]) -> [V; 8] {
        let mut quads = self.nibbles::<V>(offset);
        for at in 0..8 {
            quads[at] = V::table(table).look_up(quads[at]);
        }
        quads
    }
}

impl<V: Integers> Factors<V> {
    #[inline(always)]
    unsafe fn of(scale: V) -> Self {
        Self { scale, min_scale: V::splat(0.0), mins: [V::splat(0.0); 4] }
    }

    /// For blocks that are one group, and begin with their scale as an `f16`.
    #[inline(always)]
    unsafe fn of_one_group(blocks: Blocks, quads: [V; 8], sink: &mut impl Sink<V>) -> Self {
        sink.take(0, quads, quads[0], 0);
        Self::of(blocks.at::<V>(0)[0].f16_to_floats())
    }
}

/// A scale, and 16 bytes of nibbles.
pub struct Q4_0;

impl Format for Q4_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 18;
    const CENTRE: i32 = 8;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        Factors::of_one_group(blocks, blocks.nibbles(2), sink)
    }
}

/// A scale, the fifth bit of each number, and nibbles. K-quants have it where rows are not whole blocks.
pub struct Q5_0;

impl Format for Q5_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 22;
    const CENTRE: i32 = 16;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        // Turns four bits into the fifth bit of four bytes.
        let spreader = V::splat_i32(0x0204_0810);
        let fifth_bits = blocks.at::<V>(2)[0];
        let mut quads = blocks.nibbles::<V>(6);
        for at in 0..8 {
            let four = fifth_bits.shift(-4 * at as i32).and(V::splat_i32(0x0f));
            quads[at] = quads[at].or(four.mul_i32(spreader).bits(0, 0x10));
        }
        Factors::of_one_group(blocks, quads, sink)
    }
}

/// A scale, and signed bytes.
pub struct Q8_0;

impl Format for Q8_0 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 34;
    const CENTRE: i32 = BYTE_CENTRE;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        let [a, b, c, d] = blocks.at(2);
        let [e, f, g, h] = blocks.at(18);
        Factors::of_one_group(blocks, [a, b, c, d, e, f, g, h], sink)
    }
}

/// Q4_K and Q5_K begin with a scale for the scales and one for the minimums. Eight of each follow, of
/// six bits: the first four in a byte each, and the others in a nibble and those bytes' top bits.
#[inline(always)]
unsafe fn scales_and_mins<V: Integers>(blocks: Blocks) -> ([V; 2], Factors<V>) {
    let [floats, scales, mins, nibbles] = blocks.at::<V>(0);
    let later_scales = nibbles.bits(0, 0x0f).or(scales.bits(-2, 0x30));
    let mins = [mins.bits(0, 0x3f), nibbles.bits(-4, 0x0f).or(mins.bits(-2, 0x30))];
    let mut pairs = [floats; 4];
    for at in 0..4 {
        pairs[at] = mins[at / 2].pick([Some(at % 2 * 2), None, Some(at % 2 * 2 + 1), None]);
    }
    let min_scale = floats.shift(-16).f16_to_floats().xor(V::splat(-0.0));
    let factors = Factors { scale: floats.f16_to_floats(), min_scale, mins: pairs };
    ([scales.bits(0, 0x3f), later_scales], factors)
}

/// Each 32 bytes hold one group in their lower halves, and the next in their upper.
pub struct Q4K;

impl Format for Q4K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 144;
    const CENTRE: i32 = 0;
    const HAS_MINS: bool = true;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        let (scales, factors) = scales_and_mins::<V>(blocks);
        unrolled!(for pair in [0, 1, 2, 3] {
            let [a, b, c, d, e, f, g, h] = blocks.nibbles(16 + 32 * pair);
            let [i, j, k, l, m, n, o, p] = blocks.nibbles(32 + 32 * pair);
            sink.take(2 * pair, [a, b, c, d, i, j, k, l], scales[pair / 2], pair % 2 * 2);
            sink.take(2 * pair + 1, [e, f, g, h, m, n, o, p], scales[pair / 2], pair % 2 * 2 + 1);
        });
        factors
    }
}

/// As Q4_K, after 32 bytes that have a fifth bit for each of the eight times 32 weights.
pub struct Q5K;

impl Format for Q5K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 176;
    const GROUP: usize = 4;
    const CENTRE: i32 = 0;
    const HAS_MINS: bool = true;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        let (scales, factors) = scales_and_mins::<V>(blocks);
        unrolled!(for half in [0, 1] {
            let fifth_bits = blocks.at::<V>(16 + 16 * half);
            unrolled!(for pair in [0, 1, 2, 3] {
                let packed = blocks.at::<V>(48 + 32 * pair + 16 * half);
                for nibble in 0..2 {
                    let unit = 2 * pair + nibble;
                    let mut quads = packed;
                    for at in 0..4 {
                        let fifth = fifth_bits[at].bits(4 - unit as i32, 0x10);
                        quads[at] = packed[at].bits(-4 * nibble as i32, 0x0f).or(fifth);
                    }
                    sink.take(2 * unit + half, quads, scales[unit / 4], unit % 4);
                }
            });
        });
        factors
    }
}

/// The nibbles, the top two bits, a signed scale for each 16 weights, and the block's scale. Each
/// 128 weights have 64 bytes of nibbles, with the first 64 weights in their lower halves.
pub struct Q6K;

impl Format for Q6K {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 210;
    const GROUP: usize = 4;
    const CENTRE: i32 = 32;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        let scales = blocks.at::<V>(192);
        unrolled!(for part in [0, 1] {
            unrolled!(for half in [0, 1] {
                let top_bits = blocks.at::<V>(128 + 32 * part + 16 * half);
                unrolled!(for pair in [0, 1] {
                    let packed = blocks.at::<V>(64 * part + 32 * pair + 16 * half);
                    for nibble in 0..2 {
                        let unit = 2 * nibble + pair;
                        let mut quads = packed;
                        for at in 0..4 {
                            let top = top_bits[at].bits(4 - 2 * unit as i32, 0x30);
                            quads[at] = packed[at].bits(-4 * nibble as i32, 0x0f).or(top);
                        }
                        let group = 8 * part + 2 * unit + half;
                        sink.take(group, quads, scales[group / 4], group % 4);
                    }
                });
            });
        });
        Factors::of(blocks.at::<V>(194)[3].shift(-16).f16_to_floats())
    }
}

const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// As Q4_0, with a table.
pub struct Iq4Nl;

impl Format for Iq4Nl {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 18;
    const CENTRE: i32 = BYTE_CENTRE;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        Factors::of_one_group(blocks, blocks.entries(2, IQ4_VALUES), sink)
    }
}

/// A scale, the top two bits of eight scales around 32, their nibbles, and eight groups as in IQ4_NL.
pub struct Iq4Xs;

impl Format for Iq4Xs {
    const WEIGHTS: usize = 256;
    const BYTES: usize = 136;
    const CENTRE: i32 = BYTE_CENTRE;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        let [head, nibbles, ..] = blocks.at::<V>(0);
        unrolled!(for group in [0, 1, 2, 3, 4, 5, 6, 7] {
            let top = head.bits(-12 - 2 * group as i32, 0x30);
            let scale = nibbles.bits(-4 * group as i32, 0x0f).or(top).add_i32(V::splat_i32(-32));
            sink.take(group, blocks.entries(8 + 16 * group, IQ4_VALUES), scale, 0);
        });
        Factors::of(head.f16_to_floats())
    }
}

/// The exponent of a scale, and nibbles that are floats of four bits.
pub struct Mxfp4;

impl Format for Mxfp4 {
    const WEIGHTS: usize = 32;
    const BYTES: usize = 17;
    const CENTRE: i32 = 12;

    #[inline(always)]
    unsafe fn unpack<V: Integers>(blocks: Blocks, sink: &mut impl Sink<V>) -> Factors<V> {
        // Twice each float, and the centre.
        const VALUES: [i8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
        let quads = blocks.entries::<V>(1, VALUES);
        sink.take(0, quads, quads[0], 0);
        Factors::of(blocks.at::<V>(0)[0].shift(24).shift(-1).mul(V::splat(0.5)))
    }
}
