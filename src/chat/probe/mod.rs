//! What a template accepts and what it shows, found once by rendering small chats.

mod order;
mod sample;
mod tools;

pub use self::order::Order;
pub use self::sample::{Sample, Turn};
pub use self::tools::{Calls, TextBeforeCalls, ToolSupport};
use super::input::{Ending, Input};
use crate::llama::{Derived, Template};
use crate::protocol::{Message, Role};

/// From the least to the most.
pub const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

pub struct Probe {
    /// The form of its reply to a lone question, unless it refuses even that.
    pub reply: Derived,
    pub leads: Leads,
    pub order: Order,
    pub tools: ToolSupport,
    /// The efforts that it accepts, if it refuses any.
    pub efforts: Option<Vec<&'static str>>,
}

/// What a format such as gpt-oss's has between the parts of a reply. Most have nothing.
#[derive(Default)]
pub struct Leads {
    /// Whatever follows reasoning begins with this.
    pub after_thinking: String,
    /// The text of an answer follows this.
    pub answer: String,
}

impl Probe {
    pub fn of(template: &Template) -> Self {
        let question = [Message::new(Role::User, "question?")];
        let asked = Input::of(&question, &[]);
        let reply = template.derive(&asked).unwrap_or_default();
        let accepts =
            |effort: &str| template.render(&asked.clone().with("reasoning_effort", effort)).is_ok();
        Self {
            leads: Leads::of(template, &reply).unwrap_or_default(),
            order: Order::of(template),
            tools: ToolSupport::of(template),
            efforts: (!accepts("unheard of"))
                .then(|| EFFORTS.into_iter().filter(|effort| accepts(effort)).collect()),
            reply,
        }
    }
}

impl Leads {
    fn of(template: &Template, reply: &Derived) -> Option<Self> {
        let reasoning = Some("reasoning?".into());
        let begun = Message { reasoning, ..Message::new(Role::Assistant, "answer?") };
        let chat = [Message::new(Role::User, "question?"), begun];
        let input = Input { ending: Ending::Continued, ..Input::of(&chat, &[]) };
        let opening = template.derive(&input).ok()?.opening;
        let after_tag = opening.split_once(reply.thinking_tags()?.1)?.1;
        let between = after_tag.strip_suffix("answer?")?.trim();
        let after_thinking = if between.starts_with(&reply.opening) { &reply.opening } else { "" };
        let answer = between[after_thinking.len()..].into();
        Some(Self { after_thinking: after_thinking.into(), answer })
    }
}
