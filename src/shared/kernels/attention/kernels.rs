//! The inner loops, compiled once for each instruction set.

use super::super::Instructions;
use super::product::{self, Product};
use super::rows::{self, Tile};
use super::softmax::{self, Scores};
use super::{TILE, compiled, vector};

/// There are only those that this CPU can run, so only a `Tile`'s pointers are left to be unsafe.
pub struct Kernels {
    pub instructions: Instructions,
    pub(super) widen: unsafe fn(Tile, &mut [f32]),
    pub(super) widen_transposed: unsafe fn(Tile, &mut [f32]),
    pub(super) widen_mask: unsafe fn(&[u16; TILE], &mut [f32; TILE]),
    pub(super) by_floats: unsafe fn(&mut Product, (&[f32], usize)),
    pub(super) by_tile: unsafe fn(&mut Product, Tile),
    pub(super) by_transposed_tile: unsafe fn(&mut Product, Tile),
    pub(super) weigh: unsafe fn(Scores, &mut [f32]),
    pub(super) merge: unsafe fn(&mut [f32], &[f32], usize),
}

macro_rules! kernels {
    ($instructions:ident, $features:literal, $vector:ty) => {
        Kernels {
            instructions: Instructions::$instructions,
            widen: compiled!($features, rows::widen::<$vector>, tile: Tile, to: &mut [f32]),
            widen_transposed: compiled!($features, rows::widen_transposed::<$vector>, tile: Tile, to: &mut [f32]),
            widen_mask: compiled!($features, rows::widen_mask::<$vector>, mask: &[u16; TILE], to: &mut [f32; TILE]),
            by_floats: compiled!($features, product::by_floats::<$vector>, product: &mut Product, right: (&[f32], usize)),
            by_tile: compiled!($features, product::by_tile::<$vector>, product: &mut Product, right: Tile),
            by_transposed_tile: compiled!($features, product::by_transposed_tile::<$vector>, product: &mut Product, right: Tile),
            weigh: compiled!($features, softmax::weigh::<$vector>, scores: Scores, tallies: &mut [f32]),
            merge: compiled!($features, softmax::merge, totals: &mut [f32], later: &[f32], width: usize),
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
}
