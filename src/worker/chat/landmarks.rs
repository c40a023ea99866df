//! The places in a chat's tokens at which a later prompt is likely to leave this one.

use std::ops::Range;

use memchr::memmem;
use serde_json::{Value, json};

use super::lexicon::Lexicon;
use crate::shared::protocol::{Message, PromptCell, Role};

/// Agents put notes in this tag, and move them to the newest message at each turn.
const REMINDER: &[u8] = b"<system-reminder>";
/// Most messages end within so many bytes of the next one.
const NEAR: usize = 256;

#[derive(Default)]
pub struct Landmarks {
    /// How many tokens every chat with the same system prompt and tools shares.
    pub system_end: Option<usize>,
    /// How many come before what may be a reminder, which the next turn will no longer have here.
    pub lasting_end: Option<usize>,
    /// How many come before the assistant's opening, which templates rewrite next turn.
    pub history_end: Option<usize>,
    /// Each message's role, and the token at which its text ends.
    pub message_ends: Vec<(Role, usize)>,
    /// The tokens that list the tools, and the index of the message that follows them.
    pub tools: Option<(Range<usize>, usize)>,
}

impl Landmarks {
    pub fn find(
        messages: &[Message],
        tools: &[Value],
        tokens: &[PromptCell],
        history_end: usize,
        lexicon: &Lexicon,
    ) -> Self {
        let (text, token_starts) = lexicon.spell(tokens);
        // Backwards, so that a short message can be mistaken only for the markup after it.
        let mut limit = text.len();
        let mut are_results_json = false;
        let mut spans = Vec::with_capacity(messages.len());
        for message in messages.iter().rev() {
            let content = message.content.trim();
            let is_result = message.role == Role::Tool;
            let find = |is_json: bool| match is_json {
                true => find_last(&text[..limit], json!(content).to_string().trim_matches('"')),
                false => find_last(&text[..limit], content),
            };
            // A search that fails reads all the text, so the form that was last found comes first.
            let found = find(is_result && are_results_json).or_else(|| {
                let other = is_result.then(|| find(!are_results_json))?;
                other.inspect(|_| are_results_json = !are_results_json)
            });
            let span = found.unwrap_or(limit..limit);
            limit = span.start;
            spans.push(span);
        }
        spans.reverse();

        // A reminder is tagged, or else the last message after others, or the last paragraph.
        let newest = messages
            .iter()
            .rposition(|message| message.role == Role::Assistant)
            .map_or(0, |at| at + 1);
        let lasting = spans[newest..].last().and_then(|last| {
            let first = &spans[newest];
            let tagged =
                memmem::find(&text[first.start..last.end], REMINDER).map(|at| first.start + at);
            let before_last = spans[newest..].iter().nth_back(1).map(|span| span.end);
            let paragraph = memmem::rfind(&text[last.clone()], b"\n\n").map(|at| last.start + at);
            let end = match tagged {
                Some(tag) => {
                    spans.iter().rfind(|span| span.start < tag).map(|span| span.end.min(tag))
                }
                None => before_last.filter(|_| newest > 0).or(paragraph),
            };
            end.map(|end| text[..end].trim_ascii_end().len())
        });
        let token_at = |byte: usize| token_starts.partition_point(|&start| start < byte);
        let tools = tools.first().and_then(|first| first["function"]["name"].as_str());
        let tools = tools.and_then(|name| find_between(&spans, &text, name));
        // A token at either edge may reach across it.
        let before = |byte: usize| token_at(byte).saturating_sub(1);
        Self {
            tools: tools.map(|(bytes, index)| (before(bytes.start)..before(bytes.end), index)),
            system_end: None,
            // The last token before it may merge with whatever comes to stand there.
            lasting_end: lasting.map(before),
            history_end: Some(history_end),
            message_ends: messages
                .iter()
                .zip(spans)
                .map(|(message, span)| (message.role, token_at(span.end)))
                .collect(),
        }
    }
}

/// From where `name` first stands outside the messages to the start of the next, with that one's index.
fn find_between(spans: &[Range<usize>], text: &[u8], name: &str) -> Option<(Range<usize>, usize)> {
    let starts = std::iter::once(0).chain(spans.iter().map(|span| span.end));
    starts.zip(spans).enumerate().find_map(|(index, (start, next))| {
        let found = memmem::find(text.get(start..next.start)?, name.as_bytes())?;
        Some((start + found..next.start, index))
    })
}

fn find_last(text: &[u8], content: &str) -> Option<Range<usize>> {
    let content = content.as_bytes();
    // A search would first have to study the whole message.
    let near = (0..=text.len()).rev().take(NEAR).find(|&end| text[..end].ends_with(content));
    let start = near.map(|end| end - content.len()).or_else(|| memmem::rfind(text, content))?;
    Some(start..start + content.len())
}
