//! A Jinja chat template rendered by llama.cpp, and the parser that it derives for the reply.

use std::ffi::CString;
use std::ptr::{NonNull, null};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::{Model, shim};

pub struct Template {
    handle: NonNull<shim::lw_template>,
    pub abilities: Abilities,
}

pub struct Parser(NonNull<shim::lw_parser>);

// SAFETY: the C++ object is plain parsed data, tied to no thread.
unsafe impl Send for Template {}
// SAFETY: rendering only reads it.
unsafe impl Sync for Template {}
// SAFETY: it too is plain parsed data.
unsafe impl Send for Parser {}
// SAFETY: parsing only reads it.
unsafe impl Sync for Parser {}

#[derive(Debug, Default, Deserialize)]
pub struct Abilities {
    pub source: String,
    /// It uses the variable `reasoning_effort`.
    pub reads_effort: bool,
    /// It prints the date or the time.
    pub is_dated: bool,
}

/// The form that the reply to a chat takes.
#[derive(Debug, Default, Deserialize)]
pub struct Derived {
    /// The end of the prompt, which opens the assistant's turn.
    pub opening: String,
    /// Strings that end a reply in this format.
    pub stops: Vec<String>,
    /// GBNF for calls from one of the triggers on, or nothing. If a call is required, it is for the
    /// whole turn.
    pub grammar: String,
    pub trigger_words: Vec<String>,
    pub trigger_patterns: Vec<String>,
    pub thinks: bool,
    pub thinking_start: String,
    pub thinking_ends: Vec<String>,
    format: i32,
    /// The nodes of a PEG parser, as JSON.
    pub parser: String,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Parsed {
    pub reasoning: String,
    pub content: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
    /// One for each call, and empty unless the format has the model write them.
    pub call_ids: Vec<String>,
}

impl Template {
    /// Parses `source`, or else the model's own template; ChatML stands in if it has none.
    pub fn new(model: Option<&Model>, source: Option<&str>) -> Result<Self> {
        let source = CString::new(source.unwrap_or_default())?;
        assert!(model.is_some() || !source.is_empty(), "a template needs a source");
        let model = model.map_or(null(), |model| model.as_ptr());
        // SAFETY: the model and the string outlive the call, and the result keeps neither.
        let (handle, answer) = shim::with_reply(|reply, target| unsafe {
            shim::lw_template_new(model, source.as_ptr(), reply, target)
        });
        let handle = NonNull::new(handle).ok_or_else(|| anyhow!(answer.replace('\n', " ")))?;
        Ok(Self { handle, abilities: serde_json::from_str(&answer)? })
    }

    /// The prompt. `chat` has the fields that `read_inputs` in chat.cpp reads.
    pub fn render(&self, chat: &impl Serialize) -> Result<String> {
        let request = CString::new(serde_json::to_string(chat)?)?;
        // SAFETY: the handle is alive, and the string outlives the call.
        shim::ask(|reply, target| unsafe {
            shim::lw_template_render(self.handle.as_ptr(), request.as_ptr(), reply, target)
        })
    }

    /// This runs the template many times, so `chat` should be short.
    pub fn derive(&self, chat: &impl Serialize) -> Result<Derived> {
        let request = CString::new(serde_json::to_string(chat)?)?;
        // SAFETY: as above.
        let answer = shim::ask(|reply, target| unsafe {
            shim::lw_template_derive(self.handle.as_ptr(), request.as_ptr(), reply, target)
        });
        Ok(serde_json::from_str(&answer?)?)
    }
}

impl Derived {
    /// What begins reasoning and what usually ends it, if the format has such tags.
    pub fn thinking_tags(&self) -> Option<(&str, &str)> {
        let end = self.thinking_ends.first().filter(|_| !self.thinking_start.is_empty())?;
        Some((&self.thinking_start, end))
    }
}

impl Parser {
    pub fn new(derived: &Derived) -> Result<Self> {
        let (rules, opening) = (CString::new(&*derived.parser)?, CString::new(&*derived.opening)?);
        // SAFETY: the strings outlive the call, and the result copies them.
        let (handle, reason) = shim::with_reply(|reply, target| unsafe {
            shim::lw_parser_new(derived.format, rules.as_ptr(), opening.as_ptr(), reply, target)
        });
        NonNull::new(handle).map(Self).ok_or_else(|| anyhow!(reason))
    }

    /// `reply` is all that follows the opening.
    pub fn parse(&self, reply: &str, is_partial: bool) -> Result<Parsed> {
        // SAFETY: the handle is alive, and the shim reads no more than the given size.
        let answer = shim::ask(|answer, target| unsafe {
            shim::lw_parser_parse(
                self.0.as_ptr(),
                reply.as_ptr().cast(),
                reply.len(),
                is_partial,
                answer,
                target,
            )
        });
        let mut parts = serde_json::from_str::<Vec<String>>(&answer?)?.into_iter();
        let (reasoning, content) = parts.next().zip(parts.next()).unwrap_or_default();
        let call = || Some(((parts.next()?, parts.next()?), parts.next()?));
        let (calls, call_ids) = std::iter::from_fn(call).unzip();
        Ok(Parsed { reasoning, content, calls, call_ids })
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: the handle came from `lw_template_new` and is freed once.
        unsafe { shim::lw_template_free(self.handle.as_ptr()) }
    }
}

impl Drop for Parser {
    fn drop(&mut self) {
        // SAFETY: the handle came from `lw_parser_new` and is freed once.
        unsafe { shim::lw_parser_free(self.0.as_ptr()) }
    }
}
