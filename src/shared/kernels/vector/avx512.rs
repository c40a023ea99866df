//! Sixteen lanes, with AVX-512F.

use std::arch::x86_64::*;

use super::{LOWEST_POWER, Vector, binary};

pub type Avx512 = __m512;

impl Vector for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    binary!(add: _mm512_add_ps, sub: _mm512_sub_ps, mul: _mm512_mul_ps, div: _mm512_div_ps);
    binary!(min: _mm512_min_ps, max: _mm512_max_ps);

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm512_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn splat_f16(bits: u16) -> Self {
        _mm512_cvtph_ps(_mm256_set1_epi16(bits as i16))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // This form can read memory itself, which saves a shuffle.
        _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> Self {
        _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_nibbles(from: *const u8, shift: u32) -> Self {
        let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        let shifted = _mm512_srlv_epi32(bytes, _mm512_set1_epi32(shift as i32));
        _mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32(15)))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm512_storeu_ps(to, self)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        _mm512_fmadd_ps(self, factor, addend)
    }

    #[inline(always)]
    unsafe fn floor(self) -> Self {
        _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self)
    }

    #[inline(always)]
    unsafe fn times_two_to(self, power: Self) -> Self {
        let is_kept = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(power, Self::splat(LOWEST_POWER));
        _mm512_maskz_scalef_ps(is_kept, self, power)
    }

    #[inline(always)]
    unsafe fn largest_lane(self) -> f32 {
        _mm512_reduce_max_ps(self)
    }

    /// As a square of four by four small squares: first their places, and then each within itself.
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self]) {
        for first in [0, 1, 2, 3, 0, 1, 2, 3] {
            let [a, b, c, d] =
                [square[first], square[first + 4], square[first + 8], square[first + 12]];
            square[first] = _mm512_shuffle_f32x4::<0x88>(a, b);
            square[first + 4] = _mm512_shuffle_f32x4::<0x88>(c, d);
            square[first + 8] = _mm512_shuffle_f32x4::<0xdd>(a, b);
            square[first + 12] = _mm512_shuffle_f32x4::<0xdd>(c, d);
        }
        transpose_quarters(square);
    }

    #[inline(always)]
    unsafe fn prefetch(line: *const u8) {
        _mm_prefetch::<_MM_HINT_T1>(line.cast())
    }
}

/// In each four vectors, transposes the squares that their quarters make, by two perfect shuffles.
///
/// # Safety
/// The CPU has AVX-512F.
#[inline(always)]
pub unsafe fn transpose_quarters(vectors: &mut [Avx512]) {
    for four in vectors.as_chunks_mut().0 {
        for _ in 0..2 {
            let [a, b, c, d] = *four;
            *four = [
                _mm512_unpacklo_ps(a, c),
                _mm512_unpackhi_ps(a, c),
                _mm512_unpacklo_ps(b, d),
                _mm512_unpackhi_ps(b, d),
            ];
        }
    }
}
