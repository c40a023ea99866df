//! Splits a reply's text into reasoning, content and tool calls as it arrives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::distr::{Alphanumeric, SampleString};
use tracing::warn;

use super::format::Format;
use crate::llama::{Parsed, Parser};
use crate::protocol::{Message, Piece, Role, ToolCall};

/// Each parse reads the whole reply again. Resting this many times as long as the last one took
/// bounds their share of the time, however long the reply grows.
const REST_FACTOR: u32 = 40;

pub struct Output {
    parser: Option<Arc<Parser>>,
    /// The tags that end reasoning.
    thinking_ends: Vec<String>,
    raw: String,
    /// What has been handed out.
    sent: Parsed,
    /// What the prompt already holds of the message, when the reply continues one.
    given: Parsed,
    next_parse: Instant,
}

impl Output {
    pub fn new(format: &Format) -> Self {
        let parser = format.parser.clone();
        let given =
            parser.as_ref().and_then(|parser| parser.parse("", true).ok()).unwrap_or_default();
        let given = without_padding(given);
        Self {
            parser,
            thinking_ends: format.thinking.iter().flat_map(|tags| tags.ends.clone()).collect(),
            raw: String::new(),
            sent: given.clone(),
            given,
            next_parse: Instant::now(),
        }
    }

    pub fn is_verbatim(&self) -> bool {
        self.parser.is_none()
    }

    /// `text` is the last of the reasoning and its tags. All that follows is content as it stands.
    pub fn begin_verbatim(&mut self, text: &str) -> Vec<Piece> {
        self.raw += text;
        let parsed = self.parser.take().and_then(|parser| parser.parse(&self.raw, true).ok());
        let reasoning = parsed.unwrap_or_default().reasoning.trim_end().into();
        self.advance_to(Parsed { reasoning, ..Parsed::default() })
    }

    /// Returns the pieces that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.raw += text;
        let Some(parser) = &self.parser else {
            self.sent.content += text;
            return (!text.is_empty()).then(|| Piece::Text(text.into())).into_iter().collect();
        };
        let started = Instant::now();
        if started < self.next_parse {
            return Vec::new();
        }
        let mut parsed = parser.parse(&self.raw, true).unwrap_or_default();
        self.next_parse = started + (started.elapsed() * REST_FACTOR).min(Duration::from_secs(1));
        // Space at the end may yet turn out to be markup, and a name is whole once arguments follow.
        for text in [&mut parsed.reasoning, &mut parsed.content] {
            text.truncate(text.trim_end().len());
        }
        parsed.calls.pop_if(|(_, arguments)| arguments.is_empty());
        self.advance_to(parsed)
    }

    pub fn finish(&mut self, text: &str) -> Vec<Piece> {
        let Some(parser) = self.parser.clone() else { return self.push(text) };
        self.raw += text;
        let mut parsed = parser.parse(&self.raw, false).unwrap_or_else(|error| {
            warn!("a reply ends as plain text: {error}");
            let mut parsed = parser.parse(&self.raw, true).unwrap_or_else(|_| self.sent.clone());
            let read = |part: &String| {
                self.raw.find(part.trim()).map_or(0, |start| start + part.trim().len())
            };
            let arguments = parsed.calls.iter().map(|(_, arguments)| arguments);
            let understood = arguments.chain([&parsed.reasoning, &parsed.content]).map(read).max();
            parsed.content =
                parsed.content.trim_end().to_owned() + &self.raw[understood.unwrap_or(0)..];
            parsed
        });
        parsed.reasoning.truncate(parsed.reasoning.trim_end().len());
        if !parsed.calls.is_empty() {
            parsed.content.truncate(parsed.content.trim_end().len());
        }
        parsed.calls.retain(|(name, _)| !name.is_empty());
        self.advance_to(parsed)
    }

    /// Not counting one that was cut short.
    pub fn ends_with_call(&self) -> bool {
        self.sent.calls.last().is_some_and(|(_, arguments)| {
            serde_json::from_str::<serde_json::Value>(arguments).is_ok()
        })
    }

    /// The reply as its client has it, but with the ids that the model wrote.
    pub fn message(&self) -> Message {
        let call = |((name, arguments), id): (&(String, String), &String)| ToolCall {
            id: id.clone(),
            name: name.clone(),
            arguments: arguments.clone(),
        };
        Message {
            reasoning: Some(self.sent.reasoning[self.given.reasoning.len()..].to_owned()),
            tool_calls: self.sent.calls.iter().zip(&self.sent.call_ids).map(call).collect(),
            ..Message::new(Role::Assistant, &self.sent.content[self.given.content.len()..])
        }
    }

    fn advance_to(&mut self, parsed: Parsed) -> Vec<Piece> {
        let (mut parsed, mut pieces) = (without_padding(parsed), Vec::new());
        self.restore_indentation(&mut parsed.content);
        pieces.extend(growth(&mut self.sent.reasoning, &parsed.reasoning).map(Piece::Reasoning));
        pieces.extend(growth(&mut self.sent.content, &parsed.content).map(Piece::Text));
        for (at, (name, arguments)) in
            parsed.calls.into_iter().enumerate().skip(self.sent.calls.len().saturating_sub(1))
        {
            if at == self.sent.calls.len() {
                // Nine letters and digits is what the strictest templates accept back.
                pieces.push(Piece::Call {
                    id: Alphanumeric.sample_string(&mut rand::rng(), 9),
                    name: name.clone(),
                });
                self.sent.calls.push((name, String::new()));
            }
            pieces.extend(growth(&mut self.sent.calls[at].1, &arguments).map(Piece::Arguments));
        }
        self.sent.call_ids = parsed.call_ids;
        self.sent.call_ids.resize(self.sent.calls.len(), String::new());
        pieces
    }

    /// llama.cpp's parsers take the spaces that begin the content for part of the markup. Only line
    /// breaks beside thinking tags are.
    fn restore_indentation(&self, content: &mut String) {
        let after_tag = self.thinking_ends.iter().find_map(|end| self.raw.split_once(end));
        let rest = after_tag.map_or(&self.raw[..], |(_, rest)| rest);
        let (space, text) = rest.split_at(rest.len() - rest.trim_start().len());
        let said = content.trim_start();
        if !said.is_empty() && self.given.content.is_empty() && text.starts_with(said) {
            let indentation = match space.rsplit_once('\n') {
                _ if self.thinking_ends.is_empty() => space,
                Some((_, last_line)) => last_line,
                None if after_tag.is_some() => "",
                None => space,
            };
            *content = [indentation, said].concat();
        }
    }
}

/// Models put line breaks after their thinking tags. llama.cpp drops them only where the template
/// shows them too, which one that never writes past reasoning does not.
fn without_padding(mut parsed: Parsed) -> Parsed {
    if !parsed.reasoning.is_empty() {
        parsed.reasoning = parsed.reasoning.trim_start().into();
        parsed.content = parsed.content.trim_start_matches('\n').into();
    }
    parsed
}

/// What `now` adds to `sent`, which then catches up.
fn growth(sent: &mut String, now: &str) -> Option<String> {
    let more = now.strip_prefix(sent.as_str()).filter(|more| !more.is_empty())?;
    *sent += more;
    Some(more.to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::chat::call_style::CallStyle;
    use crate::chat::input::Input;
    use crate::llama::Template;

    const QWEN: &str = include_str!("../../tests/data/templates/qwen-style.jinja");
    const HARMONY: &str = include_str!("../../tests/data/templates/gpt-oss-style.jinja");

    /// Checks the reply whole, cut in two at every place, and a character at a time.
    #[track_caller]
    fn assert_reads(
        template: &str,
        reply: &str,
        reasoning: &str,
        content: &str,
        calls: &[(&str, &str)],
    ) {
        let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
        let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
        let (question, tools) = ([Message::new(Role::User, "?")], ["sun", "sunset"].map(tool));
        let input = Input { parallel_calls: true, ..Input::of(&question, &tools) };
        let derived = Template::new(None, Some(template)).unwrap().derive(&input).unwrap();
        let parser = Some(Arc::new(Parser::new(&derived).unwrap()));
        let format = Format { parser, ..Format::default() };

        let calls =
            calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
        let expected = Parsed {
            reasoning: reasoning.into(),
            content: content.into(),
            calls,
            call_ids: Vec::new(),
        };
        let halves = reply.char_indices().map(|(at, _)| vec![&reply[..at], &reply[at..]]);
        for parts in halves.chain([reply.split("").collect()]) {
            let mut output =
                Output { thinking_ends: derived.thinking_ends.clone(), ..Output::new(&format) };
            let mut pieces = Vec::new();
            for part in &parts {
                output.next_parse = Instant::now();
                pieces.extend(output.push(part));
            }
            let mut read = Parsed::default();
            for piece in pieces.into_iter().chain(output.finish("")) {
                match piece {
                    Piece::Reasoning(text) => read.reasoning += &text,
                    Piece::Text(text) => read.content += &text,
                    Piece::Call { name, .. } => read.calls.push((name, String::new())),
                    Piece::Arguments(text) => read.calls.last_mut().unwrap().1 += &text,
                }
            }
            assert_eq!(read, expected, "{parts:?}");
        }
    }

    const CALLS: &str = "<tool_call>\n{\"name\": \"sunset\", \"arguments\": {\"city\": \"Tromsø \\\"N\\\"\"}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"sun\", \"arguments\": {}}\n</tool_call>";
    const READ: [(&str, &str); 2] = [("sunset", r#"{"city": "Tromsø \"N\""}"#), ("sun", "{}")];

    #[test]
    fn qwen_style_at_every_split() {
        assert_reads(
            QWEN,
            &format!("<think>\nIs a < b?\n</think>\n\nI'll look.\n{CALLS}"),
            "Is a < b?",
            "I'll look.",
            &READ,
        );
        assert_reads(
            QWEN,
            "<think>\nHm.\n</think>\n\nUse <tool> tags.\n",
            "Hm.",
            "Use <tool> tags.\n",
            &[],
        );
        assert_reads(QWEN, "<think>\nCut sho", "Cut sho", "", &[]);
    }

    #[test]
    fn line_breaks_around_reasoning_are_dropped_where_the_template_never_writes_it() {
        let template = include_str!("../../tests/data/templates/smollm3-style.jinja");
        assert_reads(template, "<think>\nHm.\n</think>\n\nSo.\n", "Hm.", "So.\n", &[]);
    }

    #[test]
    fn gpt_oss_style_at_every_split() {
        let thought = "<|channel|>analysis<|message|>Ask 🌞.<|end|><|start|>assistant";
        assert_reads(
            HARMONY,
            &format!("{thought}<|channel|>final<|message|>At <six>."),
            "Ask 🌞.",
            "At <six>.",
            &[],
        );
        for header in [
            "<|channel|>commentary to=functions.sunset <|constrain|>json",
            " to=functions.sunset<|channel|>commentary json",
        ] {
            assert_reads(
                HARMONY,
                &format!("{thought}{header}<|message|>{}", READ[0].1),
                "Ask 🌞.",
                "",
                &READ[..1],
            );
        }
    }

    #[test]
    fn what_a_style_writes_its_stand_in_reads_at_every_split() {
        let read = [("sunset", r#"{"city":"Tromsø \"N\""}"#), ("sun", "{}")];
        let calls = read.map(|(name, arguments)| ToolCall {
            id: String::new(),
            name: name.into(),
            arguments: arguments.into(),
        });
        let thinker = Template::new(None, Some(QWEN)).unwrap();
        let own = thinker.derive(&Input::of(&[Message::new(Role::User, "?")], &[])).unwrap();
        let plain = Default::default();
        for style in [CallStyle::Tagged, CallStyle::Listed] {
            let source = |own| style.stand_in(own).unwrap().unwrap().abilities.source.clone();
            assert_reads(&source(&plain), &style.write(&calls), "", "", &read);
            let reply = format!("<think>\nHm.\n</think>\nSo.{}", style.write(&calls));
            assert_reads(&source(&own), &reply, "Hm.", "So.", &read);
        }
    }

    #[test]
    fn the_spaces_that_begin_the_content_are_kept() {
        assert_reads(QWEN, "    return", "", "    return", &[]);
        assert_reads(QWEN, "<think>\nHm.\n</think>\n\n\treturn", "Hm.", "\treturn", &[]);
    }

    #[test]
    fn a_malformed_call_is_not_lost() {
        let reply = "Well.\n<tool_call>\n{\"name\": \"moon\"}";
        assert_reads(QWEN, reply, "", reply, &[]);
    }
}
