//! llama.cpp's reading of GBNF. Holding a reply to it is `chat::gbnf`'s job.

use std::ffi::{CString, c_void};
use std::ops::RangeInclusive;
use std::ptr::null;

use anyhow::Result;

use super::shim::lw_symbol_kind as Kind;
use super::{Model, shim};
use crate::shared::protocol::Token;

#[derive(Debug, Clone, PartialEq)]
pub enum Symbol {
    /// Closes a rule.
    End,
    /// Closes one of a rule's alternatives, and another follows.
    Or,
    Rule(u32),
    Character {
        ranges: Vec<RangeInclusive<u32>>,
        is_negated: bool,
    },
    Token {
        token: Token,
        is_negated: bool,
    },
}

/// The symbols of all rules, in the order of their numbers; the root's is 0. Repetitions become
/// rules of their own. Without a model, tokens can be named only by their ids.
pub fn parse_gbnf(model: Option<&Model>, text: &str) -> Result<Vec<Symbol>> {
    let text = CString::new(text)?;
    let model = model.map_or(null(), |model| model.as_ptr());
    let mut symbols: Vec<Symbol> = Vec::new();
    // SAFETY: the model and the string outlive the call, and `add` gets the vector that it expects.
    let (is_parsed, reason) = shim::with_reply(|reply, target| unsafe {
        let symbols = (&raw mut symbols).cast();
        shim::lw_grammar_parse(model, text.as_ptr(), Some(add), symbols, reply, target)
    });
    // The reason ends with all the rest of the grammar.
    anyhow::ensure!(is_parsed, "{:.200}", reason.lines().next().unwrap_or_default());
    Ok(symbols)
}

unsafe extern "C" fn add(target: *mut c_void, kind: Kind, value: u32) {
    // SAFETY: `target` is its caller's vector.
    let symbols = unsafe { &mut *target.cast::<Vec<Symbol>>() };
    let class = |is_negated| Symbol::Character { ranges: vec![value..=value], is_negated };
    let symbol = match (kind, symbols.last_mut()) {
        (Kind::LW_CLASS_MEMBER, Some(Symbol::Character { ranges, .. })) => {
            return ranges.push(value..=value);
        }
        (Kind::LW_RANGE_END, Some(Symbol::Character { ranges, .. })) => {
            let widened = ranges.pop().map(|first| *first.start()..=value);
            return ranges.extend(widened);
        }
        (Kind::LW_RULE_END, _) => Symbol::End,
        (Kind::LW_ALTERNATIVE, _) => Symbol::Or,
        (Kind::LW_RULE, _) => Symbol::Rule(value),
        (Kind::LW_CLASS | Kind::LW_CLASS_MEMBER | Kind::LW_RANGE_END, _) => class(false),
        (Kind::LW_NEGATED_CLASS, _) => class(true),
        (Kind::LW_ANY_CHARACTER, _) => Symbol::Character { ranges: Vec::new(), is_negated: true },
        (Kind::LW_TOKEN, _) => Symbol::Token { token: value as Token, is_negated: false },
        (Kind::LW_NEGATED_TOKEN, _) => Symbol::Token { token: value as Token, is_negated: true },
    };
    symbols.push(symbol);
}
