//! The instructions on whole numbers that the products are written in.

use super::super::vector::Vector;

/// A register whose lanes are also an `i32`, two `i16` or a *quad* of four bytes.
///
/// # Safety
/// As for `Vector`.
pub trait Integers: Vector {
    unsafe fn splat_i32(value: i32) -> Self;
    /// The same 16 bytes in every four lanes.
    unsafe fn table(bytes: [i8; 16]) -> Self;
    /// The four quads at `first` in each of `LANES` rows, with a row in each lane.
    unsafe fn turn(first: *const u8, row_bytes: usize) -> [Self; 4];

    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    /// Of each lane, to the left or, if `bits` is negative, to the right. It fills with zeros.
    unsafe fn shift(self, bits: i32) -> Self;
    /// The top byte of each `i16`, and of each `i32`, as that.
    unsafe fn top_bytes_as_i16(self) -> Self;
    unsafe fn top_bytes_as_i32(self) -> Self;
    /// For each byte of `places`, that one of its own 16 bytes, or zero if it is negative.
    unsafe fn look_up(self, places: Self) -> Self;

    unsafe fn add_i16(self, other: Self) -> Self;
    unsafe fn add_i32(self, other: Self) -> Self;
    unsafe fn mul_i32(self, other: Self) -> Self;
    /// Unsigned bytes times signed ones, summed in pairs as `i16`.
    unsafe fn dot_bytes(self, signed: Self) -> Self;
    /// The same for two signed ones, of which the second is never -128.
    unsafe fn dot_signed_bytes(self, signed: Self) -> Self;
    /// The two products of each lane's `i16`, summed.
    unsafe fn dot_i16(self, other: Self) -> Self;
    /// Adds the four products of each lane's bytes. It needs VNNI.
    unsafe fn add_dot_quads(self, unsigned: Self, signed: Self) -> Self;

    unsafe fn i32_to_floats(self) -> Self;
    /// The lower half of each lane.
    unsafe fn f16_to_floats(self) -> Self;

    /// Itself, but keeps the compiler from regrouping the sums around it, which would spill them.
    unsafe fn in_order(self) -> Self;

    /// In each byte, the bits of `mask` after a shift.
    #[inline(always)]
    unsafe fn bits(self, shift: i32, mask: u8) -> Self {
        self.shift(shift).and(Self::splat_i32(i32::from_ne_bytes([mask; 4])))
    }

    /// Makes each lane of these of its own bytes. A place of `None` gives zero.
    #[inline(always)]
    unsafe fn pick(self, places: [Option<usize>; 4]) -> Self {
        let mut bytes = [0; 4];
        for at in 0..4 {
            bytes[at] = places[at].unwrap_or(0x80) as u8;
        }
        let lanes = Self::table([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]);
        self.look_up(lanes.or(Self::splat_i32(i32::from_le_bytes(bytes))))
    }
}
