//! Products of bytes with AVX2, and with the VNNI of AVX-512.

use std::arch::x86_64::*;

use super::super::vector::Vector;
use super::super::vector::avx2::Avx2;
use super::super::vector::avx512::{Avx512, transpose_quarters};
use super::panel::{Bytes, QUADS, Rounded};

impl Bytes for Avx2 {
    #[inline(always)]
    unsafe fn turn(items: *const u8, stride: usize) -> [Self; QUADS] {
        let mut square = [Self::splat(0.0); QUADS];
        for (row, quads) in square.iter_mut().enumerate() {
            *quads = Self::load(items.add(row * stride).cast());
        }
        Self::transpose(&mut square);
        square
    }

    #[inline(always)]
    unsafe fn start(_: &Rounded) -> Self {
        Self::splat(0.0)
    }

    /// One factor must be unsigned, so the other takes its sign.
    #[inline(always)]
    unsafe fn dot(self, weights: Self, activations: i32) -> Self {
        let weights = _mm256_castps_si256(weights);
        let signed = _mm256_sign_epi8(_mm256_set1_epi32(activations), weights);
        let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), signed);
        let quads = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(self), quads))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        _mm256_cvtepi32_ps(_mm256_castps_si256(self))
    }
}

impl Bytes for Avx512 {
    #[inline(always)]
    unsafe fn turn(items: *const u8, stride: usize) -> [Self; QUADS] {
        let mut quads = [Self::splat(0.0); QUADS];
        for row in 0..4 {
            let upper = unsigned_rows(items.add(row * stride), 4 * stride);
            let lower = unsigned_rows(items.add((row + 8) * stride), 4 * stride);
            quads[row] = _mm512_shuffle_f32x4::<0x88>(upper, lower);
            quads[row + 4] = _mm512_shuffle_f32x4::<0xdd>(upper, lower);
        }
        transpose_quarters(&mut quads);
        quads
    }

    #[inline(always)]
    unsafe fn start(activations: &Rounded) -> Self {
        _mm512_castsi512_ps(_mm512_set1_epi32(activations.offset))
    }

    #[inline(always)]
    unsafe fn dot(self, weights: Self, activations: i32) -> Self {
        let (sum, weights) = (_mm512_castps_si512(self), _mm512_castps_si512(weights));
        _mm512_castsi512_ps(_mm512_dpbusd_epi32(sum, weights, _mm512_set1_epi32(activations)))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        _mm512_cvtepi32_ps(_mm512_castps_si512(self))
    }
}

/// The items of two rows side by side, each with 128 added.
#[inline(always)]
unsafe fn unsigned_rows(items: *const u8, apart: usize) -> Avx512 {
    let first = _mm512_castsi256_si512(_mm256_loadu_si256(items.cast()));
    let both = _mm512_inserti64x4::<1>(first, _mm256_loadu_si256(items.add(apart).cast()));
    _mm512_castsi512_ps(_mm512_xor_si512(both, _mm512_set1_epi8(i8::MIN)))
}
