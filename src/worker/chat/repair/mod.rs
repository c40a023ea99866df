//! Rewrites any history that a client may send into one that the template renders whole.
//!
//! No repair drops text. Each depends only on what comes before it, since a repair that changed
//! with later turns would change the prompt from there on, and lose what is cached.

mod calls;
mod effort;
mod fill_in;
mod order;
mod splice;

use serde_json::Value;

pub use self::calls::WrittenIds;
pub use self::effort::thinking_variables;
pub use self::splice::Splices;
use super::markup::Markup;
use super::probe::Probe;
use super::template::Ending;
use crate::shared::protocol::{Message, Role};

pub struct History {
    pub messages: Vec<Message>,
    /// What must be added to their rendering.
    pub splices: Splices,
}

pub struct Repair<'a> {
    pub probe: &'a Probe,
    pub markup: &'a Markup,
    /// As the prompt lists them.
    pub tools: &'a [Value],
    pub written_ids: &'a WrittenIds,
    pub ending: Ending,
}

impl Repair<'_> {
    pub fn of(&self, mut messages: Vec<Message>) -> History {
        let Probe { order, tools: support, frame, .. } = self.probe;
        if let Some(tags) = frame.thinking.as_ref().map(|tags| tags.trimmed()) {
            messages.iter_mut().for_each(|message| move_reasoning_apart(message, tags));
        }
        let mut messages = calls::paired(messages, self.written_ids, support);
        // Before anything is filled in, since the markup in that must stay markup.
        messages.iter_mut().for_each(|message| self.markup.hide_in_message(message));
        let messages = order::without_late_system(messages, order);
        let messages = fill_in::tools(messages, self.tools, support);
        let mut messages = order::accepted(messages, order, self.ending);
        History { splices: Splices::take_from(&mut messages, support), messages }
    }
}

/// Other servers leave a reply's reasoning at the start of its content, and clients send that back.
fn move_reasoning_apart(message: &mut Message, (start, end): (&str, &str)) {
    let inside = message.content.strip_prefix(start).filter(|inside| inside.starts_with('\n'));
    if let Some((reasoning, content)) = inside.and_then(|inside| inside.split_once(end))
        && message.role == Role::Assistant
        && message.reasoning.is_none()
        && reasoning.len() > 1
    {
        message.reasoning = Some(reasoning.trim().into());
        message.content = content.trim_start_matches('\n').into();
    }
}
