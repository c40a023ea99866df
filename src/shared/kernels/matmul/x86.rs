//! Whole numbers with AVX2 and AVX-512, and the rounding of activations.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::super::vector::avx2::Avx2;
use super::super::vector::avx512::{Avx512, transpose_quarters};
use super::formats::Format;
use super::integers::Integers;
use super::sums::{Rounded, UNIT, sums_in_i16};

/// Methods that are one instruction, on the same bits as whole numbers.
macro_rules! on_bits {
    ($to:ident, $from:ident: $($method:ident($($other:ident),*) = $instruction:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $method(self, $($other: Self),*) -> Self {
            $from($instruction($to(self), $($to($other)),*))
        }
    )*};
}

impl Integers for Avx2 {
    on_bits! { _mm256_castps_si256, _mm256_castsi256_ps:
        and(other) = _mm256_and_si256;
        or(other) = _mm256_or_si256;
        xor(other) = _mm256_xor_si256;
        top_bytes_as_i16() = _mm256_srai_epi16::<8>;
        top_bytes_as_i32() = _mm256_srai_epi32::<24>;
        look_up(places) = _mm256_shuffle_epi8;
        add_i16(other) = _mm256_add_epi16;
        add_i32(other) = _mm256_add_epi32;
        mul_i32(other) = _mm256_mullo_epi32;
        dot_bytes(signed) = _mm256_maddubs_epi16;
        dot_i16(other) = _mm256_madd_epi16;
        add_dot_quads(unsigned, signed) = _mm256_dpbusd_avx_epi32;
    }

    #[inline(always)]
    unsafe fn splat_i32(value: i32) -> Self {
        _mm256_castsi256_ps(_mm256_set1_epi32(value))
    }

    #[inline(always)]
    unsafe fn table(bytes: [i8; 16]) -> Self {
        transmute([bytes; 2])
    }

    #[inline(always)]
    unsafe fn turn(first: *const u8, row_bytes: usize) -> [Self; 4] {
        let mut rows = [_mm256_setzero_ps(); 4];
        for row in 0..4 {
            let lower = first.add(row * row_bytes);
            rows[row] = _mm256_loadu2_m128(lower.add(4 * row_bytes).cast(), lower.cast());
        }
        for _ in 0..2 {
            let [a, b, c, d] = rows;
            rows = [
                _mm256_unpacklo_ps(a, c),
                _mm256_unpackhi_ps(a, c),
                _mm256_unpacklo_ps(b, d),
                _mm256_unpackhi_ps(b, d),
            ];
        }
        rows
    }

    #[inline(always)]
    unsafe fn shift(self, bits: i32) -> Self {
        let count = _mm256_set1_epi32(bits.abs());
        let lanes = _mm256_castps_si256(self);
        let shifted = if bits < 0 {
            _mm256_srlv_epi32(lanes, count)
        } else {
            _mm256_sllv_epi32(lanes, count)
        };
        _mm256_castsi256_ps(shifted)
    }

    /// One factor must be unsigned, so the other takes its sign.
    #[inline(always)]
    unsafe fn dot_signed_bytes(self, signed: Self) -> Self {
        let own = _mm256_castps_si256(self);
        let other = _mm256_sign_epi8(_mm256_castps_si256(signed), own);
        _mm256_castsi256_ps(_mm256_maddubs_epi16(_mm256_abs_epi8(own), other))
    }

    #[inline(always)]
    unsafe fn i32_to_floats(self) -> Self {
        _mm256_cvtepi32_ps(_mm256_castps_si256(self))
    }

    #[inline(always)]
    unsafe fn f16_to_floats(self) -> Self {
        let halves = self.look_up(Self::table([0, 1, 4, 5, 8, 9, 12, 13, 0, 0, 0, 0, 0, 0, 0, 0]));
        let together = _mm256_permute4x64_epi64::<0b1000>(_mm256_castps_si256(halves));
        _mm256_cvtph_ps(_mm256_castsi256_si128(together))
    }

    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn in_order(mut self) -> Self {
        asm!("/* {} */", inout(ymm_reg) self, options(nomem, nostack, preserves_flags));
        self
    }
}

impl Integers for Avx512 {
    on_bits! { _mm512_castps_si512, _mm512_castsi512_ps:
        and(other) = _mm512_and_si512;
        or(other) = _mm512_or_si512;
        xor(other) = _mm512_xor_si512;
        top_bytes_as_i16() = _mm512_srai_epi16::<8>;
        top_bytes_as_i32() = _mm512_srai_epi32::<24>;
        look_up(places) = _mm512_shuffle_epi8;
        add_i16(other) = _mm512_add_epi16;
        add_i32(other) = _mm512_add_epi32;
        mul_i32(other) = _mm512_mullo_epi32;
        dot_bytes(signed) = _mm512_maddubs_epi16;
        dot_i16(other) = _mm512_madd_epi16;
        add_dot_quads(unsigned, signed) = _mm512_dpbusd_epi32;
    }

    #[inline(always)]
    unsafe fn splat_i32(value: i32) -> Self {
        _mm512_castsi512_ps(_mm512_set1_epi32(value))
    }

    #[inline(always)]
    unsafe fn table(bytes: [i8; 16]) -> Self {
        transmute([bytes; 4])
    }

    /// In assembly, since the compiler would load a whole block ahead, and spill it and its addresses.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn turn(first: *const u8, row_bytes: usize) -> [Self; 4] {
        let mut rows = [_mm512_setzero_ps(); 4];
        asm!(
            "vbroadcastf32x4 {a}, [{row}]",
            "vbroadcastf32x4 {b}, [{row} + {one}]",
            "vbroadcastf32x4 {c}, [{row} + 2 * {one}]",
            "vbroadcastf32x4 {d}, [{row} + {three}]",
            ".irp quarter, 1, 2, 3",
            "lea {row}, [{row} + 4 * {one}]",
            r"vinsertf32x4 {a}, {a}, [{row}], \quarter",
            r"vinsertf32x4 {b}, {b}, [{row} + {one}], \quarter",
            r"vinsertf32x4 {c}, {c}, [{row} + 2 * {one}], \quarter",
            r"vinsertf32x4 {d}, {d}, [{row} + {three}], \quarter",
            ".endr",
            row = inout(reg) first => _,
            one = in(reg) row_bytes,
            three = in(reg) 3 * row_bytes,
            a = out(zmm_reg) rows[0],
            b = out(zmm_reg) rows[1],
            c = out(zmm_reg) rows[2],
            d = out(zmm_reg) rows[3],
            options(readonly, nostack, preserves_flags),
        );
        transpose_quarters(&mut rows);
        rows
    }

    #[inline(always)]
    unsafe fn shift(self, bits: i32) -> Self {
        let count = _mm512_set1_epi32(bits.abs());
        let lanes = _mm512_castps_si512(self);
        let shifted = if bits < 0 {
            _mm512_srlv_epi32(lanes, count)
        } else {
            _mm512_sllv_epi32(lanes, count)
        };
        _mm512_castsi512_ps(shifted)
    }

    #[inline(always)]
    unsafe fn dot_signed_bytes(self, signed: Self) -> Self {
        let own = _mm512_castps_si512(self);
        let other = _mm512_castps_si512(signed);
        let other =
            _mm512_mask_sub_epi8(other, _mm512_movepi8_mask(own), _mm512_setzero_si512(), other);
        _mm512_castsi512_ps(_mm512_maddubs_epi16(_mm512_abs_epi8(own), other))
    }

    #[inline(always)]
    unsafe fn i32_to_floats(self) -> Self {
        _mm512_cvtepi32_ps(_mm512_castps_si512(self))
    }

    #[inline(always)]
    unsafe fn f16_to_floats(self) -> Self {
        _mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_castps_si512(self)))
    }

    /// It is used only with VNNI, whose sums cannot be regrouped.
    #[inline(always)]
    unsafe fn in_order(self) -> Self {
        self
    }
}

/// # Safety
/// The CPU has AVX2. The activations are whole blocks, and `to` has room for their units.
#[inline(always)]
pub unsafe fn round<F: Format, const VNNI: bool>(activations: &[f32], mut to: *mut Rounded) {
    for block in activations.chunks_exact(F::WEIGHTS) {
        // By their bits, so that a NaN is the largest, and spoils the scale.
        let largest = block.iter().fold(0, |largest, item| item.abs().to_bits().max(largest));
        let scale = f32::from_bits(largest) / 127.0;
        let factor = if scale.is_normal() { scale.recip() } else { 0.0 };
        let mut earlier_sum = 0;
        for (at, unit) in block.as_chunks::<UNIT>().0.iter().enumerate() {
            let quads = to_bytes(unit, factor);
            let halves = sums_of_halves(quads);
            let whole = [halves[0][0] + halves[1][0], halves[0][1] + halves[1][1]];
            let offsets = if F::HAS_MINS {
                let sum = whole[0] + whole[1];
                let pair = [if at % 2 == 1 { earlier_sum } else { 0 }, sum];
                earlier_sum = sum;
                [transmute::<[i16; 2], i32>(pair), 0]
            } else if F::GROUP == 4 {
                [uncentring::<F, VNNI>(halves[0]), uncentring::<F, VNNI>(halves[1])]
            } else {
                [uncentring::<F, VNNI>(whole), 0]
            };
            to.write(Rounded { quads: transmute::<__m256i, [i32; 8]>(quads), offsets, scale });
            to = to.add(1);
        }
    }
}

#[inline(always)]
unsafe fn to_bytes(unit: &[f32; UNIT], factor: f32) -> __m256i {
    let mut whole = [_mm256_setzero_si256(); 4];
    for at in 0..4 {
        let floats = _mm256_loadu_ps(unit.as_ptr().add(8 * at));
        whole[at] = _mm256_cvtps_epi32(_mm256_mul_ps(floats, _mm256_set1_ps(factor)));
    }
    let [a, b, c, d] = whole;
    let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
    _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

/// For each four quads, the sum of their first two bytes, and that of their last two.
#[inline(always)]
unsafe fn sums_of_halves(quads: __m256i) -> [[i16; 2]; 2] {
    let pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), quads);
    let twos = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b01_00_11_10>(pairs));
    let fours = _mm256_add_epi16(twos, _mm256_shuffle_epi32::<0b10_11_00_01>(twos));
    let lanes = transmute::<__m256i, [[i16; 2]; 8]>(fours);
    [lanes[0], lanes[4]]
}

/// What takes a format's centre out of a group's sums again.
#[inline(always)]
fn uncentring<F: Format, const VNNI: bool>(sums: [i16; 2]) -> i32 {
    let [lower, upper] = sums.map(|sum| -F::CENTRE * i32::from(sum));
    if sums_in_i16::<F, VNNI>() { upper << 16 | lower & 0xffff } else { lower + upper }
}
