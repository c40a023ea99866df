//! Follows all the branches that a reply's tokens still fit, until one is left.

use super::branch::{Body, Branch};
use crate::chat::gbnf::Grammar;
use crate::llama::Vocab;
use crate::protocol::{Error, Token};

/// Models put line breaks between the parts of a reply.
const MAX_PADDING_BYTES: usize = 8;

/// What a token adds to the reply: nothing while it is unknown how to read it, and then all of that.
#[derive(Default)]
pub struct Said {
    pub bytes: Vec<u8>,
    /// It is content as it stands, and so is all that follows.
    pub is_verbatim: bool,
}

pub struct Fork {
    branches: Vec<Branch>,
    /// What has come since it is unknown how to read it.
    undecided: Vec<u8>,
    may_pad: bool,
}

impl Fork {
    pub fn new(branches: Vec<Branch>, may_pad: bool) -> Self {
        Self { branches, undecided: Vec::new(), may_pad }
    }

    /// The one that is left, once its lead has passed.
    pub fn taken(&self) -> Option<&Branch> {
        self.branches.first().filter(|only| self.branches.len() == 1 && only.lead.is_empty())
    }

    pub fn call_grammar(&mut self) -> Option<&mut Grammar> {
        match &mut self.branches[..] {
            [Branch { body: Body::Calls(grammar), said: 1.., .. }] => Some(grammar),
            _ => None,
        }
    }

    pub fn allows(&mut self, token: Token, vocab: &Vocab) -> bool {
        self.branches.iter_mut().any(|branch| branch.allows(token, vocab))
            || self.is_padding(&vocab.spelling(token))
    }

    pub fn begins_call(&mut self, token: Token, vocab: &Vocab) -> bool {
        let mut calls =
            self.branches.iter_mut().filter(|branch| matches!(branch.body, Body::Calls(_)));
        calls.any(|branch| branch.allows(token, vocab))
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

    /// `token` must be one that it allows.
    pub fn accept(&mut self, token: Token, vocab: &Vocab) -> Result<Said, Error> {
        let spelling = vocab.spelling(token);
        let is_padding = self.is_padding(&spelling)
            && !self.branches.iter_mut().any(|branch| branch.allows(token, vocab));
        self.undecided.extend(&spelling);
        if is_padding {
            return Ok(Said::default());
        }
        self.may_pad = false;
        if self.branches.len() > 1 {
            self.branches.retain_mut(|branch| branch.allows(token, vocab));
        }
        self.branches.iter_mut().try_for_each(|branch| branch.accept(token, &spelling))?;
        Ok(if self.taken().is_some() { self.decide() } else { Said::default() })
    }

    /// Reads what is undecided as the first branch that is left would.
    pub fn decide(&mut self) -> Said {
        let mut bytes = std::mem::take(&mut self.undecided);
        let answer = self.branches.first().filter(|branch| branch.is_verbatim());
        bytes.drain(..answer.map_or(0, |answer| bytes.len().saturating_sub(answer.said)));
        Said { bytes, is_verbatim: answer.is_some() }
    }

    fn is_padding(&self, spelling: &[u8]) -> bool {
        self.may_pad
            && (1..=MAX_PADDING_BYTES.saturating_sub(self.undecided.len()))
                .contains(&spelling.len())
            && spelling.trim_ascii().is_empty()
    }
}
