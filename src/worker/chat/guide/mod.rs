//! Holds a reply to its guidance, token by token: what it must be, what it may not begin, and how
//! long it may think. The parser says where the reply is.

mod fork;

use std::collections::VecDeque;
use std::sync::Arc;

use memchr::memmem;

use self::fork::Fork;
use super::branch::{Branch, too_costly};
use super::guidance::Guidance;
use super::lexicon::Lexicon;
use super::parser::{Origin, ParseEvent, Parser, values};
use super::syntax::Syntax;
use crate::shared::llama::Vocab;
use crate::shared::protocol::{Error, Logits, Token};

/// Stands before the reply where markers are looked for, so that one can be forbidden only there.
pub const REPLY_START: &str = "\0";
/// More than any marker.
const TAIL_BYTES: usize = 64;

pub struct Guide {
    lexicon: Arc<Lexicon>,
    guidance: Arc<Guidance>,
    parser: Parser,
    /// While the reply must be one of several things, or has become one that has rules.
    fork: Option<Fork>,
    /// Follows calls that the parser doubts. It does not steer them, since they may be mere text.
    doubted: Option<Syntax>,
    /// Some have broken their grammar.
    has_failed_call: bool,
    /// The rest of the tag with which it ends the thinking.
    closing: VecDeque<Token>,
    /// Ends a reply that has made its calls and tries to go on, since it cannot know their results.
    end: Option<Token>,
    /// The end of the reply, in which a forbidden marker may be forming.
    tail: Vec<u8>,
    pub thinking_tokens: usize,
}

impl Guide {
    pub fn new(lexicon: Arc<Lexicon>, guidance: Arc<Guidance>, end: Option<Token>) -> Self {
        let Guidance { format, start, branches, callable, .. } = &*guidance;
        let tools = callable.as_ref().map(|it| Arc::clone(&it.tools)).unwrap_or_default();
        let may_pad = callable.is_some() || !format.thought.openings.is_empty();
        Self {
            parser: Parser::new(Arc::clone(format), tools, start.place, start.continues),
            fork: (!branches.is_empty()).then(|| Fork::new(branches.clone(), may_pad)),
            doubted: None,
            has_failed_call: false,
            closing: VecDeque::new(),
            end,
            tail: REPLY_START.into(),
            thinking_tokens: 0,
            lexicon,
            guidance,
        }
    }

    /// The next token, if there is one that is allowed. Masking the whole vocabulary is slow, and
    /// the model usually keeps to the format by itself, so it first draws without.
    pub fn choose(
        &mut self,
        logits: &Logits,
        may_interrupt: bool,
        mut draw: impl FnMut(&Logits) -> Option<Token>,
    ) -> Result<Option<Token>, Error> {
        if self.guidance.has_one_call && self.has_whole_calls() {
            return Ok(self.end);
        }
        let is_in_thought = self.parser.is_thinking() && !self.parser.is_doubting();
        if may_interrupt && is_in_thought && self.has_spent_its_budget() {
            self.close_thought();
        }
        if let Some(token) = self.closing.pop_front() {
            return Ok(Some(token));
        }
        let lexicon = Arc::clone(&self.lexicon);
        let vocab = lexicon.model.vocab();
        let Some(token) = self.draw_unforbidden(logits, &vocab, &mut draw) else { return Ok(None) };
        if vocab.is_end(token) {
            if self.owes_more_than_its_thought() {
                self.close_thought();
                return Ok(self.closing.pop_front());
            }
        } else if self.would_add_to_its_one_call(token) {
            return Ok(self.end);
        } else if self.fork.is_none() && self.parser.would_open_call(lexicon.bytes(token)) {
            self.parser.open_calls();
            self.follow_begun_calls()?;
        }
        let Some(fork) = &mut self.fork else { return Ok(Some(token)) };
        if fork.allows(token, &vocab) {
            return Ok(Some(token));
        }
        if fork.has_whole_calls() {
            return Ok(self.end);
        }
        // Left to choose, a model would spell text that it did not intend in small pieces.
        if let Some(&token) = fork.expected().first() {
            return Ok(Some(token));
        }
        // With `ignore_eos`, nothing may be left after a grammar's end.
        Ok(draw(&fork.mask(logits.all(), &vocab)?[..].into()).or(self.end))
    }

    /// The tokens that are all but certain to come next.
    pub fn expected(&mut self) -> &[Token] {
        self.fork.as_mut().map_or(&[], Fork::expected)
    }

    /// For any token but one that ends the reply.
    pub fn accept(&mut self, token: Token) -> Result<Vec<ParseEvent>, Error> {
        let was_thinking = self.parser.is_thinking();
        self.thinking_tokens += usize::from(was_thinking);
        let bytes = self.lexicon.bytes(token);
        if let Some(fork) = &mut self.fork {
            fork.accept(token, bytes, &self.lexicon.model.vocab(), &mut self.parser)?;
            self.fork.take_if(|fork| fork.taken().is_some_and(Branch::is_free));
            self.tail.clear();
            return Ok(self.parser.take_events());
        }
        let spelling = values(&bytes);
        self.tail.extend(&spelling);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        self.parser.push(bytes);
        if let Some(mut doubted) = self.doubted.take().filter(|_| self.parser.is_doubting()) {
            let holds = doubted.allows(token) && doubted.accept(token, &spelling).is_ok();
            self.go_on_doubting(holds.then_some(doubted));
        }
        self.follow_begun_calls()?;
        let after_thinking = &self.guidance.after_thinking;
        if was_thinking && !self.parser.is_thinking() && !after_thinking.is_empty() {
            self.fork = Some(Fork::new(after_thinking.clone(), true));
        }
        Ok(self.parser.take_events())
    }

    /// An argument is nested too deep, so the reply must end.
    pub fn is_too_deep(&self) -> bool {
        self.parser.is_too_deep()
    }

    /// `is_cut` says that a limit ended the reply, and not the model.
    pub fn finish(&mut self, is_cut: bool) -> Vec<ParseEvent> {
        if let Some(fork) = &mut self.fork {
            fork.tell(&mut self.parser);
        }
        if !self.has_whole_doubted_calls() {
            self.parser.dismiss_calls();
        }
        self.parser.finish(is_cut);
        self.parser.take_events()
    }

    fn follow_begun_calls(&mut self) -> Result<(), Error> {
        while let Some(begun) = self.parser.take_begun_calls()
            && let Some(callable) = &self.guidance.callable
        {
            let mut syntax = callable.syntax.unshared();
            let accepted = syntax.accept_text(&begun);
            if self.parser.is_doubting() {
                self.go_on_doubting(accepted.ok().map(|()| syntax));
            } else {
                accepted.map_err(|reason| too_costly("tools", &reason))?;
                self.fork = Some(Fork::in_calls(syntax));
            }
        }
        Ok(())
    }

    /// Without a grammar that still holds, the doubted calls are text.
    fn go_on_doubting(&mut self, syntax: Option<Syntax>) {
        self.doubted = syntax;
        if self.doubted.is_none() {
            self.has_failed_call = true;
            self.parser.dismiss_calls();
        }
    }

    fn has_whole_calls(&mut self) -> bool {
        self.fork.as_mut().is_some_and(Fork::has_whole_calls)
    }

    fn has_whole_doubted_calls(&mut self) -> bool {
        self.doubted.as_mut().is_some_and(Syntax::may_end)
    }

    /// Markup after a whole doubted call shows that the call was meant, and no second one may come.
    fn would_add_to_its_one_call(&mut self, token: Token) -> bool {
        self.guidance.has_one_call
            && !self.parser.is_thinking()
            && self.lexicon.markup.origin(token) != Origin::Text
            && self.has_whole_doubted_calls()
    }

    /// A reply that ended in its thought would lack the answer that is required, or the call that
    /// it tried to make there.
    fn owes_more_than_its_thought(&mut self) -> bool {
        let has_tried = self.has_failed_call || self.parser.is_doubting();
        self.parser.is_thinking()
            && (has_tried || !self.guidance.after_thinking.is_empty())
            && !self.has_whole_doubted_calls()
    }

    fn has_spent_its_budget(&self) -> bool {
        self.guidance.thinking_budget.is_some_and(|most| self.thinking_tokens >= most)
    }

    fn close_thought(&mut self) {
        if self.closing.is_empty() {
            self.parser.expect_closing();
            self.closing.extend(&self.guidance.thought_closing);
        }
    }

    fn draw_unforbidden(
        &self,
        logits: &Logits,
        vocab: &Vocab,
        draw: &mut impl FnMut(&Logits) -> Option<Token>,
    ) -> Option<Token> {
        let mut token = draw(logits)?;
        let mut rest = None;
        while self.completes_forbidden(token, vocab) {
            let rest = rest.get_or_insert_with(|| logits.all().to_vec());
            rest[token as usize] = f32::NEG_INFINITY;
            token = draw(&rest[..].into())?;
        }
        Some(token)
    }

    fn completes_forbidden(&self, token: Token, vocab: &Vocab) -> bool {
        let has_thought_enough = self.thinking_tokens > 0 && self.has_spent_its_budget();
        let opening =
            if has_thought_enough { self.guidance.thought_opening.as_ref() } else { None };
        let mut markers = self.guidance.forbidden.iter().chain(opening);
        self.fork.is_none()
            && markers.any(|marker| completes(&self.tail, &vocab.spelling(token), marker))
    }
}

/// Whether `marker` comes to its end within `spelling`, which follows `tail`.
fn completes(tail: &[u8], spelling: &[u8], marker: &str) -> bool {
    let start = tail.len().saturating_sub(marker.len().saturating_sub(1));
    memmem::find(&[&tail[start..], spelling].concat(), marker.as_bytes()).is_some()
}
