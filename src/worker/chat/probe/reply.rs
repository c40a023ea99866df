//! The markup of a reply's reasoning and answer, found by having the template write both.

use super::Sample;
use super::Turn::{Answer, Call, User};
use crate::shared::protocol::Message;
use crate::worker::chat::lexicon::Lexicon;
use crate::worker::chat::parser::{Pattern, atoms, is_marker};
use crate::worker::chat::template::{Ending, Input, Template};

pub const REASONING: &str = "reasoning?";

/// A model's tokens of markup, by their spellings.
#[derive(Default)]
pub struct Spellings {
    pub all: Vec<String>,
    /// Those that end a reply.
    pub ends: Vec<String>,
}

impl Spellings {
    pub fn of(lexicon: &Lexicon) -> Self {
        let vocab = lexicon.model.vocab();
        let tokens = &lexicon.markup.tokens;
        let ends = tokens.iter().filter(|special| vocab.is_end(special.token));
        Self {
            all: tokens.iter().map(|special| special.text.clone()).collect(),
            ends: ends.map(|special| special.text.clone()).collect(),
        }
    }
}

/// As the template writes them, with any space.
#[derive(Clone)]
pub struct ThinkingTags {
    pub start: String,
    pub end: String,
}

/// What stands around the parts of a reply. Most formats have only the thinking tags.
#[derive(Default)]
pub struct Frame {
    /// What follows the question in every prompt.
    header: String,
    pub thinking: Option<ThinkingTags>,
    /// Whatever follows reasoning begins with this.
    pub gap: String,
    /// The text of an answer follows this.
    pub answer_lead: String,
    /// All that the template writes after the text of a last answer, and of an earlier one.
    pub answer_tails: [String; 2],
}

/// Has a template write replies to one question.
pub struct Scribe<'a> {
    pub template: &'a Template,
    pub spellings: &'a Spellings,
}

impl Scribe<'_> {
    pub fn frame(&self) -> Option<Frame> {
        let answer = Sample::text(1);
        let opening = self.after_question(Sample::of(&[User]).input())?;
        let last = self.write(&Sample::of(&[User, Answer]))?;
        let earlier = self.after_question(Sample::of(&[User, Answer, User]).input())?;
        let (last_lead, last_tail) = last.split_once(&answer)?;
        let (earlier_lead, earlier_tail) = earlier.split_once(&answer)?;

        let header = self.common_start(&[&opening, last_lead, earlier_lead]).to_owned();
        let answer_tails = [last_tail, earlier_tail].map(String::from);
        let mut frame = Frame { header, answer_tails, ..Frame::default() };
        match self.thought(&mut frame, &opening) {
            Some(tags) => frame.thinking = Some(tags),
            // A template that never writes past reasoning may still ask for it, or strip it.
            None if ["<think>", "</think>"]
                .iter()
                .any(|tag| self.template.source.contains(tag)) =>
            {
                frame.header.truncate(frame.header.find("<think>").unwrap_or(usize::MAX));
                frame.thinking =
                    Some(ThinkingTags { start: "<think>\n".into(), end: "\n</think>\n\n".into() });
            }
            None => {}
        }
        let lead = frame.body(last_lead);
        let has_marker = self.atoms(lead).iter().any(|atom| self.is_marker(atom));
        if !lead.trim().is_empty() && (has_marker || frame.body(&opening).trim().is_empty()) {
            frame.answer_lead = lead.into();
        }
        Some(frame)
    }

    /// All that follows the question, when the sample's last message is the reply.
    pub fn write(&self, sample: &Sample) -> Option<String> {
        self.after_question(Input { ending: Ending::Nothing, ..sample.input() })
    }

    pub fn atoms<'t>(&self, text: &'t str) -> Vec<&'t str> {
        atoms(text, &self.spellings.all)
    }

    pub fn is_marker(&self, atom: &str) -> bool {
        is_marker(atom, &self.spellings.all)
    }

    pub fn pattern(&self, text: &str) -> Pattern {
        Pattern::new(text, &self.spellings.all)
    }

    /// It does not end within a word or a marker, nor between a marker and the word that belongs to it.
    pub fn common_start<'t>(&self, texts: &[&'t str]) -> &'t str {
        let all: Vec<_> = texts.iter().map(|text| self.atoms(text)).collect();
        let is_shared = |&at: &usize| all.iter().all(|atoms| atoms.get(at) == all[0].get(at));
        let mut count = (0..all[0].len()).take_while(is_shared).count();
        let goes_on_with_word =
            |atoms: &Vec<&str>| atoms.get(count).is_some_and(|next| is_word(next));
        if count > 0 && self.is_marker(all[0][count - 1]) && all.iter().all(goes_on_with_word) {
            count -= 1;
        }
        &texts[0][..all[0][..count].concat().len()]
    }

    /// What a model writes of `text` before it ends its reply, if that has a token for the end.
    pub fn before_end<'t>(&self, text: &'t str) -> Option<&'t str> {
        let atoms = self.atoms(text);
        let end =
            atoms.iter().position(|atom| self.spellings.ends.iter().any(|end| end == atom))?;
        Some(&text[..atoms[..end].concat().len()])
    }

    /// With any space before it. Kimi's are three atoms, as in `<|close|>think<|sep|>`.
    pub fn first_tag<'t>(&self, text: &'t str) -> Option<&'t str> {
        let tag = match self.atoms(text.trim_start())[..] {
            [open, word, close, ..]
                if self.is_marker(open) && is_word(word) && self.is_marker(close) =>
            {
                [open, word, close].concat()
            }
            [marker, ..] if self.is_marker(marker) => marker.into(),
            _ => return None,
        };
        Some(&text[..text.len() - text.trim_start().len() + tag.len()])
    }

    fn after_question(&self, input: Input) -> Option<String> {
        let text = self
            .template
            .render(&input)
            .or_else(|_| self.template.render(&Input { tools: &[], ..input }));
        Some(text.ok()?.rsplit_once(&Sample::text(0))?.1.into())
    }

    /// Some templates show reasoning only beside a call. `opening` follows a question.
    fn thought(&self, frame: &mut Frame, opening: &str) -> Option<ThinkingTags> {
        let thinking = |all: &mut Vec<Message>| all[1].reasoning = Some(REASONING.into());
        let mut samples =
            [Answer, Call].into_iter().map(|turn| Sample::of(&[User, turn]).changed(thinking));
        let written =
            samples.find_map(|sample| self.write(&sample).filter(|it| it.contains(REASONING)))?;
        let (before, after) = written.split_once(REASONING)?;
        let mut header = self.common_start(&[before, &frame.header]);
        if before[header.len()..].trim().is_empty() {
            // Every reply has a thought, if only an empty one.
            let text = header.trim_end();
            let atoms = self.atoms(text);
            let mut lasts =
                [3, 1].into_iter().map(|count| atoms[atoms.len().saturating_sub(count)..].concat());
            header = text.strip_suffix(&lasts.find(|last| {
                self.first_tag(last) == Some(last) && !last.contains("assistant")
            })?)?;
        }
        let between = after.split(&Sample::text(1)).next()?;
        let end = self.first_tag(between).unwrap_or(between.trim_end());
        let rest = &between[end.len()..];
        let space = &rest[..rest.len() - rest.trim_start().len()];

        let asked = self.write(&Sample::of(&[User])).unwrap_or_default();
        let own_opening = opening[self.common_start(&[opening, &asked]).len()..].trim();
        if rest.trim_start().starts_with(own_opening) {
            frame.gap = own_opening.into();
        }
        let space = if space.contains('\n') { space } else { "" };
        let tags =
            ThinkingTags { start: before[header.len()..].into(), end: [end, space].concat() };
        frame.header = header.into();
        (!tags.end.trim().is_empty()).then_some(tags)
    }
}

impl Frame {
    /// What the model writes of a turn, after any thought.
    pub fn body<'t>(&self, turn: &'t str) -> &'t str {
        let shared = turn.chars().zip(self.header.chars()).take_while(|(own, other)| own == other);
        let body = &turn[shared.map(|(own, _)| own.len_utf8()).sum()..];
        let Some((start, end)) = self.thinking.as_ref().map(ThinkingTags::trimmed) else {
            return body;
        };
        let opened = body.trim_start().strip_prefix(start);
        match opened.unwrap_or(body).trim_start().strip_prefix(end) {
            Some(rest) => rest.strip_prefix(&self.gap).unwrap_or(rest),
            None => opened.unwrap_or(body),
        }
    }
}

impl ThinkingTags {
    pub fn trimmed(&self) -> (&str, &str) {
        (self.start.trim(), self.end.trim())
    }
}

fn is_word(atom: &str) -> bool {
    atom.starts_with(char::is_alphabetic)
}
