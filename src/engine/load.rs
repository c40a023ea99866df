//! Plans a model's memory, loads it, and says what was decided.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use bytesize::ByteSize;
use tracing::{info, warn};

use super::Engine;
use super::embedding::Embeddings;
use super::memory::Memory;
use super::sequence::SpecialTokens;
use crate::cache::PromptCache;
use crate::kv::{Budget, Models, Patience, Plan, Slots};
use crate::llama::{Model, Reading};
use crate::protocol::{DeviceUsage, HOST, ModelInfo, Settings, Speculate};
use crate::speculate::Speculator;

/// A CPU takes about as long over this many prompt tokens as a reader will wait for the next word.
const CPU_PREFILL_BESIDE_DECODE: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("other models must make room first")]
pub struct NeedsRoom;

impl Engine {
    /// The model is warm when this returns. If another program takes memory between the plan and
    /// the allocation, it plans again.
    pub fn load(settings: &Settings) -> Result<Self> {
        let mut patience = Patience::default();
        loop {
            match Self::plan_and_load(settings) {
                Err(error) if patience.waits_after(&error) => {}
                loaded => return loaded,
            }
        }
    }

    fn plan_and_load(settings: &Settings) -> Result<Self> {
        let plan = Plan::new(settings, Budget::here(settings)?)?;
        if settings.neighbours_bytes.is_some() && !plan.is_whole() {
            return Err(NeedsRoom.into());
        }
        plan.check()?;
        explain(&plan, settings)?;
        let (context_tokens, trained_context_tokens) =
            (plan.context_tokens, plan.trained_context());
        let (placement, most, kv_budget_bytes) =
            (plan.placement().clone(), plan.max_shape, plan.kv_budget_bytes()?);
        let (assistant, long_rope_cells) = (plan.assistant.clone(), plan.long_rope_cells());
        drop(plan);

        // The first start hashes the weights, which can go on while they load.
        let (models, cache) = std::thread::scope(|scope| {
            let open = |cache| {
                PromptCache::open(
                    cache,
                    &settings.weights,
                    &settings.compute,
                    long_rope_cells.is_some(),
                )
            };
            let cache = scope.spawn(move || settings.cache.as_ref().map(open).transpose());
            (
                Models::open(&settings.weights[0], assistant.as_ref(), &placement, Reading::Whole),
                cache.join().expect("opening the cache does not panic"),
            )
        });
        let models = models?;
        let model = Arc::clone(&models.target);
        let mut slots = Slots::new(
            Arc::clone(&model),
            settings.compute.clone(),
            settings.kv_reserve.max(long_rope_cells.unwrap_or(0)),
            most,
        )?;
        let mut embeddings = Embeddings::new(Arc::clone(&model), settings.compute.clone());
        match model.generates() {
            true => slots.context_mut().warm_up(placement.gpu_layers > 0),
            false => embeddings.warm_up(),
        }
        .context("the model cannot compute a first step")?;
        let speculator = match settings.speculation.mode {
            Speculate::Off => None,
            _ if !model.generates() => None,
            _ if slots.context().rollback_limit() == 0 => {
                info!("speculation is off: this model's state cannot be rolled back cheaply");
                None
            }
            _ => {
                assistant
                    .inspect(|assistant| info!("{} drafts whenever that pays", assistant.name()));
                let draft = models.draft_context(&settings.compute, most.sequences)?;
                Some(Speculator::new(
                    &settings.speculation,
                    slots.context(),
                    draft,
                    most.sequences,
                )?)
            }
        };
        let mut usage = slots.context().usage();
        DeviceUsage::add_drafter(
            &mut usage,
            speculator.as_ref().map_or_else(Vec::new, Speculator::usage),
        );
        let vocab = model.vocab();
        let info = ModelInfo {
            context_tokens,
            trained_context_tokens,
            parallel: most.sequences,
            architecture: model.architecture(),
            parameters: model.parameters(),
            embedding_width: model.embedding_width(),
            host_bytes: usage[0].total_bytes(),
            gpu_bytes: usage[1..].iter().map(DeviceUsage::total_bytes).sum(),
            generates: model.generates(),
            infills: vocab.infill_marks().is_some(),
            boundary_tokens: vocab.boundaries(),
            ..ModelInfo::default()
        };
        Ok(Self {
            special: SpecialTokens {
                end: vocab.end_tokens(),
                suppressed: vocab.suppressed_tokens(),
            },
            prefill_beside_decode: match placement.gpu_layers {
                0 => CPU_PREFILL_BESIDE_DECODE,
                _ => settings.compute.ubatch_size,
            },
            memory: Memory::new(slots, most.sequences, cache?.map(Arc::new)),
            embeddings,
            waiting: Vec::new(),
            running: Vec::new(),
            is_full: false,
            step_patience: Patience::default(),
            prefilled_tokens: 0,
            generated_tokens: 0,
            speculator,
            events: Vec::new(),
            logs_requests: settings.logs_requests,
            model,
            info,
            kv_budget_bytes,
        })
    }

    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }
}

fn explain(plan: &Plan, settings: &Settings) -> Result<()> {
    let compute = &settings.compute;
    for usage in plan.usage(compute.kv_type, plan.context_tokens)? {
        let gpu = plan.budget.gpus.iter().find(|gpu| gpu.name == usage.name);
        let about = gpu
            .map_or_else(|| format!("{} threads", compute.threads), |gpu| gpu.description.clone());
        let weights = ByteSize(usage.weights_bytes);
        match usage.kv_bytes {
            0 if usage.name == HOST => info!("{HOST} ({about}): {weights} of weights"),
            kv => info!(
                "{} ({about}): {weights} of weights, and {} of KV for a full context",
                usage.name,
                ByteSize(kv)
            ),
        }
    }
    info!(
        "context: {} tokens a request, {} for all {} at once; {} KV takes {} a token, as it is used",
        plan.context_tokens,
        plan.max_shape.cells,
        plan.max_shape.sequences,
        compute.kv_type.name(),
        ByteSize(plan.kv_bytes_per_token()?),
    );
    if let Some(warning) = plan.cpu_warning() {
        warn!("{warning}");
    }
    Ok(())
}
