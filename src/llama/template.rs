//! A Jinja chat template, rendered by llama.cpp.

use std::ffi::{CString, c_void};
use std::ptr::NonNull;

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{Model, shim};

pub struct Template(NonNull<c_void>);

// SAFETY: the C++ object is plain parsed data, tied to no thread.
unsafe impl Send for Template {}

#[derive(Debug, Deserialize)]
pub struct Rendered {
    pub text: String,
    /// The end of `text` that opens the assistant's turn.
    pub opening: String,
    /// Strings that end a reply in this format.
    pub stops: Vec<String>,
}

impl Template {
    /// Parses `source`, or else the model's own template; ChatML stands in if it has none.
    pub fn new(model: &Model, source: Option<&str>) -> Result<Self> {
        let source = CString::new(source.unwrap_or_default())?;
        // SAFETY: the model and the string outlive the call, and the result keeps neither.
        let (handle, reason) = shim::with_reply(|reply, target| unsafe {
            shim::lw_template_new(model.as_ptr(), source.as_ptr(), reply, target)
        });
        NonNull::new(handle).map(Self).ok_or_else(|| anyhow!(reason))
    }

    /// `chat` holds `messages` and `tools` in OpenAI's form, and further template `variables`.
    pub fn render(&self, chat: &Value) -> Result<Rendered> {
        let request = CString::new(chat.to_string())?;
        // SAFETY: the handle is alive, and the string outlives the call.
        let (rendered, answer) = shim::with_reply(|reply, target| unsafe {
            shim::lw_template_render(self.0.as_ptr(), request.as_ptr(), reply, target)
        });
        // Jinja errors quote the template first and end with the reason.
        ensure!(rendered, "{}", answer.trim().lines().last().unwrap_or_default());
        Ok(serde_json::from_str(&answer)?)
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: the handle came from `lw_template_new` and is freed once.
        unsafe { shim::lw_template_free(self.0.as_ptr()) }
    }
}
