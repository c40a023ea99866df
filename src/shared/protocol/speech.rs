//! A request to turn speech into text, and its replies.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{StreamEvent, Token, Usage};

/// Its first reply says that the worker has opened the file. `Transcribed`s follow.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Transcribe {
    pub file: PathBuf,
    /// A code or a name. Without one, the first speech decides.
    pub language: Option<String>,
    /// Text that the speech is taken to follow, which sets its spelling and style.
    pub prompt: String,
    /// Into English.
    pub translates: bool,
    pub wants_timestamps: bool,
    pub temperature: f32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Transcribed {
    Segment(Segment),
    Finished { language: String, seconds: f64, usage: Box<Usage> },
}

/// Sent to clients under these names, which are OpenAI's. Times are in seconds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Segment {
    pub id: usize,
    /// Where its window begins, in hundredths of a second.
    pub seek: usize,
    pub start: f64,
    pub end: f64,
    pub text: String,
    pub tokens: Vec<Token>,
    // These are of its whole window.
    pub temperature: f32,
    pub avg_logprob: f32,
    pub compression_ratio: f32,
    pub no_speech_prob: f32,
}

impl StreamEvent for Transcribed {
    fn final_usage(&self) -> Option<&Usage> {
        if let Self::Finished { usage, .. } = self { Some(usage) } else { None }
    }
}
