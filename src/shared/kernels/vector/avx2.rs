//! Eight lanes, with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use super::{LOWEST_POWER, Vector, binary};

pub type Avx2 = __m256;

pub fn is_present() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    binary!(add: _mm256_add_ps, sub: _mm256_sub_ps, mul: _mm256_mul_ps, div: _mm256_div_ps);
    binary!(min: _mm256_min_ps, max: _mm256_max_ps);

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        _mm256_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn splat_f16(bits: u16) -> Self {
        _mm256_cvtph_ps(_mm_set1_epi16(bits as i16))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        _mm256_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> Self {
        _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_nibbles(from: *const u8, shift: u32) -> Self {
        let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
        let shifted = _mm256_srlv_epi32(bytes, _mm256_set1_epi32(shift as i32));
        _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(15)))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm256_storeu_ps(to, self)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        _mm256_fmadd_ps(self, factor, addend)
    }

    #[inline(always)]
    unsafe fn floor(self) -> Self {
        _mm256_floor_ps(self)
    }

    #[inline(always)]
    unsafe fn times_two_to(self, power: Self) -> Self {
        let is_kept = _mm256_cmp_ps::<_CMP_NLT_UQ>(power, Self::splat(LOWEST_POWER));
        let exponent = _mm256_slli_epi32::<23>(_mm256_cvtps_epi32(power));
        let scaled = _mm256_add_epi32(_mm256_castps_si256(self), exponent);
        _mm256_and_ps(is_kept, _mm256_castsi256_ps(scaled))
    }

    #[inline(always)]
    unsafe fn largest_lane(self) -> f32 {
        let four = _mm_max_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self));
        let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
    }

    /// Only the exchange of halves crosses the middle of a register. Two perfect shuffles then
    /// transpose each quarter of the square.
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self]) {
        for at in 0..4 {
            let upper = square[at];
            let lower = square[at + 4];
            square[at] = _mm256_permute2f128_ps::<0x20>(upper, lower);
            square[at + 4] = _mm256_permute2f128_ps::<0x31>(upper, lower);
        }
        for first in [0, 4, 0, 4] {
            let [a, b, c, d] =
                [square[first], square[first + 1], square[first + 2], square[first + 3]];
            square[first] = _mm256_unpacklo_ps(a, c);
            square[first + 1] = _mm256_unpackhi_ps(a, c);
            square[first + 2] = _mm256_unpacklo_ps(b, d);
            square[first + 3] = _mm256_unpackhi_ps(b, d);
        }
    }

    #[inline(always)]
    unsafe fn prefetch(line: *const u8) {
        _mm_prefetch::<_MM_HINT_T1>(line.cast())
    }
}
