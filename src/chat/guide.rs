//! Holds a reply to its format, token by token: the grammar, and the limit on thinking.

use std::collections::VecDeque;

use super::format::{Answer, Format, ThinkingFormat};
use crate::llama::Grammar;
use crate::protocol::Token;

pub struct Guide {
    grammar: Option<Grammar>,
    is_lazy: bool,
    thinking: Option<ThinkingFormat>,
    forced: VecDeque<Token>,
    /// Ends a reply that has made its calls and tries to go on. It could otherwise add space for ever.
    way_out: Option<Token>,
    answer: Option<Answer>,
    forbidden: Vec<Vec<Token>>,
    has_one_call: bool,
    has_begun_call: bool,
    /// The end of the reply, in which a tag may be forming.
    tail: Vec<u8>,
    pub thinking_tokens: usize,
}

impl Guide {
    pub fn new(format: &Format, end: Option<Token>) -> Self {
        Self {
            grammar: format.grammar.clone(),
            is_lazy: format.is_lazy,
            thinking: format.thinking.clone(),
            forced: format.forced.clone().into(),
            way_out: end.filter(|_| format.parser.is_some()),
            answer: format.answer.clone(),
            forbidden: format.forbidden.clone(),
            has_one_call: format.has_one_call,
            has_begun_call: false,
            tail: Vec::new(),
            thinking_tokens: 0,
        }
    }

    /// The next token, if there is one that is allowed. Masking the whole vocabulary is slow, and
    /// the model usually keeps to the grammar by itself, so it first draws without.
    pub fn choose(
        &mut self,
        logits: &[f32],
        may_interrupt: bool,
        mut draw: impl FnMut(&[f32]) -> Option<Token>,
    ) -> Option<Token> {
        if self.has_made_its_call() {
            return self.way_out;
        }
        if may_interrupt {
            self.close_spent_thinking();
        }
        let mut token = self.forced.pop_front().or_else(|| draw(logits))?;
        if let Some(masked) = self.without_forbidden(token, logits) {
            token = draw(&masked)?;
        }
        self.settle_call_or_answer(token);
        match self.active_grammar() {
            Some(grammar) if !grammar.allows(token) => {
                if self.way_out.is_some_and(|end| grammar.allows(end)) {
                    return self.way_out;
                }
                let masked = grammar.mask(logits);
                self.forced.clear();
                draw(&masked)
            }
            _ => Some(token),
        }
    }

    pub fn accept(&mut self, token: Token, spelling: &[u8]) {
        let was_active = self.active_grammar().is_some();
        self.follow_thinking(spelling);
        // The tag that ends the thinking may also be the one that begins a call.
        let is_active = was_active || self.active_grammar().is_some();
        // A token that sets off a lazy grammar may go on in a way that the grammar does not allow.
        if self.grammar.take_if(|grammar| is_active && !grammar.accept(token)).is_some() {
            tracing::warn!(
                "a tool call began in a form that its grammar lacks, and is not held to it"
            );
        }
    }

    /// A grammar forbids the end inside a call, and allows it again after.
    fn has_made_its_call(&mut self) -> bool {
        let Some((grammar, end)) =
            self.active_grammar().zip(self.way_out).filter(|_| self.has_one_call)
        else {
            return false;
        };
        let may_end = grammar.allows(end);
        std::mem::replace(&mut self.has_begun_call, !may_end) && may_end
    }

    fn close_spent_thinking(&mut self) {
        if let Some(thinking) = self.thinking.as_ref().filter(|thinking| thinking.is_open)
            && thinking.budget.is_some_and(|budget| self.thinking_tokens >= budget)
            && self.forced.is_empty()
        {
            self.forced.extend(&thinking.closing);
        }
    }

    /// Logits to draw from again, if `token` would begin a call when none may be made.
    fn without_forbidden(&mut self, token: Token, logits: &[f32]) -> Option<Vec<f32>> {
        let firsts = || self.forbidden.iter().filter_map(|start| start.first().copied());
        let masked = firsts().any(|first| first == token).then(|| {
            let mut masked = logits.to_vec();
            firsts().for_each(|first| masked[first as usize] = f32::NEG_INFINITY);
            masked
        });
        // The first of several tokens, such as `<`, has other uses once the reply is under way.
        self.forbidden.retain(|start| start.len() == 1);
        masked
    }

    /// With both tools and a schema, the first real token shows which of the two grammars applies.
    fn settle_call_or_answer(&mut self, token: Token) {
        let is_thinking = self.is_thinking();
        let settled =
            self.answer.take_if(|answer| !is_thinking && !answer.may_precede.contains(&token));
        if let Some(answer) = settled.filter(|answer| !answer.call_starts.contains(&token)) {
            (self.grammar, self.is_lazy, self.has_one_call) = (Some(answer.grammar), false, false);
        }
    }

    fn follow_thinking(&mut self, spelling: &[u8]) {
        let Some(thinking) = &mut self.thinking else { return };
        self.thinking_tokens += usize::from(thinking.is_open);
        self.tail.extend(spelling);
        let awaited = if thinking.is_open {
            &thinking.ends[..]
        } else {
            std::slice::from_ref(&thinking.start)
        };
        let is_seen =
            awaited.iter().any(|tag| memchr::memmem::find(&self.tail, tag.as_bytes()).is_some());
        let kept = if is_seen { 0 } else { awaited.iter().map(String::len).max().unwrap_or(0) };
        self.tail.drain(..self.tail.len().saturating_sub(kept));
        thinking.is_open ^= is_seen;
    }

    pub fn has_grammar(&self) -> bool {
        self.grammar.is_some()
    }

    fn active_grammar(&self) -> Option<&Grammar> {
        self.grammar.as_ref().filter(|_| !(self.is_lazy && self.is_thinking()))
    }

    fn is_thinking(&self) -> bool {
        self.thinking.as_ref().is_some_and(|thinking| thinking.is_open)
    }
}
