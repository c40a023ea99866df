//! Messages to tokens; and tokens back to text, reasoning and tool calls.
//!
//! `probe` tries a `template` once, `repair` fits each chat to what it found, and `conversation`
//! renders that. `wanted` gives the reply its `guidance`, with the `grammar` of its calls. `guide`
//! holds it to that, while `parser` reads it and `output` hands it out.

mod branch;
mod call_style;
mod conversation;
mod encoded;
mod gbnf;
mod grammar;
mod guidance;
mod guide;
mod images;
mod landmarks;
mod length;
mod lexicon;
mod markup;
mod memo;
mod opening;
mod output;
mod pair;
mod parser;
mod probe;
mod prompt;
mod recall;
mod recent;
mod repair;
mod report;
mod schema;
mod stops;
mod syntax;
mod template;
mod token_cache;
mod wanted;

pub use self::recent::Recent;
pub use conversation::ChatEncoder;
pub use encoded::Encoded;
pub use guide::Guide;
pub use landmarks::Landmarks;
pub use length::LengthLimit;
pub use lexicon::Lexicon;
pub use output::Output;
pub use parser::ParseEvent;
pub use prompt::{Tokenizer, WAY_OUT};
pub use recall::Sampled;
pub use stops::ReplyText;
pub use template::CHATML;
