//! Reads keys and values as ggml stores them, and widens them to `f32`.

use super::vector::Vector;
use super::{LINE, TILE};

/// A tensor as rows, each of one head.
#[derive(Clone, Copy)]
pub struct Rows {
    pub data: *const u8,
    /// In items.
    pub width: usize,
    /// In bytes, from one cell or token to the next.
    pub stride: usize,
    pub head_stride: usize,
}

impl Rows {
    #[inline(always)]
    pub(super) fn row(self, at: usize, head: usize) -> *const u8 {
        self.data.wrapping_add(at * self.stride + head * self.head_stride)
    }
}

/// A quantised block is an `f16` scale and 32 items. In `Q4_0` the low bits of its bytes come first.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    F16,
    Q8_0,
    Q4_0,
}

const BLOCK: usize = 32;

impl Encoding {
    #[inline(always)]
    pub(super) fn bytes(self, items: usize) -> usize {
        match self {
            Self::F16 => 2 * items,
            Self::Q8_0 => items / BLOCK * (2 + BLOCK),
            Self::Q4_0 => items / BLOCK * (2 + BLOCK / 2),
        }
    }

    /// # Safety
    /// `at` is a multiple of `V::LANES`, and within the row.
    #[inline(always)]
    pub(super) unsafe fn load<V: Vector>(self, row: *const u8, at: usize) -> V {
        let block = row.add(self.bytes(at));
        let items = match self {
            Self::F16 => return V::load_f16(block.cast()),
            Self::Q8_0 => V::load_i8(block.add(2 + at % BLOCK).cast()),
            Self::Q4_0 => {
                let shift = if at % BLOCK < BLOCK / 2 { 0 } else { 4 };
                V::load_nibbles(block.add(2 + at % (BLOCK / 2)), shift).sub(V::splat(8.0))
            }
        };
        items.mul(V::splat_f16(block.cast::<u16>().read_unaligned()))
    }

    /// The first `V::LANES` vectors each hold one item, from `at` on, of as many `rows`.
    ///
    /// # Safety
    /// As for `load`.
    #[inline(always)]
    pub(super) unsafe fn load_transposed<V: Vector>(
        self,
        rows: &[*const u8; LINE],
        at: usize,
    ) -> [V; LINE] {
        let mut square = [V::splat(0.0); LINE];
        for lane in 0..V::LANES {
            square[lane] = self.load(rows[lane], at);
        }
        V::transpose(&mut square[..V::LANES]);
        square
    }
}

/// One head's rows in the cells of a tile.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub rows: Rows,
    pub encoding: Encoding,
    pub head: usize,
    /// A short tile repeats its last cell.
    pub cells: &'a [u32; TILE],
}

impl Tile<'_> {
    #[inline(always)]
    pub fn row(self, at: usize) -> *const u8 {
        self.rows.row(self.cells[at] as usize, self.head)
    }

    /// Of `V::LANES` rows.
    #[inline(always)]
    pub fn starts<V: Vector>(self, first: usize) -> [*const u8; LINE] {
        std::array::from_fn(|lane| self.row(first + lane % V::LANES))
    }
}

/// Calls `$function` with a constant encoding, so that each gets a loop of its own.
macro_rules! by_encoding {
    ($function:expr, $tile:ident, $other:ident) => {{
        use super::Encoding::{F16, Q4_0, Q8_0};
        match $tile.encoding {
            F16 => $function(Tile { encoding: F16, ..$tile }, $other),
            Q8_0 => $function(Tile { encoding: Q8_0, ..$tile }, $other),
            Q4_0 => $function(Tile { encoding: Q4_0, ..$tile }, $other),
        }
    }};
}
pub(super) use by_encoding;

/// The floats from one widened row to the next. The gap spreads a column over the cache's sets.
pub const fn padded(width: usize) -> usize {
    width + LINE
}

/// Writes a padded row for each cell.
///
/// # Safety
/// The tile's rows can be read, and the CPU has `V`.
#[inline(always)]
pub unsafe fn widen<V: Vector>(tile: Tile, to: &mut [f32]) {
    assert!(to.len() >= TILE * padded(tile.rows.width));
    by_encoding!(widen_rows::<V>, tile, to)
}

/// Writes a padded row for each of a head's dimensions, with a column for each cell.
///
/// # Safety
/// As for `widen`.
#[inline(always)]
pub unsafe fn widen_transposed<V: Vector>(tile: Tile, to: &mut [f32]) {
    assert!(to.len() >= tile.rows.width * padded(TILE));
    by_encoding!(widen_columns::<V>, tile, to)
}

#[inline(always)]
unsafe fn widen_rows<V: Vector>(tile: Tile, to: &mut [f32]) {
    let width = tile.rows.width;
    for at in 0..TILE {
        let row = tile.row(at);
        let to = to.as_mut_ptr().add(at * padded(width));
        for item in (0..width).step_by(V::LANES) {
            tile.encoding.load::<V>(row, item).store(to.add(item));
        }
    }
}

#[inline(always)]
unsafe fn widen_columns<V: Vector>(tile: Tile, to: &mut [f32]) {
    for first in (0..TILE).step_by(V::LANES) {
        let starts = tile.starts::<V>(first);
        for item in (0..tile.rows.width).step_by(V::LANES) {
            let columns = tile.encoding.load_transposed::<V>(&starts, item);
            for (lane, column) in columns[..V::LANES].iter().enumerate() {
                column.store(to.as_mut_ptr().add((item + lane) * padded(TILE) + first));
            }
        }
    }
}

/// # Safety
/// The CPU has `V`.
#[inline(always)]
pub unsafe fn widen_mask<V: Vector>(halves: &[u16; TILE], to: &mut [f32; TILE]) {
    for at in (0..TILE).step_by(V::LANES) {
        V::load_f16(halves.as_ptr().add(at)).store(to.as_mut_ptr().add(at));
    }
}
