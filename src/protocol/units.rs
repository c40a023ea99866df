//! The smallest words.

pub type Token = i32;

/// Pairs a command with the events that answer it.
pub type RequestId = u64;

pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
