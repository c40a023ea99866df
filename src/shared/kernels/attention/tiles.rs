//! One thread's pass over some of a group's cells.

use std::ops::Range;

use super::groups::{Group, HIDDEN};
use super::prefetch::Prefetch;
use super::product::{FEW_ROWS, Product};
use super::rows::{Tile, padded};
use super::softmax::{self, Scores, tally_size};
use super::{Attention, Kernels, LINE, TILE};

/// Floats that start on a cache line, since a vector that straddles two costs double.
#[derive(Default)]
pub struct Buffer(Vec<f32>);

impl Buffer {
    /// What they hold is left from their last use, if that was of the same length.
    pub fn floats(&mut self, count: usize) -> &mut [f32] {
        if self.0.len() < count + LINE {
            self.0 = vec![0.0; count + LINE];
        }
        let skipped = self.0.as_ptr().align_offset(4 * LINE);
        &mut self.0[skipped..][..count]
    }
}

#[derive(Default)]
pub struct Scratch {
    queries: Buffer,
    widened: Buffer,
    scores: Buffer,
    masks: Vec<[f32; TILE]>,
}

/// A group's queries for some KV heads: by KV head, then by token, then by head.
pub struct Pass<'a> {
    pub attention: &'a Attention,
    pub kernels: &'a Kernels,
    pub group: &'a Group,
    pub kv_heads: Range<usize>,
}

impl Pass<'_> {
    pub fn queries_per_kv_head(&self) -> usize {
        self.group.tokens.len() * self.attention.heads_per_kv_head()
    }

    pub fn query_count(&self) -> usize {
        self.kv_heads.len() * self.queries_per_kv_head()
    }

    /// Each query's token and head.
    pub fn queries(&self) -> impl Iterator<Item = (usize, usize)> {
        let run = self.attention.heads_per_kv_head();
        self.kv_heads.clone().flat_map(move |kv_head| {
            let heads = move |token| (kv_head * run..).take(run).map(move |head| (token, head));
            self.group.tokens.clone().flat_map(heads)
        })
    }

    /// # Safety
    /// The attention's queries can be read.
    pub unsafe fn load_queries(&self, scratch: &mut Scratch) {
        let Attention { queries, scale, soft_cap, .. } = *self.attention;
        let scale = softmax::query_scale(scale, soft_cap);
        let rows = scratch.queries.floats(self.query_count() * padded(queries.width));
        for (row, (token, head)) in rows.chunks_mut(padded(queries.width)).zip(self.queries()) {
            let query =
                std::slice::from_raw_parts(queries.row(token, head).cast::<f32>(), queries.width);
            row.iter_mut().zip(query).for_each(|(item, query)| *item = query * scale);
        }
    }

    /// Makes the tallies of the loaded queries over a segment of the group's cells. `then` is asked
    /// for what follows that, as its last tile begins.
    ///
    /// # Safety
    /// The attention's keys, values and mask can be read.
    pub unsafe fn tally(
        &self,
        segment: Range<usize>,
        tallies: &mut [f32],
        scratch: &mut Scratch,
        mut then: impl FnMut() -> Option<Prefetch>,
    ) {
        let Attention { keys, values, key_encoding, value_encoding, soft_cap, .. } =
            *self.attention;
        let kernels = self.kernels;
        let count = self.queries_per_kv_head();
        let query_size = padded(keys.width);
        let tally_size = tally_size(values.width);
        let queries = scratch.queries.floats(self.query_count() * query_size);
        let widened = scratch.widened.floats(padded(TILE) * padded(keys.width.max(values.width)));
        let scores = scratch.scores.floats(count * TILE);
        softmax::clear(tallies, values.width);

        for start in segment.clone().step_by(TILE) {
            let length = TILE.min(segment.end - start);
            let cells = &self.tile_at(start);
            let next = (start + TILE >= segment.end).then(&mut then).flatten();
            let next = &mut next.unwrap_or_else(|| self.prefetch(start + TILE));
            self.load_masks(&cells[..length], &mut scratch.masks);
            let heads =
                queries.chunks(count * query_size).zip(tallies.chunks_mut(count * tally_size));
            for (head, (queries, tallies)) in self.kv_heads.clone().zip(heads) {
                let tile = Tile { rows: keys, encoding: key_encoding, head, cells };
                let product = &mut Product {
                    left: (queries, query_size),
                    result: (scores, TILE),
                    rows: count,
                    depth: keys.width,
                    columns: TILE,
                    adds: false,
                    next,
                };
                kernels.multiply_by_keys(product, tile, widened);
                let rows = scores.as_chunks_mut().0;
                (kernels.weigh)(Scores { scores: rows, masks: &scratch.masks, soft_cap }, tallies);
                let tile = Tile { rows: values, encoding: value_encoding, ..tile };
                let product = &mut Product {
                    left: (scores, TILE),
                    result: (tallies, tally_size),
                    rows: count,
                    depth: length,
                    columns: values.width,
                    adds: true,
                    next,
                };
                kernels.multiply_by_values(product, tile, widened);
            }
        }
    }

    /// For the tile that starts at this one of the group's cells.
    pub fn prefetch(&self, start: usize) -> Prefetch {
        Prefetch::new(self.attention, &self.kv_heads, self.tile_at(start))
    }

    /// Past the group's last cell, that one is repeated.
    fn tile_at(&self, start: usize) -> [u32; TILE] {
        let cells = &self.group.cells;
        match cells.get(start..).and_then(<[u32]>::first_chunk) {
            Some(whole) => *whole,
            None => std::array::from_fn(|at| cells[(start + at).min(cells.len() - 1)]),
        }
    }

    /// Most tiles need none. What a short tile repeats is hidden.
    unsafe fn load_masks(&self, cells: &[u32], masks: &mut Vec<[f32; TILE]>) {
        let is_plain = cells.len() == TILE && !self.group.masks_any(cells);
        masks.resize(if is_plain { 0 } else { self.group.tokens.len() }, [0.0; TILE]);
        for (widened, token) in masks.iter_mut().zip(self.group.tokens.clone()) {
            let mask = self.attention.mask_of(token);
            let mut halves = [HIDDEN; TILE];
            for (half, &cell) in halves.iter_mut().zip(cells) {
                *half = mask.map_or(0, |mask| mask[cell as usize]);
            }
            (self.kernels.widen_mask)(&halves, widened);
        }
    }
}

impl Kernels {
    unsafe fn multiply_by_keys(&self, product: &mut Product, keys: Tile, widened: &mut [f32]) {
        if product.rows <= FEW_ROWS {
            return (self.by_transposed_tile)(product, keys);
        }
        (self.widen_transposed)(keys, widened);
        (self.by_floats)(product, (widened, padded(TILE)));
    }

    unsafe fn multiply_by_values(&self, product: &mut Product, values: Tile, widened: &mut [f32]) {
        if product.rows <= FEW_ROWS {
            return (self.by_tile)(product, values);
        }
        (self.widen)(values, widened);
        (self.by_floats)(product, (widened, padded(values.rows.width)));
    }
}
