//! Speculative decoding: guesses at the next tokens, which one wide step checks together.
//!
//! The engine samples each place as it would have anyway, and goes on only while the draft agrees.
//! So drafts change how fast a reply comes, never what it says.

mod assistant;
mod automaton;
mod controller;
mod copier;
mod costs;
mod draft_model;
mod draft_network;
mod drafter;
mod head;
mod lookup;
mod padding;
#[cfg(test)]
mod tests;
mod vocabulary;

use anyhow::Result;
use tracing::warn;

pub use self::assistant::Assistant;
use self::controller::{Offer, choose};
pub use self::copier::Copier;
use self::costs::Costs;
pub use self::costs::StepTime;
pub use self::draft_model::DraftModel;
pub use self::draft_network::DraftNetwork;
pub use self::drafter::{Bounds, DraftRequest, Drafter, Reply};
use self::drafter::{Foreseen, Policy, Round};
pub use self::head::DraftHead;
pub use self::padding::Draft;
use crate::shared::protocol::{DeviceUsage, Partition, Token};

pub const LONGEST_DRAFT: usize = 31;
/// The chance that tokens are right on which two drafters agree.
const AGREED_CHANCE: f64 = 0.9;

/// Has the drafters bid for each step, and lets the winner draft.
pub struct Speculator<C> {
    /// The cheapest first.
    drafters: Vec<Box<dyn Drafter<C>>>,
    /// Of the latest step.
    winner: Option<usize>,
    /// Of the longest draft that the winner made itself.
    winners_length: usize,
    costs: Costs,
    fixed_length: Option<usize>,
}

impl<C> Speculator<C> {
    pub fn new(drafters: Vec<Box<dyn Drafter<C>>>, fixed_length: Option<usize>) -> Self {
        Self { drafters, winner: None, winners_length: 0, costs: Costs::default(), fixed_length }
    }

    /// For a model in which each further token of a step may need further experts.
    pub fn for_a_mixture(self) -> Self {
        Self { costs: Costs::of_a_mixture(), ..self }
    }

    pub fn is_off(&self) -> bool {
        self.drafters.is_empty()
    }

    /// A draft for each sequence, which is empty if none pays.
    pub fn propose(
        &mut self,
        requests: &[DraftRequest],
        bounds: Bounds,
        target: &mut C,
    ) -> Vec<Draft> {
        self.winner = None;
        let curve = self.costs.curve(bounds.depth, requests.len());
        let policy = match (self.fixed_length, &curve) {
            (Some(length), _) => Policy::Fixed(length.min(bounds.room / requests.len())),
            (None, Some(curve)) => Policy::Weighed { curve, gain_to_beat: 1.0 },
            // A plain step is measured first, to compare the others with.
            (None, None) => return Vec::new(),
        };
        let mut drafts =
            self.draft(Round { requests, bounds, policy }, target).unwrap_or_else(|(at, error)| {
                warn!("a drafter failed, and is no longer used: {error}");
                self.drafters.remove(at);
                self.winner = None;
                Vec::new()
            });
        drafts.resize(requests.len(), Vec::new());
        let width = bounds.width(&drafts.iter().map(Vec::len).collect::<Vec<_>>());
        let curve = if self.fixed_length.is_none() { curve.as_ref() } else { None };
        let wanted = curve.and_then(|curve| curve.padded(width)).unwrap_or(width);
        let drafts = padding::to_width(drafts, wanted, requests, bounds);
        if let Some(curve) = curve {
            let padded = drafts.iter().map(|draft| 1 + draft.tokens.len() + draft.padding).sum();
            self.costs.count_padding(curve, width, padded);
        }
        drafts
    }

    /// After a step of `width` tokens, all of them for decoding.
    pub fn count_step(&mut self, target: &mut C, depth: usize, width: usize, time: StepTime) {
        self.costs.record(depth, width, time);
        self.drafters.iter_mut().for_each(|drafter| drafter.count_step(time.millis, target));
    }

    pub fn count_draft(&mut self, partition: Partition, drafted: usize, accepted: usize) {
        self.winner.into_iter().for_each(|at| {
            self.drafters[at].learn(partition, drafted.min(self.winners_length), accepted)
        });
    }

    pub fn release(&mut self, slot: usize, reply: Option<Reply>) {
        self.drafters.iter_mut().for_each(|drafter| drafter.release(slot, reply));
    }

    pub fn forget_replies(&mut self) {
        self.drafters.iter_mut().for_each(|drafter| drafter.forget_replies());
    }

    pub fn shrink(&mut self) {
        self.drafters.iter_mut().for_each(|drafter| drafter.shrink());
    }

    pub fn usage(&self) -> Vec<DeviceUsage> {
        self.drafters.iter().flat_map(|drafter| drafter.usage()).collect()
    }

    /// An error comes with the drafter that had it.
    fn draft(
        &mut self,
        mut round: Round,
        target: &mut C,
    ) -> Result<Vec<Vec<Token>>, (usize, anyhow::Error)> {
        let mut best = None;
        for (at, drafter) in self.drafters.iter_mut().enumerate() {
            let Some(choice) = drafter.bid(&round, target).map_err(|error| (at, error))? else {
                continue;
            };
            if let Policy::Weighed { gain_to_beat, .. } = &mut round.policy {
                *gain_to_beat = choice.gain;
            }
            best = Some((at, choice));
        }
        let Some((at, choice)) = best else { return Ok(Vec::new()) };
        self.winner = Some(at);
        let drafts = self.drafters[at].draft(round.requests, &choice, target);
        let mut drafts = drafts.map_err(|error| (at, error))?;
        self.winners_length = drafts.iter().map(Vec::len).max().unwrap_or(0);
        if at > 0 {
            go_on(&mut drafts, self.drafters[0].foreseen(), &round);
        }
        Ok(drafts)
    }
}

/// Continues each draft that is the start of what a cheaper drafter has foreseen, as far as that pays.
fn go_on(drafts: &mut [Vec<Token>], foreseen: &[Foreseen], round: &Round) {
    let goes_on = |draft: &[Token], other: &Foreseen| {
        !draft.is_empty() && other.tokens.len() > draft.len() && other.tokens.starts_with(draft)
    };
    if !drafts.iter().zip(foreseen).any(|(draft, other)| goes_on(draft, other)) {
        return;
    }
    // What has been drafted is in the step whatever follows it.
    let chances = |(draft, other): (&Vec<Token>, &Foreseen)| {
        let agreed = draft.len();
        let rest = other.chances.iter().skip(agreed).filter(|_| goes_on(draft, other));
        let rest = rest.map(|chance| AGREED_CHANCE * chance / other.chances[agreed - 1]);
        std::iter::repeat_n(AGREED_CHANCE, agreed).chain(rest).collect()
    };
    let chances = drafts.iter().zip(foreseen).map(chances).collect();
    let offer = Offer::found(chances);
    let choice = match round.policy {
        Policy::Fixed(length) => Some(offer.take(length)),
        Policy::Weighed { curve, .. } => choose(&offer, curve, round.bounds),
    };
    let lengths = choice.map(|choice| choice.lengths).unwrap_or_default();
    let is_longer = lengths.iter().zip(&*drafts).all(|(&length, draft)| length >= draft.len());
    for ((draft, other), length) in drafts.iter_mut().zip(foreseen).zip(lengths) {
        if is_longer && length > draft.len() {
            *draft = other.tokens[..length].to_vec();
        }
    }
}
