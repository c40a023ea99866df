//! Works out from an entry's sizes what a dry run of its file would find.

use std::ops::Range;

use anyhow::Result;

use super::placed::{Facts, Placed, Trial};
use super::placement::UBATCH_WITH_EXPERTS_IN_RAM;
use crate::shared::llama::{Placement, Shape};
use crate::shared::models::Sizes;
use crate::shared::protocol::{Compute, DeviceUsage, HOST, KvType};

/// The sizes of the buffers hold for a pass of so many tokens, unless experts are in RAM.
pub const USUAL_UBATCH: usize = 512;

/// As in shim/tape.cpp.
const MOST_TAPED_SEQUENCES: usize = 3;

pub struct SizedModel {
    pub sizes: Sizes,
    pub placement: Placement,
    pub uses_head: bool,
}

/// The mask has half a word for each cell and each token of a pass, on the host and on the card.
pub fn mask_bytes(compute: &Compute, shape: Shape) -> u64 {
    (2 * compute.ubatch_size * shape.cells) as u64
}

/// The rows of one layer that attends to all the cells, and the copy in `f16` from which a card reads
/// them if they are quantised.
pub fn layer_kv_bytes(sizes: &Sizes, compute: &Compute, shape: Shape) -> (u64, u64) {
    let attending = (sizes.layers() / sizes.attention_interval) as u64;
    let in_f16 = sizes.kv_bytes_per_token * shape.cells as u64 / attending;
    let copy = if compute.kv_type == KvType::F16 { 0 } else { in_f16 };
    (compute.kv_type.bytes_of(KvType::F16.values_in(in_f16)), copy)
}

impl SizedModel {
    fn has_card(&self) -> bool {
        self.placement.gpu_layers > 0
    }

    /// The layers on the host, and those on the cards, which also have the output.
    fn split(&self) -> (Range<usize>, Range<usize>) {
        let end = self.sizes.layers() + usize::from(self.uses_head);
        let all = self.sizes.layer_megabytes.len() + 1;
        let first = all.saturating_sub(self.placement.gpu_layers as usize).min(end);
        (0..first, first..end)
    }

    /// The bytes of these layers, of which the experts count by `expert_bytes` for all layers.
    fn weights(&self, expert_bytes: u64) -> (DeviceUsage, DeviceUsage) {
        let Sizes { layer_megabytes, output_bytes, .. } = &self.sizes;
        let (on_host, on_card) = self.split();
        let experts = |layers: usize| expert_bytes * layers as u64 / layer_megabytes.len() as u64;
        let bytes = |layers: Range<usize>| {
            experts(layers.len()) + (1e6 * layer_megabytes[layers].iter().sum::<f64>()) as u64
        };
        let in_ram = (self.placement.cpu_moe_layers as usize).clamp(on_card.start, on_card.end);
        let left_behind = experts(in_ram - on_card.start);
        let cacheable_bytes = self.placement.expert_caching.map_or(0, |_| left_behind);
        let part = |weights_bytes| DeviceUsage {
            name: HOST.into(),
            weights_bytes,
            cacheable_bytes,
            ..DeviceUsage::default()
        };
        let mut host = part(bytes(on_host) + left_behind);
        let mut card = part(bytes(on_card) - left_behind);
        if self.has_card() { &mut card } else { &mut host }.weights_bytes += output_bytes;
        (host, card)
    }

    /// Adds the KV of these layers.
    fn add_kv(
        &self,
        usage: &mut DeviceUsage,
        layers: Range<usize>,
        compute: &Compute,
        shape: Shape,
    ) {
        let sizes = &self.sizes;
        let all = sizes.layers();
        let layers = layers.start.min(all)..layers.end.min(all);
        let attending =
            layers.end / sizes.attention_interval - layers.start / sizes.attention_interval;
        let others = (all - all / sizes.attention_interval).max(1);
        let of_the_others = |bytes: u64| bytes * (layers.len() - attending) as u64 / others as u64;
        let state = sizes.state_bytes_per_sequence * shape.sequences as u64
            + sizes.state_bytes_per_pass_token * compute.ubatch_size as u64;
        let taped =
            if compute.takes_drafts { shape.sequences.min(MOST_TAPED_SEQUENCES) } else { 0 };
        usage.fixed_state_bytes = of_the_others(state);
        usage.kv_bytes =
            usage.fixed_state_bytes + layer_kv_bytes(sizes, compute, shape).0 * attending as u64;
        usage.compute_bytes += of_the_others(sizes.tape_bytes_per_sequence * taped as u64);
    }

    /// Each card has its share of what they hold together, and buffers of its own.
    fn with_cards(&self, host: DeviceUsage, all: &DeviceUsage, buffers: u64) -> Vec<DeviceUsage> {
        let Placement { gpus, shares, .. } = &self.placement;
        let whole: f64 = shares.iter().copied().map(f64::from).sum();
        let cards = gpus.iter().zip(shares).map(|(gpu, &share)| {
            let part = |bytes: u64| (bytes as f64 * f64::from(share) / whole) as u64;
            DeviceUsage {
                name: gpu.name.clone(),
                weights_bytes: part(all.weights_bytes),
                compute_bytes: part(all.compute_bytes) + buffers,
                kv_bytes: part(all.kv_bytes),
                fixed_state_bytes: part(all.fixed_state_bytes),
                draft_bytes: part(all.draft_bytes),
                cacheable_bytes: part(all.cacheable_bytes),
                ..DeviceUsage::default()
            }
        });
        [host].into_iter().chain(cards).collect()
    }
}

impl Placed for SizedModel {
    fn facts(&self) -> Facts {
        let sizes = &self.sizes;
        Facts {
            layers: sizes.layer_megabytes.len() as u32 + 1,
            trained_context: sizes.trained_context,
            trained_rope_scale: 1.0,
            max_positions: usize::MAX,
            short_rope_cells: None,
            parameters: sizes.parameters,
            queries_per_key: sizes.queries_per_key,
            has_experts: sizes.expert_bytes > 0,
            has_state_per_sequence: sizes.has_state(),
            bears_quantised_kv: true,
            bears_several_slots: true,
        }
    }

    fn weights_read(&self) -> Vec<DeviceUsage> {
        let (host, card) = self.weights(self.sizes.expert_bytes_per_token);
        self.with_cards(host, &DeviceUsage { cacheable_bytes: 0, ..card }, 0)
    }

    fn usage(&self, compute: &Compute, shape: Shape, _: usize) -> Result<Vec<DeviceUsage>> {
        let sizes = &self.sizes;
        let (mut host, mut card) = self.weights(sizes.expert_bytes);
        let (on_host, on_card) = self.split();
        let has_experts_in_ram = self.placement.cpu_moe_layers > 0;
        let buffers = match (has_experts_in_ram, on_host.is_empty()) {
            (true, _) => sizes.split_compute_bytes / UBATCH_WITH_EXPERTS_IN_RAM as u64,
            (false, false) => sizes.split_compute_bytes / USUAL_UBATCH as u64,
            (false, true) => sizes.compute_bytes / USUAL_UBATCH as u64,
        };
        let mask = mask_bytes(compute, shape);
        host.weights_bytes += sizes.input_bytes;
        host.compute_bytes = sizes.host_bytes + mask;
        host.cacheable_bytes = 0;
        self.add_kv(&mut host, on_host, compute, shape);
        self.add_kv(&mut card, on_card, compute, shape);
        let (rows, copy) = layer_kv_bytes(sizes, compute, shape);
        if self.uses_head {
            let bytes = sizes.head_bytes + rows + copy + mask;
            if self.has_card() { &mut card } else { &mut host }.draft_bytes = bytes;
        }
        Ok(self.with_cards(host, &card, buffers * compute.ubatch_size as u64 + mask + copy))
    }

    fn try_context(&self, _: &Compute, _: Shape) -> Result<Trial> {
        Ok(Trial { max_cells: usize::MAX, unsupported_head: None, state_form: None })
    }
}
