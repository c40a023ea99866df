//! Speculative decoding: guesses at the next tokens, which one wide step checks together.
//!
//! The engine samples each place as it would have anyway, and goes on only while the draft agrees.
//! So drafts change how fast a reply comes, never what it says.

mod assistant;
mod automaton;
mod controller;
mod costs;
mod draft_model;
mod lookup;

use std::collections::VecDeque;

use anyhow::Result;
use tracing::warn;

use self::assistant::Assistant;
use self::controller::{Choice, Offer, choose};
use self::costs::{Costs, Curve};
use self::draft_model::DraftModel;
use self::lookup::{BOUNDARY, Lookup};
use crate::llama::{Context, Head};
use crate::protocol::{DeviceUsage, Speculate, Speculation, Token};

pub const LONGEST_DRAFT: usize = 31;
/// How many tokens of recent replies lookup draws on.
const RECENT_TOKENS: usize = 8192;
/// A reply is assumed to go on for at most this many tokens, when a drafter's start-up is weighed.
const HORIZON: usize = 256;

/// The model may still cut forced text into other tokens.
const EXPECTED_CHANCE: f64 = 0.97;

/// A sequence that is about to decode.
pub struct DraftRequest<'a> {
    pub slot: usize,
    /// The last one is still to be computed.
    pub tokens: &'a [Token],
    /// How many of them are the reply.
    pub reply: usize,
    /// The longest draft that it can take.
    pub most: usize,
    /// How many more tokens the reply may have.
    pub remaining: usize,
    /// What its schema forces next.
    pub expected: Vec<Token>,
    pub may_use_recent: bool,
}

/// Who drafts in a step, and how much for each sequence.
enum Plan {
    Plain,
    Lookup(Vec<usize>),
    Assistant(Vec<usize>),
}

pub struct Speculator {
    /// For each slot; none at all if lookup is off.
    lookups: Vec<Option<Lookup>>,
    recent: VecDeque<Token>,
    assistant: Option<Assistant>,
    costs: Costs,
    fixed_length: Option<usize>,
    assistant_drafted: bool,
}

impl Speculator {
    pub fn new(
        settings: &Speculation,
        target: &Context,
        draft: Option<Context>,
        slots: usize,
    ) -> Result<Self> {
        let draft = draft.map(|context| DraftModel::new(context, target.vocab_size()));
        let has_assistant = draft.is_some() || target.head().is_some();
        let looks_up = matches!(settings.mode, Speculate::Auto | Speculate::Lookup);
        Ok(Self {
            lookups: (0..if looks_up { slots } else { 0 }).map(|_| None).collect(),
            recent: VecDeque::new(),
            assistant: has_assistant.then(|| Assistant::new(draft)).transpose()?,
            costs: Costs::default(),
            fixed_length: settings.length,
            assistant_drafted: false,
        })
    }

    /// A draft for each sequence, perhaps empty, with at most `room` tokens in all.
    pub fn propose(
        &mut self,
        asks: &[DraftRequest],
        room: usize,
        target: &mut Context,
    ) -> Vec<Vec<Token>> {
        self.try_propose(asks, room, target).unwrap_or_else(|error| {
            warn!("the draft model failed, and is no longer used: {error}");
            self.assistant = None;
            vec![Vec::new(); asks.len()]
        })
    }

    /// After a step of `width` tokens, all of them for decoding.
    pub fn count_step(&mut self, target: &mut Context, width: usize, millis: f64) {
        self.costs.record(target.rows_used(), width, millis);
        if let Some(assistant) = &mut self.assistant {
            assistant.count_step(millis, target.head_mut());
        }
    }

    pub fn count_draft(&mut self, drafted: usize, accepted: usize) {
        if let Some(assistant) = self.assistant.as_mut().filter(|_| self.assistant_drafted) {
            assistant.learn(drafted, accepted);
        }
    }

    /// The slot's sequence has left.
    pub fn release(&mut self, slot: usize) {
        if let Some(lookup) = self.lookups.get_mut(slot) {
            *lookup = None;
        }
        if let Some(Assistant { model: Some(model), .. }) = &mut self.assistant {
            model.forget(slot);
        }
    }

    pub fn remember(&mut self, reply: &[Token]) {
        self.recent.extend(reply.iter().chain([&BOUNDARY]));
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_TOKENS));
    }

    pub fn forget_replies(&mut self) {
        self.recent.clear();
    }

    /// What a draft model takes.
    pub fn usage(&self) -> Vec<DeviceUsage> {
        let model = self.assistant.as_ref().and_then(|assistant| assistant.model.as_ref());
        model.map_or_else(Vec::new, |model| model.context.usage())
    }

    fn try_propose(
        &mut self,
        asks: &[DraftRequest],
        room: usize,
        target: &mut Context,
    ) -> Result<Vec<Vec<Token>>> {
        let (mut copies, chances): (Vec<Vec<_>>, _) =
            asks.iter().map(|ask| self.free_draft(ask)).unzip();
        let lookup = Offer { chances, pass_ms: 0.0 };
        let plan = match (self.fixed_length, self.costs.curve(target.rows_used(), asks.len())) {
            (Some(length), _) => {
                self.fixed(asks, &lookup, length.min(room / asks.len()), target.head())?
            }
            (None, Some(curve)) => self.weigh(asks, &lookup, &curve, room, target.head())?,
            (None, None) => Plan::Plain,
        };
        self.assistant_drafted = matches!(plan, Plan::Assistant(_));
        match (plan, &mut self.assistant) {
            (Plan::Assistant(lengths), Some(assistant)) => {
                return assistant.draft(asks, &lengths, target.head_mut());
            }
            (Plan::Lookup(lengths), _) => {
                copies.iter_mut().zip(lengths).for_each(|(copy, length)| copy.truncate(length))
            }
            _ => copies.iter_mut().for_each(Vec::clear),
        }
        Ok(copies)
    }

    /// The tokens that a schema forces, unless lookup foresees those and more.
    fn free_draft(&mut self, ask: &DraftRequest) -> (Vec<Token>, Vec<f64>) {
        let expected = &ask.expected[..ask.expected.len().min(ask.most)];
        let (mut copy, mut chances) = self.look_up(ask);
        if !copy.starts_with(expected) {
            (copy, chances) = (expected.to_vec(), vec![0.0; expected.len()]);
        }
        for (chance, place) in chances.iter_mut().zip(1..=expected.len() as i32) {
            *chance = chance.max(EXPECTED_CHANCE.powi(place));
        }
        (copy, chances)
    }

    fn look_up(&mut self, ask: &DraftRequest) -> (Vec<Token>, Vec<f64>) {
        let Some(lookup) = self.lookups.get_mut(ask.slot) else { return Default::default() };
        let recent = self.recent.iter().copied().filter(|_| ask.may_use_recent);
        let lookup = lookup.get_or_insert_with(|| Lookup::new(recent.collect()));
        lookup.update(ask.tokens, ask.reply);
        lookup.propose(ask.most)
    }

    /// `--draft-length`: the assistant if there is one, whatever it costs.
    fn fixed(
        &mut self,
        asks: &[DraftRequest],
        lookup: &Offer,
        length: usize,
        head: Option<&Head>,
    ) -> Result<Plan> {
        let lengths =
            |offer: &Offer| offer.chances.iter().map(|chances| chances.len().min(length)).collect();
        let Some(assistant) = &mut self.assistant else { return Ok(Plan::Lookup(lengths(lookup))) };
        assistant.prepare(asks)?;
        Ok(Plan::Assistant(lengths(&assistant.offer(
            asks,
            |ask| assistant.is_ready(ask, head),
            false,
        ))))
    }

    fn weigh(
        &mut self,
        asks: &[DraftRequest],
        lookup: &Offer,
        curve: &Curve,
        room: usize,
        head: Option<&Head>,
    ) -> Result<Plan> {
        let gain = |choice: &Option<Choice>| choice.as_ref().map_or(1.0, |choice| choice.gain);
        let plan = |choice: Option<Choice>, by: fn(_) -> _| {
            choice.map_or(Plan::Plain, |choice| by(choice.lengths))
        };
        let copy = choose(lookup, curve, room);
        let Some(assistant) = &mut self.assistant else { return Ok(plan(copy, Plan::Lookup)) };

        // Getting ready is worth it if the rest of the reply repays it, or else as a probe.
        let potential = |hopeful| {
            gain(&choose(&assistant.offer(asks, |_| true, hopeful), curve, room)) / gain(&copy)
        };
        let step_ms = curve.millis(asks.len());
        let steps = asks.iter().map(|ask| ask.remaining).max().unwrap_or(0).min(HORIZON);
        let saving_ms = steps as f64 * step_ms * (1.0 - potential(false).recip());
        let backlog_ms = assistant.backlog_ms(asks);
        let pays = saving_ms > backlog_ms;
        let probes = !pays
            && assistant.credit_ms > backlog_ms + assistant.probe_ms(step_ms)
            && potential(true) > 1.0;
        if pays || probes {
            assistant.prepare(asks)?;
        }

        let ready = |hopeful| assistant.offer(asks, |ask| assistant.is_ready(ask, head), hopeful);
        let choice = choose(&ready(false), curve, room);
        if gain(&choice) > gain(&copy) {
            return Ok(plan(choice, Plan::Assistant));
        }
        let mut probe = ready(true);
        probe.chances.iter_mut().for_each(|chances| chances.truncate(2.min(room / asks.len())));
        if probes && probe.chances.iter().any(|chances| !chances.is_empty()) {
            assistant.credit_ms = 0.0;
            return Ok(Plan::Assistant(probe.chances.iter().map(Vec::len).collect()));
        }
        Ok(plan(copy, Plan::Lookup))
    }
}
