//! Puts what a message says beside its calls where the model wrote it: before the first call.
//!
//! Some templates have no place for such text. It is taken out of the message, a marker on the
//! call's name shows where the call has gone, and the text is added after rendering.

use std::sync::LazyLock;

use crate::shared::protocol::Message;
use crate::worker::chat::markup::new_marker;
use crate::worker::chat::probe::{TextBeforeCalls, ToolSupport};

const INDEX_DIGITS: usize = 7;
/// The same in every turn, so that a chat's messages stay the same.
static MARKER: LazyLock<String> = LazyLock::new(new_marker);

pub struct Splices {
    call_start: String,
    texts: Vec<String>,
}

impl Splices {
    pub fn take_from(messages: &mut [Message], support: &ToolSupport) -> Self {
        let marker = &*MARKER;
        let mut texts = Vec::new();
        for message in messages.iter_mut().filter(|message| !message.content.is_empty()) {
            if let Some(TextBeforeCalls { before, after }) = support.text_before_calls
                && let Some(call) = message.tool_calls.first_mut()
            {
                call.name.insert_str(0, &format!("{marker}{:0INDEX_DIGITS$}", texts.len()));
                texts.push([before, &std::mem::take(&mut message.content), after].concat());
            }
        }
        Self { call_start: support.call_start.clone(), texts }
    }

    pub fn add_to(mut self, rendered: &str) -> String {
        let mut parts = rendered.split(&*MARKER);
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (index, rest) = part.split_at_checked(INDEX_DIGITS).unwrap_or(("", part));
            // Taken, since a template may print the name again with the result.
            let said = index.parse().ok().and_then(|index: usize| self.texts.get_mut(index));
            let start = text.strip_suffix(&self.call_start).map_or(text.len(), str::len);
            text.insert_str(start, &said.map(std::mem::take).unwrap_or_default());
            text += rest;
        }
        text
    }
}
