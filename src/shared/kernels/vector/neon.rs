//! Four lanes, with the NEON that every 64-bit Arm has.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{LOWEST_POWER, Vector, binary};

pub type Neon = float32x4_t;

/// Our oldest Rust has no stable intrinsic for this instruction.
#[inline(always)]
unsafe fn widen(halves: uint16x4_t) -> Neon {
    let floats;
    asm!(
        "fcvtl {0:v}.4s, {1:v}.4h",
        lateout(vreg) floats,
        in(vreg) halves,
        options(pure, nomem, nostack, preserves_flags),
    );
    floats
}

#[inline(always)]
unsafe fn four_bytes(from: *const u8) -> uint8x8_t {
    vreinterpret_u8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()))
}

impl Vector for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    binary!(add: vaddq_f32, sub: vsubq_f32, mul: vmulq_f32, div: vdivq_f32);
    binary!(min: vminq_f32, max: vmaxq_f32);

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        vdupq_n_f32(value)
    }

    #[inline(always)]
    unsafe fn splat_f16(bits: u16) -> Self {
        widen(vdup_n_u16(bits))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        vld1q_f32(from)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        widen(vld1_u16(from))
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> Self {
        let shorts = vmovl_s8(vreinterpret_s8_u8(four_bytes(from.cast())));
        vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts)))
    }

    #[inline(always)]
    unsafe fn load_nibbles(from: *const u8, shift: u32) -> Self {
        let shifted = vshl_u8(four_bytes(from), vdup_n_s8(-(shift as i8)));
        let shorts = vmovl_u8(vand_u8(shifted, vdup_n_u8(15)));
        vcvtq_f32_u32(vmovl_u16(vget_low_u16(shorts)))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        vst1q_f32(to, self)
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        vfmaq_f32(addend, self, factor)
    }

    #[inline(always)]
    unsafe fn floor(self) -> Self {
        vrndmq_f32(self)
    }

    #[inline(always)]
    unsafe fn times_two_to(self, power: Self) -> Self {
        let is_dropped = vcltq_f32(power, Self::splat(LOWEST_POWER));
        let exponent = vreinterpretq_u32_s32(vshlq_n_s32::<23>(vcvtq_s32_f32(power)));
        let scaled = vaddq_u32(vreinterpretq_u32_f32(self), exponent);
        vreinterpretq_f32_u32(vbicq_u32(scaled, is_dropped))
    }

    #[inline(always)]
    unsafe fn largest_lane(self) -> f32 {
        vmaxvq_f32(self)
    }

    /// Two perfect shuffles of the rows turn them into the columns.
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self]) {
        for _ in 0..2 {
            let [a, b, c, d] = [square[0], square[1], square[2], square[3]];
            square[0] = vzip1q_f32(a, c);
            square[1] = vzip2q_f32(a, c);
            square[2] = vzip1q_f32(b, d);
            square[3] = vzip2q_f32(b, d);
        }
    }

    #[inline(always)]
    unsafe fn prefetch(line: *const u8) {
        asm!("prfm pldl2keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
    }
}
