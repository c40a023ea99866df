//! A prompt as tokens, with all that the reply to it needs.

use std::ops::Range;
use std::sync::Arc;

use super::guidance::Guidance;
use super::images::Pictures;
use super::landmarks::Landmarks;
use super::recall::Turn;
use crate::shared::protocol::{Label, PromptCell};

#[derive(Default)]
pub struct Encoded {
    pub cells: Vec<PromptCell>,
    pub media: Vec<Range<usize>>,
    pub label: Label,
    pub runs_alone: bool,
    /// A step finds an image's tiles only while this lives.
    pub _pictures: Pictures,
    pub landmarks: Landmarks,
    pub guidance: Arc<Guidance>,
    /// For a chat, how to remember the reply for the next turn.
    pub turn: Option<Turn>,
    /// How many of an infill's other files did not fit.
    pub files_left_out: usize,
}
