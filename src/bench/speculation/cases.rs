//! The kinds of text that speculation is measured on.

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::bench::text;
use crate::shared::llama::{Header, WeightsFile};
use crate::shared::protocol::{Chat, Message, PromptInput, Role, Rules, Settings};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Case {
    /// Free prose
    Open,
    Summary,
    /// Renames a variable in a function
    CodeEdit,
    /// Copies a list exactly
    Repetitive,
    /// Copies a list without its numbers
    ListEdit,
    /// Fills in a JSON schema that is mostly fixed keys
    Form,
    /// Writes a function from its description
    Code,
    /// Writes down the speech of --audio
    Transcription,
}

/// What a model can be asked.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    /// It has no template, and continues a text.
    Base,
    T5,
    Whisper,
}

const TOPICS: [&str; 8] = [
    "a lighthouse keeper",
    "the first winter on Mars",
    "a lost dog",
    "an old piano",
    "a mountain village",
    "a forgotten library",
    "two rival bakers",
    "a night train",
];

const CHORES: [&str; 18] = [
    "Water the tomatoes before the sun reaches the greenhouse.",
    "Return three overdue books to the library on Mill Street.",
    "Ask Maria whether she still needs the folding ladder.",
    "Replace the battery in the smoke alarm upstairs.",
    "Buy flour, eggs and a small jar of honey at the market.",
    "Send photographs from the wedding to Uncle Peter.",
    "Oil the bicycle chain and check both brakes.",
    "Book a dentist appointment for early next month.",
    "Sweep fallen leaves off the path behind the garage.",
    "Pay the electricity bill, which is due on Friday.",
    "Take old newspapers and glass bottles to be recycled.",
    "Find out when the last train leaves for the coast.",
    "Sew a new button onto my grey winter coat.",
    "Write a short note to thank our neighbours for dinner.",
    "Defrost the freezer while it is nearly empty.",
    "Measure the kitchen window for a wooden blind.",
    "Practise the second movement slowly with a metronome.",
    "Back up every file on the laptop to a spare disk.",
];

const FORM_KEYS: [&str; 12] = [
    "needs_a_trip_to_town",
    "costs_money",
    "can_wait_until_next_week",
    "depends_on_the_weather",
    "requires_help_from_a_neighbour",
    "takes_longer_than_an_hour",
    "has_a_fixed_deadline",
    "needs_tools_from_the_garage",
    "is_suitable_for_children",
    "repeats_every_month",
    "involves_a_telephone_call",
    "can_be_done_after_dark",
];

const CODE: &str = r#"def summarise(items, limit):
    total = 0
    largest = None
    skipped = []
    for item in items:
        if item.price is None or item.quantity <= 0:
            skipped.append(item.name)
            continue
        cost = item.price * item.quantity
        total += cost
        if largest is None or cost > largest.price * largest.quantity:
            largest = item
    if total > limit:
        raise ValueError(f"the order costs {total}, which is over {limit}")
    return {"total": total, "largest": largest, "skipped": skipped}
"#;

const STUB: &str = r#"def merge_sorted(left, right):
    """Merge two sorted lists into one sorted list."""
"#;

impl Kind {
    pub fn of(settings: &Settings) -> Result<Self> {
        let has_template = || {
            Ok(settings.chat_template.is_some()
                || !Header::read(&settings.weights)?.chat_template.is_empty())
        };
        match WeightsFile::open(&settings.weights)? {
            Some(file) => Ok(if file.is_whisper { Self::Whisper } else { Self::T5 }),
            None => has_template().map(|has_one| if has_one { Self::Chat } else { Self::Base }),
        }
    }

    pub fn cases(self) -> Vec<Case> {
        let suits = |case: &Case| match self {
            Self::Chat | Self::Base => *case != Case::Transcription,
            // Its vocabulary has neither line breaks nor braces.
            Self::T5 => matches!(case, Case::Open | Case::Summary),
            Self::Whisper => *case == Case::Transcription,
        };
        Case::value_variants().iter().copied().filter(suits).collect()
    }
}

impl Case {
    /// The prompt for a model that is better served by plain text than by a chat.
    pub fn opening(self, kind: Kind, seed: u64) -> Option<String> {
        let topic = TOPICS[seed as usize % TOPICS.len()];
        Some(match (kind, self) {
            (Kind::Base, Self::Open) => format!("This is the story of {topic}."),
            (Kind::Base, Self::Summary) => format!("{}\n\nTL;DR:", text::prose(200, seed)),
            (Kind::Base, Self::Code) => STUB.into(),
            _ => return None,
        })
    }

    /// The prompt and, for an edit, the one right reply. That is enforced, so that every model is
    /// timed on the same text, even one too small to do as it is told.
    pub fn task(self, seed: u64) -> (PromptInput, Option<Rules>) {
        let list = |skipped: usize, count, numbered: bool| {
            let line = |(at, line)| {
                if numbered { format!("{}. {line}\n", at + 1) } else { format!("{line}\n") }
            };
            CHORES
                .iter()
                .cycle()
                .skip(seed as usize + skipped)
                .take(count)
                .enumerate()
                .map(line)
                .collect::<String>()
        };
        let exactly = |text: &str| Some(Rules::Gbnf(format!("root ::= {}", json!(text))));
        let copy = |order: &str, numbered| {
            let ask = |skipped, count| format!("{order}\n\n{}", list(skipped, count, true));
            (
                vec![ask(0, 3), list(0, 3, numbered).trim().into(), ask(3, 15)],
                exactly(list(3, 15, numbered).trim()),
            )
        };
        let (turns, result) = match self {
            Self::Code => (vec![format!("Complete this function:\n\n```python\n{STUB}```")], None),
            Self::Open | Self::Transcription => (
                vec![format!("Write a long story about {}.", TOPICS[seed as usize % TOPICS.len()])],
                None,
            ),
            Self::Summary => (
                vec![format!("{}\n\nSummarise this log in one paragraph.", text::prose(200, seed))],
                None,
            ),
            Self::CodeEdit => {
                let code = format!("```python\n{CODE}```");
                (
                    vec![format!(
                        "Rename `total` to `amount`, and repeat the whole function:\n\n{code}"
                    )],
                    exactly(&code.replace("total", "amount")),
                )
            }
            Self::Repetitive => copy("Copy this list exactly.", true),
            Self::ListEdit => copy("Copy this list without the numbers.", false),
            Self::Form => {
                let keys: Value =
                    FORM_KEYS.into_iter().map(|key| (key, json!({"type": "boolean"}))).collect();
                let schema = json!({"type": "object", "properties": keys, "required": FORM_KEYS});
                (
                    vec![format!("Describe this chore as JSON: {}", list(0, 1, false))],
                    Some(Rules::Schema(schema)),
                )
            }
        };
        let roles = [Role::User, Role::Assistant].into_iter().cycle();
        let messages = roles.zip(turns).map(|(role, text)| Message::new(role, text));
        (PromptInput::Chat(Chat { messages: messages.collect(), ..Chat::default() }), result)
    }
}
