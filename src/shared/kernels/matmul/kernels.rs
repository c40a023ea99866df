//! The inner loops, compiled once for each instruction set and each format.

use super::super::{Instructions, compiled, vector};
use super::formats::{self, Quant, with_formats};
use super::panel::{self, Panel};
use super::sums::Rounded;

/// There are only those that this CPU can run.
pub struct Kernels {
    pub instructions: Instructions,
    /// The rows of a panel.
    pub(super) height: usize,
    /// Asks for so many bytes.
    pub(super) prefetch: unsafe fn(*const u8, usize),
    /// In the order of `Quant`.
    formats: Vec<Kernel>,
}

pub(super) struct Kernel {
    pub round: unsafe fn(&[f32], *mut Rounded),
    pub multiply: unsafe fn(&Panel),
}

macro_rules! kernels {
    ($instructions:ident, $features:literal, $vector:ident, $vnni:literal, $tokens:literal, [$($format:ident),*]) => {
        Kernels {
            instructions: Instructions::$instructions,
            height: panel::DEPTH * <$vector as vector::Vector>::LANES,
            prefetch: compiled!($features, panel::prefetch_bytes::<$vector>, start: *const u8, bytes: usize),
            formats: vec![$(Kernel {
                round: compiled!($features, super::x86::round::<formats::$format, $vnni>, from: &[f32], to: *mut Rounded),
                multiply: compiled!($features, panel::multiply::<$vector, formats::$format, $vnni, $tokens>, panel: &Panel),
            }),*],
        }
    };
}

impl Kernels {
    /// With the fastest last.
    pub fn available() -> Vec<Self> {
        #[allow(unused_mut)]
        let mut available = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if vector::avx2::is_present() {
            use vector::avx2::Avx2;
            use vector::avx512::Avx512;
            available.push(with_formats!(kernels, Avx2, "avx2,fma,f16c", Avx2, false, 4));
            if is_x86_feature_detected!("avxvnni") {
                available.push(with_formats!(
                    kernels,
                    AvxVnni,
                    "avx2,fma,f16c,avxvnni",
                    Avx2,
                    true,
                    5
                ));
            }
            if is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw") {
                available.push(with_formats!(
                    kernels,
                    Avx512,
                    "avx512bw,avx512vnni",
                    Avx512,
                    true,
                    6
                ));
            }
        }
        available
    }

    pub(super) fn of(&self, quant: Quant) -> &Kernel {
        &self.formats[quant as usize]
    }
}
