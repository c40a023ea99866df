//! A prompt as tokens, with all that the reply to it needs.

use super::format::Format;
use super::landmarks::Landmarks;
use super::recall::Turn;
use crate::protocol::Token;

#[derive(Default)]
pub struct Encoded {
    pub tokens: Vec<Token>,
    pub landmarks: Landmarks,
    pub format: Format,
    /// For a chat, how to remember the reply for the next turn.
    pub turn: Option<Turn>,
    /// How many of an infill's other files did not fit.
    pub files_left_out: usize,
}
