//! Messages to tokens, and tokens back to text.

mod control;
mod prompt;
mod reply;

pub use prompt::{Encoded, Encoder};
pub use reply::ReplyText;
