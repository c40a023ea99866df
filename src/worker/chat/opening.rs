//! The end of a prompt, which opens the reply.

use anyhow::Result;

use super::guidance::Start;
use super::parser::Place;
use super::probe::Frame;
use super::template::{Ending, Input, Template};
use crate::shared::protocol::{Message, Role, common_prefix};

/// A rendered chat.
pub struct Prompt {
    pub text: String,
    /// Where the reply's opening begins in it. The next turn may write that part in another way.
    pub history_end: usize,
    pub start: Start,
}

impl Prompt {
    pub fn render(input: &Input, template: &Template, frame: &Frame) -> Result<Self> {
        let begun =
            if input.ending == Ending::Continued { input.messages.split_last() } else { None };
        if let Some((begun, messages)) = begun {
            let input = Input { messages, ending: Ending::Opening, ..input.clone() };
            return Ok(Self::render(&input, template, frame)?.continued(begun, frame));
        }
        let text = template.render(input)?;
        let opening = match input.ending {
            Ending::Opening => opening_length(input, &text, template),
            _ => 0,
        };
        let (start, end) = frame.thinking.as_ref().map(|tags| tags.trimmed()).unwrap_or_default();
        let ends_with = |tag: &str| !tag.is_empty() && text.trim_end().ends_with(tag);
        let place = match () {
            () if ends_with(start) => Place::Thought,
            () if ends_with(frame.answer_lead.trim()) => Place::Answer,
            () => Place::Between,
        };
        let start = Start { place, continues: false, has_thought: ends_with(end) };
        Ok(Self { history_end: text.len() - opening, text, start })
    }

    fn continued(mut self, begun: &Message, frame: &Frame) -> Self {
        let mut place = self.start.place;
        if let Some(tags) = &frame.thinking {
            let reasoning = begun.reasoning.as_deref().unwrap_or_default();
            if !reasoning.is_empty() && place != Place::Thought {
                let (start, end) = tags.trimmed();
                let opening = &self.text[self.history_end..];
                let closed_thought = opening.find(start).or(opening.find(end));
                self.text.truncate(self.history_end + closed_thought.unwrap_or(opening.len()));
                self.text += &tags.start;
                place = Place::Thought;
            }
            self.text += reasoning;
            if place == Place::Thought && !begun.content.is_empty() {
                self.text.extend([&tags.end[..], &frame.gap]);
            }
        }
        if !begun.content.is_empty() {
            let lead = if place == Place::Answer { "" } else { &frame.answer_lead };
            self.text.extend([lead, &begun.content]);
            place = Place::Answer;
        }
        Self { start: Start { place, continues: true, has_thought: true }, ..self }
    }
}

/// What the template adds for the reply. That seldom depends on more than a chat's last round,
/// which is quicker to render again.
fn opening_length(input: &Input, prompt: &str, template: &Template) -> usize {
    let opening = |messages: &[Message], with: &str| {
        let without =
            template.render(&Input { messages, ending: Ending::Nothing, ..input.clone() }).ok()?;
        let shared = common_prefix(with.as_bytes(), without.as_bytes());
        let start = (0..=shared).rfind(|&at| with.is_char_boundary(at))?;
        prompt.ends_with(&with[start..]).then_some(with.len() - start)
    };
    let messages = &last_round(input.messages);
    let with = template.render(&Input { messages, ..input.clone() }).ok();
    let length = with.and_then(|with| opening(messages, &with));
    length.or_else(|| opening(input.messages, prompt)).unwrap_or(0)
}

/// The last question, and the last reply with its results.
fn last_round(messages: &[Message]) -> Vec<Message> {
    let last = |role| messages.iter().rposition(|message| message.role == role);
    let asked = last(Role::User);
    let newest = asked.max(last(Role::Assistant));
    let is_kept = |at: usize| Some(at) == asked || Some(at) >= newest;
    (0..messages.len()).filter(|&at| is_kept(at)).map(|at| messages[at].clone()).collect()
}
