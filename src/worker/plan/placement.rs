//! Finds where a model's layers go, by asking llama.cpp what each attempt would allocate.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::budget::Budget;
use super::models::Assistant;
use super::placed::{Facts, Open, Placed};
use super::speed::Estimate;
use crate::shared::llama::{ExpertCaching, Gpu, Placement, Shape};
use crate::shared::protocol::{Compute, DeviceUsage, HOST, Settings};
use crate::worker::kv::{Rates, first_shape};

/// A coding agent's first prompt may be over 20,000 tokens. Experts leave the GPU to make room for this.
pub const AGENT_CONTEXT: usize = 32_768;
/// Layers leave it only if there would be less than this, and then they make room for twice as much.
pub const MIN_CONTEXT: usize = 4096;
/// Without a cache of experts, a longer context is cheap while decoding keeps this share of its speed.
const CHEAP: f64 = 0.85;
/// Each pass of a prefill sends all the experts that are in RAM to the GPU, so it should be long.
pub const UBATCH_WITH_EXPERTS_IN_RAM: usize = 2048;
/// A GPU starts on a step's next pass while the next GPU has the last. llama.cpp keeps this many going.
const PASSES_IN_FLIGHT: usize = 4;
/// Of what `--gpu-memory-utilization` leaves, the cache of experts keeps this share free.
const FREE_BESIDE_EXPERTS: f64 = 0.75;

/// A model that is placed without being read, to ask llama.cpp what it would allocate.
pub struct DryRun {
    pub model: Box<dyn Placed>,
    pub facts: Facts,
    pub placement: Placement,
    pub compute: Compute,
    /// Its experts are in RAM only for a context that is longer than an agent needs.
    pub could_stay_whole: bool,
}

impl DryRun {
    fn new(settings: &Settings, model: Box<dyn Placed>, placement: Placement) -> Self {
        let facts = model.facts();
        let mut compute = settings.compute.clone();
        let given = settings.given;
        let is_split = placement.gpus.len() > 1 && placement.gpu_layers >= facts.layers;
        let has_tensors_in_ram =
            placement.cpu_moe_layers > 0 || !placement.loading.cpu_tensors.is_empty();
        if has_tensors_in_ram && facts.has_experts && placement.gpu_layers > 0 {
            let batch_size = if given.batch { compute.batch_size } else { usize::MAX };
            if !given.ubatch {
                compute.ubatch_size = UBATCH_WITH_EXPERTS_IN_RAM.min(batch_size);
            }
            compute.batch_size = compute.batch_size.max(compute.ubatch_size);
        } else if is_split && !given.batch {
            compute.batch_size = compute.batch_size.max(PASSES_IN_FLIGHT * compute.ubatch_size);
        }
        Self { model, facts, placement, compute, could_stay_whole: false }
    }

    pub fn usage(&self, compute: &Compute, shape: Shape) -> Result<Vec<DeviceUsage>> {
        self.model.usage(compute, shape, shape.sequences)
    }

    /// With `usage` in use.
    pub fn estimate<'a>(&'a self, usage: &'a [DeviceUsage], budget: &'a Budget) -> Estimate<'a> {
        let cap = self.placement.expert_caching.and_then(|caching| caching.most_bytes);
        Estimate {
            facts: self.facts,
            weights_read: self.model.weights_read(),
            usage,
            budget,
            layers_with_experts_in_ram: self.placement.cpu_moe_layers,
            expert_cache_bytes: budget.expert_cache_bytes(usage).min(cap.unwrap_or(u64::MAX)),
        }
    }
}

/// Keeps as much on the GPUs as leaves room for the context. Experts leave first, since few of
/// them are read for each token; then whole layers. Flags that place layers are taken as given.
pub fn place(
    settings: &Settings,
    open: Open,
    assistant: Option<&Assistant>,
    budget: &Budget,
) -> Result<DryRun> {
    let on_cpu = Placement { loading: settings.loading.clone(), ..Placement::default() };
    let on_cpu = DryRun::new(settings, open(assistant, &on_cpu)?, on_cpu);
    let given = settings.tensor_split.len();
    let cards = budget.gpus.len();
    ensure!(
        given == 0 || given == cards,
        "--tensor-split has {given} shares, but there are {cards} GPUs"
    );
    if cards == 0 {
        return Ok(on_cpu);
    }
    let search = Search::new(settings, open, assistant, budget, &on_cpu)?;
    let (step, tokens) = match (search.choose_with_a_cache()?, settings.ctx_size) {
        (Some(choice), _) => choice,
        (None, Some(tokens)) => (search.first_fitting(0..search.steps.len(), tokens)?, tokens),
        (None, None) => search.choose()?,
    };
    let mut chosen = search.attempt(step.min(search.steps.len() - 1), tokens)?;
    if chosen.caches_experts() {
        // llama.cpp pins the weights that it does not map.
        chosen.dry_run.placement.loading.avoids_mapping |=
            budget.leaves_half_of_the_ram(&chosen.usage);
        chosen.dry_run.could_stay_whole = settings.ctx_size.is_none()
            && search.attempt(0, AGENT_CONTEXT.min(search.max_tokens))?.fits_gpus;
    }
    Ok(chosen.dry_run)
}

struct Search<'a> {
    settings: &'a Settings,
    open: Open<'a>,
    assistant: Option<&'a Assistant>,
    budget: &'a Budget,
    /// How many layers are on the GPUs, and how many have their experts in RAM. Each step leaves more room.
    steps: Vec<(u32, u32)>,
    /// So many of the first steps move only experts.
    expert_steps: usize,
    /// No context can be longer than this, whatever the placement.
    max_tokens: usize,
}

struct Attempt {
    dry_run: DryRun,
    usage: Vec<DeviceUsage>,
    fits_gpus: bool,
}

impl Attempt {
    fn caches_experts(&self) -> bool {
        self.usage.iter().any(|device| device.cacheable_bytes > 0)
    }

    fn decode_rate(&self, budget: &Budget) -> f64 {
        self.dry_run.estimate(&self.usage, budget).decode_rate()
    }
}

impl<'a> Search<'a> {
    fn new(
        settings: &'a Settings,
        open: Open<'a>,
        assistant: Option<&'a Assistant>,
        budget: &'a Budget,
        on_cpu: &DryRun,
    ) -> Result<Self> {
        let Facts { layers, has_experts, trained_context, has_state_per_sequence, .. } =
            on_cpu.facts;
        let expert_layers = match (has_experts, settings.cpu_moe_layers) {
            (false, _) => 0..=0,
            (true, Some(given)) => given.min(layers - 1)..=given.min(layers - 1),
            (true, None) => 0..=layers - 1,
        };
        let most_layers = settings.gpu_layers.map_or(layers, |given| given.min(layers));
        let fewer_layers = (0..most_layers).rev().filter(|_| settings.gpu_layers.is_none());
        let steps = (expert_layers.clone().map(|experts| (most_layers, experts)))
            .chain(fewer_layers.map(|layers| (layers, *expert_layers.end())));
        let mut max_tokens = trained_context;
        if let Some(bytes) = settings.kv_budget_bytes {
            let shape = first_shape(has_state_per_sequence, 1, 1);
            let rates = Rates::of(&on_cpu.usage(&on_cpu.compute, shape)?, shape);
            max_tokens = max_tokens.min((bytes / rates.per_token.max(1)) as usize).max(1);
        }
        Ok(Self {
            settings,
            open,
            assistant,
            budget,
            steps: steps.collect(),
            expert_steps: expert_layers.count(),
            max_tokens,
        })
    }

    /// Where the cards cache the experts that leave them, a context costs speed only once it is used.
    /// So this is the step for the longest one, and a context that it has room for. It is `None` if
    /// no expert has to leave, or if that is not enough.
    fn choose_with_a_cache(&self) -> Result<Option<(usize, usize)>> {
        let wanted = self.settings.ctx_size.unwrap_or(self.max_tokens);
        let least = self.settings.ctx_size.unwrap_or(MIN_CONTEXT.min(wanted));
        let last = self.expert_steps - 1;
        if last == 0 || self.attempt(0, wanted)?.fits_gpus {
            return Ok(None);
        }
        if !self.attempt(last, least)?.caches_experts() {
            return Ok(None);
        }
        let most = self.most_in_ram(least, wanted)?;
        if !self.attempt(most, least)?.fits_gpus {
            return Ok(None);
        }
        let fewest = self.first_fitting(0..most, wanted)?;
        if fewest == most {
            return Ok(Some((most, least)));
        }
        // A cache over all layers hits more often, but each of them has the card wait for the host.
        let half_full = |step| anyhow::Ok(self.attempt(step, wanted / 2)?.decode_rate(self.budget));
        Ok(Some((if half_full(fewest)? >= half_full(most)? { fewest } else { most }, wanted)))
    }

    /// The last of the steps that move experts for which there is RAM. The host's buffers grow with
    /// the context too, so a step gains only if the RAM still holds the context of the step before.
    fn most_in_ram(&self, least: usize, wanted: usize) -> Result<usize> {
        let overfills_ram = |step: usize| {
            let before = least + self.spare_tokens(&self.attempt(step - 1, least)?, least);
            Ok(!self.budget.holds(HOST, &self.attempt(step, before.min(wanted))?.usage))
        };
        Ok(first_of(1..self.expert_steps, overfills_ram)? - 1)
    }

    /// About how many more the cards would hold.
    fn spare_tokens(&self, attempt: &Attempt, tokens: usize) -> usize {
        let spare = |gpu: &Gpu| {
            self.budget
                .bytes(&gpu.name)
                .saturating_sub(self.budget.needs(&gpu.name, &attempt.usage))
        };
        let rates = Rates::of(&attempt.usage, Shape { cells: tokens, sequences: 1 });
        (self.budget.gpus.iter().map(spare).sum::<u64>() / rates.per_token.max(1)) as usize
    }

    /// The step for a context that nobody has set, and the context that it has room for at least.
    fn choose(&self) -> Result<(usize, usize)> {
        let [agent, min, ample] =
            [AGENT_CONTEXT, MIN_CONTEXT, 2 * MIN_CONTEXT].map(|tokens| tokens.min(self.max_tokens));
        let fits_ram = |attempt: &Attempt| self.budget.holds(HOST, &attempt.usage);
        let step = self.first_fitting(0..self.expert_steps, agent)?;
        if step == 0 {
            return Ok((0, agent));
        }
        if step < self.expert_steps {
            let attempt = self.attempt(step, agent)?;
            if fits_ram(&attempt) {
                let slowest = CHEAP * attempt.decode_rate(self.budget);
                let is_cheap = |attempt: &Attempt| {
                    fits_ram(attempt) && attempt.decode_rate(self.budget) >= slowest
                };
                let last_cheap =
                    self.first(step + 1..self.expert_steps, agent, |later| !is_cheap(later))? - 1;
                return Ok((self.first_fitting(step..last_cheap, self.max_tokens)?, agent));
            }
        }
        // An agent's context is out of reach, so as many experts leave as the RAM holds.
        let step = self.most_in_ram(min, agent)?;
        if self.attempt(step, min)?.fits_gpus {
            return Ok((step, min));
        }
        Ok((self.first_fitting(step + 1..self.steps.len(), ample)?, ample))
    }

    /// The end of `steps` if none fits.
    fn first_fitting(&self, steps: Range<usize>, tokens: usize) -> Result<usize> {
        self.first(steps, tokens, |attempt| attempt.fits_gpus)
    }

    fn first(
        &self,
        steps: Range<usize>,
        tokens: usize,
        passes: impl Fn(&Attempt) -> bool,
    ) -> Result<usize> {
        first_of(steps, |step| Ok(passes(&self.attempt(step, tokens)?)))
    }

    /// Shares the layers in proportion to memory, then moves some off any card that overflows.
    fn attempt(&self, step: usize, tokens: usize) -> Result<Attempt> {
        const ROUNDS: usize = 6;
        let Self { settings, open, assistant, budget, .. } = self;
        let (gpu_layers, cpu_moe_layers) = self.steps[step];
        let room: Vec<_> =
            budget.gpus.iter().map(|gpu| budget.bytes(&gpu.name).max(1) as f32).collect();
        let is_fixed = !settings.tensor_split.is_empty() || room.len() == 1;
        let mut shares = if settings.tensor_split.is_empty() {
            room.clone()
        } else {
            settings.tensor_split.clone()
        };
        let mut loading = settings.loading.clone();
        let spills = cpu_moe_layers > 0
            || step > 0
            || settings.gpu_layers.is_some()
            || !loading.cpu_tensors.is_empty();
        // Metal maps a file from its own first tensor to its last, and so would take the CPU's too.
        loading.avoids_mapping |=
            spills && gpu_layers > 0 && budget.gpus.iter().any(|gpu| gpu.is_unified);
        let shape = Shape {
            cells: tokens.next_multiple_of(Shape::CELL_STEP),
            sequences: settings.parallel.unwrap_or(1),
        };
        let expert_caching = (settings.expert_cache_bytes != Some(0)).then_some(ExpertCaching {
            most_bytes: settings.expert_cache_bytes,
            kept_free_share: FREE_BESIDE_EXPERTS * (1.0 - settings.gpu_memory_utilization),
        });
        for round in 1.. {
            let gpus = if gpu_layers == 0 { Vec::new() } else { budget.gpus.clone() };
            let placement = Placement {
                gpus,
                gpu_layers,
                cpu_moe_layers,
                expert_caching,
                shares: shares.clone(),
                loading: loading.clone(),
            };
            let dry_run = DryRun::new(settings, open(*assistant, &placement)?, placement);
            let usage = dry_run.usage(&dry_run.compute, shape)?;
            let taken = |gpu: &Gpu| budget.needs(&gpu.name, &usage) as f32;
            let taken: Vec<_> = budget.gpus.iter().map(taken).collect();
            let overall = taken.iter().sum::<f32>() / room.iter().sum::<f32>();
            let fits_gpus = budget.gpus.iter().all(|gpu| budget.holds(&gpu.name, &usage));
            if fits_gpus || is_fixed || overall > 1.0 || round == ROUNDS {
                return Ok(Attempt { dry_run, usage, fits_gpus });
            }
            // Half-way steps, because layers differ in size and a full one would overshoot.
            for (at, share) in shares.iter_mut().enumerate() {
                *share *= (overall * room[at] / taken[at]).clamp(0.25, 4.0).sqrt();
            }
        }
        unreachable!("the last round returns")
    }
}

/// The first of `steps` that passes a test which all later ones then pass too, or else their end.
fn first_of(steps: Range<usize>, passes: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let Range { start: mut low, end: mut high } = steps;
    // Most models fit whole, so the very first is tried first.
    let mut next = low;
    while low < high {
        (low, high) = if passes(next)? { (low, next) } else { (next + 1, high) };
        next = low.midpoint(high);
    }
    Ok(low)
}
