//! Flags that several subcommands share.

mod given;
mod replies;
mod settings;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use self::given::Given;
use self::replies::ReplyFlags;
use super::values::{
    Layers, adapter, count, layers, memory, memory_or_off, seconds, share, size, tensor_override,
};
use crate::shared::models::{Catalogue, Library, ModelsFolder};
use crate::shared::paths::Paths;
use crate::shared::protocol::{
    AdapterFile, FlashAttention, KvType, Pooling, RopeScaling, Speculate,
};
use crate::shared::report::Format;
use crate::shared::{files, llama};
use crate::worker::chat::CHATML;
use crate::worker::speculate::LONGEST_DRAFT;

pub const MODEL_HELP: &str = "A name from `longwick list`, a .gguf file, owner/repo[@revision][:quant], or a safetensors folder";

/// llama.cpp has 256 sequence ids, and the cache needs one.
const MAX_PARALLEL: u64 = 255;
pub const MAX_TOKENS: u64 = 1 << 24;

#[derive(Args)]
pub struct Output {
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub format: Format,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Memory")]
pub struct EngineFlags {
    // First, since each of the others takes its values away.
    #[command(flatten)]
    pub typed: Given,
    /// Longest context of one request [default: what the model and the memory allow; see `plan`]
    #[arg(long, short = 'c', alias = "max-model-len", value_name = "TOKENS", value_parser = count(2, MAX_TOKENS))]
    ctx_size: Option<usize>,
    /// Most requests decoded together [default: 8 where memory allows, but 1 in a sweep]
    #[arg(long, alias = "max-num-seqs", value_name = "N", value_parser = count(1, MAX_PARALLEL))]
    parallel: Option<usize>,
    /// Precision of the KV cache
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', default_value = "f16")]
    kv_type: Vec<KvType>,
    /// KV for all requests together, such as 4GiB [default: what the memory allows]
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    kv_budget: Option<u64>,
    /// RAM for all models together [default: nine tenths of what is free]
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    ram_budget: Option<u64>,
    /// How the KV is handled; an architecture that has not passed the oracle always has base
    #[arg(long, value_enum, ignore_case = true, default_value = "fast")]
    kv_tier: crate::shared::protocol::KvTier,
    /// KV that is allocated at the start and never given back
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = count(1, MAX_TOKENS))]
    kv_reserve: usize,
    /// Idle time after which the rest is given back [default: only when another model or program wants it]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    kv_shrink_after: Option<Duration>,
    /// Restart a model whose process is silent this long, or makes no progress for 30 times as long
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = seconds)]
    hang_timeout: Duration,
    /// Share of each GPU that may be filled, other programs' use included
    #[arg(long, value_name = "SHARE", default_value_t = 0.9, value_parser = share)]
    gpu_memory_utilization: f64,

    /// Layers on the GPU: a count, `all` or `auto` [default: as many as fit]
    #[arg(long, alias = "n-gpu-layers", value_name = "N", allow_negative_numbers = true, value_delimiter = ',', value_parser = layers, help_heading = "Placement")]
    gpu_layers: Vec<Layers>,
    /// Keep the experts of the first N layers in RAM [default: as planned]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    n_cpu_moe: Option<u32>,
    /// Most of those experts that the GPU keeps too, or `off` [default: all that the KV is not using, while that pays]
    #[arg(long, value_name = "SIZE|off", value_parser = memory_or_off, help_heading = "Placement")]
    expert_cache: Option<u64>,
    /// Keep the tensors whose names match in RAM
    #[arg(long, value_name = "REGEX=CPU", value_delimiter = ',', value_parser = tensor_override, help_heading = "Placement")]
    override_tensor: Vec<(String, String)>,
    /// Read the weights into memory, instead of mapping their file
    #[arg(long, help_heading = "Placement")]
    no_mmap: bool,
    /// Keep the weights from being swapped out
    #[arg(long, help_heading = "Placement")]
    mlock: bool,
    /// Each GPU's share of the layers, such as 3,1 [default: by free memory]
    #[arg(long, value_name = "SHARES", value_delimiter = ',', help_heading = "Placement")]
    tensor_split: Vec<f32>,
    /// Also use the devices of these machines, which run `longwick node`
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', help_heading = "Placement")]
    rpc: Vec<String>,
    #[command(flatten)]
    modules: BackendModules,

    /// Most CPU threads; fewer run while other programs need the cores [default: one for each performance core, or as tuned]
    #[arg(long, short = 't', value_name = "N", value_parser = count(1, 512), help_heading = "Computing")]
    threads: Option<usize>,
    /// Most tokens in one step [default: --ubatch-size; four times that on several GPUs]
    #[arg(long, alias = "max-num-batched-tokens", value_name = "TOKENS", value_parser = count(1, 1 << 16), help_heading = "Computing")]
    batch_size: Option<usize>,
    /// Most tokens that the device takes at once [default: 512; 2048 with experts in RAM; or as tuned]
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = count(1, 1 << 16), help_heading = "Computing")]
    ubatch_size: Vec<usize>,
    /// [default: auto, or as tuned]
    #[arg(long, value_enum, ignore_case = true, num_args = 0..=1, default_missing_value = "on", value_delimiter = ',', help_heading = "Computing")]
    flash_attn: Vec<FlashAttention>,
    /// How to stretch the context past its trained length [default: as the model says]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Computing")]
    rope_scaling: Option<RopeScaling>,
    /// By how much to stretch it
    #[arg(long, value_name = "FACTOR", help_heading = "Computing")]
    rope_scale: Option<f32>,
    /// How an embedding is made of a text's tokens [default: as the model says, or else mean]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Computing")]
    pooling: Option<Pooling>,
    #[command(flatten)]
    template: TemplateFile,
    /// A LoRA adapter, which a request chooses by giving its name as the model; a lone one without a name always applies [default name: the file's]
    #[arg(long, value_name = "[NAME=]FILE", value_parser = adapter, help_heading = "Computing")]
    lora: Vec<AdapterFile>,
    /// The projector with which the model sees images [default: its repository's]
    #[arg(long, value_name = "FILE", help_heading = "Images")]
    mmproj: Option<PathBuf>,
    /// Read only text, and save the projector's memory
    #[arg(long, help_heading = "Images")]
    no_mmproj: bool,
    /// Keep the projector in RAM, where it is slower
    #[arg(long, help_heading = "Images")]
    no_mmproj_offload: bool,

    /// What drafts tokens, whenever that is faster [default: auto, but off in a sweep]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Speculation")]
    speculate: Option<Speculate>,
    /// A small model with the same vocabulary, or a head: an mtp- file, an EAGLE-3 or a DFlash [default: the catalogue's]
    #[arg(long, value_name = "MODEL", help_heading = "Speculation")]
    draft: Option<String>,
    /// Always draft this many tokens, even if that is slower
    #[arg(long, value_name = "TOKENS", value_parser = count(1, LONGEST_DRAFT as u64), help_heading = "Speculation")]
    draft_length: Option<usize>,
    #[command(flatten)]
    pub cache: CacheFolder,
    /// Cap on the cache's size; 0 turns it off [default: 20GB, or a quarter of the free disk if less]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Prompt cache")]
    cache_size: Option<u64>,
    #[command(flatten)]
    pub replies: ReplyFlags,
}

#[derive(Clone, Args)]
pub struct BackendModules {
    /// A ggml back end to load, whose devices are then used. It runs as you, so it must be one that you trust
    #[arg(long, value_name = "FILE", help_heading = "Placement")]
    backend_module: Vec<PathBuf>,
}

impl BackendModules {
    /// Loads them into this process, and returns the paths by which a worker can do so too.
    pub fn load(&self) -> Result<Vec<PathBuf>> {
        self.backend_module.iter().map(|file| Ok(llama::load_module(file)?.path)).collect()
    }
}

#[derive(Clone, Args)]
pub struct TemplateFile {
    /// A Jinja template that replaces the model's, or `chatml`
    #[arg(long, value_name = "FILE", help_heading = "Computing")]
    chat_template: Option<PathBuf>,
}

impl TemplateFile {
    pub fn read(&self) -> Result<Option<String>> {
        let source = self.chat_template.as_deref().map(read_template).transpose()?;
        ensure!(
            source.as_ref().is_none_or(|source| !source.trim().is_empty()),
            "the file given to --chat-template is empty"
        );
        Ok(source)
    }
}

/// models.toml gives the name as a path in its own folder.
pub fn read_template(file: &Path) -> Result<String> {
    let is_name = file.file_name().is_some_and(|name| name.eq_ignore_ascii_case(CHATML));
    if is_name && !file.exists() { Ok(CHATML.into()) } else { files::read_text(file) }
}

#[derive(Clone, Args)]
pub struct CacheFolder {
    /// Where prompts are kept [default: cache/ in LONGWICK_HOME, or the platform's cache folder]
    #[arg(long, global = true, value_name = "FOLDER", help_heading = "Prompt cache")]
    cache_dir: Option<PathBuf>,
}

impl CacheFolder {
    pub fn path(&self, paths: &Paths) -> PathBuf {
        self.cache_dir.clone().unwrap_or_else(|| paths.cache.clone())
    }
}

/// With every setting in the user's models.toml checked.
pub fn library(paths: &Paths) -> Result<Library> {
    let catalogue = Catalogue::load(&paths.catalogue, given::check)?;
    Ok(Library { catalogue, installed: ModelsFolder::new(&paths.models) })
}
