//! Messages to tokens; and tokens back to text, reasoning and tool calls.

mod adapt;
mod control;
mod conversation;
mod format;
mod guide;
mod landmarks;
mod output;
mod prompt;
mod recall;
mod reply;

pub use guide::Guide;
pub use output::Output;
pub use prompt::{Encoded, Encoder};
pub use recall::Sampled;
pub use reply::ReplyText;
