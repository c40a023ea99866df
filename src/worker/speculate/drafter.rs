//! What every way of proposing tokens has in common.

use anyhow::Result;

use super::controller::Choice;
use super::costs::Curve;
use crate::shared::protocol::{DeviceUsage, Partition, PromptCell, Token};
use crate::worker::sampling::Guesser;

/// A sequence that is about to decode.
pub struct DraftRequest<'a> {
    pub slot: usize,
    /// The last one is still to be computed.
    pub cells: &'a [PromptCell],
    /// How many of them are the reply.
    pub reply: usize,
    /// In an encoder-decoder, what the decoder has before the reply.
    pub opening: &'a [Token],
    /// The longest draft that it can take.
    pub max_length: usize,
    /// How many more tokens the reply may have.
    pub remaining: usize,
    /// What its schema forces next.
    pub expected: Vec<Token>,
    pub guesser: Guesser,
    pub partition: Partition,
    pub may_use_recent: bool,
}

/// What a sequence has generated, which later ones in its partition may draw on.
#[derive(Clone, Copy)]
pub struct Reply<'a> {
    pub partition: Partition,
    pub cells: &'a [PromptCell],
}

#[derive(Clone, Copy)]
pub struct Bounds {
    /// For all drafts together, with their padding.
    pub room: usize,
    /// A step costs more with the depth of the context.
    pub depth: usize,
    /// If all drafts must be padded to one length, the greatest that this may be.
    pub even_up_to: Option<usize>,
}

impl Bounds {
    /// Of a step with drafts of these lengths.
    pub fn width(self, lengths: &[usize]) -> usize {
        match self.even_up_to {
            Some(_) => lengths.len() * (1 + lengths.iter().max().unwrap_or(&0)),
            None => lengths.len() + lengths.iter().sum::<usize>(),
        }
    }
}

/// One step, as the drafters bid for it.
pub struct Round<'a> {
    pub requests: &'a [DraftRequest<'a>],
    pub bounds: Bounds,
    pub policy: Policy<'a>,
}

#[derive(Clone, Copy)]
pub enum Policy<'a> {
    /// `--draft-length`: this many tokens for each sequence, whatever that costs.
    Fixed(usize),
    /// What pays, given the cost of wider steps and the best bid so far.
    Weighed { curve: &'a Curve, gain_to_beat: f64 },
}

#[derive(Default)]
pub struct Foreseen {
    pub tokens: Vec<Token>,
    /// For each place, that the draft is right so far.
    pub chances: Vec<f64>,
}

/// One way to propose tokens. `C` is the context of the model that will check them.
pub trait Drafter<C> {
    /// How much it would draft for each sequence. A bid replaces those of the drafters before it.
    fn bid(&mut self, round: &Round, target: &C) -> Result<Option<Choice>>;
    /// Follows the winning bid.
    fn draft(
        &mut self,
        requests: &[DraftRequest],
        choice: &Choice,
        target: &mut C,
    ) -> Result<Vec<Vec<Token>>>;
    /// The slot's sequence has left.
    fn release(&mut self, slot: usize, reply: Option<Reply>);

    /// What it would draft for each sequence, with the chances, if it knew that at its latest bid.
    fn foreseen(&self) -> &[Foreseen] {
        &[]
    }
    /// How one of its drafts fared.
    fn learn(&mut self, _partition: Partition, _drafted: usize, _accepted: usize) {}
    /// After every step in which all sequences decoded, whoever drafted for it.
    fn count_step(&mut self, _millis: f64, _target: &mut C) {}
    fn forget_replies(&mut self) {}
    /// While no sequence is under way, gives back what memory it can.
    fn shrink(&mut self) {}
    /// The memory that it takes outside the target's context.
    fn usage(&self) -> Vec<DeviceUsage> {
        Vec::new()
    }
}
