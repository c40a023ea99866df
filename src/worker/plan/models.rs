//! The weights that serve one model: its own, and those of whatever drafts for it.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use tracing::warn;

use super::placed::{Facts, Placed, Trial};
use crate::shared::llama::{Context, Model, OutOfMemory, Placement, Reading, Shape};
use crate::shared::protocol::{Compute, DeviceUsage, KvTier, Settings, Speculate};

/// A draft model reads only the end of each sequence, so its context need not grow.
const DRAFT_CELLS: usize = 4096;

/// What drafts besides lookup, which needs no weights.
#[derive(Debug, Clone, PartialEq)]
pub enum Assistant {
    OwnHead,
    SideHead(PathBuf),
    Draft(PathBuf),
}

pub struct Models {
    pub target: Arc<Model>,
    pub draft: Option<Arc<Model>>,
}

impl Assistant {
    pub fn choose(settings: &Settings) -> Result<Option<Self>> {
        let mode = settings.speculation.mode;
        if matches!(mode, Speculate::Off | Speculate::Lookup) {
            return Ok(None);
        }
        let dry_run = |path, with_head| {
            Model::open(path, &Placement::default(), Reading::DryRun, with_head).map(Arc::new)
        };
        let target = dry_run(&settings.weights[0], false)?;
        if target.kv_tier(settings.compute.kv_tier) == KvTier::Base {
            return Ok(None);
        }
        if let Some(path) = &settings.speculation.draft {
            let draft = dry_run(path, false)?;
            let is_only_a_head = draft.head_kind().is_some();
            let name = path.display();
            ensure!(
                !draft.is_later_dflash(),
                "{name} is a DFlash 2 or a DSpark, which longwick cannot draft with"
            );
            if (mode != Speculate::Draft || is_only_a_head) && draft.is_head_for(&target) {
                return Ok(Some(Self::SideHead(path.clone())));
            }
            ensure!(!is_only_a_head, "{name} is a head for another model: its sizes differ");
            if mode != Speculate::Mtp {
                ensure!(
                    target.shares_vocabulary_with(&draft),
                    "{name} cannot draft for this model: their vocabularies differ"
                );
                return Ok(Some(Self::Draft(path.clone())));
            }
        }
        ensure!(mode != Speculate::Draft, "--speculate draft needs --draft MODEL");
        // Some files name a head that they lack, and llama.cpp leaves some kinds of head unread.
        let weights = |model: &Arc<Model>| {
            let context = Context::new(
                model,
                &settings.compute,
                Shape { cells: Shape::CELL_STEP, sequences: 1 },
            );
            context.ok().map(|context| context.usage()[0].weights_bytes)
        };
        let has_head = target.is_head_for(&target)
            && dry_run(&settings.weights[0], true)
                .is_ok_and(|whole| weights(&whole) > weights(&target));
        ensure!(
            has_head || mode == Speculate::Auto,
            "--speculate mtp needs a model with an MTP head, or its mtp- file as --draft"
        );
        Ok(has_head.then_some(Self::OwnHead))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::OwnHead => "the MTP head",
            Self::SideHead(_) => "the head",
            Self::Draft(_) => "the draft model",
        }
    }
}

impl Models {
    pub fn open(
        settings: &Settings,
        assistant: Option<&Assistant>,
        placement: &Placement,
        reading: Reading,
    ) -> Result<Self> {
        // A drafter runs several times a step, so all of it goes to the GPUs.
        let mut whole =
            Placement { gpu_layers: u32::MAX >> 1, cpu_moe_layers: 0, ..placement.clone() };
        whole.loading.cpu_tensors.clear();
        let mut target = Model::open(
            &settings.weights[0],
            placement,
            reading,
            assistant == Some(&Assistant::OwnHead),
        )?;
        if let Some(caching) =
            placement.expert_caching.filter(|_| target.has_experts() && target.generates())
        {
            target.cache_experts(caching, settings.compute.threads)?;
        }
        settings.adapters.iter().try_for_each(|adapter| target.add_adapter(&adapter.path))?;
        if let Some(file) = &settings.projector {
            let gpu = if file.stays_in_ram { None } else { placement.gpus.first() };
            match target
                .add_projector(&file.path, gpu, &settings.compute)
                .with_context(|| format!("cannot use the projector {}", file.path.display()))
            {
                Err(error) if file.is_required || error.is::<OutOfMemory>() => return Err(error),
                Err(error) if reading == Reading::Whole => {
                    warn!("the model reads only text: {error:#}")
                }
                _ => {}
            }
        }
        let mut draft = None;
        match assistant {
            Some(Assistant::SideHead(path)) => {
                // It reads what the last layers have made, which may be all of their KV.
                let last = whole.shares.iter().rposition(|&share| share > 0.0);
                let last = last.unwrap_or(whole.gpus.len().saturating_sub(1));
                whole.shares = (0..whole.gpus.len()).map(|gpu| f32::from(gpu == last)).collect();
                target.attach_head(Model::open(path, &whole, reading, true)?)
            }
            Some(Assistant::Draft(path)) => {
                draft = Some(Arc::new(Model::open(path, &whole, reading, false)?))
            }
            Some(Assistant::OwnHead) | None => {}
        }
        Ok(Self { target: Arc::new(target), draft })
    }

    pub fn draft_context(&self, compute: &Compute, sequences: usize) -> Result<Option<Context>> {
        let compute = Compute {
            takes_drafts: false,
            rope_scaling: None,
            rope_scale: None,
            ..compute.clone()
        };
        let shape = Shape { cells: DRAFT_CELLS, sequences };
        self.draft
            .as_ref()
            .map(|draft| Context::new(draft, &compute, shape).map(Context::with_shortlists))
            .transpose()
    }
}

impl Placed for Models {
    fn facts(&self) -> Facts {
        let model = &self.target;
        Facts {
            layers: model.layers(),
            trained_context: model.trained_context(),
            trained_rope_scale: model.trained_rope_scale(),
            max_positions: model.max_positions(),
            short_rope_cells: model.short_rope_cells(),
            parameters: model.parameters(),
            queries_per_key: model.queries_per_key(),
            has_experts: model.has_experts(),
            has_state_per_sequence: model.has_state_per_sequence(),
            bears_quantised_kv: model.bears_quantised_kv(),
            bears_several_slots: model.bears_several_slots(),
        }
    }

    fn weights_read(&self) -> Vec<DeviceUsage> {
        self.target.weights_read()
    }

    fn try_context(&self, compute: &Compute, shape: Shape) -> Result<Trial> {
        let context = Context::new(&self.target, compute, shape)?;
        Ok(Trial {
            max_cells: context.max_cells(),
            unsupported_head: context.unsupported_head(),
            state_form: context.state_form(),
        })
    }

    fn usage(&self, compute: &Compute, shape: Shape, parallel: usize) -> Result<Vec<DeviceUsage>> {
        let compute = Compute { threads: 1, ..compute.clone() };
        let mut usage = Context::new(&self.target, &compute, shape)?.for_serving().usage();
        if let Some(draft) = self.draft_context(&compute, parallel)? {
            DeviceUsage::add_drafter(&mut usage, draft.usage());
        }
        Ok(usage)
    }
}
