//! How to run a model. `None` leaves the choice to the worker, which can see the model and devices.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::Defaults;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settings {
    /// In the API and in the log.
    pub name: String,
    pub aliases: Vec<String>,
    /// A GGUF file, or the parts of a split one in order.
    pub weights: Vec<PathBuf>,
    /// They lie in Ollama's store, where some are of kinds that only it can load.
    pub is_ollamas: bool,
    pub loading: Loading,
    pub adapters: Vec<AdapterFile>,
    pub projector: Option<ProjectorFile>,
    pub ctx_size: Option<usize>,
    pub parallel: Option<usize>,
    pub compute: Compute,
    /// Those of its sizes that a plan may not change.
    pub given: GivenSizes,
    pub gpu_layers: Option<u32>,
    pub cpu_moe_layers: Option<u32>,
    /// The most of the experts in RAM that the cards keep. Zero turns the cache off.
    pub expert_cache_bytes: Option<u64>,
    pub tensor_split: Vec<f32>,
    /// Back ends to load, by absolute paths.
    pub backend_modules: Vec<PathBuf>,
    /// `HOST:PORT` of each node that lends its devices.
    pub nodes: Vec<String>,
    pub gpu_memory_utilization: f64,
    pub kv_budget_bytes: Option<u64>,
    /// For all models together.
    pub ram_budget_bytes: Option<u64>,
    /// What the other loaded models have of each device; empty if there are none.
    pub neighbours: Vec<Claim>,
    /// The server has other models, which can be asked for their memory.
    pub shares_machine: bool,
    /// Tokens of KV that are allocated at the start and kept.
    pub kv_reserve: usize,
    /// `None` keeps idle sequences until their memory is wanted.
    pub shrink_after: Option<Duration>,
    /// How long a worker may be silent before it is killed.
    pub hang_timeout: Duration,
    /// `None` keeps prompts in memory only.
    pub cache: Option<CacheSettings>,
    pub speculation: Speculation,
    pub logs_requests: bool,
    /// Jinja source that replaces the model's template.
    pub chat_template: Option<String>,
    pub defaults: Defaults,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AdapterFile {
    /// A request chooses it by this. If it is empty, the model's own names do.
    pub name: String,
    /// The user gave that name. An adapter that has none and is alone answers to the model's too.
    pub is_named: bool,
    pub path: PathBuf,
}

/// With one, a model sees images.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProjectorFile {
    pub path: PathBuf,
    /// A flag names it, so it is an error if it cannot be used.
    pub is_required: bool,
    pub stays_in_ram: bool,
}

/// How the weights come into memory.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Loading {
    pub avoids_mapping: bool,
    /// Against being swapped out.
    pub is_locked: bool,
    /// Regular expressions for the names of tensors that stay in RAM.
    pub cpu_tensors: Vec<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct GivenSizes {
    pub batch: bool,
    pub ubatch: bool,
}

/// A loaded model's share of a device.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claim {
    pub device: String,
    pub held_bytes: u64,
    /// At least as much. The rest is free now, but is kept for the context that a flag has asked for.
    pub promised_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CacheSettings {
    pub folder: PathBuf,
    pub bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Speculation {
    pub mode: Speculate,
    /// A draft model, or a head in a file of its own.
    pub draft: Option<PathBuf>,
    /// The user asked for this drafter, so it is an error if it cannot be used.
    pub is_required: bool,
    /// Always drafts this many tokens, instead of what pays.
    pub length: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Speculate {
    Auto,
    Off,
    Lookup,
    Draft,
    Mtp,
}

impl Settings {
    /// How long a worker may take to save and leave.
    pub fn shutdown_deadline(&self) -> Duration {
        self.hang_timeout.max(Duration::from_secs(30))
    }

    /// For a file that is too large to keep in RAM.
    pub fn scratch_folder(&self) -> PathBuf {
        self.cache.as_ref().map_or_else(std::env::temp_dir, |cache| cache.folder.clone())
    }

    pub fn with_speculation(mut self, mode: Speculate) -> Self {
        self.speculation.mode = mode;
        self.compute.takes_drafts = mode != Speculate::Off;
        self
    }
}

/// What every context of a model is made with.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Compute {
    pub threads: usize,
    pub batch_size: usize,
    pub ubatch_size: usize,
    pub flash_attention: FlashAttention,
    pub kv_type: KvType,
    pub rope_scaling: Option<RopeScaling>,
    pub rope_scale: Option<f32>,
    /// The model's architecture may allow only the base tier.
    pub kv_tier: KvTier,
    /// In place of the model's own.
    pub pooling: Option<Pooling>,
    /// Recurrent state then needs a tape.
    pub takes_drafts: bool,
}

/// How the vectors of a text's tokens become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Mean,
    Cls,
    Last,
    Rank,
}

/// How a context's KV is handled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KvTier {
    /// Row by row, in llama.cpp's own structures
    Fast,
    /// Only as whole sequences, through llama.cpp's public interface
    Base,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FlashAttention {
    Auto,
    #[value(aliases = ["true", "1", "enabled"])]
    On,
    #[value(aliases = ["false", "0", "disabled"])]
    Off,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KvType {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

impl KvType {
    /// From the most precise.
    pub const ALL: [Self; 3] = [Self::F16, Self::Q8_0, Self::Q4_0];

    pub fn values_in(self, bytes: u64) -> u64 {
        bytes / self.bytes_of(32) * 32
    }

    pub fn bytes_of(self, values: u64) -> u64 {
        let bytes_of_32 = match self {
            Self::F16 => 64,
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
        };
        values / 32 * bytes_of_32
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum RopeScaling {
    None,
    Linear,
    Yarn,
}

impl KvTier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fast => "fast",
            Self::Base => "base",
        }
    }
}
