//! One model's account of memory, as `/kv` shows it.

use serde::{Deserialize, Serialize};

/// The name of the device that stands for the CPU and its RAM.
pub const HOST: &str = "CPU";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub kv_bytes_per_token: u64,
    /// The window or recurrent state that each sequence slot costs.
    pub fixed_bytes_per_sequence: u64,
    pub kv_used_bytes: u64,
    pub kv_allocated_bytes: u64,
    pub kv_budget_bytes: u64,
    pub kv_used_tokens: usize,
    pub kv_allocated_tokens: usize,
    pub kv_budget_tokens: usize,
    pub allocated_slots: usize,
    pub is_growing: bool,
    /// Checkpoints and preempted sequences, held in RAM outside the context.
    pub host_state_bytes: u64,
    /// KV that waits in RAM to be written to the prompt cache.
    pub write_queue_bytes: u64,
    pub waiting_sequences: usize,
    /// Since the model was loaded.
    pub prefilled_tokens: u64,
    pub generated_tokens: u64,
    /// The time of the steps in which they were. A step may count for both.
    pub prefill_ms: f64,
    pub decode_ms: f64,
    /// KV that has been handed to the prompt cache.
    pub written_bytes: u64,
    /// The copies of KV to a device, from it and within it.
    pub device_copies: u64,
    pub device_copy_bytes: u64,
    /// The longest that a step with requests has taken beside its computing.
    pub longest_pause_ms: f64,
    pub expert_cache: Option<ExpertCache>,
    pub sequences: Vec<SequenceUsage>,
    pub prefills: Vec<Prefill>,
    pub devices: Vec<DeviceUsage>,
}

impl Ledger {
    pub fn host_bytes(&self) -> u64 {
        self.devices.iter().filter(|device| device.name == HOST).map(DeviceUsage::total_bytes).sum()
    }
}

/// The experts that the cards keep of those in RAM. Its counts are since the model was loaded.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct ExpertCache {
    pub bytes: u64,
    pub expert_bytes: u64,
    /// An expert that a step needs counts once, for however many tokens.
    pub lookups: u64,
    pub hits: u64,
    pub uploaded_bytes: u64,
    /// Otherwise replies do without it.
    pub pays: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceUsage {
    pub name: String,
    pub weights_bytes: u64,
    pub compute_bytes: u64,
    pub kv_bytes: u64,
    /// The part of `kv_bytes` that grows with slots, not tokens.
    pub fixed_state_bytes: u64,
    /// All that a draft model or a head takes, but for weights that are in the model's file.
    pub draft_bytes: u64,
    /// On a card, what its driver takes beside our buffers, with the reserve. On the host, the
    /// pinned memory through which copies pass.
    pub overhead_bytes: u64,
    /// Memory that is held only so that a kernel can be given it when the card is full.
    pub reserve_bytes: u64,
    /// It is only lent, and goes to whatever else needs it.
    pub expert_cache_bytes: u64,
    /// The experts in RAM that a card may cache.
    #[serde(skip)]
    pub cacheable_bytes: u64,
    /// What the device has left, where that was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<u64>,
    /// What it has in all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_bytes: Option<u64>,
}

impl DeviceUsage {
    /// Without the overhead, for which a plan keeps a part of each card back, and the cache of experts.
    pub fn total_bytes(&self) -> u64 {
        self.weights_bytes + self.compute_bytes + self.kv_bytes + self.draft_bytes
    }

    pub fn add(&mut self, other: &Self) {
        self.weights_bytes += other.weights_bytes;
        self.compute_bytes += other.compute_bytes;
        self.kv_bytes += other.kv_bytes;
        self.fixed_state_bytes += other.fixed_state_bytes;
        self.draft_bytes += other.draft_bytes;
        self.overhead_bytes += other.overhead_bytes;
        self.reserve_bytes += other.reserve_bytes;
        self.expert_cache_bytes += other.expert_cache_bytes;
        self.free_bytes = other.free_bytes;
        self.capacity_bytes = other.capacity_bytes;
    }

    /// The device's account, which is opened if it is new.
    pub fn named<'a>(devices: &'a mut Vec<Self>, name: &str) -> &'a mut Self {
        let at = devices.iter().position(|known| known.name == name).unwrap_or_else(|| {
            devices.push(Self { name: name.to_owned(), ..Self::default() });
            devices.len() - 1
        });
        &mut devices[at]
    }

    pub fn add_drafter(devices: &mut Vec<Self>, drafter: Vec<Self>) {
        for part in drafter {
            Self::named(devices, &part.name).draft_bytes += part.total_bytes();
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SequenceUsage {
    pub state: SequenceState,
    pub tokens: usize,
    /// Rows that sequences share count in each of them.
    pub kv_bytes: u64,
}

/// A prompt that is being read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Prefill {
    /// Reused or computed so far.
    pub tokens: usize,
    pub prompt_tokens: usize,
    /// Over the steps that it has had, or zero before the first.
    pub tokens_per_second: f64,
    /// The step under way is for other prompts.
    pub is_waiting: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SequenceState {
    Running,
    Idle,
    #[serde(rename = "parked")]
    Preempted,
}
