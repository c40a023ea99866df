//! What `KvManager` needs of a model. llama.cpp provides it, and so does a fake that holds hashes
//! in place of tensors.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

use crate::shared::llama::{Allocation, Layout, Shape};
use crate::shared::protocol::{DeviceUsage, ExpertCache, Logits, Payload, Prompt};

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

/// KV memory, and the step that fills it.
///
/// A sequence's state has two parts. *Rows* are full-attention KV: one for each token, so any range
/// can be saved, shared or dropped. A *checkpoint* is all the rest, and is valid only at the length
/// where it was taken. Where the layout lacks one of the two, its methods move nothing and succeed.
///
/// A sliding window's checkpoint is rows too, and is saved in parts, each for a range of tokens. Any
/// other is saved whole, for which the range is empty.
///
/// Saving only starts a copy. Until its payload has been read, saved rows must stay where they are,
/// and after a saved checkpoint nothing may change at all. `Slots` sees to that.
pub trait KvContext {
    fn shape(&self) -> Shape;
    fn layout(&self) -> Layout;
    /// How many tokens the layers with a sliding window see; zero if there are none.
    fn window(&self) -> usize;
    /// The host comes first.
    fn usage(&self) -> Vec<DeviceUsage>;
    /// Cells that hold a row; a shared one counts once.
    fn rows_used(&self) -> usize;
    /// The size of the sequence's whole state, serialised.
    fn state_bytes(&self, slot: SlotId) -> u64;
    /// Whether a card copies what is saved, so that a whole window is no long pause.
    fn downloads_state(&self) -> bool;

    /// Lets the empty sequence `to` use the first `count` rows of `from`, without copying them.
    fn share_rows(&mut self, from: SlotId, to: SlotId, count: usize);
    fn truncate_rows(&mut self, slot: SlotId, count: usize);
    fn save_rows(&mut self, slot: SlotId, range: Range<usize>) -> Payload;
    /// Appends `range`, a part of the saved `rows`.
    fn load_rows(&mut self, slot: SlotId, range: Range<usize>, rows: &Payload) -> Result<()>;
    /// Drops the rows of its window that lie outside `range`.
    fn cut_window(&mut self, slot: SlotId, range: Range<usize>);
    fn save_checkpoint(&mut self, slot: SlotId, range: Range<usize>) -> Payload;
    /// A window takes only the rows that it lacks. After a failure the sequence must be cleared.
    fn load_checkpoint(&mut self, slot: SlotId, range: Range<usize>, state: &[u8]) -> Result<()>;
    fn clear(&mut self, slot: SlotId);

    /// Goes on towards `allocation` for about `max_bytes`, and returns whether it is there. Until
    /// then, and after an `OutOfMemory` error, it works as before. No sequence is ever lost.
    fn resize(&mut self, allocation: Allocation, max_bytes: u64) -> Result<bool>;
    /// Allocates the buffers that a step computes in, if a resize or a refusal has taken them.
    fn reserve_compute(&mut self) -> Result<()>;
    /// Whether a step of `incoming` tokens for the `running` sequences would attend over many rows
    /// of the others.
    fn poll_packing(&mut self, running: &[SlotId], incoming: usize) -> bool;
    /// Moves up to about `max_bytes` of rows, so that it need not.
    fn pack(&mut self, running: &[SlotId], incoming: usize, max_bytes: u64);

    /// It has the memory that the KV is not using, and gives way to any buffer of this context.
    fn expert_cache(&self) -> Option<ExpertCache> {
        None
    }
    /// Has that cache give way to other programs, and take what is free if it `may_grow`.
    fn tend_experts(&mut self, _may_grow: bool) {}
    /// Empties it, and keeps it so for the `pause`. Returns whether it had any memory.
    fn release_experts(&mut self, _pause: Duration) -> bool {
        false
    }

    /// The most tokens that one `decode` takes.
    fn batch_limit(&self) -> usize;
    /// The most tokens that the device takes at once.
    fn pass_limit(&self) -> usize;
    /// Starts a step, whose chunks are all of one namespace. Returns where each one's logits will
    /// be. After an error the sequences must be cleared. Otherwise only other sequences' rows may
    /// be saved until `finish`.
    fn launch(&mut self, chunks: &[Chunk], kind: StepKind) -> Result<Vec<Range<usize>>>;
    /// Waits for the step.
    fn finish(&mut self);
    /// Whether the latest `launch` left the devices nearly all of the step to compute.
    fn launches_at_once(&self) -> bool;
    /// From `finish` until anything changes.
    fn logits(&self, row: usize) -> Logits<'_>;
    /// For each of these slots, if they are all that the next step has, in this order.
    fn longest_draft(&self, slots: &[SlotId]) -> usize;
    /// Whether all drafts in a step must be equally long.
    fn needs_even_drafts(&self) -> bool;
    /// For every sequence of a step that had drafts: takes it back to `length`, keeping `kept` of
    /// its tokens in that step. After a failure it must be cleared.
    fn keep_drafted(&mut self, slot: SlotId, length: usize, kept: usize) -> bool;
}

#[derive(Clone, Copy)]
pub struct StepKind {
    /// A card picks the likeliest tokens of its logits.
    pub shortlists: bool,
    pub has_drafts: bool,
}

/// The memory that a context shares with other programs and other models.
pub trait Devices {
    fn free_bytes(&self, device: &str) -> Option<u64>;
    /// What only a need may take of that, and no guess.
    fn margin_bytes(&self, device: &str) -> u64;
    /// Asks the other models to give up some memory. Returns whether that is worth waiting for.
    fn ask_for_room(&mut self) -> bool;
    fn is_waiting_for_room(&self) -> bool;
}
