//! Renders a long chat by continuing the text of its last turn.
//!
//! A template runs over every message, and some look at all the others for each. So the last turn
//! and this one are both rendered *abridged*, without most of the rounds that they share, and with a
//! marker near the end of those. If the two agree up to the marker, the new messages have changed
//! nothing before it, and what follows it takes the place of the old text's end. A *round* is a reply
//! with the messages that answer it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use serde_json::Value;

use super::input::Input;
use super::markup::new_marker;
use crate::protocol::{Message, Role, common_prefix};

/// A chat with fewer is simply rendered.
const MIN_ROUNDS: usize = 24;
const KEPT_CHATS: usize = 4;

#[derive(Default)]
pub struct Renderer(Mutex<VecDeque<Arc<Turn>>>);

struct Turn {
    messages: Vec<Message>,
    tools: Vec<Value>,
    settings: Input<'static>,
    text: String,
    can_be_continued: bool,
}

impl Renderer {
    /// What `template(input)` gives.
    pub fn render(
        &self,
        input: &Input,
        template: impl Fn(&Input) -> Result<String>,
    ) -> Result<String> {
        let rounds = rounds(input.messages);
        if rounds.len() < MIN_ROUNDS {
            return template(input);
        }
        let shared = |turn: &Arc<Turn>| common_prefix(&turn.messages, input.messages);
        let last = self.turns().iter().max_by_key(|turn| shared(turn)).cloned();
        let last = last.filter(|last| 2 * shared(last) > last.messages.len());
        let can_be_continued = match &last {
            Some(last) => last.can_be_continued,
            None => is_continued_rightly(input, &rounds[MIN_ROUNDS - 1], &template),
        };
        let continued = last.as_ref().and_then(|last| last.continued(input, &template));
        let text = continued.map_or_else(|| template(input), Ok)?;

        let turn = Turn { can_be_continued, ..Turn::new(input, text.clone()) };
        let mut turns = self.turns();
        turns.retain(|turn| last.as_ref().is_none_or(|last| !Arc::ptr_eq(last, turn)));
        turns.push_front(Arc::new(turn));
        turns.truncate(KEPT_CHATS);
        Ok(text)
    }

    fn turns(&self) -> MutexGuard<'_, VecDeque<Arc<Turn>>> {
        self.0.lock().expect("nothing panics while holding the turns")
    }
}

impl Turn {
    fn new(input: &Input, text: String) -> Self {
        let Input { messages, tools, calls, parallel_calls, ending, variables, time } =
            input.clone();
        Self {
            messages: messages.into(),
            tools: tools.into(),
            settings: Input { calls, parallel_calls, ending, variables, time, ..Input::default() },
            text,
            can_be_continued: true,
        }
    }

    fn continued(
        &self,
        next: &Input,
        template: impl Fn(&Input) -> Result<String>,
    ) -> Option<String> {
        let shared = &self.messages[..common_prefix(&self.messages, next.messages)];
        let end = rounds(shared).last().filter(|_| self.can_be_continued)?.start;
        let marker = new_marker();
        let render = |input: &Input, of_each_kind| {
            let mut messages = abridged(&shared[..end], of_each_kind);
            messages.last_mut()?.content += &marker;
            messages.extend_from_slice(&input.messages[end..]);
            let text = template(&Input { messages: &messages, ..input.clone() }).ok()?;
            let (start, end) = text.split_once(&marker)?;
            (!end.contains(&marker)).then(|| (start.to_owned(), end.to_owned()))
        };
        let last = Input { messages: &self.messages, tools: &self.tools, ..self.settings.clone() };
        let ((old_start, old_end), (new_start, new_end)) = (render(&last, 1)?, render(next, 1)?);
        let kept = self.text.strip_suffix(&old_end).filter(|_| old_start == new_start)?;
        // A template may count what was left out, as those do that number a chat's calls.
        (render(next, 2)?.1 == new_end).then(|| [kept, &new_end].concat())
    }
}

/// Tries it on the chat's start. That shows a template that treats a message by its age.
fn is_continued_rightly(
    input: &Input,
    round: &Range<usize>,
    template: impl Fn(&Input) -> Result<String>,
) -> bool {
    let [last, next] = [round.start, round.end]
        .map(|end| Input { messages: &input.messages[..end], ..input.clone() });
    let continued =
        template(&last).ok().and_then(|text| Turn::new(&last, text).continued(&next, &template));
    continued.is_none_or(|text| template(&next).is_ok_and(|whole| whole == text))
}

/// The opening messages, and the latest rounds of each kind. If a later message changes how old rounds
/// are shown, such as by hiding their reasoning, it changes one of these.
fn abridged(messages: &[Message], of_each_kind: usize) -> Vec<Message> {
    let shape = |message: &Message| {
        let Message { role, content, reasoning, tool_calls, .. } = message;
        let lacks_reasoning = reasoning.as_ref().map(|reasoning| reasoning.trim().is_empty());
        (*role as u8, content.trim().is_empty(), lacks_reasoning, tool_calls.is_empty())
    };
    let (mut rounds, mut kinds) = (rounds(messages), BTreeMap::new());
    let opening = 0..rounds.first().map_or(messages.len(), |first| first.start);
    rounds.reverse();
    rounds.retain(|round| {
        let kind: BTreeSet<_> = messages[round.clone()].iter().map(shape).collect();
        *kinds.entry(kind).and_modify(|seen| *seen += 1).or_insert(1) <= of_each_kind
    });
    rounds.into_iter().chain([opening]).rev().flat_map(|kept| &messages[kept]).cloned().collect()
}

fn rounds(messages: &[Message]) -> Vec<Range<usize>> {
    let replies = (0..messages.len()).filter(|&at| messages[at].role == Role::Assistant);
    let bounds: Vec<_> = replies.chain([messages.len()]).collect();
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The most messages that `show` is asked about in a turn of a growing chat, after the first.
    /// Every text is checked against the whole chat's.
    fn most_shown(show: fn(&[Message], usize) -> String) -> usize {
        let (renderer, shown, mut most) = (Renderer::default(), Cell::new(0), 0);
        let template = |input: &Input| {
            shown.set(shown.get() + input.messages.len());
            Ok((0..input.messages.len()).map(|at| show(input.messages, at)).collect())
        };
        let turn = |at: usize| Message {
            reasoning: (at % 14 == 1).then(|| "hm".into()),
            ..Message::new([Role::User, Role::Assistant][at % 2], format!("m{at} "))
        };
        let messages: Vec<_> = (0..121).map(turn).collect();
        for length in (101..=messages.len()).step_by(2) {
            let input = Input::of(&messages[..length], &[]);
            let text = renderer.render(&input, template).unwrap();
            most = if length > 101 { most.max(shown.get()) } else { 0 };
            assert_eq!(text, template(&input).unwrap());
            shown.set(0);
        }
        most
    }

    #[test]
    fn a_turn_renders_only_its_last_rounds() {
        assert_eq!(most_shown(|all, at| format!("<{}>", all[at].content.trim())), 29);
    }

    #[test]
    fn a_template_that_numbers_or_ages_its_messages_gets_them_all() {
        let by_age = |all: &[Message], at: usize| {
            if at + 20 < all.len() { "-".into() } else { all[at].content.clone() }
        };
        assert!(most_shown(by_age) > 120);
        assert!(most_shown(|all, at| format!("{at}: {}", all[at].content)) > 120);
        assert!(most_shown(|all, at| format!("{} of {}", all[at].content, all.len())) > 120);
        let numbering_thoughts = |all: &[Message], at: usize| {
            let earlier = all[..at].iter().filter(|message| message.reasoning.is_some()).count();
            format!("{:?} {}", all[at].reasoning.as_ref().map(|_| earlier), all[at].content)
        };
        assert!(most_shown(numbering_thoughts) > 100);
    }
}
