//! The drafter that has weights, a draft model or an MTP head, and what is known of its worth.

use std::time::Instant;

use anyhow::Result;

use super::DraftRequest;
use super::controller::{Odds, Offer};
use super::draft_model::DraftModel;
use crate::llama::{Batch, Head};
use crate::protocol::{Token, millis};

/// The share of the time that may go to finding out whether an idle drafter has become useful.
const PROBING_SHARE: f64 = 0.01;
/// A head that has not drafted for this many steps stops following the target.
const STEPS_BEFORE_SLEEP: usize = 8;

pub struct Assistant {
    /// `None` stands for the head, which lives in the target's context.
    pub model: Option<DraftModel>,
    /// For each place in a draft, given that those before it were accepted.
    odds: [Odds; Head::LONGEST_DRAFT],
    pass_ms: f64,
    reading_ms: f64,
    /// Time that probes have earned and not yet spent.
    pub credit_ms: f64,
    idle_steps: usize,
}

impl Assistant {
    pub fn new(mut model: Option<DraftModel>) -> Result<Self> {
        let (pass_ms, reading_ms) = model.as_mut().map_or(Ok((0.0, 0.0)), DraftModel::measure)?;
        let odds = [Odds::new(0.7); Head::LONGEST_DRAFT];
        Ok(Self { model, odds, pass_ms, reading_ms, credit_ms: 0.0, idle_steps: 0 })
    }

    /// What it offers the sequences that `counts`; with `hopeful`, as if it were never wrong.
    pub fn offer(
        &self,
        asks: &[DraftRequest],
        counts: impl Fn(&DraftRequest) -> bool,
        hopeful: bool,
    ) -> Offer {
        let so_far = |so_far: &mut f64, odds: &Odds| {
            *so_far *= if hopeful { 1.0 } else { odds.chance() };
            Some(*so_far)
        };
        let chances = |ask| {
            self.odds
                .iter()
                .scan(1.0, so_far)
                .take(if counts(ask) { ask.most } else { 0 })
                .collect()
        };
        Offer { chances: asks.iter().map(chances).collect(), pass_ms: self.pass_ms }
    }

    pub fn is_ready(&self, ask: &DraftRequest, head: Option<&Head>) -> bool {
        match &self.model {
            Some(model) => model.backlog(ask) == 0,
            None => head.is_some_and(|head| head.has_followed(ask.slot, ask.tokens.len() - 1)),
        }
    }

    /// What it would cost to become ready for all of them.
    pub fn backlog_ms(&self, asks: &[DraftRequest]) -> f64 {
        let tokens = |model: &DraftModel| asks.iter().map(|ask| model.backlog(ask)).sum();
        self.model.as_ref().map_or(0, tokens) as f64 * self.reading_ms
    }

    pub fn probe_ms(&self, step_ms: f64) -> f64 {
        self.pass_ms * STEPS_BEFORE_SLEEP as f64 + step_ms
    }

    /// Does one step's worth of work towards being ready.
    pub fn prepare(&mut self, asks: &[DraftRequest]) -> Result<()> {
        self.idle_steps = 0;
        if let Some(model) = &mut self.model
            && let Some(ask) = asks.iter().find(|ask| model.backlog(ask) > 0)
        {
            let started = Instant::now();
            if let read @ 16.. = model.catch_up(ask)? {
                self.reading_ms = millis(started.elapsed()) / read as f64;
            }
        }
        Ok(())
    }

    pub fn draft(
        &mut self,
        asks: &[DraftRequest],
        lengths: &[usize],
        head: Option<&mut Head>,
    ) -> Result<Vec<Vec<Token>>> {
        let drafting: Vec<_> = asks
            .iter()
            .zip(lengths)
            .filter(|(_, length)| **length > 0)
            .map(|(ask, _)| ask)
            .collect();
        let Some(&passes) = lengths.iter().max().filter(|&&passes| passes > 0) else {
            return Ok(vec![Vec::new(); asks.len()]);
        };
        let started = Instant::now();
        let drafts = match (&mut self.model, head) {
            (Some(model), _) => model.draft(&drafting, passes)?,
            (None, head) => {
                let mut latest = Batch::default();
                for DraftRequest { slot, tokens, .. } in &drafting {
                    latest.add(*slot, tokens.len() - 1, &tokens[tokens.len() - 1..], 0);
                }
                head.map_or_else(Vec::new, |head| head.draft(&latest, passes))
            }
        };
        // An interruption must not condemn the drafter, so a slow pass counts for little.
        let pass_ms = millis(started.elapsed()) / passes as f64;
        self.pass_ms = if self.pass_ms == 0.0 {
            pass_ms
        } else {
            0.8 * self.pass_ms + 0.2 * pass_ms.min(2.0 * self.pass_ms)
        };
        self.idle_steps = 0;

        let mut drafts = drafts.into_iter();
        let mut next =
            |length| drafts.next().unwrap_or_default().into_iter().take(length).collect();
        Ok(lengths
            .iter()
            .map(|&length| if length > 0 { next(length) } else { Vec::new() })
            .collect())
    }

    pub fn learn(&mut self, drafted: usize, accepted: usize) {
        for (place, odds) in self.odds.iter_mut().enumerate().take(drafted.min(accepted + 1)) {
            odds.learn(place < accepted);
        }
    }

    pub fn count_step(&mut self, step_ms: f64, head: Option<&mut Head>) {
        self.credit_ms += PROBING_SHARE * step_ms;
        self.idle_steps += 1;
        if let Some(head) = head {
            head.is_awake = self.idle_steps <= STEPS_BEFORE_SLEEP;
        }
    }
}
