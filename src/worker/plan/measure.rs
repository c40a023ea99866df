//! Measures an entry's sizes, by dry runs of its file on a card that would hold anything.

use anyhow::{Context as _, Result};

use super::models::{Assistant, Models};
use super::placed::Placed;
use super::placement::UBATCH_WITH_EXPERTS_IN_RAM;
use super::sized::{USUAL_UBATCH, layer_kv_bytes, mask_bytes};
use crate::shared::llama::{self, ExpertCaching, Placement, Reading, Shape};
use crate::shared::models::Sizes;
use crate::shared::protocol::{Compute, DeviceUsage, HOST, Settings};

/// Deep enough for the buffers to grow in step with the cells.
const SHAPE: Shape = Shape { cells: 16_384, sequences: 1 };
const ALL: u32 = u32::MAX >> 1;

struct Run {
    models: Models,
    compute: Compute,
}

impl Run {
    /// Of the host and of the card.
    fn usage(&self, shape: Shape) -> Result<[DeviceUsage; 2]> {
        let usage = self.models.usage(&self.compute, shape, shape.sequences)?;
        usage.try_into().ok().context("the model does not lie on one card")
    }

    fn card(&self, shape: Shape) -> Result<DeviceUsage> {
        self.usage(shape).map(|[_, card]| card)
    }

    fn buffer_bytes(&self) -> Result<u64> {
        Ok(self.card(SHAPE)?.compute_bytes.saturating_sub(mask_bytes(&self.compute, SHAPE)))
    }
}

pub fn measure_sizes(settings: &Settings, source: String) -> Result<Sizes> {
    let gpus = vec![llama::imagine_gpu("GPU0", 1 << 40)?];
    let head = Assistant::choose(settings)?.filter(|assistant| *assistant == Assistant::OwnHead);
    let run = |gpu_layers, cpu_moe_layers, head: Option<&Assistant>| -> Result<Run> {
        let expert_caching = Some(ExpertCaching { most_bytes: None, kept_free_share: 0.0 });
        let placement = Placement {
            gpus: gpus.clone(),
            gpu_layers,
            cpu_moe_layers,
            expert_caching,
            ..Placement::default()
        };
        let size = if cpu_moe_layers > 0 { UBATCH_WITH_EXPERTS_IN_RAM } else { USUAL_UBATCH };
        let compute = Compute { batch_size: size, ubatch_size: size, ..settings.compute.clone() };
        Ok(Run { models: Models::open(settings, head, &placement, Reading::DryRun)?, compute })
    };
    let whole = run(ALL, 0, None)?;
    let facts = whole.models.facts();
    let [host, card] = whole.usage(SHAPE)?;
    let expert_layers = if facts.has_experts { facts.layers - 1 } else { 0 };

    // The card takes the output first, and then one layer after another from the last.
    let with_layers = |count| run(count, expert_layers, head.as_ref())?.card(SHAPE);
    let growing = (1..=facts.layers).map(with_layers).collect::<Result<Vec<_>>>()?;
    let megabytes = |pair: &[DeviceUsage]| {
        ((pair[1].weights_bytes - pair[0].weights_bytes) as f64 / 1e5).round() / 10.0
    };
    let rows = |usage: &DeviceUsage| usage.kv_bytes - usage.fixed_state_bytes;
    // Layers that share another's KV come last, so it is the first with rows that shows the pattern.
    let first_attending = growing.windows(2).rev().position(|pair| rows(&pair[1]) > rows(&pair[0]));

    let pair = whole.card(Shape { sequences: 2, ..SHAPE })?;
    let per_sequence = pair.compute_bytes.saturating_sub(card.compute_bytes);
    let state_bytes_per_sequence = pair.fixed_state_bytes - card.fixed_state_bytes;
    let assisted = run(ALL, 0, head.as_ref())?;
    let split = match facts.has_experts {
        true => run(ALL, expert_layers, None)?.buffer_bytes()?.saturating_sub(per_sequence),
        false => run(facts.layers / 2, 0, None)?.buffer_bytes()?.saturating_sub(per_sequence / 2),
    };
    let usual = run(ALL, expert_layers, head.as_ref())?;
    let read = usual.models.weights_read();
    let file_bytes = settings.weights.iter().map(|part| part.metadata().map(|file| file.len()));
    let sizes = Sizes {
        source,
        download_bytes: file_bytes.sum::<std::io::Result<_>>()?,
        parameters: assisted.models.facts().parameters,
        trained_context: facts.trained_context,
        queries_per_key: facts.queries_per_key,
        input_bytes: host.weights_bytes,
        output_bytes: growing[0].weights_bytes,
        layer_megabytes: growing.windows(2).rev().map(megabytes).collect(),
        expert_bytes: assisted.card(SHAPE)?.weights_bytes
            - growing[growing.len() - 1].weights_bytes,
        expert_bytes_per_token: read
            .iter()
            .find(|read| read.name == HOST)
            .map_or(0, |read| read.cacheable_bytes),
        attention_interval: 1 + first_attending.unwrap_or(0),
        kv_bytes_per_token: rows(&card) / SHAPE.cells as u64,
        state_bytes_per_sequence,
        state_bytes_per_pass_token: (card.fixed_state_bytes - state_bytes_per_sequence)
            / USUAL_UBATCH as u64,
        compute_bytes: whole.buffer_bytes()?.saturating_sub(per_sequence),
        split_compute_bytes: split,
        tape_bytes_per_sequence: per_sequence,
        host_bytes: (host.compute_bytes + host.overhead_bytes)
            .saturating_sub(mask_bytes(&whole.compute, SHAPE)),
        head_bytes: 0,
    };
    // Where the context is short, the buffer for its logits hides that of its mask.
    let deep = Shape { cells: 8 * SHAPE.cells, ..SHAPE };
    let growing_part =
        layer_kv_bytes(&sizes, &usual.compute, deep).0 + mask_bytes(&usual.compute, deep);
    let head_bytes =
        if head.is_some() { usual.card(deep)?.draft_bytes.saturating_sub(growing_part) } else { 0 };
    Ok(Sizes { head_bytes, ..sizes })
}
