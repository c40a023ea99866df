//! Flags that several subcommands share, and how they become `Settings`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use tracing::info;

use super::values::{Layers, count, layers, seconds, share, size};
use crate::bench::sweep::Variant;
use crate::cache::Store;
use crate::models::{Library, Resolved};
use crate::paths::Paths;
use crate::protocol::{
    CacheSettings, Compute, FlashAttention, GivenSizes, KvType, RopeScaling, Settings, Speculate,
    Speculation,
};
use crate::report::Format;
use crate::speculate::LONGEST_DRAFT;
use crate::tune::Tuning;
use crate::{device, files, llama};

pub const MODEL_HELP: &str =
    "A catalogue name, a .gguf file, owner/repo[:quant], or a safetensors folder";

/// llama.cpp has 256 sequence ids, and the cache needs one.
const MAX_PARALLEL: u64 = 255;
pub const MAX_TOKENS: u64 = 1 << 24;
const DEFAULT_CACHE_BYTES: u64 = 20_000_000_000;

#[derive(Args)]
pub struct Output {
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub format: Format,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Memory")]
pub struct EngineFlags {
    /// Longest context of one request [default: what the model and the memory allow; see `plan`]
    #[arg(long, short = 'c', alias = "max-model-len", value_name = "TOKENS", value_parser = count(2, MAX_TOKENS))]
    ctx_size: Option<usize>,
    /// Most requests decoded together [default: 8, where memory allows]
    #[arg(long, alias = "max-num-seqs", value_name = "N", value_parser = count(1, MAX_PARALLEL))]
    parallel: Option<usize>,
    /// Precision of the KV cache
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', default_value = "f16")]
    kv_type: Vec<KvType>,
    /// KV for all requests together, such as 4GiB [default: what the memory allows]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    kv_budget: Option<u64>,
    /// RAM for all models together [default: nine tenths of what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    ram_budget: Option<u64>,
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
    /// Keep the experts of the first N layers in RAM [default: as few as needed]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    n_cpu_moe: Option<u32>,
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
    #[command(flatten)]
    template: TemplateFile,

    /// What drafts tokens, whenever that is faster [default: auto, but off in a sweep]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Speculation")]
    speculate: Option<Speculate>,
    /// A small model with the same vocabulary, or the model's mtp- file [default: the catalogue's]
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
    /// A Jinja template that replaces the model's
    #[arg(long, value_name = "FILE", help_heading = "Computing")]
    chat_template: Option<PathBuf>,
}

impl TemplateFile {
    pub fn read(&self) -> Result<Option<String>> {
        let source = self.chat_template.as_deref().map(files::read_text).transpose()?;
        ensure!(
            source.as_ref().is_none_or(|source| !source.trim().is_empty()),
            "the file given to --chat-template is empty"
        );
        Ok(source)
    }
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

impl EngineFlags {
    /// Checks the flags, then fetches the model if need be. Returns its name and its settings.
    pub fn resolve(&self, model: &str, paths: &Paths) -> Result<(String, Settings)> {
        ensure!(self.gpu_layers.len() < 2, "only `bench speculation` takes a list of --gpu-layers");
        self.settings(model, paths, true)
    }

    pub fn resolve_untuned(&self, model: &str, paths: &Paths) -> Result<(String, Settings)> {
        self.settings(model, paths, false)
    }

    /// Of the settings that can be tuned, those that flags give.
    pub fn given(&self) -> Tuning {
        Tuning {
            threads: self.threads,
            ubatch_size: self.ubatch_size.first().copied(),
            flash_attention: self.flash_attn.first().copied(),
        }
    }

    /// Settings for each value of `--gpu-layers`.
    pub fn resolve_each_placement(
        &self,
        model: &str,
        paths: &Paths,
    ) -> Result<(String, Vec<Settings>)> {
        let (name, settings) = self.settings(model, paths, true)?;
        let layers =
            if self.gpu_layers.is_empty() { &[Layers(None)][..] } else { &self.gpu_layers };
        Ok((
            name,
            layers
                .iter()
                .map(|layers| Settings { gpu_layers: layers.0, ..settings.clone() })
                .collect(),
        ))
    }

    /// Settings for each combination of the lists that a sweep takes.
    pub fn resolve_each_variant(
        &self,
        model: &str,
        paths: &Paths,
    ) -> Result<(String, Vec<(Variant, Settings)>)> {
        let variants = Variant::combinations(&self.kv_type, &self.ubatch_size, &self.flash_attn);
        let can_any_run =
            variants.iter().any(|&variant| !self.with(variant).lacks_flash_attention());
        let (mut name, mut resolved) = (String::new(), Vec::new());
        for variant in variants {
            let mut flags = self.with(variant);
            // A tuning that turns it off would hold for f16 alone, and no column would show that.
            if self.kv_type.len() > 1 && flags.flash_attn.is_empty() {
                flags.flash_attn.push(FlashAttention::Auto);
            }
            if can_any_run && flags.lacks_flash_attention() {
                info!("leaving out {variant}: quantised KV needs flash attention");
                continue;
            }
            let settings;
            (name, settings) = flags.resolve(model, paths)?;
            resolved.push((variant, settings));
        }
        Ok((name, resolved))
    }

    fn with(&self, variant: Variant) -> Self {
        let mut flags = self.clone();
        flags.kv_type = variant.kv_type.map_or(flags.kv_type, |kv_type| vec![kv_type]);
        flags.ubatch_size = variant.ubatch_size.map_or(flags.ubatch_size, |size| vec![size]);
        flags.flash_attn = variant.flash_attn.map_or(flags.flash_attn, |choice| vec![choice]);
        flags
    }

    fn lacks_flash_attention(&self) -> bool {
        self.kv_type != [KvType::F16] && self.flash_attn == [FlashAttention::Off]
    }

    fn settings(&self, model: &str, paths: &Paths, is_tuned: bool) -> Result<(String, Settings)> {
        ensure!(
            self.kv_type.len().max(self.ubatch_size.len()).max(self.flash_attn.len()) == 1,
            "only `serve --bench-ctx` takes a list for --kv-type, --ubatch-size or --flash-attn"
        );
        let mut compute = self.compute(self.given())?;
        let shares = &self.tensor_split;
        let are_shares = shares.iter().all(|share| (0.0..f32::MAX).contains(share))
            && shares.iter().any(|&share| share > 0.0);
        ensure!(
            shares.is_empty() || are_shares,
            "--tensor-split needs shares of zero or more, and not all zero"
        );
        let chat_template = self.template.read()?;

        let backend_modules = self.modules.load()?;
        let library = Library::open(paths)?;
        let Resolved { name, weights, sampling } = library.resolve(model)?;
        let tuning =
            Tuning::load(&Tuning::path(&paths.tuning, &weights[0])).usable_with(self.kv_type[0]);
        let has_ubatch = !self.ubatch_size.is_empty() || (is_tuned && tuning.ubatch_size.is_some());
        if is_tuned && tuning != Tuning::default() {
            compute = self.compute(self.given().or(tuning))?;
            info!("using the settings that `longwick tune` found for {name}");
            if self.flash_attn.is_empty() && compute.flash_attention == FlashAttention::Off {
                info!(
                    "they turn flash attention off, which is slow on a CPU; `longwick tune --orphan-cache` tries it again"
                );
            }
        }
        let mode = self.speculate.unwrap_or(Speculate::Auto);
        let draft = match &self.draft {
            _ if matches!(mode, Speculate::Off | Speculate::Lookup) => None,
            Some(draft) => Some(library.resolve(draft)?.weights.remove(0)),
            None => library.paired_draft(model),
        };
        let is_required = self.draft.is_some() || mode != Speculate::Auto;
        let settings = Settings {
            weights,
            ctx_size: self.ctx_size,
            parallel: self.parallel,
            compute,
            given: GivenSizes { batch: self.batch_size.is_some(), ubatch: has_ubatch },
            gpu_layers: self.gpu_layers.last().and_then(|layers| layers.0),
            cpu_moe_layers: self.n_cpu_moe,
            tensor_split: shares.clone(),
            backend_modules,
            nodes: self.rpc.clone(),
            gpu_memory_utilization: self.gpu_memory_utilization,
            kv_budget_bytes: self.kv_budget,
            ram_budget_bytes: self.ram_budget,
            neighbours: Vec::new(),
            shares_machine: false,
            kv_reserve: self.kv_reserve,
            shrink_after: self.kv_shrink_after,
            hang_timeout: self
                .hang_timeout
                .clamp(Duration::from_millis(100), Duration::from_secs(1 << 30)),
            cache: self.cache_settings(paths),
            speculation: Speculation { mode, draft, is_required, length: self.draft_length },
            logs_requests: true,
            chat_template,
            sampling,
        };
        Ok((name, settings.with_speculation(mode)))
    }

    pub fn names_a_draft(&self) -> bool {
        self.draft.is_some()
    }

    /// Turns speculation off unless a flag asks for it.
    pub fn plain_by_default(&mut self) {
        if self.draft.is_none() && self.draft_length.is_none() {
            self.speculate.get_or_insert(Speculate::Off);
        }
    }

    fn compute(&self, tuning: Tuning) -> Result<Compute> {
        let ubatch_size = tuning.ubatch_size.unwrap_or(512);
        ensure!(
            !self.lacks_flash_attention(),
            "--kv-type {} needs flash attention; drop `--flash-attn off`, or use --kv-type f16",
            self.kv_type[0].name()
        );
        ensure!(
            self.rope_scale.is_none_or(|scale| (1.0..=1024.0).contains(&scale)),
            "--rope-scale must be from 1 to 1024"
        );
        let parallel = self.parallel.unwrap_or(1);
        let batch_size = self.batch_size.unwrap_or(ubatch_size.max(parallel));
        ensure!(
            batch_size >= parallel,
            "--batch-size must be at least --parallel, since each request adds a token to a step"
        );
        Ok(Compute {
            threads: tuning.threads.unwrap_or_else(llama::default_threads),
            batch_size,
            ubatch_size: ubatch_size.min(batch_size),
            flash_attention: tuning.flash_attention.unwrap_or(FlashAttention::Auto),
            kv_type: self.kv_type[0],
            rope_scaling: self.rope_scaling,
            rope_scale: self.rope_scale,
            rollback: 0,
        })
    }

    fn cache_settings(&self, paths: &Paths) -> Option<CacheSettings> {
        let folder = self.cache.path(paths);
        let bytes = self.cache_size.unwrap_or_else(|| {
            // What the cache already holds counts as free, or the cap would shrink as it fills.
            let held = Store::new(&folder, 0).used_bytes().unwrap_or(0);
            device::free_disk_bytes(&folder).map_or(DEFAULT_CACHE_BYTES, |free| {
                DEFAULT_CACHE_BYTES.min((free + held) / 4).max(1)
            })
        });
        (bytes > 0).then_some(CacheSettings { folder, bytes })
    }
}
