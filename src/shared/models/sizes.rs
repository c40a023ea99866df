//! What a catalogue entry says of its model's memory, so that it can be planned without its file.

use serde::{Deserialize, Serialize};

/// `longwick sizes MODEL` measures them. KV is counted in `f16`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sizes {
    /// What they were measured on, or worked out from.
    pub source: String,
    pub download_bytes: u64,
    pub parameters: u64,
    pub trained_context: usize,
    pub queries_per_key: u32,
    /// The tables in which tokens are looked up, which always stay in RAM.
    pub input_bytes: u64,
    pub output_bytes: u64,
    /// Without their experts. A head in the model's own file is the last.
    pub layer_megabytes: Vec<f64>,
    pub expert_bytes: u64,
    pub expert_bytes_per_token: u64,
    /// Every so many layers one attends to the whole context. The others have a window or a state.
    pub attention_interval: usize,
    pub kv_bytes_per_token: u64,
    pub state_bytes_per_sequence: u64,
    /// A window has room for one pass too.
    pub state_bytes_per_pass_token: u64,
    /// A card's buffers, without the mask, while it has the whole model and while a part is in RAM.
    pub compute_bytes: u64,
    pub split_compute_bytes: u64,
    /// For drafts on recurrent state.
    pub tape_bytes_per_sequence: u64,
    /// The host's buffers, without the mask.
    pub host_bytes: u64,
    /// What the head takes beside its weights, its KV and its mask. It is zero if there is none.
    pub head_bytes: u64,
}

impl Sizes {
    /// Without the head.
    pub fn layers(&self) -> usize {
        self.layer_megabytes.len().saturating_sub(self.has_head().into())
    }

    pub fn has_state(&self) -> bool {
        self.state_bytes_per_sequence + self.state_bytes_per_pass_token > 0
    }

    pub fn has_head(&self) -> bool {
        self.head_bytes > 0
    }
}
