//! What a model says of the next token.

use std::cmp::Ordering;

use super::Token;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Candidate {
    pub token: Token,
    pub logit: f32,
}

/// One row of logits. On a card it stays there until somebody asks for all of it.
pub struct Logits<'a> {
    shortlist: Vec<Candidate>,
    fetch: Box<dyn Fn() -> &'a [f32] + 'a>,
}

impl<'a> Logits<'a> {
    pub const SHORTLIST: usize = 64;

    /// `shortlist` has the highest logits of what `fetch` gives, in any order.
    pub fn new(shortlist: Vec<Candidate>, fetch: impl Fn() -> &'a [f32] + 'a) -> Self {
        Self { shortlist, fetch: Box::new(fetch) }
    }

    /// The likeliest tokens, if the device has picked them, in any order. Others may tie with the
    /// least likely, but none is above it.
    pub fn shortlist(&self) -> &[Candidate] {
        &self.shortlist
    }

    /// One for each token.
    pub fn all(&self) -> &'a [f32] {
        (self.fetch)()
    }

    /// The shortlist, or else as many from the whole row, in any order.
    pub fn likeliest(self) -> Vec<Candidate> {
        if self.shortlist.is_empty() {
            Candidate::top(self.all(), Self::SHORTLIST)
        } else {
            self.shortlist
        }
    }

    /// A NaN anywhere in the model spreads to the whole row, so a sample of it will do.
    pub fn are_numbers(&self) -> bool {
        match self.shortlist() {
            [] => !self.all().iter().step_by(64).any(|logit| logit.is_nan()),
            likeliest => !likeliest.iter().any(|candidate| candidate.logit.is_nan()),
        }
    }
}

impl<'a> From<&'a [f32]> for Logits<'a> {
    fn from(row: &'a [f32]) -> Self {
        Self::new(Vec::new(), move || row)
    }
}

impl Candidate {
    /// The `count` largest logits, largest first, and the lower token first among equals.
    pub fn top(logits: &[f32], count: usize) -> Vec<Self> {
        // Wide enough for the compiler to compare logits in vector registers.
        const LANES: usize = 16;
        let mut kept = Vec::with_capacity(2 * count + LANES);
        let mut floor = f32::NEG_INFINITY;
        for (chunk, values) in logits.chunks(LANES).enumerate() {
            if !values.iter().fold(false, |any, &logit| any | (logit > floor)) {
                continue;
            }
            let candidates =
                ((chunk * LANES) as Token..).zip(values).filter(|&(_, &logit)| logit > floor);
            kept.extend(candidates.map(|(token, &logit)| Self { token, logit }));
            if kept.len() >= 2 * count {
                Self::sort(&mut kept);
                kept.truncate(count);
                floor = kept.last().map_or(f32::INFINITY, |last| last.logit);
            }
        }
        Self::sort(&mut kept);
        kept.truncate(count);
        kept
    }

    /// The likeliest first, and the lower token first among equals.
    pub fn order(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }

    pub fn sort(candidates: &mut [Self]) {
        candidates.sort_unstable_by(Self::order);
    }
}
