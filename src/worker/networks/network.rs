//! A loaded encoder-decoder, with a slot for each sequence.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::layers::{self, Kv, Span};
use super::sizes::{Family, Sizes};
use super::weights::Weights;
use crate::shared::llama::{
    Device, Graph, Precision, Reading, Runner, SPARE_LOGIT_ROWS, Tensors, WeightsFile,
};
use crate::shared::protocol::{DeviceUsage, Token, common_prefix};

pub enum Source {
    Text(Vec<Token>),
    /// By band and frame.
    Spectrogram(Vec<f32>),
}

#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    pub slots: usize,
    /// For T5, of a source and of a reply alike. Whisper's are fixed.
    pub tokens: usize,
}

/// A sequence's reply so far, of which a step computes what its slot lacks.
pub struct Part<'a> {
    pub slot: usize,
    pub tokens: &'a [Token],
    /// After how many of the last tokens logits are needed.
    pub outputs: usize,
}

pub struct Network {
    slots: Vec<Slot>,
    runner: Runner,
    weights: Weights,
    capacity: Capacity,
    logits: Vec<f32>,
}

#[derive(Default)]
struct Slot {
    /// Allocated at its first use.
    kv: Option<Tensors>,
    source: Option<Arc<Source>>,
    tokens: Vec<Token>,
}

impl Network {
    pub fn load(
        file: &WeightsFile,
        device: Device,
        capacity: Capacity,
        threads: usize,
    ) -> Result<Self> {
        let weights = Weights::load(file, device, Reading::Whole)?;
        let mut runner = Runner::new(device, threads)?;
        let slot = allocate_slot(&weights, capacity, Reading::DryRun)?;
        largest_graphs(&weights, &slot, capacity)
            .iter()
            .try_for_each(|graph| runner.reserve(graph))?;
        let slots = (0..capacity.slots).map(|_| Slot::default()).collect();
        Ok(Self { slots, runner, weights, capacity, logits: Vec::new() })
    }

    /// What it would take with every slot in use. Nothing is allocated.
    pub fn needs(file: &WeightsFile, device: Device, capacity: Capacity) -> Result<DeviceUsage> {
        let weights = Weights::load(file, device, Reading::DryRun)?;
        let slot = allocate_slot(&weights, capacity, Reading::DryRun)?;
        let graphs = largest_graphs(&weights, &slot, capacity);
        graphs.iter().try_for_each(Graph::check_device)?;
        let [encoding, decoding] = graphs.map(|graph| Runner::bytes_for(device, &graph));
        Ok(usage(&weights, encoding.max(decoding), slot.bytes * capacity.slots as u64))
    }

    pub fn sizes(&self) -> Sizes {
        self.weights.sizes
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    /// How many positions the encoder has for it.
    pub fn length_of(&self, source: &Source) -> usize {
        match source {
            Source::Text(tokens) => tokens.len(),
            Source::Spectrogram(_) => positions(self.sizes(), self.capacity).0,
        }
    }

    pub fn source(&self, slot: usize) -> Option<&Arc<Source>> {
        self.slots[slot].source.as_ref()
    }

    pub fn has_read(&self, slot: usize, source: &Arc<Source>) -> bool {
        self.source(slot).is_some_and(|held| Arc::ptr_eq(held, source))
    }

    /// Those whose keys and values the slot holds.
    pub fn tokens(&self, slot: usize) -> &[Token] {
        &self.slots[slot].tokens
    }

    /// Starts the slot afresh, on this source.
    pub fn encode(&mut self, slot: usize, source: &Arc<Source>) -> Result<()> {
        self.clear(slot);
        let length = self.length_of(source);
        let slot = &mut self.slots[slot];
        let kv = match &mut slot.kv {
            Some(kv) => kv,
            none => none.insert(allocate_slot(&self.weights, self.capacity, Reading::Whole)?),
        };
        let input = match &**source {
            Source::Text(tokens) => self.weights.embed(tokens, 0)?,
            Source::Spectrogram(bands) => bands.clone(),
        };
        self.runner.run(layers::encoder(&self.weights, kv, length, input, Reading::Whole))?;
        slot.source = Some(Arc::clone(source));
        Ok(())
    }

    /// Each part's slot must have a source. Their logits follow one another.
    pub fn decode(&mut self, parts: &[Part]) -> Result<()> {
        for Part { slot, tokens, outputs } in parts {
            let held = &mut self.slots[*slot].tokens;
            held.truncate(common_prefix(held, &tokens[..tokens.len() - outputs]));
        }
        let mut spans = Vec::new();
        let mut input = Vec::new();
        for &Part { slot, tokens, outputs } in parts {
            let Slot { kv: Some(kv), source: Some(source), tokens: held } = &self.slots[slot]
            else {
                unreachable!("slot {slot} has read no source");
            };
            input.append(&mut self.weights.embed(&tokens[held.len()..], held.len())?);
            let positions = held.len()..tokens.len();
            spans.push(Span { kv, source_length: self.length_of(source), positions, outputs });
        }
        self.logits =
            self.runner.run(layers::decoder(&self.weights, &spans, input, Reading::Whole))?;
        let mut rows = self.logits.chunks(self.weights.sizes.vocab);
        ensure!(rows.all(|row| row[0].is_finite()), "the model's logits are not numbers");
        parts.iter().for_each(|part| self.slots[part.slot].tokens = part.tokens.into());
        Ok(())
    }

    /// Of the last step.
    pub fn logits(&self) -> impl Iterator<Item = &[f32]> {
        self.logits.chunks(self.weights.sizes.vocab)
    }

    /// It keeps its memory for the next sequence.
    pub fn clear(&mut self, slot: usize) {
        self.slots[slot] = Slot { kv: self.slots[slot].kv.take(), ..Slot::default() };
    }

    /// Gives back all but the weights. No sequence may be under way.
    pub fn release(&mut self) {
        self.slots.fill_with(Slot::default);
        self.runner.release();
    }

    pub fn usage(&self) -> DeviceUsage {
        let kv = self.slots.iter().filter_map(|slot| slot.kv.as_ref());
        usage(&self.weights, self.runner.bytes(), kv.map(|kv| kv.bytes).sum())
    }

    /// Of a source's position and of a reply's token alike.
    pub fn kv_bytes_per_token(sizes: Sizes) -> u64 {
        (2 * sizes.decoder_layers * sizes.attention_width * size_of::<u16>()) as u64
    }

    /// How many a slot has room for, of its source and its reply together.
    pub fn tokens_per_slot(&self) -> usize {
        let (source, reply) = positions(self.sizes(), self.capacity);
        source + reply
    }
}

/// How many a slot has for its source, and for its reply with the token that starts it.
fn positions(sizes: Sizes, capacity: Capacity) -> (usize, usize) {
    match sizes.family {
        Family::Whisper { source_positions, reply_positions, .. } => {
            (source_positions, reply_positions)
        }
        Family::T5 { .. } => (capacity.tokens, capacity.tokens),
    }
}

fn allocate_slot(weights: &Weights, capacity: Capacity, reading: Reading) -> Result<Tensors> {
    let sizes = weights.sizes;
    let (source, reply) = positions(weights.sizes, capacity);
    let of_layer: [_; Kv::PER_LAYER] =
        [source, source, reply, reply].map(|rows| [sizes.attention_width, rows]);
    let shapes = (0..Kv::PER_LAYER * sizes.decoder_layers)
        .map(|at| (Precision::F16, &of_layer[at % Kv::PER_LAYER][..]));
    Tensors::new(weights.device, shapes, reading)
}

/// The longest source; and every slot near its end, with the longest drafts.
fn largest_graphs(weights: &Weights, kv: &Tensors, capacity: Capacity) -> [Graph; 2] {
    let (source_length, reply) = positions(weights.sizes, capacity);
    let outputs = reply.min(1 + SPARE_LOGIT_ROWS.div_ceil(capacity.slots));
    let span = |_| Span { kv, source_length, positions: reply - outputs..reply, outputs };
    let spans: Vec<_> = (0..capacity.slots).map(span).collect();
    [
        layers::encoder(weights, kv, source_length, Vec::new(), Reading::DryRun),
        layers::decoder(weights, &spans, Vec::new(), Reading::DryRun),
    ]
}

fn usage(weights: &Weights, compute_bytes: u64, kv_bytes: u64) -> DeviceUsage {
    DeviceUsage {
        name: weights.device.name(),
        weights_bytes: weights.bytes(),
        compute_bytes,
        kv_bytes,
        fixed_state_bytes: kv_bytes,
        ..DeviceUsage::default()
    }
}
