//! The drafter that costs nothing: it offers what a schema forces, or what `Lookup` foresees.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;

use super::controller::{Choice, Offer, choose};
use super::drafter::{DraftRequest, Drafter, Foreseen, Policy, Reply, Round};
use super::lookup::{BOUNDARY, Lookup};
use crate::shared::protocol::{PerPartition, PromptCell, Token};

/// How many tokens of recent replies lookup draws on.
const RECENT_TOKENS: usize = 8192;
/// The indexes of so many conversations wait for their next turns, if they are at least so long.
const KEPT_LOOKUPS: usize = 2;
const MIN_KEPT_TOKENS: usize = 4096;
/// The model may still cut forced text into other tokens.
const EXPECTED_CHANCE: f64 = 0.97;

#[derive(Default)]
pub struct Copier {
    looks_up: bool,
    /// By slot.
    lookups: HashMap<usize, Lookup>,
    histories: PerPartition<History>,
    /// What its latest bid was for.
    foreseen: Vec<Foreseen>,
}

/// What is left of a partition's ended sequences.
#[derive(Default)]
struct History {
    /// The latest first, each with the `recent_count` that it has seen.
    kept: VecDeque<(Lookup, usize)>,
    recent: VecDeque<PromptCell>,
    /// How many tokens have ever been added to those.
    recent_count: usize,
}

impl Copier {
    /// Unless it `looks_up`, it offers forced tokens only.
    pub fn new(looks_up: bool) -> Self {
        Self { looks_up, ..Self::default() }
    }

    /// The tokens that a schema forces, unless lookup foresees those and more.
    fn foresee(&mut self, request: &DraftRequest) -> Foreseen {
        let expected = &request.expected[..request.expected.len().min(request.max_length)];
        let (mut copy, mut chances) =
            if self.looks_up { self.look_up(request) } else { Default::default() };
        if !copy.starts_with(expected) {
            copy = expected.to_vec();
            chances = vec![0.0; expected.len()];
        }
        for (chance, place) in chances.iter_mut().zip(1..=expected.len() as i32) {
            *chance = chance.max(EXPECTED_CHANCE.powi(place));
        }
        Foreseen { tokens: copy, chances }
    }

    fn look_up(&mut self, request: &DraftRequest) -> (Vec<Token>, Vec<f64>) {
        let lookup = self.lookups.remove(&request.slot).unwrap_or_else(|| self.start(request));
        let lookup = self.lookups.entry(request.slot).or_insert(lookup);
        lookup.update(request.cells, request.reply);
        lookup.propose(request.max_length)
    }

    fn start(&mut self, request: &DraftRequest) -> Lookup {
        match request.may_use_recent {
            true => self.histories.entry(request.partition, History::default).start(request.cells),
            false => Lookup::new(Vec::new()),
        }
    }
}

impl History {
    fn start(&mut self, tokens: &[PromptCell]) -> Lookup {
        let known = self.kept.iter().map(|(lookup, _)| lookup.known(tokens)).zip(0..).max();
        match known
            .filter(|&(known, _)| known > 0)
            .and_then(|(known, at)| Some((known, self.kept.remove(at)?)))
        {
            Some((known, (lookup, seen))) => {
                let old = self.recent.len().saturating_sub(self.recent_count - seen);
                lookup.resume(known, self.recent.range(old..).copied())
            }
            None => Lookup::new(self.recent.iter().copied().collect()),
        }
    }

    fn add(&mut self, reply: &[PromptCell], lookup: Option<Lookup>) {
        self.recent.extend(reply.iter().chain([&BOUNDARY]));
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_TOKENS));
        self.recent_count += reply.len() + 1;
        if let Some(lookup) = lookup.filter(|lookup| lookup.sequence_length() >= MIN_KEPT_TOKENS) {
            self.kept.push_front((lookup, self.recent_count));
            self.kept.truncate(KEPT_LOOKUPS);
        }
    }
}

impl<C> Drafter<C> for Copier {
    fn bid(&mut self, round: &Round, _: &C) -> Result<Option<Choice>> {
        self.foreseen = round.requests.iter().map(|request| self.foresee(request)).collect();
        let chances = self.foreseen.iter().map(|foreseen| foreseen.chances.clone()).collect();
        let offer = Offer::found(chances);
        Ok(match round.policy {
            Policy::Fixed(length) => Some(offer.take(length)),
            Policy::Weighed { curve, gain_to_beat } => {
                choose(&offer, curve, round.bounds).filter(|choice| choice.gain > gain_to_beat)
            }
        })
    }

    fn draft(&mut self, _: &[DraftRequest], choice: &Choice, _: &mut C) -> Result<Vec<Vec<Token>>> {
        let start = |(foreseen, &length): (&Foreseen, _)| foreseen.tokens[..length].to_vec();
        Ok(self.foreseen.iter().zip(&choice.lengths).map(start).collect())
    }

    fn foreseen(&self) -> &[Foreseen] {
        &self.foreseen
    }

    fn release(&mut self, slot: usize, reply: Option<Reply>) {
        let lookup = self.lookups.remove(&slot);
        if let Some(Reply { partition, cells }) = reply {
            self.histories.entry(partition, History::default).add(cells, lookup);
        }
    }

    fn forget_replies(&mut self) {
        self.histories = PerPartition::default();
    }
}
