//! Plans and loads an encoder-decoder.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use tracing::{info, warn};

use super::EncoderDecoder;
use super::answer::Answer;
use crate::shared::llama::{Model, Placement, Reading, WeightsFile};
use crate::shared::protocol::{ModelInfo, Sampling, Settings, Speculate, StreamEvent};
use crate::worker::Started;
use crate::worker::backend::Backend;
use crate::worker::chat::Tokenizer;
use crate::worker::decoder::Choices;
use crate::worker::engine::{Job, Seq2Seq};
use crate::worker::generator::SpecialTokens;
use crate::worker::intake::{Intake, Reception};
use crate::worker::kv::Patience;
use crate::worker::load::NeedsRoom;
use crate::worker::machine::Machine;
use crate::worker::networks::{Network, Sizes};
use crate::worker::plan::{Budget, Fit, Seq2SeqPlan};
use crate::worker::speculate::{Assistant, Copier, DraftNetwork, Drafter, Speculator};
use crate::worker::speech::Whisper;

/// T5 knows no roles: it reads a chat's messages as one text.
const PLAIN_TEMPLATE: &str = "{% for message in messages %}{{ message.content }}{% if not loop.last %}{{ '\\n\\n' }}{% endif %}{% endfor %}";

pub(in crate::worker) fn load(
    file: &WeightsFile,
    settings: &Settings,
    machine: &Machine,
) -> Result<Started> {
    let plan = plan(file, settings)?;
    let sizes = Sizes::of(file)?;
    let network = |file| Network::load(file, plan.device, plan.capacity, settings.compute.threads);
    let target = network(file)?;
    let mode = settings.speculation.mode;
    let mut drafters: Vec<Box<dyn Drafter<Network>>> = Vec::new();
    if matches!(mode, Speculate::Auto | Speculate::Lookup) {
        drafters.push(Box::new(Copier::new(true)));
    }
    if let Some(draft) = &plan.draft {
        info!("the draft model drafts whenever that pays");
        drafters.push(Box::new(Assistant::new(DraftNetwork(network(draft)?))?));
    }
    let speculator = Speculator::new(drafters, settings.speculation.length);
    let info = describe(file, sizes, &plan, settings);
    if file.is_whisper {
        let whisper = Whisper::new(file, sizes);
        let (transcriber, inbox) = mpsc::channel();
        let whisper = whisper.with_context(|| format!("cannot load {}", file.path.display()))?;
        let backend =
            start(Seq2Seq::new(target, speculator), inbox, |job| vec![job], settings, machine);
        let reception = Reception::Speech { whisper: Arc::new(whisper), transcriber };
        return Ok(Started { info, reception, backends: vec![backend], cache: None });
    }
    let (intake, inbox) = intake(file, sizes, info, settings)?;
    let first = file.start_token;
    let per_token = Network::kv_bytes_per_token(sizes);
    let answers = move |choices: Vec<_>| {
        choices.into_iter().map(|choice| Answer::new(choice, first, per_token)).collect()
    };
    let backend = start(Seq2Seq::new(target, speculator), inbox, answers, settings, machine);
    let info = intake.info.clone();
    let reception = Reception::Text(Box::new(intake));
    Ok(Started { info, reception, backends: vec![backend], cache: None })
}

fn plan(file: &WeightsFile, settings: &Settings) -> Result<Seq2SeqPlan> {
    let plan = Seq2SeqPlan::new(file, settings, Budget::here(settings)?)?;
    if !settings.neighbours.is_empty() && plan.fit() == Fit::Poor {
        let alone = Seq2SeqPlan::new(file, settings, plan.budget.without_neighbours())?;
        // No other model is unloaded for one that would be no better off.
        alone.check()?;
        if alone.fit() > plan.fit() || plan.check().is_err() {
            return Err(NeedsRoom.into());
        }
    }
    plan.check()?;
    let usage = &plan.usage;
    let slots = plan.capacity.slots;
    info!(
        "{}: {} of weights, and {} of KV for each of up to {slots} requests at once",
        usage.name,
        ByteSize(usage.weights_bytes),
        ByteSize(usage.kv_bytes / slots as u64)
    );
    plan.cpu_warning().inspect(|warning| warn!("{warning}"));
    Ok(plan)
}

fn start<J: Job<Event: serde::Serialize + StreamEvent> + 'static, Arrival: 'static>(
    engine: Seq2Seq<J>,
    inbox: Receiver<Arrival>,
    jobs_of: impl Fn(Arrival) -> Vec<J> + 'static,
    settings: &Settings,
    machine: &Machine,
) -> Box<dyn Backend> {
    let jobs_of = Box::new(jobs_of);
    let machine = machine.clone();
    let patience = Patience::default();
    let backend = EncoderDecoder {
        engine,
        inbox,
        jobs_of,
        machine,
        patience,
        logs_requests: settings.logs_requests,
    };
    backend.publish();
    Box::new(backend)
}

/// llama.cpp tokenises for T5, for which it reads no weights.
fn intake(
    file: &WeightsFile,
    sizes: Sizes,
    mut info: ModelInfo,
    settings: &Settings,
) -> Result<(Intake, Receiver<Choices>)> {
    let model = Arc::new(Model::open(&file.path, &Placement::default(), Reading::DryRun, false)?);
    ensure!(model.vocab().size() == sizes.vocab, "its vocabulary does not match its weights");
    let template = settings.chat_template.as_deref().unwrap_or(PLAIN_TEMPLATE);
    info.chat_template = template.into();
    info.boundary_tokens = model.vocab().boundaries();
    let (decoder, inbox) = mpsc::channel();
    let tokenizer = Tokenizer::new(model, Some(template), false, None)?;
    let intake = Intake {
        special: Arc::new(SpecialTokens::of(&tokenizer.lexicon)),
        tokenizer,
        info,
        defaults: settings.defaults.clone(),
        namespaces: Vec::new(),
        generation_queue: decoder,
        embedding_queue: mpsc::channel().0,
    };
    Ok((intake, inbox))
}

fn describe(
    file: &WeightsFile,
    sizes: Sizes,
    plan: &Seq2SeqPlan,
    settings: &Settings,
) -> ModelInfo {
    let bytes = plan.usage.total_bytes() - plan.usage.kv_bytes;
    let (host_bytes, gpu_bytes) = if plan.device.is_host() { (bytes, 0) } else { (0, bytes) };
    ModelInfo {
        context_tokens: plan.capacity.tokens,
        trained_context_tokens: file.trained_context,
        parallel: plan.capacity.slots,
        architecture: file.architecture().into(),
        parameters: file.parameters(),
        embedding_width: sizes.width,
        host_bytes,
        gpu_bytes,
        generates: !file.is_whisper,
        has_encoder: true,
        sampling: settings.defaults.sampling.or(Sampling::USUAL),
        ..ModelInfo::default()
    }
}
