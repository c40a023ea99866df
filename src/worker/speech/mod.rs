//! From a file of sound to text, by Whisper's rules.
//!
//! `audio` decodes the file, `transcriber` cuts that into windows of 30 seconds, `spectrogram` makes
//! each a source for the encoder, and `window` chooses the tokens of the reply to it.

mod audio;
mod codecs;
mod languages;
mod segments;
mod spectrogram;
mod transcriber;
mod vocabulary;
mod window;

pub use self::audio::is_reading_thread;
pub use self::transcriber::{Transcriber, Whisper};

/// Samples a second, in one channel.
const RATE: usize = 16_000;
/// The samples from one of the encoder's positions, or timestamps, to the next.
const TICK: usize = RATE / 50;

fn seconds(samples: usize) -> f64 {
    (samples as f64 * 1e3 / RATE as f64).round() / 1e3
}
