//! Messages to tokens; and tokens back to text, reasoning and tool calls.

mod adapt;
mod call_style;
mod control;
mod conversation;
mod format;
mod guide;
mod input;
mod landmarks;
mod output;
mod probe;
mod prompt;
mod recall;
mod reply;

pub use guide::Guide;
pub use output::Output;
pub use prompt::{Encoded, Encoder};
pub use recall::Sampled;
pub use reply::ReplyText;
