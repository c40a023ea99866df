//! Fetches the next tile from memory while this one is computed.
//!
//! A core has only a dozen fetches in flight, so the kernels ask for a few lines at a time all
//! through their work. It reads half as fast again from eight places at once as from one.

use std::ops::Range;

use super::vector::Vector;
use super::{Attention, LINE, TILE};

/// Each gives two streams, of keys and of values.
const PARTS: usize = 4;
const LINE_BYTES: usize = 4 * LINE;

pub struct Prefetch {
    /// For the keys and for the values: the first head's row in cell zero, and a cell's bytes.
    tensors: [(*const u8, usize); 2],
    /// What is wanted of each cell.
    bytes: usize,
    cells: [u32; TILE],
    /// Within each part.
    cell: usize,
    offset: usize,
}

impl Prefetch {
    pub fn new(attention: &Attention, kv_heads: &Range<usize>, cells: [u32; TILE]) -> Self {
        let Attention { keys, values, key_encoding, .. } = *attention;
        Self {
            tensors: [keys, values].map(|rows| (rows.row(0, kv_heads.start), rows.stride)),
            bytes: kv_heads.len() * key_encoding.bytes(keys.width),
            cells,
            cell: 0,
            offset: 0,
        }
    }

    /// Asks for the next line of each stream.
    ///
    /// # Safety
    /// The CPU has `V`.
    #[inline(always)]
    pub unsafe fn advance<V: Vector>(&mut self) {
        if self.cell >= TILE / PARTS {
            return;
        }
        for part in 0..PARTS {
            let cell = self.cells[part * TILE / PARTS + self.cell] as usize;
            for (start, stride) in self.tensors {
                V::prefetch(start.wrapping_add(cell * stride + self.offset));
            }
        }
        self.offset += LINE_BYTES;
        if self.offset >= self.bytes {
            self.cell += 1;
            self.offset = 0;
        }
    }
}
