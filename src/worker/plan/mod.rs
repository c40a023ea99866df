//! Decides everything about memory before any weight is read: placement, context and slots.

mod budget;
mod measure;
mod models;
mod placed;
mod placement;
mod ranking;
mod seq2seq;
mod sized;
mod speed;

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use tracing::{info, warn};

pub use self::budget::Budget;
pub use self::measure::measure_sizes;
pub use self::models::{Assistant, Models};
use self::placed::{Open, Trial};
pub use self::placement::AGENT_CONTEXT;
use self::placement::{DryRun, MIN_CONTEXT, place};
pub use self::ranking::{Ranked, rank};
pub use self::seq2seq::Seq2SeqPlan;
use crate::shared::device;
use crate::shared::llama::{Placement, Reading, Shape, WeightsFile};
use crate::shared::models::Sizes;
use crate::shared::protocol::{Compute, DeviceUsage, HOST, KvType, Settings, Speculate};
use crate::worker::kv::{Rates, first_shape, kv_bytes};

const DEFAULT_PARALLEL: usize = 8;
/// All sequences together get no more than this, unless one alone needs it.
const MAX_SHARED_CELLS: usize = 1 << 20;

pub struct Plan {
    dry_run: DryRun,
    settings: Settings,
    pub budget: Budget,
    pub assistant: Option<Assistant>,
    /// The longest context of one request.
    pub context_tokens: usize,
    /// The largest shape that the context may grow to.
    pub max_shape: Shape,
    pub trial: Trial,
    /// Why this cannot run, and what to change.
    problem: Option<String>,
}

/// The rates are rough estimates, in tokens a second.
pub struct AtDepth {
    pub expert_cache_bytes: u64,
    pub prefill_rate: f64,
    pub decode_rate: f64,
}

/// From the worst to the best.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Fit {
    /// It does not run, has next to no context, or leaves work on the CPU for lack of GPU memory.
    Poor,
    /// The context is less than an agent needs.
    Short,
    Ample,
}

impl Plan {
    pub fn new(settings: &Settings, budget: Budget) -> Result<Self> {
        ensure!(
            WeightsFile::open(&settings.weights)?.is_none(),
            "{} is an encoder-decoder, and has no growing context to measure or tune; see `longwick bench speculation`",
            settings.name
        );
        let opens = || Models::open(settings, None, &Placement::default(), Reading::DryRun).is_ok();
        let open: Open = &|assistant, placement| {
            Ok(Box::new(Models::open(settings, assistant, placement, Reading::DryRun)?))
        };
        Self::with_any_drafter(settings, open, Assistant::choose(settings), budget).map_err(|error| match settings.is_ollamas && !opens() {
            true => error.context(format!(
                "only Ollama can load its file of {}; get the same model's GGUF with `longwick pull OWNER/REPO:QUANT`",
                settings.name
            )),
            false => error,
        })
    }

    /// For a model that is not here. It leaves out a projector, and a drafter in a file of its own.
    pub fn of_sizes(sizes: &Sizes, settings: &Settings, budget: Budget) -> Result<Self> {
        let open: Open = &|assistant, placement| {
            let sizes = sizes.clone();
            Ok(Box::new(sized::SizedModel {
                sizes,
                placement: placement.clone(),
                uses_head: assistant.is_some(),
            }))
        };
        let may_use_head = matches!(settings.speculation.mode, Speculate::Auto | Speculate::Mtp);
        let assistant = (sizes.has_head() && may_use_head).then_some(Assistant::OwnHead);
        Self::with_any_drafter(settings, open, Ok(assistant), budget)
    }

    /// A drafter that nobody asked for is left out if it does not work, or if it is what pushes the
    /// model off the GPU or leaves an agent too little context.
    fn with_any_drafter(
        settings: &Settings,
        open: Open,
        assistant: Result<Option<Assistant>>,
        budget: Budget,
    ) -> Result<Self> {
        let assisted =
            assistant.and_then(|assistant| Self::with(settings, open, assistant, budget.clone()));
        if settings.speculation.is_required
            || assisted
                .as_ref()
                .is_ok_and(|plan| plan.assistant.is_none() || plan.fit() == Fit::Ample)
        {
            return assisted;
        }
        let alone = Self::with(settings, open, None, budget)?;
        match assisted {
            Ok(plan) if plan.problem.is_none() && plan.fit() >= alone.fit() => return Ok(plan),
            Ok(_) => {
                info!("drafting by lookup only: the drafter's memory is better spent on the model")
            }
            Err(error) => warn!("drafting by lookup only: {error:#}"),
        }
        Ok(alone)
    }

    fn with(
        settings: &Settings,
        open: Open,
        assistant: Option<Assistant>,
        budget: Budget,
    ) -> Result<Self> {
        let dry_run = place(settings, open, assistant.as_ref(), &budget)?;
        let compute = &dry_run.compute.clone();
        let max_shape =
            Shape { cells: Shape::CELL_STEP, sequences: settings.parallel.unwrap_or(1) };
        // Shows a setting that llama.cpp refuses as such, and not as a lack of memory.
        let trial =
            dry_run.model.try_context(compute, max_shape).context("cannot make a context")?;
        let mut plan = Self {
            dry_run,
            trial,
            settings: Settings { compute: compute.clone(), ..settings.clone() },
            budget,
            assistant,
            context_tokens: 0,
            max_shape,
            problem: None,
        };

        let wanted = settings.ctx_size.unwrap_or_else(|| plan.trained_context());
        let positions = plan.dry_run.facts.max_positions;
        ensure!(
            wanted <= positions,
            "this model has weights for {positions} positions and no more, so --ctx-size cannot be {wanted}"
        );
        let alone = plan.longest(compute, wanted, max_shape.sequences);
        if alone < settings.ctx_size.unwrap_or(1) {
            plan.context_tokens = settings.ctx_size.unwrap_or(Shape::CELL_STEP);
            plan.problem = Some(plan.explain_problem(alone)?);
            return Ok(plan);
        }
        // Slots for other requests may cost a quarter of a context that nobody asked for, but none
        // of what an agent needs.
        let enough = match settings.ctx_size {
            Some(_) => wanted,
            None if alone >= AGENT_CONTEXT => AGENT_CONTEXT.max(alone - alone / 4),
            None => alone - alone / 16,
        };
        let affordable = |&sequences: &usize| {
            plan.dry_run.facts.bears_several_slots
                && sequences <= compute.batch_size
                && plan.fits(compute, enough, sequences)
        };
        let parallel = settings
            .parallel
            .or_else(|| [DEFAULT_PARALLEL, 4, 2].into_iter().find(affordable))
            .unwrap_or(1);
        let each = wanted.next_multiple_of(Shape::CELL_STEP);
        let cells =
            plan.longest(compute, (each * parallel).min(MAX_SHARED_CELLS.max(each)), parallel);
        plan.max_shape = Shape { cells, sequences: parallel };
        plan.context_tokens = wanted.min(cells);
        if let (Some(short), None) = (plan.dry_run.facts.short_rope_cells, plan.long_rope_cells()) {
            plan.max_shape.cells = cells.min(short / Shape::CELL_STEP * Shape::CELL_STEP);
        }
        Ok(plan)
    }

    pub fn fit(&self) -> Fit {
        let is_placed_by_flags =
            self.settings.gpu_layers.or(self.settings.cpu_moe_layers).is_some();
        let spills = !self.budget.gpus.is_empty()
            && !is_placed_by_flags
            && !self.dry_run.could_stay_whole
            && self.cpu_warning().is_some();
        match () {
            () if self.problem.is_some() || spills || self.falls_short_of(MIN_CONTEXT) => Fit::Poor,
            () if self.falls_short_of(AGENT_CONTEXT) => Fit::Short,
            () => Fit::Ample,
        }
    }

    /// With the sizes of a batch that suit the placement.
    pub fn compute(&self) -> &Compute {
        &self.settings.compute
    }

    /// For one request that has filled a context of `tokens`.
    pub fn at_depth(&self, tokens: usize) -> Result<AtDepth> {
        let usage = self.usage(self.compute().kv_type, tokens)?;
        let estimate = self.dry_run.estimate(&usage, &self.budget);
        let rows = |device: &DeviceUsage| device.kv_bytes - device.fixed_state_bytes;
        let kv_values = self.compute().kv_type.values_in(usage.iter().map(rows).sum());
        Ok(AtDepth {
            expert_cache_bytes: estimate.expert_cache_bytes,
            prefill_rate: estimate.prefill_rate(self.compute().ubatch_size, kv_values),
            decode_rate: estimate.decode_rate(),
        })
    }

    /// The most that the cards cache of the experts in RAM, which is with the context empty.
    pub fn expert_cache_bytes(&self) -> Result<u64> {
        Ok(self.at_depth(self.settings.kv_reserve.min(self.context_tokens))?.expert_cache_bytes)
    }

    pub fn caches_experts(&self) -> bool {
        self.dry_run.model.weights_read().iter().any(|read| read.cacheable_bytes > 0)
    }

    pub fn check(&self) -> Result<()> {
        self.problem.as_ref().map_or(Ok(()), |problem| bail!("{problem}"))
    }

    /// Keys of both kinds must never meet, so a LongRoPE model's context stays on one side of its
    /// threshold. If that is the long side, this is the fewest cells that it may have.
    pub fn long_rope_cells(&self) -> Option<usize> {
        let short = self.dry_run.facts.short_rope_cells?;
        (self.context_tokens.next_multiple_of(Shape::CELL_STEP) > short).then_some(short + 1)
    }

    pub fn placement(&self) -> &Placement {
        &self.dry_run.placement
    }

    pub fn layers(&self) -> u32 {
        self.dry_run.facts.layers
    }

    /// Stretched by `--rope-scale`, if that was given.
    pub fn trained_context(&self) -> usize {
        let facts = self.dry_run.facts;
        // The flag takes the place of the file's own scale.
        let scale = self.settings.compute.rope_scale.unwrap_or(facts.trained_rope_scale);
        (facts.trained_context as f32 * (scale / facts.trained_rope_scale)) as usize
    }

    /// What is allocated while one request of `tokens` runs.
    pub fn usage(&self, kv_type: KvType, tokens: usize) -> Result<Vec<DeviceUsage>> {
        self.dry_run.model.usage(
            &self.compute_with(kv_type),
            self.single_shape(tokens),
            self.max_shape.sequences,
        )
    }

    pub fn kv_bytes_per_token(&self) -> Result<u64> {
        let usage = self.usage(self.settings.compute.kv_type, self.context_tokens)?;
        Ok(Rates::of(&usage, self.single_shape(self.context_tokens)).per_token)
    }

    /// The bytes of weights that decoding one token reads, on each device.
    pub fn weights_read(&self) -> impl Iterator<Item = (String, u64)> {
        let devices = self.dry_run.model.weights_read().into_iter();
        devices.map(|device| (device.name, device.weights_bytes))
    }

    pub fn kv_budget_bytes(&self) -> Result<u64> {
        Ok(kv_bytes(&self.dry_run.usage(&self.settings.compute, self.max_shape)?))
    }

    /// The longest context that fits with this placement, up to what the model was trained for.
    pub fn max_context(&self, kv_type: KvType) -> usize {
        let limit = self.trained_context().max(self.context_tokens);
        self.longest(&self.compute_with(kv_type), limit, self.max_shape.sequences)
    }

    /// Why part of the work is on the CPU although there is a GPU.
    pub fn cpu_warning(&self) -> Option<String> {
        let placement = self.placement();
        let layers = self.layers();
        if self.budget.gpus.is_empty() {
            return device::unused_gpu_warning();
        }
        if self.caches_experts() && placement.gpu_layers >= layers {
            let which = match placement.cpu_moe_layers {
                0 => "some layers".to_owned(),
                count => format!("{count} layers"),
            };
            return Some(format!(
                "the experts of {which} lie in RAM; the GPU caches the most used in the memory that the KV is not using, so replies slow down as the context fills"
            ));
        }
        let parts = [
            (placement.gpu_layers < layers)
                .then(|| format!("{} of {layers} layers", layers - placement.gpu_layers)),
            (placement.cpu_moe_layers > 0)
                .then(|| format!("the experts of {} layers", placement.cpu_moe_layers)),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        let why = match self.settings.gpu_layers.or(self.settings.cpu_moe_layers) {
            Some(_) => "as the flags ask".to_owned(),
            None => {
                let or_kv = if self.advises_q8_0() { ", or --kv-type q8_0," } else { "" };
                format!(
                    "for lack of GPU memory; a smaller quant or --ctx-size{or_kv} moves more to the GPU"
                )
            }
        };
        (!parts.is_empty())
            .then(|| format!("{} run on the CPU, which is slower, {why}", parts.join(" and ")))
    }

    /// Why attention runs on the CPU although its layers are on a GPU.
    pub fn attention_warning(&self) -> Option<String> {
        let head = self.trial.unsupported_head?;
        let (cause, remedy) = match self.compute().kv_type {
            KvType::F16 => ("--flash-attn on asks for", "--flash-attn auto"),
            _ => ("quantised KV needs", "--kv-type f16"),
        };
        Some(format!(
            "attention runs on the CPU, which is far slower: {cause} flash attention, which this GPU lacks for heads of {head}; {remedy} keeps it on the GPU"
        ))
    }

    /// Why the context is less than an agent needs, and what would give more.
    pub fn context_warning(&self) -> Option<String> {
        let tokens = self.falls_short_of(AGENT_CONTEXT).then_some(self.context_tokens)?;
        let halved = self.advises_q8_0().then(|| self.max_context(KvType::Q8_0));
        let changes = [
            halved
                .filter(|&longer| longer > tokens)
                .map(|longer| format!("--kv-type q8_0 would give {longer}")),
            (!self.budget.gpus.is_empty())
                .then(|| "a larger --ctx-size moves layers to the CPU, which is slower".into()),
        ];
        let opening = format!(
            "there is memory for a context of only {tokens} tokens, which is little for a coding agent"
        );
        Some(
            changes.into_iter().flatten().fold(opening, |text, change| format!("{text}; {change}")),
        )
    }

    pub fn bears_quantised_kv(&self) -> bool {
        self.dry_run.facts.bears_quantised_kv
    }

    fn advises_q8_0(&self) -> bool {
        self.compute().kv_type == KvType::F16 && self.bears_quantised_kv()
    }

    /// For lack of memory, and not by a flag or by what the model was trained for.
    fn falls_short_of(&self, tokens: usize) -> bool {
        let is_asked_for =
            self.settings.ctx_size.is_some() || self.settings.kv_budget_bytes.is_some();
        !is_asked_for
            && self.problem.is_none()
            && self.context_tokens < tokens.min(self.trained_context())
    }

    fn single_shape(&self, tokens: usize) -> Shape {
        first_shape(self.dry_run.facts.has_state_per_sequence, tokens, self.max_shape.sequences)
    }

    fn compute_with(&self, kv_type: KvType) -> Compute {
        Compute { kv_type, ..self.settings.compute.clone() }
    }

    fn fits(&self, compute: &Compute, tokens: usize, sequences: usize) -> bool {
        let shape = Shape { cells: tokens.next_multiple_of(Shape::CELL_STEP), sequences };
        shape.cells <= self.trial.max_cells
            && self.dry_run.usage(compute, shape).is_ok_and(|usage| {
                let within_kv_budget =
                    self.settings.kv_budget_bytes.is_none_or(|budget| kv_bytes(&usage) <= budget);
                within_kv_budget && self.budget.overflow(&usage).is_none()
            })
    }

    /// The most tokens that fit, up to `limit`.
    fn longest(&self, compute: &Compute, limit: usize, sequences: usize) -> usize {
        if self.fits(compute, limit, sequences) {
            return limit;
        }
        let mut fitting = 0;
        let mut too_many = limit.div_ceil(Shape::CELL_STEP);
        while too_many - fitting > 1 {
            let steps = fitting.midpoint(too_many);
            match self.fits(compute, steps * Shape::CELL_STEP, sequences) {
                true => fitting = steps,
                false => too_many = steps,
            }
        }
        fitting * Shape::CELL_STEP
    }

    fn explain_problem(&self, longest: usize) -> Result<String> {
        let settings = &self.settings;
        let tokens = self.context_tokens;
        let shape = Shape { cells: tokens.next_multiple_of(Shape::CELL_STEP), ..self.max_shape };
        if shape.cells > self.trial.max_cells {
            let most = self.trial.max_cells;
            let or_kv = if self.advises_q8_0() { ", or --kv-type q8_0" } else { "" };
            bail!(
                "this GPU cannot compute with the KV of more than {most} tokens; try --ctx-size {most}{or_kv}"
            );
        }
        let usage = self.dry_run.usage(&settings.compute, shape)?;
        let mut changes = Vec::new();
        let (needs, place, has) = match (self.budget.overflow(&usage), settings.kv_budget_bytes) {
            (Some(device), _) => {
                changes.extend((device != HOST).then(|| "fewer --gpu-layers".to_owned()));
                let place = if device == HOST { "RAM" } else { device };
                (self.budget.needs(device, &usage), place, self.budget.bytes(device))
            }
            (None, Some(budget)) => {
                changes.push("a larger --kv-budget".to_owned());
                (kv_bytes(&usage), "--kv-budget", budget)
            }
            (None, None) => bail!("llama.cpp cannot make a context of {tokens} tokens"),
        };
        changes.extend((longest > 0).then(|| format!("--ctx-size {longest}")));
        let q8_fits = self.advises_q8_0()
            && self.fits(&self.compute_with(KvType::Q8_0), tokens, shape.sequences);
        changes.extend(q8_fits.then(|| "--kv-type q8_0".to_owned()));
        changes.push("a smaller model or quant".to_owned());
        Ok(format!(
            "the model does not fit: with {tokens} tokens of context it needs {} of {place}, and may take {}; try {}",
            ByteSize(needs),
            ByteSize(has),
            changes.join(", or ")
        ))
    }
}
