//! One of the ways in which a reply may go on, and how far it has come in it.

use crate::shared::llama::Vocab;
use crate::shared::protocol::{Error, Token};
use crate::worker::chat::gbnf::Grammar;
use crate::worker::chat::syntax::Syntax;

#[derive(Clone)]
pub struct Branch {
    /// The markup that is still to come before the body.
    pub lead: Vec<u8>,
    pub body: Body,
    /// How many bytes of the body have come.
    pub said: usize,
}

#[derive(Clone)]
pub enum Body {
    Thinking,
    FreeAnswer,
    Calls(Box<Syntax>),
    // These two come with the request's field that gave them.
    Gbnf(Grammar, String),
    Syntax(Box<Syntax>, String),
}

impl Branch {
    pub fn new(lead: &str, body: Body) -> Self {
        Self { lead: lead.into(), body, said: 0 }
    }

    /// Whether its body is the reply's content as it stands, with no markup to be read in it.
    pub fn is_verbatim(&self) -> bool {
        matches!(self.body, Body::Gbnf(..) | Body::Syntax(..))
    }

    pub fn is_free(&self) -> bool {
        matches!(self.body, Body::Thinking | Body::FreeAnswer)
    }

    pub fn allows(&mut self, token: Token, vocab: &Vocab) -> bool {
        if !self.lead.is_empty() {
            let spelling = vocab.spelling(token);
            let goes_past = self.is_free() && spelling.starts_with(&self.lead);
            return goes_past || (!spelling.is_empty() && self.lead.starts_with(&spelling));
        }
        match &mut self.body {
            Body::Thinking | Body::FreeAnswer => true,
            Body::Gbnf(grammar, _) => grammar.allows(token),
            Body::Calls(syntax) | Body::Syntax(syntax, _) => syntax.allows(token),
        }
    }

    /// Copies the logits of the tokens that it allows into `masked`.
    pub fn unmask(
        &mut self,
        logits: &[f32],
        masked: &mut [f32],
        vocab: &Vocab,
    ) -> Result<(), Error> {
        let unmask = |token: Token| masked[token as usize] = logits[token as usize];
        match &mut self.body {
            _ if !self.lead.is_empty() => {
                let lead = String::from_utf8_lossy(&self.lead);
                let ways = [vocab.encode(&lead, false), vocab.encode_inside(&lead)];
                let firsts = ways.iter().filter_map(|tokens| tokens.first().copied());
                firsts.filter(|&token| self.allows(token, vocab)).for_each(unmask)
            }
            Body::Thinking | Body::FreeAnswer => masked.copy_from_slice(logits),
            Body::Gbnf(grammar, field) => allowed_by(grammar, logits, field)?.for_each(unmask),
            Body::Calls(syntax) => {
                syntax.unmask(logits, masked).map_err(|reason| too_costly("tools", &reason))?
            }
            Body::Syntax(syntax, field) => {
                syntax.unmask(logits, masked).map_err(|reason| too_costly(field, &reason))?
            }
        }
        Ok(())
    }

    /// `token` must be one that it allows.
    pub fn accept(&mut self, token: Token, spelling: &[u8]) -> Result<(), Error> {
        if !self.lead.is_empty() {
            self.said = spelling.len().saturating_sub(self.lead.len());
            self.lead.drain(..spelling.len() - self.said);
            return Ok(());
        }
        self.said += spelling.len();
        match &mut self.body {
            Body::Thinking | Body::FreeAnswer => {}
            Body::Gbnf(grammar, _) => _ = grammar.accept(token),
            Body::Calls(syntax) => {
                syntax.accept(token, spelling).map_err(|reason| too_costly("tools", &reason))?
            }
            Body::Syntax(syntax, field) => {
                syntax.accept(token, spelling).map_err(|reason| too_costly(field, &reason))?
            }
        }
        Ok(())
    }

    pub fn expected(&mut self) -> &[Token] {
        match &mut self.body {
            Body::Calls(syntax) | Body::Syntax(syntax, _) if self.lead.is_empty() => {
                syntax.expected()
            }
            _ => &[],
        }
    }
}

fn allowed_by(
    grammar: &mut Grammar,
    logits: &[f32],
    field: &str,
) -> Result<impl Iterator<Item = Token> + use<>, Error> {
    let masked = grammar.mask(logits).map_err(|reason| too_costly(field, &reason))?;
    Ok((0..).zip(masked).filter_map(|(token, logit)| logit.is_finite().then_some(token)))
}

pub fn too_costly(field: &str, reason: &impl std::fmt::Display) -> Error {
    Error::invalid(field, format!("the reply could not be held to it: {reason}"))
}
