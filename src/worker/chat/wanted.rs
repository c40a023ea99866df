//! From what a chat asks of its reply to that reply's guidance.

use super::branch::Body;
use super::grammar::{Callable, Tool};
use super::guidance::{self, Guidance, Start};
use super::guide::REPLY_START;
use super::parser::{Opening, Part};
use super::probe::Calls;
use super::{ChatEncoder, Recent};
use crate::shared::protocol::{Chat, Constraint, Error, ToolChoice};

impl ChatEncoder {
    pub(super) fn guidance(
        &self,
        chat: &Chat,
        constraint: Option<&Constraint>,
        start: Start,
        recent: &Recent,
    ) -> Result<Guidance, Error> {
        let probe = &self.probe;
        let is_taught = matches!(probe.tools.calls, Calls::Taught);
        // A model that was not trained to call tools would never stop.
        let has_one_call = !chat.parallel_calls || !probe.tools.shows_parallel_calls || is_taught;
        let callable = self.callable(chat, has_one_call, recent)?;
        let answer = match constraint {
            _ if chat.tool_choice == ToolChoice::Required && callable.is_some() => None,
            Some(constraint) => Some(guidance::compile(&self.lexicon, constraint)?),
            None => Some(Body::FreeAnswer),
        };
        let mut forbidden = Vec::new();
        if callable.is_none() && !chat.tools.is_empty() {
            forbidden.extend(probe.format.calls.openings.iter().map(marker));
            // Such a model copies its last call, and would only misspell the marker to do so.
            if is_taught && chat.messages.iter().any(|message| !message.tool_calls.is_empty()) {
                forbidden.push(format!("{REPLY_START}<"));
            }
        }
        let tags = probe.frame.thinking.as_ref().map(|tags| tags.trimmed());
        let closing = tags.map_or("", |(_, closing)| closing);
        let budget = chat.thinking.as_ref().and_then(|it| it.budget(self.template.reads_effort()));
        let mut guidance = Guidance {
            format: probe.format.clone(),
            thought_closing: self.lexicon.encode(closing),
            thinking_budget: budget,
            // In a frame, it could be stopped only in the middle of a header.
            thought_opening: tags
                .filter(|(opening, _)| !opening.is_empty() && !probe.format.is_framed)
                .map(|(opening, _)| opening.into()),
            start,
            callable,
            has_one_call,
            forbidden,
            ..Guidance::default()
        };
        guidance.restrict(answer, &probe.frame);
        Ok(guidance)
    }

    fn callable(
        &self,
        chat: &Chat,
        has_one_call: bool,
        recent: &Recent,
    ) -> Result<Option<Callable>, Error> {
        let mut tools: Vec<Tool> = Vec::new();
        for function in chat.tools.iter().chain(&chat.deferred_tools).map(|tool| &tool["function"])
        {
            let name = function["name"].as_str().unwrap_or_default();
            let is_in = |names: &Vec<String>| names.iter().any(|other| other == name);
            let is_allowed = chat.allowed_tools.as_ref().is_none_or(is_in);
            if is_allowed && tools.iter().all(|earlier| earlier.name != name) {
                let parameters = &function["parameters"];
                tools.push(Tool { name, parameters, is_strict: is_in(&chat.strict_tools) });
            }
        }
        if tools.is_empty() || chat.tool_choice == ToolChoice::None {
            return Ok(None);
        }
        let make = || Callable::new(&self.lexicon, &self.probe.format.calls, &tools, has_one_call);
        recent.callables.try_get(&(&tools, has_one_call), make).map(Some)
    }
}

/// The text that begins a call in this way. Llama 3 has no marker: there a reply that begins as
/// JSON is a call.
fn marker(opening: &Opening) -> String {
    let lead = opening.pattern.lead();
    match opening.lead().first() {
        Some(Part::Marker { text, .. }) => text.clone(),
        _ if opening.follows_text => lead,
        _ => REPLY_START.chars().chain(lead.chars().take(1)).collect(),
    }
}
