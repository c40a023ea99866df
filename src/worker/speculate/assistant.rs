//! The drafter that has weights, a draft model or a head, and what is known of its worth.

use std::time::Instant;

use anyhow::Result;

use super::controller::{Choice, MIN_GAIN, Odds, Offer, choose};
use super::costs::Curve;
use super::drafter::{DraftRequest, Drafter, Policy, Reply, Round};
use crate::shared::llama::Head;
use crate::shared::protocol::{DeviceUsage, Partition, PerPartition, Token, millis};

/// The share of the time that may go to finding out whether an idle drafter has become useful.
const PROBING_SHARE: f64 = 0.005;
/// A predictor that has not been worth its time for this many steps stops following the target.
const STEPS_BEFORE_SLEEP: usize = 8;
/// A reply is assumed to go on for at most this many tokens, when a start-up is weighed.
const HORIZON: usize = 256;

/// Weights that guess a sequence's next tokens.
pub trait Predictor<C> {
    /// Whether it has seen enough of the sequence to draft for it now.
    fn is_ready(&self, request: &DraftRequest, target: &C) -> bool;
    /// `length` tokens for each sequence, all of which it is ready for.
    fn predict(
        &mut self,
        requests: &[&DraftRequest],
        length: usize,
        target: &mut C,
    ) -> Result<Vec<Vec<Token>>>;

    /// Whether a long draft takes it no longer than a short one.
    fn drafts_in_one_pass(&self) -> bool {
        false
    }
    /// The milliseconds that drafting one token takes, and that reading one takes, if it can tell.
    fn measure(&mut self) -> Result<(f64, f64)> {
        Ok((0.0, 0.0))
    }
    /// How many tokens it must read to become ready.
    fn backlog(&self, _request: &DraftRequest, _target: &C) -> usize {
        0
    }
    /// Reads one slice of the backlog, and returns its length.
    fn catch_up(&mut self, _request: &DraftRequest, _target: &C) -> Result<usize> {
        Ok(0)
    }
    fn set_awake(&mut self, _is_awake: bool, _target: &mut C) {}
    fn forget(&mut self, _slot: usize) {}
    fn shrink(&mut self) {}
    fn usage(&self) -> Vec<DeviceUsage> {
        Vec::new()
    }
}

pub struct Assistant<C> {
    predictor: Box<dyn Predictor<C>>,
    /// For each place in a draft, given that those before it were accepted.
    odds: PerPartition<[Odds; Head::LONGEST_DRAFT]>,
    pass_ms: f64,
    reading_ms: f64,
    /// Time that probes have earned and not yet spent.
    credit_ms: f64,
    idle_steps: usize,
    probes: Vec<Probe>,
}

/// A guess that no step checks, since a change of width is dear. The next token shows if it was right.
struct Probe {
    slot: usize,
    position: usize,
    token: Token,
}

impl<C> Assistant<C> {
    pub fn new(mut predictor: impl Predictor<C> + 'static) -> Result<Self> {
        let (pass_ms, reading_ms) = predictor.measure()?;
        Ok(Self {
            predictor: Box::new(predictor),
            odds: PerPartition::default(),
            pass_ms,
            reading_ms,
            credit_ms: 0.0,
            idle_steps: 0,
            probes: Vec::new(),
        })
    }

    /// What it offers the sequences that it is ready for; without a target, as if that were all of
    /// them. With `hopeful`, as if it were never wrong.
    fn offer(&self, requests: &[DraftRequest], target: Option<&C>, hopeful: bool) -> Offer {
        let chances = |request: &DraftRequest| {
            let is_ready = target.is_none_or(|target| self.predictor.is_ready(request, target));
            let odds = self.odds.get(request.partition).copied().unwrap_or_else(first_odds);
            // Later places are not tried while the first is wrong, so their odds go stale.
            let highest = 2.0 * odds[0].chance();
            let so_far = |so_far: &mut f64, odds: &Odds| {
                *so_far *= if hopeful { 1.0 } else { odds.chance().min(highest) };
                Some(*so_far)
            };
            let length = if is_ready { request.max_length } else { 0 };
            odds.iter().scan(1.0, so_far).take(length).collect()
        };
        Offer {
            chances: requests.iter().map(chances).collect(),
            pass_ms: self.pass_ms,
            is_one_pass: self.predictor.drafts_in_one_pass(),
            is_sporadic: false,
        }
    }

    /// Does one step's worth of work towards being ready.
    fn prepare(&mut self, requests: &[DraftRequest], target: &C) -> Result<()> {
        self.idle_steps = 0;
        if let Some(request) =
            requests.iter().find(|request| self.predictor.backlog(request, target) > 0)
        {
            let started = Instant::now();
            if let read @ 16.. = self.predictor.catch_up(request, target)? {
                self.reading_ms = millis(started.elapsed()) / read as f64;
            }
        }
        Ok(())
    }

    fn weigh(
        &mut self,
        round: &Round,
        curve: &Curve,
        gain_to_beat: f64,
        target: &C,
    ) -> Result<Option<Choice>> {
        let Round { requests, bounds, .. } = *round;
        // Getting ready is worth it if the rest of the reply repays it, or else as a probe.
        let potential = |hopeful| {
            let choice = choose(&self.offer(requests, None, hopeful), curve, bounds);
            choice.map_or(1.0, |choice| choice.gain) / gain_to_beat
        };
        let step_ms = curve.millis(requests.len());
        let steps =
            requests.iter().map(|request| request.remaining).max().unwrap_or(0).min(HORIZON);
        let expected = potential(false);
        let saving_ms = steps as f64 * step_ms * (1.0 - expected.recip());
        let backlog: usize =
            requests.iter().map(|request| self.predictor.backlog(request, target)).sum();
        let backlog_ms = backlog as f64 * self.reading_ms;
        let probe_ms = self.pass_ms * STEPS_BEFORE_SLEEP as f64;
        let pays = saving_ms > backlog_ms;
        // A probe would take the step from another drafter.
        let is_free = gain_to_beat <= 1.0;
        let probes =
            !pays && is_free && self.credit_ms > backlog_ms + probe_ms && potential(true) > 1.0;
        if pays || probes {
            self.prepare(requests, target)?;
        }
        // Lookup outbids it only while a quotation lasts, and it should know that text afterwards.
        if expected * gain_to_beat > MIN_GAIN {
            self.idle_steps = 0;
        }

        let offer = self.offer(requests, Some(target), false);
        let choice = choose(&offer, curve, bounds).filter(|choice| choice.gain > gain_to_beat);
        let probe = offer.take(1);
        if choice.is_none() && probes && probe.lengths.iter().any(|&length| length > 0) {
            self.credit_ms = 0.0;
            return Ok(Some(Choice { is_probe: true, ..probe }));
        }
        Ok(choice)
    }
}

impl<C> Drafter<C> for Assistant<C> {
    fn bid(&mut self, round: &Round, target: &C) -> Result<Option<Choice>> {
        for Probe { slot, position, token } in std::mem::take(&mut self.probes) {
            if let Some(request) = round.requests.iter().find(|request| request.slot == slot) {
                let is_right = request.cells.get(position) == Some(&token.into());
                self.learn(request.partition, 1, usize::from(is_right));
            }
        }
        match round.policy {
            Policy::Weighed { curve, gain_to_beat } => {
                self.weigh(round, curve, gain_to_beat, target)
            }
            Policy::Fixed(length) => {
                self.prepare(round.requests, target)?;
                Ok(Some(self.offer(round.requests, Some(target), false).take(length)))
            }
        }
    }

    fn draft(
        &mut self,
        requests: &[DraftRequest],
        choice: &Choice,
        target: &mut C,
    ) -> Result<Vec<Vec<Token>>> {
        let lengths = &choice.lengths;
        let Some(&length) = lengths.iter().max().filter(|&&length| length > 0) else {
            return Ok(Vec::new());
        };
        let drafting = requests.iter().zip(lengths).filter(|(_, length)| **length > 0);
        let drafting: Vec<_> = drafting.map(|(request, _)| request).collect();
        let started = Instant::now();
        let mut drafts = self.predictor.predict(&drafting, length, target)?.into_iter();
        // An interruption must not condemn the drafter, so a slow pass counts for little.
        let passes = if self.predictor.drafts_in_one_pass() { 1 } else { length };
        let pass_ms = millis(started.elapsed()) / passes as f64;
        self.pass_ms = if self.pass_ms == 0.0 {
            pass_ms
        } else {
            0.8 * self.pass_ms + 0.2 * pass_ms.min(2.0 * self.pass_ms)
        };
        self.idle_steps = 0;

        if choice.is_probe {
            let probe = |(request, draft): (&DraftRequest, Vec<Token>)| {
                let position = request.cells.len();
                Some(Probe { slot: request.slot, position, token: *draft.first()? })
            };
            self.probes = drafting.into_iter().zip(drafts).filter_map(probe).collect();
            return Ok(Vec::new());
        }
        let mut next =
            |length| drafts.next().unwrap_or_default().into_iter().take(length).collect();
        Ok(lengths
            .iter()
            .map(|&length| if length > 0 { next(length) } else { Vec::new() })
            .collect())
    }

    fn release(&mut self, slot: usize, _: Option<Reply>) {
        self.probes.retain(|probe| probe.slot != slot);
        self.predictor.forget(slot);
    }

    fn shrink(&mut self) {
        self.predictor.shrink();
    }

    fn learn(&mut self, partition: Partition, drafted: usize, accepted: usize) {
        let odds = self.odds.entry(partition, first_odds);
        for (place, odds) in odds.iter_mut().enumerate().take(drafted.min(accepted + 1)) {
            odds.learn(place < accepted);
        }
    }

    fn count_step(&mut self, step_ms: f64, target: &mut C) {
        self.credit_ms += PROBING_SHARE * step_ms;
        self.idle_steps += 1;
        self.predictor.set_awake(self.idle_steps <= STEPS_BEFORE_SLEEP, target);
    }

    fn usage(&self) -> Vec<DeviceUsage> {
        self.predictor.usage()
    }
}

fn first_odds() -> [Odds; Head::LONGEST_DRAFT] {
    [Odds::new(0.7); Head::LONGEST_DRAFT]
}
