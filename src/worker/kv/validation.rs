//! Ties stored KV to the code that computed it. A new llama.cpp may have mended a model's graph, and
//! the stored system prompt must not go on with the fault.

use anyhow::{Context as _, Result};
use tracing::{debug, info, warn};

use super::distance::{distance, nonsense, share_of_wrong};
use crate::shared::cache::{PromptCache, Provenance, Sample, Store};
use crate::shared::llama::{Allocation, Context, Layout, OutOfMemory, SavedSequence, Shape};
use crate::shared::protocol::{Namespace, Payload, PromptCell};

/// Of the difference that wholly wrong KV makes. docs/architectures.md has what other kernels and
/// another RoPE come to.
const TOLERANCE: f64 = 0.04;
/// Kernels then round their inputs to eight bits, and each rounds them differently.
const QUANTISED_TOLERANCE: f64 = 0.25;
/// The sample's own tokens follow it again, which makes a model look back at them.
const PROBES: usize = 16;

/// If another program has stored KV for this model, computes a sample of it anew, and removes all of
/// it unless the two predict alike. The context must be empty, and is left so.
pub fn validate_stored(
    context: &mut Context,
    cache: &PromptCache,
    store: &Store,
    adapters: &[Namespace],
) -> Result<()> {
    let provenance = Provenance { cache, store };
    // A store that cannot be read gives no KV either.
    if provenance.is_vouched_for().unwrap_or(true) {
        return Ok(());
    }
    if let Ok(Some(sample)) = provenance.sample(context.layout().has_rows(), adapters) {
        info!("checking this model's stored KV, which another build has computed");
        let difference = with_room(context, sample.prompt.len() + PROBES, |context| {
            context.use_adapter(sample.prompt.namespace);
            let difference = difference(context, sample);
            context.use_adapter(None);
            context.clear(0);
            difference
        });
        let difference = difference.context("cannot check the stored KV")?;
        let tolerance = if context.is_quantised() { QUANTISED_TOLERANCE } else { TOLERANCE };
        if difference <= tolerance {
            info!("the stored KV is kept: it differs by {difference:.3}, within {tolerance}");
        } else {
            warn!(
                "this model's stored prompts will be computed anew: their KV differs by {difference:.3}, over {tolerance}"
            );
            provenance.retire().context(
                "cannot remove the outdated KV; give another --cache-dir, or --cache-size 0",
            )?;
        }
    }
    // The only cost of a failure is another check at the next start.
    provenance.vouch().unwrap_or_else(|error| debug!("cannot note the check: {error}"));
    Ok(())
}

fn with_room<T>(
    context: &mut Context,
    tokens: usize,
    act: impl FnOnce(&mut Context) -> Result<T>,
) -> Result<T> {
    let before = context.shape();
    // Recurrent state takes no cells.
    let needed = if context.layout() == Layout::Recurrent { 0 } else { tokens };
    let shape =
        Shape { cells: needed.next_multiple_of(Shape::CELL_STEP).max(before.cells), ..before };
    context.resize(Allocation { shape, is_in_ram: false }, u64::MAX)?;
    let result = act(context)?;
    context.resize(Allocation { shape: before, is_in_ram: false }, u64::MAX)?;
    context.reserve_compute().map(|()| result)
}

/// Where there are rows, only those are the stored ones. They depend on all the layers below them.
fn difference(context: &mut Context, Sample { prompt, state }: Sample) -> Result<f64> {
    let has_rows = context.layout().has_rows();
    let mut tokens = prompt.cells;
    if has_rows {
        tokens.truncate(context.max_tokens().saturating_sub(PROBES).max(1));
    }
    let probes = &tokens[tokens.len() / 2..];
    let probes = &probes[..probes.len().min(PROBES)];
    let others = nonsense(0, tokens.len(), context.vocab_size());
    let mut computed = |tokens: &[PromptCell]| {
        context.clear(0);
        context.read(0, 0, tokens).map(|_| context.save_sequence(0, tokens.len()))
    };
    let fresh = computed(&tokens)?;
    let wrong = computed(PromptCell::of_text(&others))?;
    let with = |state: Payload| match has_rows {
        true => SavedSequence { rows: state, ..fresh.clone() },
        false => SavedSequence { checkpoint: state, ..fresh.clone() },
    };
    let expected = predictions(context, &fresh, probes)?;
    let of_wrong =
        predictions(context, &with(if has_rows { wrong.rows } else { wrong.checkpoint }), probes)?;
    let apart = |others: &[Vec<f32>]| {
        others.iter().zip(&expected).map(|(a, b)| distance(a, b)).sum::<f64>() / probes.len() as f64
    };
    match predictions(context, &with(Payload::new(state)), probes) {
        Ok(of_stored) => Ok(share_of_wrong(apart(&of_stored), apart(&of_wrong))),
        Err(error) if error.is::<OutOfMemory>() => Err(error),
        // It no longer even has the form of this model's state.
        Err(_) => Ok(f64::INFINITY),
    }
}

/// The logits after each of the probes.
fn predictions(
    context: &mut Context,
    saved: &SavedSequence,
    probes: &[PromptCell],
) -> Result<Vec<Vec<f32>>> {
    context.clear(0);
    context.load_sequence(0, saved)?;
    (saved.length..)
        .zip(probes)
        .map(|(position, &probe)| context.read(0, position, &[probe]))
        .collect()
}
