//! From flags, a model's own settings and its tuning, in that order, to `Settings`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tracing::{info, warn};

use super::{EngineFlags, library};
use crate::bench::sweep::Variant;
use crate::cli::values::Layers;
use crate::shared::cache::Store;
use crate::shared::models::{Fetching, Library, Resolved};
use crate::shared::paths::Paths;
use crate::shared::protocol::{
    CacheSettings, Compute, FlashAttention, GivenSizes, KvType, Loading, ProjectorFile, Settings,
    Speculate, Speculation,
};
use crate::shared::{device, llama};
use crate::tune::Tuning;

const DEFAULT_CACHE_BYTES: u64 = 20_000_000_000;

impl EngineFlags {
    pub fn none() -> Result<Self> {
        super::Given::default().parse()
    }

    /// Checks the flags, then fetches the model if need be. Returns its name and its settings.
    pub fn resolve(&self, model: &str, paths: &Paths) -> Result<(String, Settings)> {
        let settings = self.resolve_in(&library(paths)?, model, Fetching::Missing, paths)?;
        Ok((settings.name.clone(), settings))
    }

    pub fn resolve_in(
        &self,
        library: &Library,
        model: &str,
        fetching: Fetching,
        paths: &Paths,
    ) -> Result<Settings> {
        self.check()?;
        self.lay_over(library, model, fetching, paths, true)
    }

    /// For what holds whichever model is chosen.
    pub fn without_a_model(&self, paths: &Paths) -> Result<Settings> {
        self.check()?;
        self.settings(Resolved::default(), paths, false)
    }

    pub fn resolve_untuned(&self, model: &str, paths: &Paths) -> Result<(String, Settings)> {
        self.check()?;
        let settings = self.lay_over(&library(paths)?, model, Fetching::Missing, paths, false)?;
        Ok((settings.name.clone(), settings))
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
        let mut one = self.typed.clone();
        if self.gpu_layers.len() > 1 {
            one.set("gpu_layers", "auto");
        }
        let (name, settings) = one.parse()?.resolve(model, paths)?;
        let layers = if self.gpu_layers.is_empty() {
            &[Layers(settings.gpu_layers)][..]
        } else {
            &self.gpu_layers
        };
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
        let variants = variants.into_iter().map(|variant| Ok((variant, self.with(variant)?)));
        let variants = variants.collect::<Result<Vec<_>>>()?;
        let can_any_run = variants.iter().any(|(_, flags)| !flags.lacks_flash_attention());
        let mut name = String::new();
        let mut resolved = Vec::new();
        for (variant, flags) in variants {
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

    fn with(&self, variant: Variant) -> Result<Self> {
        let mut typed = self.typed.clone();
        // A tuning that turns it off would hold for f16 alone, and no column would show that.
        let is_pinned = self.kv_type.len() > 1 && self.flash_attn.is_empty();
        let flash_attn = variant.flash_attn.or(is_pinned.then_some(FlashAttention::Auto));
        variant.kv_type.inspect(|kv_type| typed.set("kv_type", kv_type.name()));
        variant.ubatch_size.inspect(|size| typed.set("ubatch_size", size));
        flash_attn
            .and_then(|choice| choice.to_possible_value())
            .inspect(|choice| typed.set("flash_attn", choice.get_name()));
        typed.parse()
    }

    fn lacks_flash_attention(&self) -> bool {
        self.kv_type != [KvType::F16] && self.flash_attn == [FlashAttention::Off]
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.gpu_layers.len() < 2, "only `bench speculation` takes a list of --gpu-layers");
        ensure!(
            self.kv_type.len().max(self.ubatch_size.len()).max(self.flash_attn.len()) == 1,
            "only `serve --bench-ctx` takes a list for --kv-type, --ubatch-size or --flash-attn"
        );
        let shares = &self.tensor_split;
        let are_shares = shares.iter().all(|share| (0.0..f32::MAX).contains(share))
            && shares.iter().any(|&share| share > 0.0);
        ensure!(
            shares.is_empty() || are_shares,
            "--tensor-split needs shares of zero or more, and not all zero"
        );
        self.replies.check()?;
        self.compute(self.given()).map(drop)
    }

    fn lay_over(
        &self,
        library: &Library,
        model: &str,
        fetching: Fetching,
        paths: &Paths,
        is_tuned: bool,
    ) -> Result<Settings> {
        // A bad file should show before a download, not after it.
        self.template.read()?;
        self.modules.load()?;
        if self.rope_scale.is_none() {
            library.check_rope_is_known(model)?;
        }
        let resolved = library.resolve(model, fetching)?;
        let flags = self.typed.over(&resolved.flags, |path| library.catalogue.path(path))?;
        let mut settings = flags.settings(resolved, paths, is_tuned)?;
        settings.speculation.draft = match &flags.draft {
            _ if matches!(settings.speculation.mode, Speculate::Off | Speculate::Lookup) => None,
            Some(draft) => Some(library.resolve(draft, fetching)?.weights.remove(0)),
            None => library.paired_draft(model, fetching),
        };
        Ok(settings)
    }

    fn settings(&self, model: Resolved, paths: &Paths, is_tuned: bool) -> Result<Settings> {
        let Resolved { name, aliases, weights, sampling, is_ollamas, projector, .. } = model;
        for (at, adapter) in self.lora.iter().enumerate() {
            let mut taken = self.lora[..at].iter().map(|other| &other.name).chain([&name]);
            ensure!(adapter.path.is_file(), "there is no adapter {}", adapter.path.display());
            ensure!(
                !taken.any(|taken| taken.eq_ignore_ascii_case(&adapter.name)),
                "the name {} is taken; give the adapter another, as in --lora NAME=FILE",
                adapter.name
            );
        }
        let mut compute = self.compute(self.given())?;
        let tuning = weights.first().map(|file| Tuning::load(&Tuning::path(&paths.tuning, file)));
        let tuning = tuning.unwrap_or_default().usable_with(self.kv_type[0]);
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
        let mut defaults = self.replies.defaults();
        defaults.sampling = defaults.sampling.or(sampling);
        let is_required = self.draft.is_some() || mode != Speculate::Auto;
        let settings = Settings {
            name,
            aliases,
            weights,
            is_ollamas,
            loading: self.loading(),
            adapters: self.lora.clone(),
            projector: self.projector(projector)?,
            ctx_size: self.ctx_size,
            parallel: self.parallel,
            compute,
            given: GivenSizes { batch: self.batch_size.is_some(), ubatch: has_ubatch },
            gpu_layers: self.gpu_layers.last().and_then(|layers| layers.0),
            cpu_moe_layers: self.n_cpu_moe,
            expert_cache_bytes: self.expert_cache,
            tensor_split: self.tensor_split.clone(),
            backend_modules: self.modules.load()?,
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
            speculation: Speculation { mode, draft: None, is_required, length: self.draft_length },
            logs_requests: true,
            chat_template: self.template.read()?,
            defaults,
        };
        Ok(settings.with_speculation(mode))
    }

    fn projector(&self, found: Option<PathBuf>) -> Result<Option<ProjectorFile>> {
        if let Some(path) = &self.mmproj {
            ensure!(
                llama::has_whole_header(path),
                "--mmproj {} is not a GGUF file",
                path.display()
            );
        }
        let path = self.mmproj.clone().or(found.filter(|path| llama::has_whole_header(path)));
        let is_required = self.mmproj.is_some();
        let stays_in_ram = self.no_mmproj_offload;
        Ok(path.filter(|_| !self.no_mmproj).map(|path| ProjectorFile {
            path,
            is_required,
            stays_in_ram,
        }))
    }

    fn loading(&self) -> Loading {
        let (in_ram, others): (Vec<_>, Vec<_>) = self
            .override_tensor
            .iter()
            .cloned()
            .partition(|(_, device)| device.eq_ignore_ascii_case("CPU"));
        for (pattern, device) in others {
            warn!(
                "--override-tensor {pattern}={device} is left out: tensors go to a GPU by layer; see --tensor-split"
            );
        }
        let cpu_tensors = in_ram.into_iter().map(|(pattern, _)| pattern).collect();
        Loading { avoids_mapping: self.no_mmap, is_locked: self.mlock, cpu_tensors }
    }

    pub fn names_a_draft(&self) -> bool {
        self.draft.is_some()
    }

    /// Turns speculation off unless a flag asks for it.
    pub fn plain_by_default(&mut self) {
        if self.draft.is_none() && self.draft_length.is_none() && self.speculate.is_none() {
            self.typed.set("speculate", "off");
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
            kv_tier: self.kv_tier,
            pooling: self.pooling,
            takes_drafts: false,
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
