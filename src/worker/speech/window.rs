//! One try at the text of one window: which token may follow which, and how sure the model was.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::vocabulary::Vocabulary;
use crate::shared::protocol::{PromptCell, Sampling, Token};
use crate::worker::sampling::{Sampler, log_sum_exp};

/// A window's first timestamp is within a second of its start.
const LATEST_START: usize = 50;

pub struct Attempt {
    /// The prompt and the task, and then the reply.
    pub tokens: Vec<Token>,
    /// Where the reply begins.
    pub opening: usize,
    pub temperature: f32,
    has_timestamps: bool,
    sampler: Sampler,
    logprob_sum: f32,
    pub has_ended: bool,
}

impl Attempt {
    pub fn new(opening: Vec<Token>, has_timestamps: bool, temperature: f32) -> Self {
        let sampling = Sampling {
            temperature: Some(temperature),
            top_k: Some(0),
            top_p: Some(1.0),
            min_p: Some(0.0),
            ..Sampling::default()
        };
        Self {
            opening: opening.len(),
            tokens: opening,
            temperature,
            has_timestamps,
            // A file gives the same text every time.
            sampler: Sampler::new(sampling, Vec::new(), 0),
            logprob_sum: 0.0,
            has_ended: false,
        }
    }

    /// Without the token that ends it.
    pub fn reply(&self) -> &[Token] {
        &self.tokens[self.opening..]
    }

    /// Returns the token that it took.
    pub fn take(&mut self, logits: &[f32], vocabulary: &Vocabulary) -> Token {
        let allowed = self.allowed(logits, vocabulary);
        let token = self
            .sampler
            .sample(&allowed[..].into(), PromptCell::of_text(&self.tokens))
            .unwrap_or(vocabulary.end);
        self.logprob_sum += (allowed[token as usize] - log_sum_exp(&allowed)).max(-99.0);
        self.has_ended = token == vocabulary.end;
        self.tokens.extend((!self.has_ended).then_some(token));
        token
    }

    pub fn mean_logprob(&self) -> f32 {
        self.logprob_sum / (self.reply().len() + 1) as f32
    }

    /// It is high for a text that repeats itself.
    pub fn compression_ratio(&self, vocabulary: &Vocabulary) -> f32 {
        let text = vocabulary.decode(self.reply());
        let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
        let packed = zlib.write_all(text.as_bytes()).and_then(|()| zlib.finish());
        text.len() as f32 / packed.expect("writing to memory cannot fail").len() as f32
    }

    fn allowed(&self, logits: &[f32], vocabulary: &Vocabulary) -> Vec<f32> {
        let end = vocabulary.end as usize;
        let timestamps = vocabulary.timestamps as usize;
        let mut allowed = logits.to_vec();
        let mut forbid = |tokens: std::ops::Range<usize>| allowed[tokens].fill(f32::NEG_INFINITY);
        forbid(end + 1..if self.has_timestamps { timestamps } else { logits.len() });
        let blank = self
            .reply()
            .is_empty()
            .then(|| [vocabulary.encode(" "), vec![vocabulary.end]].concat());
        for &token in vocabulary.suppressed.iter().chain(blank.iter().flatten()) {
            forbid(token as usize..token as usize + 1);
        }
        if !self.has_timestamps {
            return allowed;
        }
        // Timestamps never go back, and come in pairs: one closes a segment and the next opens one.
        let is_time = |token: Token| token >= vocabulary.timestamps;
        let latest = self.reply().iter().copied().rfind(|&token| is_time(token));
        let latest = latest.map_or(timestamps, |token| token as usize);
        match *self.reply() {
            [] => [0..timestamps, timestamps + LATEST_START + 1..logits.len()]
                .into_iter()
                .for_each(forbid),
            [.., before, last] if is_time(last) && !is_time(before) => {
                [0..end, timestamps..latest].into_iter().for_each(forbid)
            }
            [.., last] if is_time(last) => forbid(timestamps..logits.len()),
            _ => forbid(timestamps..latest + 1),
        }
        // The chance of a timestamp is spread over many tokens, so it counts as one.
        let (text, times) = allowed.split_at_mut(timestamps);
        if log_sum_exp(times) > text.iter().copied().fold(f32::NEG_INFINITY, f32::max) {
            text.fill(f32::NEG_INFINITY);
        }
        allowed
    }
}
