//! Plans a model's memory, loads it, and says what was decided.

use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use tracing::{info, warn};

use super::decoder::{Decoder, LlamaEngine};
use super::encoder::Encoder;
use super::generator::SpecialTokens;
use super::intake::Intake;
use super::machine::Machine;
use crate::shared::cache::{
    self, Key, KvFormat, Memory, PromptCache, Store, StoreWriter, content_hash,
};
use crate::shared::llama::{self, Context, Head, Model, Pinned, Reading, Shape};
use crate::shared::protocol::{
    Compute, DeviceUsage, HOST, Ledger, ModelInfo, Pooling, Sampling, Settings, Speculate,
};
use crate::worker::chat::Tokenizer;
use crate::worker::engine::{Engine, Limits};
use crate::worker::kv::{Disk, KvManager, Patience, Rates, first_shape, validate_stored};
use crate::worker::plan::{Assistant, Budget, Fit, Models, Plan};
use crate::worker::speculate::{self, Copier, DraftHead, DraftModel, Drafter, Speculator};

/// A CPU takes about as long over this many prompt tokens as a reader will wait for the next word.
const CPU_PREFILL_BESIDE_DECODE: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("other models must make room first")]
pub struct NeedsRoom;

pub struct Loaded {
    pub intake: Intake,
    /// `None` for a model that only embeds.
    pub decoder: Option<Decoder>,
    pub encoder: Encoder,
    pub cache: Option<Arc<PromptCache>>,
}

/// What is kept of a plan, whose dry runs are dropped before the weights are read.
struct Decisions {
    context_tokens: usize,
    trained_context_tokens: usize,
    placement: llama::Placement,
    assistant: Option<Assistant>,
    compute: Compute,
    max_shape: Shape,
    promised: Vec<DeviceUsage>,
    kv_budget_bytes: u64,
    long_rope_cells: Option<usize>,
    state_form: Option<&'static str>,
}

/// On the thread that is to be the engine's. The model is warm when this returns.
///
/// Nothing is saved to the prompt cache unless `are_weights_unchanged`.
pub fn load(
    settings: &Settings,
    machine: &Machine,
    are_weights_unchanged: impl Fn() -> bool + Send + 'static,
) -> Result<Loaded> {
    let loaded = patiently(|| load_as_decided(settings, &decide(settings)?, machine))?;
    if let Some(cache) = &loaded.cache {
        let engine = thread::current();
        let woken = engine.clone();
        cache.on_removal(move || woken.unpark());
        StoreWriter::new(Arc::clone(cache)).spawn(are_weights_unchanged, move || engine.unpark());
    }
    Ok(loaded)
}

/// If another program takes memory between a plan and its allocation, it plans again.
pub(super) fn patiently<T>(plan_and_load: impl Fn() -> Result<T>) -> Result<T> {
    let mut patience = Patience::default();
    loop {
        match plan_and_load() {
            Err(error) if patience.count_refusal(&error) => thread::sleep(Patience::PAUSE),
            loaded => return loaded,
        }
    }
}

fn decide(settings: &Settings) -> Result<Decisions> {
    let plan = Plan::new(settings, Budget::here(settings)?)?;
    if !settings.neighbours.is_empty() && plan.fit() != Fit::Ample {
        let alone = Plan::new(settings, plan.budget.without_neighbours())?;
        // No other model is unloaded for one that would not fit even then.
        alone.check()?;
        if plan.fit() == Fit::Poor || alone.context_tokens > plan.context_tokens * 4 / 3 {
            return Err(NeedsRoom.into());
        }
    }
    plan.check()?;
    explain(&plan)?;
    Ok(Decisions {
        context_tokens: plan.context_tokens,
        trained_context_tokens: plan.trained_context(),
        placement: plan.placement().clone(),
        assistant: plan.assistant.clone(),
        compute: plan.compute().clone(),
        max_shape: plan.max_shape,
        promised: match settings.ctx_size {
            Some(tokens) => plan.usage(settings.compute.kv_type, tokens)?,
            None => Vec::new(),
        },
        kv_budget_bytes: plan.kv_budget_bytes()?,
        long_rope_cells: plan.long_rope_cells(),
        state_form: plan.trial.state_form,
    })
}

fn load_as_decided(
    settings: &Settings,
    decisions: &Decisions,
    machine: &Machine,
) -> Result<Loaded> {
    let (models, cache) = open(settings, decisions)?;
    let ledgers = &machine.ledgers;
    let model = &models.target;
    ensure!(
        !model.lacks_pooler(),
        "this reranker's GGUF lacks the pooler that it was trained with, so its scores would be wrong; pull its original repository, which converts whole"
    );
    ensure!(
        settings.compute.pooling != Some(Pooling::Rank) || model.ranks(),
        "--pooling rank needs a reranker, and this model has no head that scores a text"
    );
    let (to_decoder, sequences) = mpsc::channel();
    let (to_encoder, texts) = mpsc::channel();
    let mut encoder =
        Encoder::new(Arc::clone(model), settings.compute.clone(), texts, ledgers.clone());
    let start = || start_engine(settings, decisions, &models, cache.clone(), machine);
    let engine = model.generates().then(start).transpose()?;
    if engine.is_none() {
        let usage = encoder.warm_up().context("the model cannot compute a first step")?;
        ledgers.publish(ledger_of_weights(usage, decisions));
    }
    let needs_checkpoints = engine.as_ref().is_some_and(Engine::needs_checkpoints);
    let tokenizer = Tokenizer::new(
        Arc::clone(model),
        settings.chat_template.as_deref(),
        needs_checkpoints,
        cache.clone(),
    )?;
    if engine.is_some() && !model.vocab().is_dna() {
        warn_without_template(&tokenizer, settings);
    }
    let usage = ledgers.latest().unwrap_or_default().devices;
    let info = describe(model, &tokenizer, &usage, settings, decisions);
    let special = Arc::new(SpecialTokens::of(&tokenizer.lexicon));
    let logs_requests = settings.logs_requests;
    Ok(Loaded {
        intake: Intake {
            tokenizer,
            special,
            info,
            defaults: settings.defaults.clone(),
            namespaces: model.adapter_namespaces(),
            generation_queue: to_decoder,
            embedding_queue: to_encoder,
        },
        decoder: engine.map(|engine| Decoder { engine, inbox: sequences, logs_requests }),
        encoder,
        cache,
    })
}

/// The first start hashes the weights for the cache, which can go on while they load.
fn open(settings: &Settings, decisions: &Decisions) -> Result<(Models, Option<Arc<PromptCache>>)> {
    let format = KvFormat {
        compute: &settings.compute,
        has_long_rope: decisions.long_rope_cells.is_some(),
        is_rotation_off: llama::is_kv_rotation_off(),
        epoch: llama::KV_EPOCH,
        state_form: decisions.state_form,
    };
    let open_cache = |cache| PromptCache::open(cache, &settings.weights, &format).map(Arc::new);
    thread::scope(|scope| {
        let cache = scope.spawn(|| settings.cache.as_ref().map(open_cache).transpose());
        let Decisions { assistant, placement, .. } = decisions;
        let models = Models::open(settings, assistant.as_ref(), placement, Reading::Whole)?;
        Ok((models, cache.join().expect("opening the cache does not panic")?))
    })
}

fn start_engine(
    settings: &Settings,
    decisions: &Decisions,
    models: &Models,
    cache: Option<Arc<PromptCache>>,
    machine: &Machine,
) -> Result<LlamaEngine> {
    let Decisions { max_shape, kv_budget_bytes, long_rope_cells, .. } = *decisions;
    let reserved = settings.kv_reserve.max(long_rope_cells.unwrap_or(0)).min(max_shape.cells);
    let min_shape =
        first_shape(models.target.has_state_per_sequence(), reserved, max_shape.sequences);
    let mut context =
        Context::elastic(&models.target, &decisions.compute, min_shape, max_shape.sequences)
            .context("cannot allocate a context")?;
    let is_on_gpu = decisions.placement.gpu_layers > 0;
    context.warm_up(is_on_gpu).context("the model cannot compute a first step")?;
    context.check_round_trip().context("this build cannot save and restore the model's KV")?;
    info!("the KV is in the {} tier", context.kv_tier().name());

    if let (Some(Assistant::SideHead(file)), Some(head), Some(cache)) =
        (&decisions.assistant, context.head_mut(), &settings.cache)
    {
        let Key(hash) = content_hash(&Store::new(&cache.folder, cache.bytes), file)?;
        head.set_identity(u128::from_le_bytes(hash) as u64);
    }
    if let (Some(cache), Some(place)) = (&cache, &settings.cache) {
        let store = Store::new(&place.folder, place.bytes);
        validate_stored(&mut context, cache, &store, &models.target.adapter_namespaces())?;
    }

    let mut speculator = Speculator::new(
        drafters(settings, decisions, models, &mut context)?,
        settings.speculation.length,
    );
    if models.target.has_experts() {
        speculator = speculator.for_a_mixture();
    }
    let limits = Limits {
        parallel: max_shape.sequences,
        prefill_beside_decode: if is_on_gpu {
            decisions.compute.ubatch_size
        } else {
            CPU_PREFILL_BESIDE_DECODE
        },
        spare_logit_rows: models.target.spare_logit_rows(),
    };
    let row_bytes = Rates::of(&context.usage(), min_shape).per_token
        + context.head().map_or(0, Head::row_bytes);
    let gpu = decisions.placement.gpus.last().cloned();
    let pin = move |size| Some(Box::new(Pinned::new(gpu.as_ref()?, size)?) as Box<dyn Memory>);
    let disk = cache.map(|cache| Disk {
        cache,
        fetcher: cache::on_threads(thread::current(), row_bytes, Arc::new(pin)),
    });
    let ledgers = machine.ledgers.clone();
    let publish = move |ledger| ledgers.publish(Ledger { kv_budget_bytes, ..ledger });
    let kv = KvManager::new(context, max_shape, Box::new(machine.clone()), disk);
    Ok(Engine::new(kv, speculator, limits, publish))
}

/// The cheapest first.
fn drafters(
    settings: &Settings,
    decisions: &Decisions,
    models: &Models,
    target: &mut Context,
) -> Result<Vec<Box<dyn Drafter<Context>>>> {
    let mode = settings.speculation.mode;
    if mode == Speculate::Off {
        return Ok(Vec::new());
    }
    if !target.try_drafts()? {
        info!(
            "speculation is off: this model's state cannot be rolled back cheaply in the {} tier",
            target.kv_tier().name()
        );
        return Ok(Vec::new());
    }
    decisions
        .assistant
        .iter()
        .for_each(|assistant| info!("{} drafts whenever that pays", assistant.name()));
    let assistant = match models.draft_context(&decisions.compute, decisions.max_shape.sequences)? {
        Some(context) => {
            Some(speculate::Assistant::new(DraftModel::new(context, target.vocab_size()))?)
        }
        None => {
            target.head().map(|head| speculate::Assistant::new(DraftHead::new(head))).transpose()?
        }
    };
    let copier: Box<dyn Drafter<Context>> =
        Box::new(Copier::new(matches!(mode, Speculate::Auto | Speculate::Lookup)));
    Ok([copier].into_iter().chain(assistant.map(|assistant| Box::new(assistant) as _)).collect())
}

/// For a model that has a context only while it embeds.
fn ledger_of_weights(usage: Vec<DeviceUsage>, decisions: &Decisions) -> Ledger {
    let weights = |DeviceUsage { name, weights_bytes, .. }| DeviceUsage {
        name,
        weights_bytes,
        ..DeviceUsage::default()
    };
    Ledger {
        devices: usage.into_iter().map(weights).collect(),
        kv_budget_bytes: decisions.kv_budget_bytes,
        kv_budget_tokens: decisions.max_shape.cells,
        ..Ledger::default()
    }
}

fn describe(
    model: &Model,
    tokenizer: &Tokenizer,
    usage: &[DeviceUsage],
    settings: &Settings,
    decisions: &Decisions,
) -> ModelInfo {
    let number = |key: &str| model.metadata::<f32>(&format!("general.sampling.{key}"));
    let published = Sampling {
        temperature: number("temp"),
        top_k: number("top_k").map(|top_k| top_k as usize),
        top_p: number("top_p"),
        min_p: number("min_p"),
        repeat_penalty: number("penalty_repeat"),
        repeat_last_n: number("penalty_last_n")
            .filter(|last| *last >= 0.0)
            .map(|last| last as usize),
        ..Sampling::default()
    };
    let bytes = |on_host| {
        usage
            .iter()
            .filter(|device| (device.name == HOST) == on_host)
            .map(DeviceUsage::total_bytes)
            .sum()
    };
    ModelInfo {
        context_tokens: decisions.context_tokens,
        trained_context_tokens: decisions.trained_context_tokens,
        parallel: decisions.max_shape.sequences,
        architecture: model.architecture(),
        parameters: model.parameters(),
        embedding_width: model.embedding_width(),
        host_bytes: bytes(true),
        gpu_bytes: bytes(false),
        promised: decisions.promised.clone(),
        is_blind_to_neighbours: decisions.placement.gpus.iter().any(|gpu| !gpu.sees_other_programs),
        generates: model.generates(),
        has_encoder: false,
        embeds: model.embeds(),
        ranks: model.ranks(),
        scores_are_chances: model.scores_are_chances(),
        sees: model.projector().is_some(),
        thinks: tokenizer.chats.as_ref().is_ok_and(|it| it.probe.frame.thinking.is_some()),
        infills: model.vocab().infill_marks().is_some(),
        chat_template: tokenizer
            .chats
            .as_ref()
            .map(|it| it.template.source.clone())
            .unwrap_or_default(),
        sampling: settings.defaults.sampling.or(published).or(Sampling::USUAL),
        boundary_tokens: model.vocab().boundaries(),
    }
}

fn warn_without_template(tokenizer: &Tokenizer, settings: &Settings) {
    if let Err(why) = &tokenizer.chats {
        let whose =
            if settings.is_ollamas { " (Ollama keeps its own apart, in Go's syntax)" } else { "" };
        warn!("chats will be refused: {why}{whose}");
    }
}

fn explain(plan: &Plan) -> Result<()> {
    let compute = plan.compute();
    let threads = match compute.threads {
        1 => "1 thread".into(),
        count => format!("{count} threads"),
    };
    for usage in plan.usage(compute.kv_type, plan.context_tokens)? {
        let gpu = plan.budget.gpu(&usage.name);
        let about = gpu.map_or_else(|| threads.clone(), |gpu| gpu.description.clone());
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
    let together = match plan.max_shape.sequences {
        1 => "one at a time".into(),
        count => format!("{} for all {count} at once", plan.max_shape.cells),
    };
    info!(
        "context: {} tokens a request, {together}; {} KV takes {} a token, as it is used",
        plan.context_tokens,
        compute.kv_type.name(),
        ByteSize(plan.kv_bytes_per_token()?),
    );
    if plan.caches_experts() {
        let route = if plan.placement().loading.avoids_mapping {
            "pinned memory"
        } else {
            "the mapped file"
        };
        info!(
            "up to {} of experts are cached on the GPU, and are sent from {route}",
            ByteSize(plan.expert_cache_bytes()?)
        );
    }
    if plan.context_tokens > plan.trained_context() {
        warn!(
            "the model was trained for {} tokens, and may lose the thread beyond them",
            plan.trained_context()
        );
    }
    for warning in
        [plan.cpu_warning(), plan.attention_warning(), plan.context_warning()].into_iter().flatten()
    {
        warn!("{warning}");
    }
    Ok(())
}
