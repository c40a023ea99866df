//! What one reply cost. docs/api.md explains each figure.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Role;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Cached tokens included.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// How many of an infill's other files did not fit in the context.
    pub files_left_out: usize,
    pub completion_tokens: usize,
    /// Part of `completion_tokens`.
    pub reasoning_tokens: usize,
    pub draft_tokens: usize,
    pub draft_tokens_accepted: usize,
    /// `/activity` shows it by this name.
    #[serde(rename = "figures")]
    pub stats: Stats,
}

/// Sent to clients as `usage.longwick`, under these names.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stats {
    pub cache_hit: bool,
    pub cache_disk_hit: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_miss_reason: Option<MissReason>,
    pub cache_common_prefix_tokens: usize,
    pub cache_checkpoint_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_diverged_at: Option<Divergence>,
    pub cache_restore_bytes: u64,
    pub cache_restore_ms: f64,
    pub cache_snapshot_bytes: u64,
    pub cache_snapshot_ms: f64,
    pub cache_disk_queued_bytes: u64,
    pub cache_disk_enqueue_ms: f64,
    pub cache_shared_bytes: u64,
    pub cache_shared_prefix_snapshots: usize,
    pub cache_shared_prefix_bytes: u64,
    pub cache_shared_prefix_ms: f64,

    pub prefill_tokens: usize,
    pub prefill_chunks: usize,
    pub active_decode_prefill_chunks: usize,
    pub max_prefill_chunk_tokens: usize,

    pub queue_depth_at_submit: usize,
    pub client_queue_depth_at_submit: usize,
    pub resident_requests_at_admission: usize,
    pub requested_logical_concurrency: usize,
    pub physical_execution_width: usize,
    pub execution_plan: String,

    pub queue_ms: f64,
    /// How long steps that read other prompts kept it waiting, in the queue and after it.
    pub behind_prompts_ms: f64,
    pub prefill_ms: f64,
    pub decode_ms: f64,
    /// Of `prefill_ms`.
    pub prefill_phases: Phases,
    /// Of `decode_ms`.
    #[serde(flatten)]
    pub decode_phases: Phases,
    pub ttft_ms: f64,
    pub mean_inter_token_ms: f64,
    pub max_inter_token_ms: f64,

    pub kv_bytes: u64,
    #[serde(rename = "times_parked")]
    pub times_preempted: usize,
}

/// Where the time of some steps went. The host, the devices and the copies add up to all of it.
/// What the host does while a device computes takes none.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Phases {
    pub host_ms: f64,
    /// The part of `host_ms` in which llama.cpp readies a step for the devices.
    pub launch_ms: f64,
    pub device_ms: f64,
    /// The part of `device_ms` that is not the CPU's.
    pub gpu_ms: f64,
    /// Of KV: to save it, restore it, pack it and grow it.
    pub copies_ms: f64,
}

impl Phases {
    pub fn total_ms(&self) -> f64 {
        self.host_ms + self.device_ms + self.copies_ms
    }

    /// The share of the time for which the GPUs computed, or the CPU if none did.
    pub fn busy_share(&self) -> f64 {
        let busy_ms = if self.gpu_ms > 0.0 { self.gpu_ms } else { self.device_ms };
        busy_ms / self.total_ms().max(f64::MIN_POSITIVE)
    }

    pub fn add(&mut self, other: &Self) {
        self.host_ms += other.host_ms;
        self.launch_ms += other.launch_ms;
        self.device_ms += other.device_ms;
        self.gpu_ms += other.gpu_ms;
        self.copies_ms += other.copies_ms;
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MissReason {
    Disabled,
    NoCheckpoint,
    PrefixChanged,
    NoCompatibleBoundary,
    Corrupt,
}

/// The message in which a prompt left what was known, or the one after its tools.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Divergence {
    pub index: usize,
    pub role: Culprit,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Culprit {
    Tools,
    #[serde(untagged)]
    Message(Role),
}

impl Usage {
    /// What was reused, or why not, in words.
    pub fn describe_reuse(&self) -> String {
        let stats = &self.stats;
        let reused = match (self.cached_tokens, stats.cache_disk_hit) {
            (0, _) => "none reused".to_owned(),
            (tokens, true) => {
                format!("{tokens} reused from disk in {:.0} ms", stats.cache_restore_ms)
            }
            (tokens, false) => format!("{tokens} reused from memory"),
        };
        let common = stats.cache_common_prefix_tokens;
        let why = match stats.cache_miss_reason {
            None => return reused,
            Some(MissReason::Disabled) => "cache_prompt is false".to_owned(),
            Some(MissReason::NoCheckpoint) => "nothing is stored for this model".to_owned(),
            Some(MissReason::PrefixChanged) => format!("diverged at token {common}"),
            Some(MissReason::NoCompatibleBoundary) => {
                format!("{common} tokens agree, but no checkpoint lies there")
            }
            Some(MissReason::Corrupt) => "a stored entry was corrupt".to_owned(),
        };
        match stats.cache_diverged_at {
            Some(Divergence { role: Culprit::Tools, .. }) => {
                format!("{reused} ({why}, in the tools)")
            }
            Some(Divergence { index, role: Culprit::Message(role) }) => {
                format!(
                    "{reused} ({why}, in message {index}, {})",
                    format!("{role:?}").to_lowercase()
                )
            }
            None => format!("{reused} ({why})"),
        }
    }
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// A rate that is zero, not infinite, when no time was spent: JSON has no infinity.
pub fn per_second(count: usize, millis: f64) -> f64 {
    if millis > 0.0 { count as f64 * 1e3 / millis } else { 0.0 }
}
