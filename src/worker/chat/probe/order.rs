//! Which turn a template lets follow which.

use super::sample::{Sample, Turn};
use crate::shared::protocol::{Message, Role};
use crate::worker::chat::template::Template;

pub struct Order {
    /// The first of a pair is `None` at the start of a chat.
    accepted: Vec<(Option<Turn>, Turn)>,
    /// It shows a system message in mid-conversation where it stands.
    pub keeps_late_system: bool,
    /// It shows the system prompt only while the last message is the user's.
    pub forgets_system: bool,
    /// The turns whose messages may not be empty.
    pub refuses_empty: Vec<Turn>,
}

impl Turn {
    pub const ALL: [Self; 5] = [Self::System, Self::User, Self::Answer, Self::Call, Self::Result];

    pub fn of(message: &Message) -> Self {
        match message.role {
            Role::System => Self::System,
            Role::User => Self::User,
            Role::Assistant if message.tool_calls.is_empty() => Self::Answer,
            Role::Assistant => Self::Call,
            Role::Tool => Self::Result,
        }
    }

    /// The usual chat that ends with it.
    fn way_in(self) -> &'static [Self] {
        match self {
            Self::System => &[Self::System],
            Self::User => &[Self::User],
            Self::Answer => &[Self::User, Self::Answer],
            Self::Call => &[Self::User, Self::Call],
            Self::Result => &[Self::User, Self::Call, Self::Result],
        }
    }

    /// The usual way from it to the next question.
    fn way_on(self) -> &'static [Self] {
        match self {
            Self::System | Self::Answer => &[Self::User],
            Self::User | Self::Result => &[Self::Answer, Self::User],
            Self::Call => &[Self::Result, Self::Answer, Self::User],
        }
    }
}

impl Order {
    pub fn of(template: &Template) -> Self {
        use Turn::{Answer, Call, System, User};
        let before = [None].into_iter().chain(Turn::ALL.map(Some));
        let pairs = before.flat_map(|before| Turn::ALL.map(|turn| (before, turn)));
        let accepted: Vec<_> =
            pairs.filter(|&(before, turn)| accepts(template, before, turn)).collect();
        let places = |turns: &[Turn]| Sample::of(turns).places(template, turns.len());
        let in_order = |turns: &[Turn]| places(turns).is_some_and(|places| places.is_sorted());
        let chat = [System, User, Answer, User];
        let refuses_empty = |turn: &Turn| {
            let turns = [turn.way_in(), turn.way_on()].concat();
            let emptied =
                Sample::of(&turns).changed(|all| all[turn.way_in().len() - 1].content.clear());
            Sample::of(&turns).render(template).is_some() && emptied.render(template).is_none()
        };
        Self {
            keeps_late_system: in_order(&[System, User, Answer, System, User])
                && in_order(&[System, User, System, Answer, User])
                && (!accepted.contains(&(Some(Call), Turn::Result))
                    || in_order(&[User, Call, Turn::Result, System, Answer, User])),
            forgets_system: places(&chat).is_some() && places(&chat[..3]).is_none(),
            refuses_empty: [System, User, Answer, Turn::Result]
                .into_iter()
                .filter(refuses_empty)
                .collect(),
            accepted,
        }
    }

    pub fn accepts(&self, before: Option<Turn>, turn: Turn) -> bool {
        self.accepted.contains(&(before, turn))
    }
}

/// The pair must be shown whole with tools and without, whether the chat ends there or goes on.
/// Otherwise it would be repaired at one turn and not at the next.
fn accepts(template: &Template, before: Option<Turn>, turn: Turn) -> bool {
    let ending = [before.map_or(&[][..], Turn::way_in), &[turn]].concat();
    let going_on = [&ending[..], turn.way_on()].concat();
    let needs_tools = Sample::of(&[Turn::User]).without_tools().render(template).is_none();
    let is_shown = |turns: &[Turn]| {
        let shows = |sample: Sample| sample.places(template, turns.len()).is_some();
        shows(Sample::of(turns)) && (needs_tools || shows(Sample::of(turns).without_tools()))
    };
    // Llama 3 takes whatever comes first for the user's.
    let is_mistaken = || {
        let as_user = Sample::of(&going_on).changed(|all| all[ending.len() - 1].role = Role::User);
        as_user.render(template) == Sample::of(&going_on).render(template)
    };
    is_shown(&going_on)
        && (turn == Turn::System || is_shown(&ending))
        && !(turn == Turn::Answer && is_mistaken())
}
