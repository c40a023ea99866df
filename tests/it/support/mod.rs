//! Tiny models, a home for each test, servers, and a mock of the hub.

pub mod architectures;
pub mod card;
pub mod checkpoints;
pub mod companions;
pub mod evo2;
#[allow(dead_code, reason = "the tests write no lists of bytes")]
#[path = "../../../src/shared/models/gguf.rs"]
mod gguf;
pub mod heads;
mod home;
pub mod hub;
mod machine;
pub mod mixtures;
mod models;
pub mod pytorch;
mod replies;
mod scripts;
mod server;
pub mod sound;
pub mod speaker;
pub mod templates;
pub mod tools;
pub mod vocab;

use std::time::{Duration, Instant};

pub use serde_json::{Value, json};

pub use self::home::Home;
pub(crate) use self::machine::on_each_machine;
pub use self::machine::{CARD_MIB, Machine};
pub use self::models::{Family, Tiny};
pub use self::replies::*;
pub use self::server::{Server, Stream, status_kib};

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A count that an environment variable may raise, for a longer run than the usual one.
pub fn scale(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |count| count.parse().unwrap())
}

/// Runs `act` on every item at the same time.
pub fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    act: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let act = &act;
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(move || act(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}

#[track_caller]
pub fn assert_within(share: f64, actual: u64, expected: u64) {
    let off_by = actual.abs_diff(expected) as f64;
    assert!(off_by <= share * expected as f64, "{actual} is not within {share} of {expected}");
}

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

#[track_caller]
pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

/// `base` with the fields of `more`.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}
