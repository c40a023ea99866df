//! The form that a reply takes: what constrains it, and how it is read.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::llama::{Grammar, Model, Parser, Rendered};
use crate::protocol::{Constraint, Error, Token};

#[derive(Default)]
pub struct Format {
    /// Strings that end a reply in the template's format.
    pub stops: Vec<String>,
    /// Without one, the reply is all text.
    pub parser: Option<Arc<Parser>>,
    pub grammar: Option<Grammar>,
    /// The grammar waits for a call to begin, so it does not apply to thinking.
    pub is_lazy: bool,
    pub thinking: Option<ThinkingFormat>,
    /// The reply ends with its first call. Not all of llama.cpp's grammars see to that.
    pub has_one_call: bool,
    /// What begins a call, when none may be made.
    pub forbidden: Vec<Vec<Token>>,
    /// With both tools and a schema: the form of a reply that makes no call.
    pub answer: Option<Answer>,
    /// The reply's first tokens.
    pub forced: Vec<Token>,
}

#[derive(Clone)]
pub struct Answer {
    pub grammar: Grammar,
    /// First tokens that show the reply to be a call instead.
    pub call_starts: Vec<Token>,
    /// Tokens that do not yet show which it is.
    pub may_precede: Vec<Token>,
}

#[derive(Clone)]
pub struct ThinkingFormat {
    pub start: String,
    pub ends: Vec<String>,
    /// The first of the ends, as tokens.
    pub closing: Vec<Token>,
    /// The prompt has already begun it.
    pub is_open: bool,
    pub budget: Option<usize>,
}

impl Format {
    pub fn plain(model: &Arc<Model>, constraint: Option<&Constraint>) -> Result<Self, Error> {
        let compile = |rules: &str| Grammar::new(model, rules, &[], &[]);
        let grammar = constraint.map(|constraint| match constraint {
            Constraint::Grammar(rules) => {
                compile(rules).map_err(|reason| Error::invalid("grammar", reason))
            }
            Constraint::Schema(schema) => Grammar::rules_for(schema)
                .and_then(|rules| compile(&rules))
                .map_err(|reason| Error::invalid("response_format", reason)),
        });
        Ok(Self { grammar: grammar.transpose()?, ..Self::default() })
    }

    /// As llama.cpp derived it from the template.
    pub fn structured(
        model: &Arc<Model>,
        rendered: Rendered,
        budget: Option<usize>,
        tokenize: impl Fn(&str) -> Vec<Token>,
    ) -> Result<Self> {
        let grammar = match (rendered.grammar.is_empty(), rendered.is_lazy) {
            (true, _) => None,
            (false, true) => Some(Grammar::new(
                model,
                &rendered.grammar,
                &rendered.trigger_words,
                &rendered.trigger_patterns,
            )?),
            (false, false) => {
                let mut grammar = Grammar::new(model, &rendered.grammar, &[], &[])?;
                // SentencePiece puts a space before text that is tokenised alone.
                let adds_space = |token: &Token| {
                    !rendered.opening.starts_with(' ') && model.vocab().spelling(*token) == b" "
                };
                let mut opening = tokenize(&rendered.opening).into_iter().skip_while(adds_space);
                ensure!(
                    opening.all(|token| grammar.accept(token)),
                    "this template's grammar does not allow its own opening"
                );
                Some(grammar)
            }
        };
        let Rendered { thinking_start: start, thinking_ends: ends, opening, .. } = &rendered;
        let thinking = ends.first().filter(|_| !start.is_empty()).map(|end| ThinkingFormat {
            is_open: opening.rfind(start) > ends.iter().filter_map(|end| opening.rfind(end)).max(),
            closing: tokenize(end),
            start: start.clone(),
            ends: ends.clone(),
            budget,
        });
        let parser = Some(Arc::new(Parser::new(&rendered)?));
        Ok(Self {
            stops: rendered.stops,
            is_lazy: rendered.is_lazy,
            parser,
            grammar,
            thinking,
            ..Self::default()
        })
    }
}
