//! The form that a reply takes: what constrains it, and how it is read.

use std::sync::Arc;

use super::call_rules::CallRules;
use super::gbnf::Grammar;
use super::guide::{Body, Branch};
use super::probe::Leads;
use super::syntax::{Lexicon, Syntax};
use crate::llama::{Derived, Parser};
use crate::protocol::{Constraint, Error, Rules, Token};

#[derive(Default)]
pub struct Format {
    /// Strings that end a reply in the template's format.
    pub stops: Vec<String>,
    /// Without one, the reply is all text.
    pub parser: Option<Arc<Parser>>,
    pub thinking: Option<ThinkingFormat>,
    /// The reply must begin as one of these, if there are any.
    pub branches: Vec<Branch>,
    /// The same for what follows its thinking.
    pub after_thinking: Vec<Branch>,
    /// Holds the calls of a reply that is otherwise free, from when one begins.
    pub lazy_calls: Option<Grammar>,
    /// The reply ends with its first call. Not all of llama.cpp's grammars see to that.
    pub has_one_call: bool,
    /// What begins a call, when none may be made.
    pub forbidden: Vec<String>,
}

#[derive(Clone)]
pub struct ThinkingFormat {
    pub start: String,
    pub ends: Vec<String>,
    /// The first of the ends, as tokens.
    pub closing: Vec<Token>,
    /// The prompt has already begun it.
    pub is_open: bool,
    /// The prompt has already ended it.
    pub is_over: bool,
    pub budget: Option<usize>,
}

/// What a chat's reply may be, apart from its thinking.
pub struct Allowed {
    pub calls: Option<CallRules>,
    /// `None` if a call is required.
    pub answer: Option<Body>,
}

impl Format {
    /// For a prompt without a template.
    pub fn plain(lexicon: &Arc<Lexicon>, constraint: Option<&Constraint>) -> Result<Self, Error> {
        let answer = constraint.map(|constraint| compile(lexicon, constraint)).transpose()?;
        let branches = answer.into_iter().map(|answer| Branch::new("", answer)).collect();
        Ok(Self { branches, ..Self::default() })
    }

    /// Makes the reply one of the things that are allowed, after any thinking.
    pub fn restrict(&mut self, allowed: Allowed, leads: &Leads) {
        let Allowed { calls, answer } = allowed;
        // Where an answer has markup of its own, requiring that is the way to forbid a call.
        let is_free = matches!(answer, Some(Body::FreeAnswer))
            && (calls.is_some() || leads.answer.is_empty() || self.forbidden.is_empty());
        if is_free {
            self.lazy_calls = calls.map(|calls| calls.lazy).unwrap_or_default();
            return;
        }
        let calls = calls.and_then(|calls| calls.strict).map(Body::Calls);
        let branches = |before: &str, answer_lead: &str| {
            let answer =
                answer.clone().map(|answer| Branch::new(&[before, answer_lead].concat(), answer));
            calls
                .clone()
                .map(|calls| Branch::new(before, calls))
                .into_iter()
                .chain(answer)
                .collect()
        };
        match &self.thinking {
            Some(thinking) if thinking.is_over => self.branches = branches("", ""),
            Some(thinking) if thinking.is_open || thinking.budget != Some(0) => {
                self.after_thinking = branches(&leads.after_thinking, &leads.answer);
                if !thinking.is_open {
                    self.branches = branches("", &leads.answer);
                    self.branches.push(Branch::new(&thinking.start, Body::Thinking));
                }
            }
            _ => self.branches = branches("", &leads.answer),
        }
    }
}

impl ThinkingFormat {
    pub fn of(derived: &Derived, budget: Option<usize>, lexicon: &Lexicon) -> Option<Self> {
        let ((start, end), Derived { thinking_ends: ends, opening, .. }) =
            (derived.thinking_tags()?, derived);
        let ended = ends.iter().filter_map(|end| opening.rfind(end)).max();
        let is_open = opening.rfind(start) > ended;
        Some(Self {
            start: start.into(),
            ends: ends.clone(),
            closing: lexicon.encode(end),
            is_open,
            is_over: !is_open && ended.is_some(),
            budget,
        })
    }
}

pub fn compile(lexicon: &Arc<Lexicon>, constraint: &Constraint) -> Result<Body, Error> {
    let Constraint { rules, field } = constraint;
    let held = |syntax| Body::Syntax(Box::new(syntax), field.clone());
    let body = match rules {
        Rules::Schema(schema) => Syntax::of_schema(lexicon, schema).map(held),
        Rules::Regex(regex) => Syntax::of_regex(lexicon, regex).map(held),
        Rules::Lark(rules) => Syntax::of_lark(lexicon, rules).map(held),
        Rules::Gbnf(rules) => lexicon.gbnf(rules).map(|grammar| Body::Gbnf(grammar, field.clone())),
    };
    body.map_err(|reason| Error::invalid(field, reason))
}
