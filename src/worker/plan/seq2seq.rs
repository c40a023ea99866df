//! Places an encoder-decoder: whole on the GPU that has most room, or else on the CPU.

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use tracing::warn;

use super::{Budget, Fit};
use crate::shared::device;
use crate::shared::llama::{Device, WeightsFile};
use crate::shared::protocol::{DeviceUsage, Settings, Speculate};
use crate::worker::networks::{Capacity, Network, Sizes};

/// The first of these that fits. A slot takes memory only once it is used.
const TEXT_SLOTS: [usize; 4] = [8, 4, 2, 1];
/// A second and a third file need not wait for an hour's recording.
const SPEECH_SLOTS: [usize; 3] = [4, 2, 1];

pub struct Seq2SeqPlan {
    pub budget: Budget,
    pub device: Device,
    pub capacity: Capacity,
    pub draft: Option<WeightsFile>,
    /// With every slot in use.
    pub usage: DeviceUsage,
    /// Why it is on the CPU although there is a GPU, and no flag asks for that.
    spill: Option<String>,
    fits: bool,
}

impl Seq2SeqPlan {
    pub fn new(file: &WeightsFile, settings: &Settings, budget: Budget) -> Result<Self> {
        ensure!(settings.adapters.is_empty(), "an encoder-decoder takes no --lora");
        let tokens = settings.ctx_size.filter(|_| !file.is_whisper).unwrap_or(file.trained_context);
        ensure!(
            (1..=1 << 16).contains(&tokens),
            "an encoder-decoder cannot have a context of {tokens}"
        );
        let draft = match draft(file, settings) {
            Err(error) if !settings.speculation.is_required => {
                warn!("drafting by lookup only: {error:#}");
                None
            }
            draft => draft?,
        };
        let roomiest = budget.gpus.iter().max_by_key(|gpu| budget.bytes(&gpu.name));
        let gpu =
            roomiest.filter(|_| settings.gpu_layers != Some(0)).map(|gpu| Device::of(Some(gpu)));
        let usual = if file.is_whisper { &SPEECH_SLOTS[..] } else { &TEXT_SLOTS };
        let slots = settings.parallel.map_or(usual.to_vec(), |slots| vec![slots]);
        let device = Device::of(None);
        let capacity = Capacity { slots: 1, tokens };
        let usage = DeviceUsage::default();
        let mut plan = Self { budget, device, capacity, draft, usage, spill: None, fits: false };
        if let Some(gpu) = gpu {
            match plan.place(file, settings, gpu, &slots) {
                Ok(()) if plan.fits => return Ok(plan),
                Ok(()) => plan.spill = Some(plan.shortfall()),
                Err(error) => plan.spill = Some(format!("{error:#}")),
            }
        }
        plan.place(file, settings, Device::of(None), &slots).map(|()| plan)
    }

    pub fn fit(&self) -> Fit {
        if self.fits && self.spill.is_none() { Fit::Ample } else { Fit::Poor }
    }

    pub fn check(&self) -> Result<()> {
        let changes = "try a smaller model or quant, or less --parallel, --ctx-size or --draft";
        ensure!(self.fits, "the model does not fit: {}; {changes}", self.shortfall());
        Ok(())
    }

    pub fn cpu_warning(&self) -> Option<String> {
        let spill =
            self.spill.as_ref().map(|why| format!("it runs on the CPU, which is slower: {why}"));
        spill.or_else(|| device::unused_gpu_warning().filter(|_| self.budget.gpus.is_empty()))
    }

    /// Takes the first count of slots that fits, or else the last. A drafter that nobody asked for
    /// is left out if even that does not.
    fn place(
        &mut self,
        file: &WeightsFile,
        settings: &Settings,
        device: Device,
        slots: &[usize],
    ) -> Result<()> {
        self.device = device;
        for &slots in slots {
            self.capacity.slots = slots;
            self.usage = Network::needs(file, device, self.capacity)?;
            let draft =
                self.draft.as_ref().map(|draft| Network::needs(draft, device, self.capacity));
            self.usage.draft_bytes = draft.transpose()?.map_or(0, |usage| usage.total_bytes());
            self.fits = self.usage.total_bytes() <= self.budget.bytes(&self.usage.name)
                && settings.kv_budget_bytes.is_none_or(|budget| self.usage.kv_bytes <= budget);
            if self.fits {
                return Ok(());
            }
        }
        if !settings.speculation.is_required && self.draft.take().is_some() {
            return self.place(file, settings, device, slots);
        }
        Ok(())
    }

    fn shortfall(&self) -> String {
        let place = if self.device.is_host() { "RAM" } else { &self.usage.name };
        let [needs, kv, has] =
            [self.usage.total_bytes(), self.usage.kv_bytes, self.budget.bytes(&self.usage.name)]
                .map(ByteSize);
        match needs > has {
            true => format!("it needs {needs} of {place}, and may take {has}"),
            false => format!("it needs {kv} of KV, which is more than --kv-budget"),
        }
    }
}

fn draft(target: &WeightsFile, settings: &Settings) -> Result<Option<WeightsFile>> {
    let path = match (settings.speculation.mode, &settings.speculation.draft) {
        (Speculate::Mtp, _) => bail!("an encoder-decoder has no MTP head"),
        (Speculate::Draft, None) => bail!("--speculate draft needs --draft MODEL"),
        (Speculate::Off | Speculate::Lookup, _) | (_, None) => return Ok(None),
        (_, Some(path)) => path,
    };
    let refusal = |why: &str| format!("{} cannot draft for this model: {why}", path.display());
    let draft = WeightsFile::open(std::slice::from_ref(path))?;
    let draft = draft.with_context(|| refusal("it is no encoder-decoder"))?;
    let own = Sizes::of(&draft)?;
    let theirs = Sizes::of(target)?;
    ensure!(own.vocab == theirs.vocab, refusal("their vocabularies differ"));
    ensure!(own.family.takes_input_of(theirs.family), refusal("their inputs differ"));
    Ok(Some(draft))
}
