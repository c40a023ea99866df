//! The smallest words.

/// An entry of the vocabulary. A prompt, which may have images too, is made of `PromptCell`s.
pub type Token = i32;

/// Pairs a command with the events that answer it. The log has it in 16 hexadecimal digits.
pub type RequestId = u64;

pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
