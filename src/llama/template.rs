//! A Jinja chat template rendered by llama.cpp, and the parser that it derives for the reply.

use std::ffi::{CString, c_void};
use std::ptr::{NonNull, null};

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde_json::Value;

use super::{Model, shim};

pub struct Template {
    handle: NonNull<c_void>,
    pub abilities: Abilities,
}

pub struct Parser(NonNull<c_void>);

// SAFETY: the C++ object is plain parsed data, tied to no thread.
unsafe impl Send for Template {}
// SAFETY: as above.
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

#[derive(Debug, Deserialize)]
pub struct Rendered {
    pub text: String,
    /// The end of `text` that opens the assistant's turn.
    pub opening: String,
    /// Strings that end a reply in this format.
    pub stops: Vec<String>,
    /// GBNF, or nothing. Unless it is lazy, it covers the opening too.
    pub grammar: String,
    /// The grammar applies only from one of the triggers on.
    pub is_lazy: bool,
    pub trigger_words: Vec<String>,
    pub trigger_patterns: Vec<String>,
    pub thinks: bool,
    pub thinking_start: String,
    pub thinking_ends: Vec<String>,
    format: i32,
    parser: String,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Parsed {
    pub reasoning: String,
    pub content: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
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

    /// `chat` has the fields that `read_inputs` in chat.cpp reads.
    pub fn render(&self, chat: &Value) -> Result<Rendered> {
        let request = CString::new(chat.to_string())?;
        // SAFETY: the handle is alive, and the string outlives the call.
        let answer = shim::ask(|reply, target| unsafe {
            shim::lw_template_render(self.handle.as_ptr(), request.as_ptr(), reply, target)
        });
        Ok(serde_json::from_str(&answer?)?)
    }
}

impl Rendered {
    /// What begins reasoning and what usually ends it, if the format has such tags.
    pub fn thinking_tags(&self) -> Option<(&str, &str)> {
        let end = self.thinking_ends.first().filter(|_| !self.thinking_start.is_empty())?;
        Some((&self.thinking_start, end))
    }
}

impl Parser {
    pub fn new(rendered: &Rendered) -> Result<Self> {
        let (rules, opening) =
            (CString::new(&*rendered.parser)?, CString::new(&*rendered.opening)?);
        // SAFETY: the strings outlive the call, and the result copies them.
        let (handle, reason) = shim::with_reply(|reply, target| unsafe {
            shim::lw_parser_new(rendered.format, rules.as_ptr(), opening.as_ptr(), reply, target)
        });
        NonNull::new(handle).map(Self).ok_or_else(|| anyhow!(reason))
    }

    /// `reply` is all that follows the opening.
    pub fn parse(&self, reply: &str, is_partial: bool) -> Result<Parsed> {
        // SAFETY: the handle is alive, and the shim reads no more than the given size.
        let answer = shim::ask(|answer, target| unsafe {
            shim::lw_parser_parse(
                self.0.as_ptr(),
                reply.as_ptr(),
                reply.len(),
                is_partial,
                answer,
                target,
            )
        });
        let mut parts = serde_json::from_str::<Vec<String>>(&answer?)?.into_iter();
        let mut pairs = std::iter::from_fn(|| parts.next().zip(parts.next()));
        let (reasoning, content) = pairs.next().unwrap_or_default();
        Ok(Parsed { reasoning, content, calls: pairs.collect() })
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
