//! Watches reasoning and answers for the markup that ends them, and for what begins the next section.

use super::Place;
use super::format::{Opening, ReplyFormat};
use super::pattern::{Byte, Fit, Found, Origin, Part, Pattern, Setting};

pub struct Lookout<'a> {
    pub format: &'a ReplyFormat,
    /// Of the tools that may be called.
    pub names: &'a [String],
    pub place: Place,
    /// The section's opening came in pieces.
    pub is_spelled: bool,
    /// A call here would be doubted, and so counts only once its opening is whole.
    pub would_doubt: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Enter(Place),
    Call,
    /// Markup that means nothing here.
    Stray,
}

pub enum Seen {
    Unsure,
    /// So many of the first bytes are text.
    Text(usize),
    Sign(Sign, Found),
}

impl Lookout<'_> {
    /// What `bytes` begin with. Of several signs the longest counts, so it waits while any may
    /// still come, unless these are the last bytes.
    pub fn at(&self, bytes: &[Byte], is_last: bool) -> Seen {
        let mut longest: Option<(Sign, Found)> = None;
        let mut may_grow = false;
        let mut may_be_other = false;
        for (pattern, sign) in self.signs() {
            let is_closing = sign == Sign::Enter(Place::Between);
            let fit = pattern.fit(bytes, self.setting(is_closing && self.is_spelled));
            may_be_other |= !matches!(fit, Fit::No) && !pattern.parts.contains(&Part::Any);
            match fit {
                Fit::No => {}
                Fit::SoFar => may_grow = true,
                Fit::Whole(found) => {
                    if longest.as_ref().is_none_or(|(_, other)| other.length < found.length) {
                        longest = Some((sign, found));
                    }
                }
            }
        }
        let mut text = 1;
        for opening in self.call_openings() {
            let fit = opening.pattern.fit(bytes, self.setting(false));
            let is_told = !may_be_other && !self.would_doubt && self.tells(opening, &fit, bytes);
            match fit {
                Fit::Whole(found) => return Seen::Sign(Sign::Call, found),
                _ if is_told => return Seen::Sign(Sign::Call, Found::default()),
                Fit::SoFar => may_grow = true,
                // A shorter opening must not be found inside one that is only spelled.
                Fit::No
                    if self.format.calls.openings.iter().any(|other| other.is_end_of(opening)) =>
                {
                    match opening.pattern.fit(bytes, self.setting(true)) {
                        Fit::Whole(found) => text = found.length,
                        Fit::SoFar => may_grow = true,
                        Fit::No => {}
                    }
                }
                Fit::No => {}
            }
        }
        match longest {
            _ if may_grow && !is_last => Seen::Unsure,
            Some((sign, found)) => Seen::Sign(sign, found),
            None => Seen::Text(text),
        }
    }

    /// The length of the thought's closing, if `bytes` end with one.
    pub fn closing_at_end_of(&self, bytes: &[Byte]) -> Option<usize> {
        self.format.thought.closings.iter().find_map(|closing| {
            let length = closing.lead().len();
            let end = &bytes[bytes.len().checked_sub(length)?..];
            matches!(closing.fit(end, self.setting(self.is_spelled)), Fit::Whole(_))
                .then_some(length)
        })
    }

    fn setting(&self, may_be_spelled: bool) -> Setting<'_> {
        let is_only_markup = self.format.is_framed && self.place == Place::Between;
        Setting { names: self.names, keys: &[], may_be_spelled: may_be_spelled || is_only_markup }
    }

    fn signs(&self) -> impl Iterator<Item = (&Pattern, Sign)> {
        use Place::{Answer, Between, Thought};
        let ReplyFormat { thought, answer, gaps, .. } = self.format;
        // No sentence mentions a marker with a word after it, and Gemma 4 writes its own after answers too.
        let opening = thought.openings.first().map(|first| &first.parts[..]);
        let is_unmistakable = matches!(opening, Some([Part::Marker { .. }, _, ..]));
        let thinks_in_answers = self.place == Answer && is_unmistakable && !self.format.is_framed;
        let is_between = self.place == Between;
        let all = [
            (&thought.openings, Sign::Enter(Thought), is_between || thinks_in_answers),
            (&thought.closings, Sign::Enter(Between), is_between || self.place == Thought),
            (&thought.closings, Sign::Stray, thinks_in_answers),
            (&answer.openings, Sign::Enter(Answer), is_between),
            (&answer.closings, Sign::Enter(Between), self.place == Answer),
            (gaps, Sign::Enter(Between), is_between),
        ];
        let here = all.into_iter().filter(|(_, _, is_here)| *is_here);
        here.flat_map(|(patterns, sign, _)| patterns.iter().map(move |pattern| (pattern, sign)))
    }

    fn call_openings(&self) -> impl Iterator<Item = &Opening> {
        let may_stand = |opening: &&Opening| {
            !self.names.is_empty() && (opening.follows_text || self.place == Place::Between)
        };
        self.format.calls.openings.iter().filter(may_stand)
    }

    /// Whether the start of an opening shows that a call is meant. From there on the grammar steers,
    /// so that a model which invents a tool is brought to a real one.
    fn tells(&self, opening: &Opening, fit: &Fit, bytes: &[Byte]) -> bool {
        let length = || bytes.iter().filter(|byte| !byte.is_space()).count();
        match (fit, opening.telling_length()) {
            (Fit::SoFar, Some(telling)) => length() >= telling,
            (Fit::SoFar, None) => {
                self.format.is_framed
                    && opening.lead_length() > 0
                    && length() >= opening.lead_length()
            }
            (Fit::No, Some(telling)) => {
                let Some((last, lead)) = bytes.split_last() else { return false };
                let begins_name = last.origin == Origin::Text
                    && (last.value.is_ascii_alphanumeric() || !last.value.is_ascii());
                begins_name
                    && length() == telling
                    && telling > opening.lead_length()
                    && matches!(opening.pattern.fit(lead, self.setting(false)), Fit::SoFar)
            }
            _ => false,
        }
    }
}
