//! What `KvManager` needs of a model. llama.cpp provides it, and so does a fake that holds hashes
//! in place of tensors.

use std::ops::Range;

use anyhow::Result;

use crate::llama::{Layout, Shape};
use crate::protocol::{DeviceUsage, Prompt};

/// A sequence's number in a context.
pub type SlotId = usize;

/// One sequence's part in a batch: its tokens from `start` to the end.
pub struct Chunk<'a> {
    pub slot: SlotId,
    pub sequence: &'a Prompt,
    pub start: usize,
    /// After how many of the last tokens logits are needed.
    pub outputs: usize,
}

/// KV memory of a fixed shape, and the step that fills it.
///
/// A sequence's state has two parts. *Rows* are full-attention KV: one for each token, so any range
/// can be saved, shared or dropped. A *checkpoint* is all the rest, and is valid only at the length
/// where it was taken. Where the layout lacks one of the two, its methods move nothing and succeed.
pub trait KvContext {
    fn shape(&self) -> Shape;
    fn layout(&self) -> Layout;
    /// The host comes first.
    fn usage(&self) -> Vec<DeviceUsage>;
    /// Cells that hold a row; a shared one counts once.
    fn rows_used(&self) -> usize;
    /// The size of the sequence's whole state, serialised.
    fn state_bytes(&self, slot: SlotId) -> u64;

    /// Lets the empty sequence `to` use the first `count` rows of `from`, without copying them.
    fn share_rows(&mut self, from: SlotId, to: SlotId, count: usize);
    fn truncate_rows(&mut self, slot: SlotId, count: usize);
    fn save_rows(&mut self, slot: SlotId, range: Range<usize>) -> Vec<u8>;
    /// Appends `range`, a part of the saved `rows`. All of them need a free cell for a moment.
    fn load_rows(&mut self, slot: SlotId, range: Range<usize>, rows: &[u8]) -> Result<()>;
    fn save_checkpoint(&mut self, slot: SlotId) -> Vec<u8>;
    /// After a failure the sequence must be cleared.
    fn load_checkpoint(&mut self, slot: SlotId, state: &[u8]) -> Result<()>;
    fn clear(&mut self, slot: SlotId);

    /// The most tokens that one `decode` takes.
    fn batch_limit(&self) -> usize;
    /// The most tokens that the device takes at once.
    fn pass_limit(&self) -> usize;
    /// Returns where each chunk's logits are. After an error its sequences must be cleared.
    fn decode(&mut self, chunks: &[Chunk]) -> Result<Vec<Range<usize>>>;
    fn logits(&self, row: usize) -> &[f32];
    /// How many of the last step's tokens `reject` can take back.
    fn rollback_limit(&self) -> usize;
    /// Takes the sequence back to `length`, keeping `kept` of its tokens in the last step. After a
    /// failure it must be cleared.
    fn reject(&mut self, slot: SlotId, length: usize, kept: usize) -> bool;
}

/// A context's size, and where its KV lies.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Allocation {
    pub shape: Shape,
    /// Otherwise each layer's KV is on the layer's own device.
    pub is_in_ram: bool,
}

/// Makes one model's contexts.
pub trait Allocator {
    type Context: KvContext;

    /// An `OutOfMemory` error says that it may work later.
    fn allocate(&mut self, allocation: Allocation) -> Result<Self::Context>;
    fn free_bytes(&self, device: &str) -> Option<u64>;
    /// How many tokens the layers with a sliding window see; zero if there are none.
    fn window(&self) -> usize;
}
