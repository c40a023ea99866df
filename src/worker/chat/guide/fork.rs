//! Follows all the branches that a reply's tokens still fit, until one is left.

use crate::shared::llama::Vocab;
use crate::shared::protocol::{Error, Token};
use crate::worker::chat::branch::{Body, Branch};
use crate::worker::chat::parser::{Byte, Parser, Place, values};
use crate::worker::chat::syntax::Syntax;

/// Models put line breaks between the parts of a reply.
const MAX_PADDING_BYTES: usize = 8;

pub struct Fork {
    branches: Vec<Branch>,
    /// What has come since it is unknown how to read it.
    undecided: Vec<Byte>,
    may_pad: bool,
    /// The parser knows which branch it reads.
    has_told: bool,
}

impl Fork {
    pub fn new(branches: Vec<Branch>, may_pad: bool) -> Self {
        Self { branches, undecided: Vec::new(), may_pad, has_told: false }
    }

    /// For calls that the parser has found by itself.
    pub fn in_calls(syntax: Syntax) -> Self {
        let calls = Branch::new("", Body::Calls(Box::new(syntax)));
        Self { has_told: true, ..Self::new(vec![calls], false) }
    }

    /// The one that is left, once its lead has passed.
    pub fn taken(&self) -> Option<&Branch> {
        self.branches.first().filter(|only| self.branches.len() == 1 && only.lead.is_empty())
    }

    pub fn has_whole_calls(&mut self) -> bool {
        match &mut self.branches[..] {
            [Branch { body: Body::Calls(syntax), .. }] => syntax.may_end(),
            _ => false,
        }
    }

    pub fn allows(&mut self, token: Token, vocab: &Vocab) -> bool {
        self.branches.iter_mut().any(|branch| branch.allows(token, vocab))
            || self.is_padding(&vocab.spelling(token))
    }

    pub fn mask(&mut self, logits: &[f32], vocab: &Vocab) -> Result<Vec<f32>, Error> {
        let mut masked = vec![f32::NEG_INFINITY; logits.len()];
        self.branches
            .iter_mut()
            .try_for_each(|branch| branch.unmask(logits, &mut masked, vocab))?;
        Ok(masked)
    }

    pub fn expected(&mut self) -> &[Token] {
        match &mut self.branches[..] {
            [only] => only.expected(),
            _ => &[],
        }
    }

    /// `token` must be one that it allows. The parser gets its `bytes` once one branch is left.
    pub fn accept(
        &mut self,
        token: Token,
        bytes: Vec<Byte>,
        vocab: &Vocab,
        parser: &mut Parser,
    ) -> Result<(), Error> {
        let spelling = values(&bytes);
        let is_padding = self.is_padding(&spelling)
            && !self.branches.iter_mut().any(|branch| branch.allows(token, vocab));
        self.undecided.extend(bytes);
        if is_padding {
            return Ok(());
        }
        self.may_pad = false;
        if self.branches.len() > 1 {
            self.branches.retain_mut(|branch| branch.allows(token, vocab));
        }
        self.branches.iter_mut().try_for_each(|branch| branch.accept(token, &spelling))?;
        if self.taken().is_some() {
            self.tell(parser);
        }
        Ok(())
    }

    /// Hands the undecided bytes over. Of several branches that are left, an answer loses least.
    pub fn tell(&mut self, parser: &mut Parser) {
        let answer = self.branches.iter().find(|branch| branch.is_verbatim());
        let Some(branch) = answer.or(self.branches.first()) else { return };
        if !std::mem::replace(&mut self.has_told, true) {
            parser.enter(match branch.body {
                Body::Thinking => Place::Thought,
                Body::FreeAnswer | Body::Calls(_) => Place::Answer,
                Body::Gbnf(..) | Body::Syntax(..) => Place::Verbatim,
            });
            if let Body::Calls(_) = branch.body {
                parser.open_calls();
                parser.take_begun_calls();
            }
        }
        let lead = self.undecided.len().saturating_sub(branch.said);
        parser.push(self.undecided.drain(..).skip(lead));
    }

    fn is_padding(&self, spelling: &[u8]) -> bool {
        self.may_pad
            && (1..=MAX_PADDING_BYTES.saturating_sub(self.undecided.len()))
                .contains(&spelling.len())
            && spelling.trim_ascii().is_empty()
    }
}
