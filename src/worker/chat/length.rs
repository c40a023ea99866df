//! Refuses a text that is far too long for the context, without tokenising all of it.

use crate::shared::llama::Vocab;
use crate::shared::protocol::Error;

/// A text with no more bytes than this for each token of the context is simply tokenised.
const BYTES_PER_TOKEN: usize = 8;
const PIECE_BYTES: usize = 16 << 10;
/// More than a cut between two pieces can add to their tokens.
const SLACK_PER_PIECE: usize = 64;

#[derive(Clone, Copy)]
pub struct LengthLimit {
    /// The request's field that holds the prompt.
    pub field: &'static str,
    pub context: usize,
    /// The length up to which an infill's other files are taken.
    pub for_files: usize,
}

impl LengthLimit {
    pub const UNLIMITED: Self =
        Self { field: "prompt", context: usize::MAX, for_files: usize::MAX };

    /// For texts that will all be part of the prompt. Its work is bounded by the context's size, and
    /// what it lets pass may still be too long.
    pub fn check(self, texts: &[&str], vocab: &Vocab) -> Result<(), Error> {
        let bytes: usize = texts.iter().map(|text| text.len()).sum();
        if bytes <= self.context.saturating_mul(BYTES_PER_TOKEN).max(16 * PIECE_BYTES) {
            return Ok(());
        }
        let mut read = 0;
        let mut tokens = 0;
        let mut slack = 0;
        for piece in texts.iter().flat_map(|text| pieces(text)) {
            let count = vocab.encode(piece, false).len();
            read += piece.len();
            tokens += count;
            slack += SLACK_PER_PIECE.min(count);
            if tokens - slack > self.context {
                let estimate = (tokens as f64 * bytes as f64 / read as f64) as usize;
                let mut error = Error::context_exceeded(self.field, estimate, self.context);
                error.message = error.message.replace("the prompt has", "the prompt has about");
                return Err(error);
            }
        }
        Ok(())
    }
}

fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = (PIECE_BYTES..text.len()).find(|&at| text.is_char_boundary(at));
        let (piece, rest) = text.split_at(end.unwrap_or(text.len()));
        text = rest;
        (!piece.is_empty()).then_some(piece)
    })
}
