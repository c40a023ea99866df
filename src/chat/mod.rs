//! Messages to tokens; and tokens back to text, reasoning and tool calls.
//!
//! `probe` tries a template once, `repair` fits each chat to what it found, and `conversation`
//! renders that. `wanted` gives the reply its `format`, `guide` holds it to that, and `output`
//! reads it.

mod call_rules;
mod call_style;
mod conversation;
mod encoded;
mod format;
mod gbnf;
mod guide;
mod images;
mod input;
mod landmarks;
mod length;
mod markup;
mod memo;
mod output;
mod probe;
mod prompt;
mod recall;
mod renderer;
mod repair;
mod reply;
mod report;
mod schema;
mod syntax;
mod token_cache;
mod wanted;

pub use conversation::Conversations;
pub use encoded::Encoded;
pub use guide::{Guide, Said};
pub use landmarks::Landmarks;
pub use length::LengthLimit;
pub use output::Output;
pub use prompt::Tokenizer;
pub use recall::Sampled;
pub use reply::ReplyText;
