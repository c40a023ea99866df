//! Messages to tokens; and tokens back to text, reasoning and tool calls.
//!
//! `probe` tries a template once, `repair` fits each chat to what it found, and `conversation`
//! renders that. `wanted` gives the reply its `format`, `guide` holds it to that, and `output`
//! reads it.

mod call_rules;
mod call_style;
mod conversation;
mod format;
mod gbnf;
mod guide;
mod input;
mod landmarks;
mod markup;
mod output;
mod probe;
mod prompt;
mod recall;
mod repair;
mod reply;
mod report;
mod room;
mod schema;
mod syntax;
mod wanted;

pub use conversation::Conversations;
pub use guide::{Guide, Said};
pub use landmarks::Landmarks;
pub use output::Output;
pub use prompt::{Encoded, Tokenizer};
pub use recall::Sampled;
pub use reply::ReplyText;
pub use room::Room;
