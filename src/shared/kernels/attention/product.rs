//! The product of two small matrices. Each item is summed alone and in order, so how the result is
//! cut into patches of registers changes no bit of it.
#![allow(clippy::needless_range_loop, reason = "these loops unroll into registers")]

use super::prefetch::Prefetch;
use super::rows::{Tile, by_encoding};
use super::vector::Vector;
use super::{LINE, TILE};

const PATCH_ROWS: usize = 6;
/// For no more rows than this, a tile is widened in registers as it is multiplied.
pub const FEW_ROWS: usize = 8;

/// The left matrix has `rows` by `depth` items, and the right one `depth` by `columns`. A matrix
/// comes with the floats from one of its rows to the next.
pub struct Product<'a> {
    pub left: (&'a [f32], usize),
    pub result: (&'a mut [f32], usize),
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// The product is added to what the result holds.
    pub adds: bool,
    pub next: &'a mut Prefetch,
}

impl Product<'_> {
    #[inline(always)]
    fn check(&self) {
        let Self { left, ref result, rows, depth, columns, .. } = *self;
        assert!(left.0.len() >= (rows - 1) * left.1 + depth);
        assert!(result.0.len() >= (rows - 1) * result.1 + columns && columns % LINE == 0);
    }
}

trait RightMatrix: Copy {
    unsafe fn load<V: Vector>(self, row: usize, column: usize) -> V;
}

impl RightMatrix for (&[f32], usize) {
    #[inline(always)]
    unsafe fn load<V: Vector>(self, row: usize, column: usize) -> V {
        V::load(self.0.as_ptr().add(row * self.1 + column))
    }
}

impl RightMatrix for Tile<'_> {
    #[inline(always)]
    unsafe fn load<V: Vector>(self, row: usize, column: usize) -> V {
        self.encoding.load(self.row(row % TILE), column)
    }
}

/// # Safety
/// The CPU has `V`.
#[inline(always)]
pub unsafe fn by_floats<V: Vector>(product: &mut Product, right: (&[f32], usize)) {
    assert!(right.0.len() >= (product.depth - 1) * right.1 + product.columns);
    strips::<V>(right, product)
}

/// # Safety
/// The CPU has `V`, and the tile's rows can be read.
#[inline(always)]
pub unsafe fn by_tile<V: Vector>(product: &mut Product, right: Tile) {
    assert!(product.depth <= TILE && product.columns == right.rows.width);
    by_encoding!(strips::<V>, right, product)
}

/// For `FEW_ROWS` at most.
///
/// # Safety
/// As for `by_tile`.
#[inline(always)]
pub unsafe fn by_transposed_tile<V: Vector>(product: &mut Product, right: Tile) {
    product.check();
    assert!(product.depth == right.rows.width && product.columns == TILE && !product.adds);
    match product.rows {
        1 => by_encoding!(squares::<V, 1>, right, product),
        2 => by_encoding!(squares::<V, 2>, right, product),
        3 => by_encoding!(squares::<V, 3>, right, product),
        4 => by_encoding!(squares::<V, 4>, right, product),
        5 => by_encoding!(squares::<V, 5>, right, product),
        6 => by_encoding!(squares::<V, 6>, right, product),
        7 => by_encoding!(squares::<V, 7>, right, product),
        FEW_ROWS => by_encoding!(squares::<V, FEW_ROWS>, right, product),
        rows => panic!("{rows} rows are not few"),
    }
}

#[inline(always)]
unsafe fn squares<V: Vector, const ROWS: usize>(right: Tile, product: &mut Product) {
    let left = product.left.0.as_ptr();
    let left_stride = product.left.1;
    for first in (0..TILE).step_by(V::LANES) {
        let starts = right.starts::<V>(first);
        let mut sums = [V::splat(0.0); ROWS];
        for step in (0..product.depth).step_by(V::LANES) {
            if step % (LINE * LINE / V::LANES) == 0 {
                product.next.advance::<V>();
            }
            let columns = right.encoding.load_transposed::<V>(&starts, step);
            for lane in 0..V::LANES {
                for row in 0..ROWS {
                    let factor = V::splat(*left.add(row * left_stride + step + lane));
                    sums[row] = columns[lane].mul_add(factor, sums[row]);
                }
            }
        }
        for row in 0..ROWS {
            sums[row].store(product.result.0.as_mut_ptr().add(row * product.result.1 + first));
        }
    }
}

#[inline(always)]
unsafe fn strips<V: Vector>(right: impl RightMatrix, product: &mut Product) {
    product.check();
    let height = product.rows.div_ceil(product.rows.div_ceil(PATCH_ROWS));
    let mut column = 0;
    while column < product.columns {
        column += match (product.columns - column) / V::LANES {
            4.. if 4 * (height + 1) <= V::REGISTERS => {
                strip::<V, 4>(right, product, height, column)
            }
            2.. => strip::<V, 2>(right, product, height, column),
            _ => strip::<V, 1>(right, product, height, column),
        };
    }
}

/// All rows of `WIDTH` vectors of columns, whose part of `right` stays in the first-level cache.
/// Returns how many columns that is.
#[inline(always)]
unsafe fn strip<V: Vector, const WIDTH: usize>(
    right: impl RightMatrix,
    product: &mut Product,
    height: usize,
    column: usize,
) -> usize {
    for row in (0..product.rows).step_by(height) {
        match height.min(product.rows - row) {
            1 => patch::<V, 1, WIDTH>(right, product, row, column),
            2 => patch::<V, 2, WIDTH>(right, product, row, column),
            3 => patch::<V, 3, WIDTH>(right, product, row, column),
            4 => patch::<V, 4, WIDTH>(right, product, row, column),
            5 => patch::<V, 5, WIDTH>(right, product, row, column),
            _ => patch::<V, PATCH_ROWS, WIDTH>(right, product, row, column),
        }
    }
    WIDTH * V::LANES
}

#[inline(always)]
unsafe fn patch<V: Vector, const ROWS: usize, const WIDTH: usize>(
    right: impl RightMatrix,
    product: &mut Product,
    row: usize,
    column: usize,
) {
    let left_stride = product.left.1;
    let stride = product.result.1;
    let left = product.left.0.as_ptr().add(row * left_stride);
    let result = product.result.0.as_mut_ptr().add(row * stride + column);

    let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
    if product.adds {
        for row in 0..ROWS {
            for part in 0..WIDTH {
                sums[row][part] = V::load(result.add(row * stride + part * V::LANES));
            }
        }
    }
    for step in 0..product.depth {
        if step % (LINE * LINE / (WIDTH * V::LANES)) == 0 {
            product.next.advance::<V>();
        }
        for row in 0..ROWS {
            let factor = V::splat(*left.add(row * left_stride + step));
            for part in 0..WIDTH {
                let items = right.load::<V>(step, column + part * V::LANES);
                sums[row][part] = items.mul_add(factor, sums[row][part]);
            }
        }
    }
    for row in 0..ROWS {
        for part in 0..WIDTH {
            sums[row][part].store(result.add(row * stride + part * V::LANES));
        }
    }
}
