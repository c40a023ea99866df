//! Finds where a model's layers can go, by asking llama.cpp what each attempt would allocate.

use anyhow::{Result, ensure};

use super::models::{Assistant, Models};
use crate::device;
use crate::kv::{first_shape, kv_bytes};
use crate::llama::{self, Gpu, Placement, Reading, Shape};
use crate::protocol::{Compute, DeviceUsage, HOST, Settings};

/// The memory that a model may take.
#[derive(Debug, Clone)]
pub struct Budget {
    pub gpus: Vec<Gpu>,
    pub utilization: f64,
    pub ram_bytes: u64,
}

impl Budget {
    /// This machine as it is now, with the modules and the nodes in `settings`.
    pub fn here(settings: &Settings) -> Result<Self> {
        settings.backend_modules.iter().try_for_each(|file| llama::load_module(file).map(drop))?;
        settings.nodes.iter().try_for_each(|node| llama::add_node(node))?;
        Ok(Self::with(llama::gpus(), settings))
    }

    /// This machine's RAM, with cards of these sizes instead of its own.
    pub fn imagined(sizes: &[u64], settings: &Settings) -> Result<Self> {
        let cards = sizes
            .iter()
            .enumerate()
            .map(|(at, &bytes)| llama::imagine_gpu(&format!("GPU{at}"), bytes));
        Ok(Self::with(cards.collect::<Result<_>>()?, settings))
    }

    fn with(gpus: Vec<Gpu>, settings: &Settings) -> Self {
        let ram_bytes =
            (device::ram().free_bytes / 10 * 9).min(settings.ram_budget_bytes.unwrap_or(u64::MAX));
        // Mapped weights count as free memory, so the other models' share is taken off here.
        let ram_bytes =
            ram_bytes.saturating_sub(settings.neighbours.map_or(0, |others| others.host_bytes));
        Self { gpus, utilization: settings.gpu_memory_utilization, ram_bytes }
    }

    /// The most that it could be with the other models unloaded. Their shares of several cards are
    /// not known, so each card is taken to get them all back.
    pub fn without_neighbours(&self, settings: &Settings) -> Self {
        let Some(others) = settings.neighbours else { return self.clone() };
        let mut budget =
            Self::with(self.gpus.clone(), &Settings { neighbours: None, ..settings.clone() });
        let ram_budget = settings.ram_budget_bytes.unwrap_or(u64::MAX);
        budget.ram_bytes = (budget.ram_bytes + others.host_bytes).min(ram_budget);
        for gpu in &mut budget.gpus {
            gpu.free_bytes = (gpu.free_bytes + others.gpu_bytes).min(gpu.total_bytes);
        }
        budget
    }

    /// The rest of a card is for what llama.cpp does not count: the driver, and scratch pools.
    pub fn bytes(&self, device: &str) -> u64 {
        self.gpus.iter().find(|gpu| gpu.name == device).map_or(self.ram_bytes, |gpu| {
            let kept_back = gpu.total_bytes as f64 * (1.0 - self.utilization);
            gpu.free_bytes.saturating_sub(kept_back as u64)
        })
    }

    /// A resize holds a copy of every device's KV in RAM for a moment.
    pub fn needs(device: &DeviceUsage, all: &[DeviceUsage]) -> u64 {
        device.total_bytes() + if device.name == HOST { kv_bytes(all) } else { 0 }
    }

    pub fn overflow<'a>(&self, usage: &'a [DeviceUsage]) -> Option<&'a DeviceUsage> {
        usage.iter().rfind(|device| Self::needs(device, usage) > self.bytes(&device.name))
    }

    fn holds_on_gpus(&self, usage: &[DeviceUsage]) -> bool {
        self.overflow(usage).is_none_or(|device| device.name == HOST)
    }
}

/// A model that is placed without being read, to ask llama.cpp what it would allocate.
pub struct DryRun {
    pub models: Models,
    pub placement: Placement,
}

impl DryRun {
    fn new(
        settings: &Settings,
        assistant: Option<&Assistant>,
        placement: Placement,
    ) -> Result<Self> {
        Ok(Self {
            models: Models::open(&settings.weights[0], assistant, &placement, Reading::DryRun)?,
            placement,
        })
    }

    pub fn usage(&self, compute: &Compute, shape: Shape) -> Result<Vec<DeviceUsage>> {
        self.models.usage(compute, shape, shape.sequences)
    }
}

/// Without `--ctx-size`, layers leave the GPU only to make room for this much context.
pub(super) const MIN_USEFUL_CONTEXT: usize = 8192;

/// Keeps as much on the GPUs as leaves room for the context. Experts leave first, since few of
/// them are read for each token; then whole layers. Flags that place layers are taken as given.
pub fn place(
    settings: &Settings,
    assistant: Option<&Assistant>,
    budget: &Budget,
) -> Result<DryRun> {
    let on_cpu = DryRun::new(settings, assistant, Placement::default())?;
    let (given, cards) = (settings.tensor_split.len(), budget.gpus.len());
    ensure!(
        given == 0 || given == cards,
        "--tensor-split has {given} shares, but there are {cards} GPUs"
    );
    if cards == 0 {
        return Ok(on_cpu);
    }
    let model = &on_cpu.models.target;
    let cells = settings.ctx_size.unwrap_or(MIN_USEFUL_CONTEXT.min(model.trained_context()));
    let shape = first_shape(model, cells, 1);
    let search = Search {
        settings,
        assistant,
        budget,
        shape: Shape { sequences: settings.parallel.unwrap_or(1), ..shape },
    };

    let layers = model.layers();
    let expert_layers = match (model.has_experts(), settings.cpu_moe_layers) {
        (false, _) => 0..=0,
        (true, Some(given)) => given.min(layers - 1)..=given.min(layers - 1),
        (true, None) => 0..=layers - 1,
    };
    let most_layers = settings.gpu_layers.map_or(layers, |given| given.min(layers));
    let fewer_layers = (0..most_layers).rev().filter(|_| settings.gpu_layers.is_none());
    let steps: Vec<_> = (expert_layers.clone().map(|experts| (most_layers, experts)))
        .chain(fewer_layers.map(|layers| (layers, *expert_layers.end())))
        .collect();

    // Most models fit whole, so the first step is tried first. Each later one needs less.
    let (mut low, mut high, mut next) = (0, steps.len(), 0);
    let mut best = None;
    while low < high {
        let (dry_run, fits) = search.balance(steps[next])?;
        if fits || (best.is_none() && next == steps.len() - 1) {
            best = Some(dry_run);
        }
        (low, high) = if fits { (low, next) } else { (next + 1, high) };
        next = low.midpoint(high);
    }
    Ok(best.unwrap_or(on_cpu))
}

struct Search<'a> {
    settings: &'a Settings,
    assistant: Option<&'a Assistant>,
    budget: &'a Budget,
    shape: Shape,
}

impl Search<'_> {
    /// Shares the layers in proportion to memory, then moves some off any card that overflows.
    fn balance(&self, (gpu_layers, cpu_moe_layers): (u32, u32)) -> Result<(DryRun, bool)> {
        const ATTEMPTS: usize = 6;
        let Self { settings, assistant, budget, shape } = *self;
        let room: Vec<_> =
            budget.gpus.iter().map(|gpu| budget.bytes(&gpu.name).max(1) as f32).collect();
        let is_fixed = !settings.tensor_split.is_empty() || room.len() == 1;
        let mut shares = if settings.tensor_split.is_empty() {
            room.clone()
        } else {
            settings.tensor_split.clone()
        };
        for attempt in 1.. {
            let gpus = if gpu_layers == 0 { Vec::new() } else { budget.gpus.clone() };
            let placement = Placement { gpus, gpu_layers, cpu_moe_layers, shares: shares.clone() };
            let dry_run = DryRun::new(settings, assistant, placement)?;
            let usage = dry_run.usage(&settings.compute, shape)?;
            let taken = |gpu: &Gpu| {
                usage.iter().find(|used| used.name == gpu.name).map_or(0, DeviceUsage::total_bytes)
            };
            let taken: Vec<_> = budget.gpus.iter().map(|gpu| taken(gpu) as f32).collect();
            let overall = taken.iter().sum::<f32>() / room.iter().sum::<f32>();
            let fits = budget.holds_on_gpus(&usage);
            if fits || is_fixed || overall > 1.0 || attempt == ATTEMPTS {
                return Ok((dry_run, fits));
            }
            // Half-way steps, because layers differ in size and a full one would overshoot.
            for (at, share) in shares.iter_mut().enumerate() {
                *share *= (overall * room[at] / taken[at]).clamp(0.25, 4.0).sqrt();
            }
        }
        unreachable!("the last attempt returns")
    }
}
