//! What one reply is held to, and where the prompt leaves it.

use std::sync::Arc;

use super::branch::{Body, Branch};
use super::grammar::Callable;
use super::lexicon::Lexicon;
use super::parser::{Place, ReplyFormat};
use super::probe::Frame;
use super::syntax::Syntax;
use crate::shared::protocol::{Constraint, Error, Rules, Token};

#[derive(Default)]
pub struct Guidance {
    pub format: Arc<ReplyFormat>,
    pub start: Start,
    /// The tag that ends reasoning, as tokens.
    pub thought_closing: Vec<Token>,
    pub thinking_budget: Option<usize>,
    /// The tag that would begin another thought, and so may not come once that budget is spent.
    pub thought_opening: Option<String>,
    /// The reply must begin as one of these, if there are any.
    pub branches: Vec<Branch>,
    /// The same for what follows its thinking.
    pub after_thinking: Vec<Branch>,
    pub callable: Option<Callable>,
    /// The reply ends with its first call.
    pub has_one_call: bool,
    /// What begins a call, when none may be made.
    pub forbidden: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Start {
    pub place: Place,
    /// The prompt has text in that place already.
    pub continues: bool,
    /// The prompt has closed the reasoning.
    pub has_thought: bool,
}

impl Guidance {
    /// For a prompt without a template.
    pub fn plain(lexicon: &Arc<Lexicon>, constraint: Option<&Constraint>) -> Result<Self, Error> {
        let answer = constraint.map(|constraint| compile(lexicon, constraint)).transpose()?;
        let branches = answer.into_iter().map(|answer| Branch::new("", answer)).collect();
        Ok(Self { branches, ..Self::default() })
    }

    /// Makes the reply a call or such an `answer`, after any thinking. Without one, a call is required.
    pub fn restrict(&mut self, answer: Option<Body>, frame: &Frame) {
        // Where an answer has markup of its own, requiring that is the way to forbid a call.
        let needs_lead = self.format.is_framed && !std::mem::take(&mut self.forbidden).is_empty();
        if matches!(answer, Some(Body::FreeAnswer)) && !needs_lead {
            return;
        }
        let calls = self.callable.as_ref().map(|it| Body::Calls(Box::new(it.syntax.unshared())));
        let branches = |gap: &str, lead: &str| -> Vec<_> {
            let calls = calls.clone().map(|calls| Branch::new(gap, calls));
            let answer = answer.clone().map(|answer| Branch::new(&[gap, lead].concat(), answer));
            calls.into_iter().chain(answer).collect()
        };
        let may_think = !self.start.has_thought && self.thinking_budget != Some(0);
        let after_thinking = branches(&frame.gap, &frame.answer_lead);
        match self.start.place {
            Place::Thought => self.after_thinking = after_thinking,
            Place::Between => {
                self.branches = branches("", &frame.answer_lead);
                if may_think && let Some(tags) = frame.thinking.as_ref() {
                    let start = tags.start.trim_start_matches('\n').trim_end();
                    self.branches.push(Branch::new(start, Body::Thinking));
                    self.after_thinking = after_thinking;
                }
            }
            Place::Answer | Place::Verbatim => self.branches = branches("", ""),
        }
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
