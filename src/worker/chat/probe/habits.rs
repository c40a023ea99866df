//! What models write that their templates never do, and so no probe can find.

use super::calls::Analyst;
use crate::worker::chat::parser::{Opening, Part, ReplyFormat};

pub fn add(format: &mut ReplyFormat, analyst: &Analyst) {
    let scribe = analyst.scribe;
    let first =
        format.calls.openings.first().map(|first| first.pattern.clone()).unwrap_or_default();
    let lead = first.lead();
    let between = |head: String| Opening { follows_text: false, ..analyst.opening(&head) };

    // Harmony has the recipient in either part of a header, and a type after it or none.
    if lead == " to=functions." {
        for channel in ["<|channel|>commentary", "<|channel|>analysis"] {
            for kind in [" <|constrain|>json", " json", ""] {
                format.calls.openings.extend([
                    between(format!("{channel} to=functions.{{name}}{kind}<|message|>")),
                    between(format!(" to=functions.{{name}}{channel}{kind}<|message|>")),
                ]);
            }
        }
        let strays = ["<|channel|>commentary", "<|channel|>commentary to=assistant"];
        let thoughts =
            strays.map(|stray| scribe.pattern(&format!("{stray}<|channel|>analysis<|message|>")));
        format.thought.openings.extend(thoughts);
        let answers = [
            "<|channel|>commentary<|message|>",
            "<|channel|>{any}<|message|>",
            "to={any}<|message|>",
        ];
        format.answer.openings.extend(answers.map(|header| scribe.pattern(header)));
        format.answer.closings.push(scribe.pattern("<|end|>"));
    }

    // Qwen3-Coder, which does not think, at times leaves out the outer tag.
    if lead == "<tool_call>\n<function=" && format.thought.openings.is_empty() {
        let mut shorter = Opening { pattern: first.clone(), follows_text: true };
        shorter.pattern.parts.drain(..2);
        format.calls.openings.push(shorter);
    }

    // Llama 3 may write a call as OpenAI's API does.
    if lead == "{\"name\": \"" && !matches!(first.parts[0], Part::Marker { .. }) {
        for start in ["{", "{\"type\": \"function\", "] {
            let head = |key| format!("{start}\"name\": \"{{name}}\", \"{key}\": ");
            format.calls.openings.extend(["parameters", "arguments"].map(|key| between(head(key))));
        }
    }

    // Granite 3 is asked for these tags in its system prompt.
    if scribe.template.source.contains("<response></response>") {
        format.answer.openings.push(scribe.pattern("<response>"));
        format.answer.closings.push(scribe.pattern("</response>"));
    }

    let mut seen = Vec::new();
    format.calls.openings.retain(|opening| {
        let is_new = !seen.contains(&opening.pattern);
        seen.push(opening.pattern.clone());
        is_new
    });
}
