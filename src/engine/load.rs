//! Plans a model's memory, loads it, and says what was decided.

use std::sync::Arc;

use anyhow::Result;
use bytesize::ByteSize;
use tracing::{info, warn};

use super::Engine;
use super::memory::Memory;
use super::sequence::SpecialTokens;
use crate::cache::PromptCache;
use crate::kv::{Budget, Plan, Slots};
use crate::llama::Model;
use crate::protocol::{HOST, ModelInfo, Settings};

/// A CPU takes about as long over this many prompt tokens as a reader will wait for the next word.
const CPU_PREFILL_BESIDE_DECODE: usize = 128;

impl Engine {
    pub fn load(settings: &Settings) -> Result<Self> {
        let plan = Plan::new(settings, Budget::here(settings)?)?;
        plan.check()?;
        explain(&plan, settings)?;
        let info = ModelInfo {
            context_tokens: plan.context_tokens,
            trained_context_tokens: plan.trained_context(),
            parallel: plan.most.sequences,
        };
        let (placement, most, kv_budget_bytes) =
            (plan.placement().clone(), plan.most, plan.kv_budget_bytes()?);
        drop(plan);

        // The first start hashes the weights, which can go on while they load.
        let (model, cache) = std::thread::scope(|scope| {
            let open = |cache| PromptCache::open(cache, &settings.weights, &settings.compute);
            let cache = scope.spawn(move || settings.cache.as_ref().map(open).transpose());
            (
                Model::load(&settings.weights[0], &placement),
                cache.join().expect("opening the cache does not panic"),
            )
        });
        let model = Arc::new(model?);
        let slots =
            Slots::new(Arc::clone(&model), settings.compute.clone(), settings.kv_reserve, most)?;
        let vocab = model.vocab();
        Ok(Self {
            special: SpecialTokens {
                end: vocab.end_tokens(),
                suppressed: vocab.suppressed_tokens(),
            },
            prefill_beside_decode: match placement.gpu_layers {
                0 => CPU_PREFILL_BESIDE_DECODE,
                _ => settings.compute.ubatch_size,
            },
            memory: Memory::new(slots, most.sequences, cache?),
            waiting: Vec::new(),
            running: Vec::new(),
            is_full: false,
            computed_tokens: 0,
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
        plan.most.cells,
        plan.most.sequences,
        compute.kv_type.name(),
        ByteSize(plan.kv_bytes_per_token()?),
    );
    if let Some(warning) = plan.cpu_warning() {
        warn!("{warning}");
    }
    Ok(())
}
