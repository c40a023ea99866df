//! The few vector instructions that the kernels are written in.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;

/// A weight below two to this power counts as zero. Far smaller ones are denormal, and very slow.
pub const LOWEST_POWER: f32 = -64.0;

/// A register of `f32`.
///
/// # Safety
/// Every method needs a CPU with the type's instructions. A pointer must be good for `LANES` items.
pub trait Vector: Copy {
    const LANES: usize;
    const REGISTERS: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn splat_f16(bits: u16) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_f16(from: *const u16) -> Self;
    unsafe fn load_i8(from: *const i8) -> Self;
    /// The four bits of each byte that start at bit `shift`.
    unsafe fn load_nibbles(from: *const u8, shift: u32) -> Self;
    unsafe fn store(self, to: *mut f32);

    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    /// With one rounding.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// If `other` is NaN, so is the result.
    unsafe fn min(self, other: Self) -> Self;
    unsafe fn max(self, other: Self) -> Self;
    unsafe fn floor(self) -> Self;
    /// `power` is whole and at most 64. Below `LOWEST_POWER` the result is zero, even for NaN.
    unsafe fn times_two_to(self, power: Self) -> Self;
    unsafe fn largest_lane(self) -> f32;

    /// Of `LANES` vectors.
    unsafe fn transpose(square: &mut [Self]);
    /// Asks for a cache line that will be read soon. Any address will do.
    unsafe fn prefetch(line: *const u8);
}

/// Methods that are one instruction on two vectors.
macro_rules! binary {
    ($($method:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        unsafe fn $method(self, other: Self) -> Self {
            $intrinsic(self, other)
        }
    )*};
}
use binary;
