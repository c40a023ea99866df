//! The grammar and the parser for a reply's calls, as llama.cpp derives them from a template.

use anyhow::Result;
use serde_json::{Value, json};
use tracing::warn;

use super::gbnf::Grammar;
use super::input::Input;
use super::schema::{arguments, bare_strings, with_parameters};
use super::syntax::Lexicon;
use crate::llama::{Derived, Template};
use crate::protocol::ToolChoice;

/// One of the two grammars is made, as the reply needs.
#[derive(Clone)]
pub struct CallRules {
    /// It waits for a call to begin. A format in which nothing marks that has none.
    pub lazy: Option<Grammar>,
    /// It applies from the first token.
    pub strict: Option<Grammar>,
}

pub struct CallSource<'a> {
    pub lexicon: &'a Lexicon,
    pub template: &'a Template,
    /// The end of the chat.
    pub input: Input<'a>,
    pub names_arguments: bool,
    pub is_strict: bool,
}

impl CallSource<'_> {
    /// If no grammar can be made of the tools' schemas, their arguments are left free.
    pub fn derive(&self, tools: Vec<Value>) -> Result<(Derived, CallRules)> {
        self.try_derive(tools.clone()).or_else(|reason| {
            let mut free = json!({"type": "object"});
            if self.names_arguments {
                arguments::allow_free(&mut free);
            }
            let derived = self.try_derive(
                tools.iter().map(|tool| with_parameters(tool, free.clone())).collect(),
            )?;
            warn!("the arguments of calls are not held to the tools' schemas: {reason}");
            Ok(derived)
        })
    }

    fn try_derive(&self, mut tools: Vec<Value>) -> Result<(Derived, CallRules)> {
        let required = if self.names_arguments {
            arguments::take_required(&mut tools)
        } else {
            Default::default()
        };
        let derive =
            |calls| self.template.derive(&Input { tools: &tools, calls, ..self.input.clone() });
        let mut derived = derive(ToolChoice::Auto)?;
        let mut parser: Value = serde_json::from_str(&derived.parser)?;
        if let Some(nodes) = parser["parsers"].as_array_mut() {
            arguments::read_free(nodes);
            bare_strings::hold(&mut derived.grammar, &tools, nodes);
            drop_doubled_marker(&mut derived.grammar, nodes);
        }
        derived.parser = parser.to_string();
        let compile = |rules: &str, words, patterns| {
            let grammar = self.lexicon.gbnf(&arguments::in_any_order(rules, &required))?;
            grammar.after(words, patterns, &self.lexicon.model.vocab())
        };
        let Derived { grammar, trigger_words, trigger_patterns, .. } = &derived;
        let (lazy, strict) = match (self.is_strict, grammar.is_empty()) {
            (false, true) => (None, None),
            (false, false) => (Some(compile(grammar, trigger_words, trigger_patterns)?), None),
            (true, false) => (None, Some(compile(grammar, &[], &[])?)),
            (true, true) => {
                let whole_turn = derive(ToolChoice::Required)?.grammar;
                let rules = whole_turn.replace("\nroot ::=", "\nroot ::= tool-call\nturn ::=");
                (None, Some(compile(&rules, &[], &[])?))
            }
        };
        Ok((derived, CallRules { lazy, strict }))
    }
}

/// Mistral Small 3.2 writes `name[CALL_ID]id[ARGS]`, but llama.cpp expects `[ARGS]` after the name too.
fn drop_doubled_marker(grammar: &mut String, nodes: &mut [Value]) {
    const DOUBLED: &str = r#" "[ARGS]") ("[CALL_ID]""#;
    if !grammar.contains(DOUBLED) {
        return;
    }
    *grammar = grammar.replace(DOUBLED, r#") ("[CALL_ID]""#);
    let children =
        |node: &Value| serde_json::from_value::<Vec<usize>>(node["children"].clone()).ok();
    for sequence in nodes.iter().filter_map(children).collect::<Vec<_>>() {
        if let [.., name, marker] = sequence[..]
            && nodes[marker]["literal"] == "[ARGS]"
            && is_tool_name(name, nodes)
        {
            nodes[marker]["literal"] = "".into();
        }
    }
}

fn is_tool_name(at: usize, nodes: &[Value]) -> bool {
    let inner = nodes[at]["child"].as_u64().map(|child| &nodes[child as usize]);
    [&nodes[at]].into_iter().chain(inner).any(|node| node["tag"] == "tool-name")
}
