//! A GBNF grammar, with the place that a reply has reached in it.

use std::ffi::CString;
use std::ptr::NonNull;
use std::sync::Arc;

use anyhow::Result;
use llama_cpp_sys_2 as sys;
use serde_json::Value;

use super::backend::explained;
use super::{Model, shim};
use crate::protocol::Token;

pub struct Grammar {
    handle: NonNull<sys::llama_sampler>,
    /// The handle points into its vocabulary.
    model: Arc<Model>,
}

// SAFETY: the C++ object is tied to no thread.
unsafe impl Send for Grammar {}
// SAFETY: the methods that take `&self` only read it.
unsafe impl Sync for Grammar {}

impl Grammar {
    pub fn rules_for(schema: &Value) -> Result<String> {
        let schema = CString::new(schema.to_string())?;
        // SAFETY: the string outlives the call.
        shim::ask(|reply, target| unsafe {
            shim::lw_schema_to_grammar(schema.as_ptr(), reply, target)
        })
    }

    /// With triggers, anything is allowed until one of them occurs.
    pub fn new(
        model: &Arc<Model>,
        rules: &str,
        words: &[String],
        patterns: &[String],
    ) -> Result<Self> {
        let (vocab, rules) = (model.vocab(), CString::new(rules)?);
        let (mut tokens, mut patterns) = (Vec::new(), patterns.to_vec());
        for word in words {
            // A pattern is searched for in the whole reply at every token, and a token is not.
            match vocab.encode(word, false)[..] {
                [token] if word.len() > 4 => tokens.push(token),
                _ => patterns.push(
                    word.chars()
                        .flat_map(|c| [c.is_ascii_punctuation().then_some('\\'), Some(c)])
                        .flatten()
                        .collect(),
                ),
            }
        }
        let patterns = patterns.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let patterns: Vec<_> = patterns.iter().map(|pattern| pattern.as_ptr()).collect();
        // SAFETY: the strings and arrays outlive the call, and the result keeps the model alive.
        let make = || unsafe {
            let vocab = sys::llama_model_get_vocab(model.as_ptr());
            shim::lw_grammar_new(
                vocab,
                rules.as_ptr(),
                patterns.as_ptr(),
                patterns.len(),
                tokens.as_ptr(),
                tokens.len(),
            )
        };
        Ok(Self { handle: explained(|| NonNull::new(make()))?, model: Arc::clone(model) })
    }

    pub fn allows(&self, token: Token) -> bool {
        self.filter([(token, 0.0)].into_iter())[0].is_finite()
    }

    /// The logits, with minus infinity for each token that may not come next.
    pub fn mask(&self, logits: &[f32]) -> Vec<f32> {
        self.filter((0..).zip(logits.iter().copied()))
    }

    /// Returns whether the token was allowed. If it was not, the grammar is of no further use.
    pub fn accept(&mut self, token: Token) -> bool {
        // SAFETY: the handle is alive. llama.cpp aborts on an early end token, which `allows` finds.
        self.allows(token) && unsafe { shim::lw_grammar_accept(self.handle.as_ptr(), token) }
    }

    fn filter(&self, logits: impl Iterator<Item = (Token, f32)>) -> Vec<f32> {
        let known = 0..self.model.vocab().size() as Token;
        let mut data: Vec<_> =
            logits.map(|(id, logit)| sys::llama_token_data { id, logit, p: 0.0 }).collect();
        assert!(data.iter().all(|token| known.contains(&token.id)), "a token was not validated");
        let mut view = sys::llama_token_data_array {
            data: data.as_mut_ptr(),
            size: data.len(),
            selected: -1,
            sorted: false,
        };
        // SAFETY: the handle is alive, and the view outlives the call.
        unsafe { sys::llama_sampler_apply(self.handle.as_ptr(), &mut view) };
        data.into_iter().map(|token| token.logit).collect()
    }
}

impl Clone for Grammar {
    fn clone(&self) -> Self {
        // SAFETY: the handle is alive, and the copy keeps the model alive too.
        let handle = NonNull::new(unsafe { sys::llama_sampler_clone(self.handle.as_ptr()) });
        Self { handle: handle.expect("a grammar can be copied"), model: Arc::clone(&self.model) }
    }
}

impl Drop for Grammar {
    fn drop(&mut self) {
        // SAFETY: the handle is freed once.
        unsafe { sys::llama_sampler_free(self.handle.as_ptr()) }
    }
}
