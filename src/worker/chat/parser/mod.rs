//! Splits a reply into reasoning, an answer and calls, as its tokens come.
//!
//! Where text may stand, a marker counts only as the model's own token for it, and only if what
//! follows fits; otherwise it is text. Only those few bytes are held back and looked at again.
//!
//! A call that stands in a thought, a sentence or quoted code is *doubted*: it is held back whole,
//! and is a call only if the reply ends with it.
//!
//! This module uses nothing else of the program, so that `fuzz/` can compile it alone.

mod bare;
mod calls;
mod code;
mod delimiter;
mod events;
mod format;
mod pattern;
mod prose;
mod signs;
#[cfg(any(test, fuzzing))]
pub mod trial;
mod values;

use std::collections::VecDeque;
use std::sync::Arc;

use self::calls::{Calls, Halt, Reading, put_back};
use self::events::Events;
pub use self::events::ParseEvent;
pub use self::format::{
    Arguments, CallFormat, Kinds, Notation, Opening, Parameter, ReplyFormat, Section, Signature,
    Tools,
};
pub use self::pattern::{
    Byte, LONGEST_WORD, Origin, Part, Pattern, atoms, first_byte, is_marker, values,
};
use self::prose::Prose;
use self::signs::{Lookout, Seen, Sign};
pub use self::values::AFTER_QUOTE;

/// Where a reply is, apart from any calls.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Place {
    /// Before or between its sections.
    Between,
    Thought,
    #[default]
    Answer,
    /// In an answer that holds no markup.
    Verbatim,
}

pub struct Parser {
    format: Arc<ReplyFormat>,
    tools: Arc<Tools>,
    place: Place,
    /// The section's opening came in pieces, so its closing may too.
    is_spelled: bool,
    input: VecDeque<Byte>,
    /// The start of what may be markup.
    held: Vec<Byte>,
    prose: Prose,
    calls: Option<Calls>,
    doubt: Option<Doubt>,
    /// What has come of calls that the last token has begun.
    begun: Option<Vec<u8>>,
    is_too_deep: bool,
    events: Events,
}

/// Both readings of doubted calls.
#[derive(Default)]
struct Doubt {
    text: Vec<Byte>,
    events: Events,
}

impl Parser {
    /// With `continues`, the prompt already has text in that place.
    pub fn new(format: Arc<ReplyFormat>, tools: Arc<Tools>, place: Place, continues: bool) -> Self {
        Self {
            format,
            tools,
            place,
            is_spelled: false,
            input: VecDeque::new(),
            held: Vec::new(),
            prose: if continues { Prose::continued() } else { Prose::default() },
            calls: None,
            doubt: None,
            begun: None,
            is_too_deep: false,
            events: Events::default(),
        }
    }

    pub fn push(&mut self, bytes: impl IntoIterator<Item = Byte>) {
        for byte in bytes {
            self.begun.iter_mut().for_each(|begun| begun.push(byte.value));
            self.input.push_back(byte);
            self.doubt.iter_mut().for_each(|doubt| doubt.text.push(byte));
            if self.closes_doubted_thought() {
                self.dismiss_doubted();
            }
            self.read_input();
        }
    }

    /// `is_cut` says that a limit ended the reply, and not the model.
    pub fn finish(&mut self, is_cut: bool) {
        // Markup that a limit has cut short was not meant as text.
        let is_dropped =
            |held: &[Byte]| is_cut && held.iter().any(|byte| byte.origin != Origin::Text);
        loop {
            if self.calls.is_some() {
                self.finish_calls(is_cut);
            } else if self.held.is_empty() || is_dropped(&self.held) {
                break;
            } else {
                self.look_at_held(true);
            }
            self.read_input();
        }
        if self.place == Place::Between {
            self.begin_bare_answer();
        }
        if self.place != Place::Thought {
            self.prose.finish_answer(&mut self.events);
        }
    }

    pub fn take_events(&mut self) -> Vec<ParseEvent> {
        self.events.take()
    }

    pub fn is_thinking(&self) -> bool {
        self.place == Place::Thought
    }

    pub fn is_doubting(&self) -> bool {
        self.doubt.is_some()
    }

    /// An argument is nested so deep that no more is read.
    pub fn is_too_deep(&self) -> bool {
        self.is_too_deep
    }

    /// For one who knows better: what follows is in that place, and its opening is left out.
    pub fn enter(&mut self, place: Place) {
        self.held.clear();
        self.prose.begin_section();
        self.place = place;
    }

    /// The thought's closing comes next, and counts even after an opening quote.
    pub fn expect_closing(&mut self) {
        self.prose.end_quotation();
    }

    /// Whether these bytes would show that what is held opens a call.
    pub fn would_open_call(&self, bytes: impl IntoIterator<Item = Byte>) -> bool {
        if self.held.is_empty() || self.would_doubt() {
            return false;
        }
        let mut held = self.held.clone();
        let mut seen = bytes.into_iter().map(|byte| {
            held.push(byte);
            self.lookout().at(&held, false)
        });
        matches!(seen.find(|seen| !matches!(seen, Seen::Unsure)), Some(Seen::Sign(Sign::Call, _)))
    }

    /// What is held, and what follows, is calls.
    pub fn open_calls(&mut self) {
        self.begin_calls(false);
        self.read_input();
    }

    /// All that has come of calls, if they have begun since it was last asked.
    pub fn take_begun_calls(&mut self) -> Option<Vec<u8>> {
        self.begun.take()
    }

    /// The doubted calls are text after all.
    pub fn dismiss_calls(&mut self) {
        self.dismiss_doubted();
        self.read_input();
    }

    fn read_input(&mut self) {
        while let Some(byte) = self.input.pop_front() {
            match self.read_calls(|calls, reading| calls.push(byte, reading)) {
                Some(Ok(())) => {}
                Some(Err(_)) if self.doubt.is_some() => self.dismiss_doubted(),
                Some(Err(Halt::Stray)) => self.leave_calls(),
                Some(Err(Halt::TooDeep)) => self.is_too_deep = true,
                None if self.place == Place::Verbatim => self.events.answer().push(byte.value),
                None => {
                    self.held.push(byte);
                    self.look_at_held(false);
                }
            }
        }
    }

    fn read_calls<T>(&mut self, read: impl FnOnce(&mut Calls, &mut Reading) -> T) -> Option<T> {
        let events = self.doubt.as_mut().map_or(&mut self.events, |doubt| &mut doubt.events);
        let mut reading = Reading {
            format: &self.format.calls,
            tools: &self.tools,
            input: &mut self.input,
            events,
        };
        Some(read(self.calls.as_mut()?, &mut reading))
    }

    fn lookout(&self) -> Lookout<'_> {
        Lookout {
            format: &self.format,
            names: &self.tools.names,
            place: self.place,
            is_spelled: self.is_spelled,
            would_doubt: self.would_doubt(),
        }
    }

    fn would_doubt(&self) -> bool {
        // A control token is never text, so it cannot be a mention.
        let is_control = || self.held.iter().any(|byte| byte.origin == Origin::Control);
        self.place == Place::Thought || (self.prose.would_mention() && !is_control())
    }

    fn look_at_held(&mut self, is_last: bool) {
        let (sign, found) = match self.lookout().at(&self.held, is_last) {
            Seen::Unsure => return,
            Seen::Sign(Sign::Call, _) => return self.begin_calls(self.would_doubt()),
            Seen::Sign(_, found)
                if self.prose.would_quote() && self.held[0].origin == Origin::Tag =>
            {
                return self.write_held(found.length);
            }
            Seen::Sign(sign, found) => (sign, found),
            Seen::Text(length) => return self.write_held(length),
        };
        put_back(self.held.split_off(found.length), &mut self.input);
        self.is_spelled = found.is_spelled;
        match sign {
            Sign::Enter(place) => self.enter(place),
            _ => self.held.clear(),
        }
    }

    /// So many of the held bytes are text, and the rest is read again.
    fn write_held(&mut self, length: usize) {
        put_back(self.held.split_off(length), &mut self.input);
        for at in 0..length {
            self.write(self.held[at]);
        }
        self.held.clear();
    }

    fn write(&mut self, byte: Byte) {
        match self.place {
            _ if byte.origin == Origin::Control => {}
            Place::Between if byte.is_space() => self.prose.hold_space(byte.value),
            Place::Thought => self.prose.add_reasoning(byte.value, &mut self.events),
            place => {
                if place == Place::Between {
                    self.begin_bare_answer();
                }
                self.prose.add_answer(byte.value, !self.tools.names.is_empty(), &mut self.events)
            }
        }
    }

    fn begin_bare_answer(&mut self) {
        if !self.format.thought.openings.is_empty() {
            self.prose.drop_line_breaks();
        }
        self.place = Place::Answer;
    }

    fn begin_calls(&mut self, is_doubted: bool) {
        put_back(std::mem::take(&mut self.held), &mut self.input);
        let text: Vec<_> = self.input.iter().copied().collect();
        self.begun = Some(values(&text));
        self.calls = Some(Calls::default());
        if is_doubted {
            self.doubt = Some(Doubt { text, ..Doubt::default() });
        } else {
            self.prose.begin_section();
            self.place = Place::Answer;
        }
    }

    /// What the calls hold is read as an answer. The first byte of a false opening is text, or it
    /// would open them again.
    fn leave_calls(&mut self) {
        let Some(calls) = self.calls.take() else { return };
        let has_call = calls.has_call();
        self.begun.take_if(|_| !has_call);
        self.held = calls.into_held();
        self.write_held(usize::from(!has_call && !self.held.is_empty()));
    }

    /// A thought's closing outranks a string that is open in it.
    fn closes_doubted_thought(&self) -> bool {
        let doubted = if self.is_thinking() { self.doubt.as_ref() } else { None };
        doubted.is_some_and(|doubt| self.lookout().closing_at_end_of(&doubt.text).is_some())
    }

    /// All is text but its unread end, which may open other calls or close the thought.
    fn dismiss_doubted(&mut self) {
        let Some(Doubt { text, .. }) = self.doubt.take() else { return };
        let held = self.calls.take().map_or(0, |calls| calls.into_held().len());
        let closing = self.lookout().closing_at_end_of(&text);
        let unread = (held + self.input.len()).max(closing.unwrap_or(0));
        self.input.clear();
        self.begun = None;
        self.held = text;
        self.write_held(self.held.len().saturating_sub(unread).max(1));
    }

    fn finish_calls(&mut self, is_cut: bool) {
        let are_closed = self.read_calls(Calls::finish) == Some(true);
        match &mut self.doubt {
            Some(doubt) if are_closed && !is_cut => {
                doubt.events.take().into_iter().for_each(|event| self.events.push(event));
                self.doubt = None;
                self.calls = None;
                self.prose.begin_section();
            }
            Some(_) => self.dismiss_doubted(),
            None if are_closed || is_cut => self.calls = None,
            None => self.leave_calls(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::shared::testing::seeded(4096))]

        #[test]
        fn no_reply_loses_a_byte(script in prop::collection::vec(prop_oneof![128..152u8, any::<u8>(), Just(b'a'), Just(0xff)], 0..60)) {
            super::trial::assert_loses_nothing(&script);
        }
    }
}
