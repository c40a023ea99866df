//! Attention on the CPU, in one pass over K and V for all the queries that share them.
//!
//! Keys and values are widened to `f32` a tile at a time, and multiplied with a group's queries as
//! matrices. A head's width must be a multiple of `LINE`.

mod groups;
mod kernels;
mod prefetch;
mod product;
mod rows;
mod schedule;
mod softmax;
#[cfg(test)]
mod tests;
mod tiles;

pub use kernels::Kernels;
pub use rows::{Encoding, Rows};

use super::{LINE, Team, compiled, vector};

/// The cells that are widened at once. With heads of 128, they fill most of the first-level cache.
const TILE: usize = 64;

/// One layer's attention for one batch.
pub struct Attention {
    pub tokens: usize,
    pub cells: usize,
    pub heads: usize,
    /// Each serves an equal run of the heads.
    pub kv_heads: usize,
    /// Of `f32`, by token and head, as wide as the keys.
    pub queries: Rows,
    /// By cell and KV head.
    pub keys: Rows,
    pub values: Rows,
    pub key_encoding: Encoding,
    pub value_encoding: Encoding,
    /// Of `f16`, by token: what is added to each cell's score. Minus infinity hides the cell.
    pub mask: Option<Rows>,
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<*const f32>,
    pub scale: f32,
    /// Scores are squeezed to within this by a tanh.
    pub soft_cap: Option<f32>,
    /// By token and head, as wide as the values, without gaps.
    pub output: *mut f32,
}

impl Attention {
    fn heads_per_kv_head(&self) -> usize {
        self.heads / self.kv_heads
    }
}
