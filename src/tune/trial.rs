//! Times one choice of settings on the three kinds of work, near the start of a context and deep in it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bench::text;
use crate::shared::llama::{Context, Model, Shape};
use crate::shared::protocol::{Compute, FlashAttention, PromptCell};
use crate::worker::kv::{Slots, Snapshot};

pub const LONGEST_PREFILL: usize = 2048;
const STEPS: usize = 8;
pub const SHALLOW: usize = 128;

pub struct Rig {
    model: Arc<Model>,
    tokens: Vec<PromptCell>,
    pub depth: usize,
    /// How many tokens a trial prefills.
    pub prefill: usize,
    clients: usize,
    /// The context by its depth, and by whether it has flash attention, since the layouts differ.
    states: HashMap<(usize, bool), Snapshot>,
}

impl Rig {
    /// On a slow machine the depth and the prefill shrink, to leave most of `time` for trials.
    pub fn new(
        model: Arc<Model>,
        compute: &Compute,
        depth: usize,
        clients: usize,
        time: Duration,
    ) -> Result<Self> {
        let tokens =
            model.vocab().encode(&text::prose(depth + LONGEST_PREFILL + 2 * STEPS, 0), true);
        let mut rig = Self {
            model,
            tokens: PromptCell::of_text(&tokens).into(),
            depth,
            prefill: LONGEST_PREFILL,
            clients,
            states: HashMap::new(),
        };
        let mut slots = rig.slots(compute, depth)?;
        let started = Instant::now();
        let mut rate = 0.0;
        while slots[0].len() < depth && (rate == 0.0 || started.elapsed() < time / 6) {
            let count = 256.min(depth - slots[0].len());
            rate = rig.extend(&mut slots, count)?;
        }
        rig.depth = slots[0].len();
        rig.prefill = ((rate * time.as_secs_f64() / 200.0) as usize)
            .next_power_of_two()
            .clamp(32, LONGEST_PREFILL);
        rig.states.insert((rig.depth, has_flash(compute)), slots.snapshot(0));
        Ok(rig)
    }

    /// The rates of `measure_at`: deep, and then shallow.
    pub fn measure(&mut self, compute: &Compute) -> Result<Vec<f64>> {
        let shallow = SHALLOW.min(self.depth);
        Ok([self.measure_at(compute, self.depth)?, self.measure_at(compute, shallow)?].concat())
    }

    /// Tokens a second of decoding, of prefill, and of decoding for all clients together.
    fn measure_at(&mut self, compute: &Compute, depth: usize) -> Result<[f64; 3]> {
        let mut slots = self.slots(compute, depth)?;
        match self.states.get(&(depth, has_flash(compute))) {
            Some(state) => slots.restore(0, &self.tokens, state)?,
            None => {
                self.extend(&mut slots, depth)?;
                self.states.insert((depth, has_flash(compute)), slots.snapshot(0));
            }
        }
        self.decode(&mut slots, 1, 1)?;
        let alone = self.decode(&mut slots, 1, STEPS)?;
        for client in 1..self.clients {
            slots.fork(0, client, slots[0].len(), slots[0].len());
        }
        let together = self.decode(&mut slots, self.clients, STEPS / 2)?;
        Ok([alone, self.extend(&mut slots, self.prefill)?, together])
    }

    fn slots(&self, compute: &Compute, depth: usize) -> Result<Slots<Context>> {
        let windows = self.clients * self.model.window().min(depth + 2 * STEPS);
        let cells = (depth + self.prefill + 2 * STEPS * self.clients + windows)
            .next_multiple_of(Shape::CELL_STEP);
        let context = Context::new(&self.model, compute, Shape { cells, sequences: self.clients })?;
        Ok(Slots::new(context, self.clients))
    }

    fn extend(&self, slots: &mut Slots<Context>, count: usize) -> Result<f64> {
        let started = Instant::now();
        for part in self.tokens[slots[0].len()..][..count].chunks(slots.context().batch_limit()) {
            slots.decode(&[(0, part, 0)])?;
        }
        Ok(count as f64 / started.elapsed().as_secs_f64())
    }

    fn decode(&self, slots: &mut Slots<Context>, clients: usize, steps: usize) -> Result<f64> {
        let started = Instant::now();
        for _ in 0..steps {
            let next = &self.tokens[slots[0].len()..][..1];
            slots.decode(&(0..clients).map(|slot| (slot, next, 1)).collect::<Vec<_>>())?;
        }
        Ok((clients * steps) as f64 / started.elapsed().as_secs_f64())
    }
}

fn has_flash(compute: &Compute) -> bool {
    compute.flash_attention != FlashAttention::Off
}
