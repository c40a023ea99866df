//! Runs the parser of replies under libFuzzer: `cargo +nightly fuzz run parser`.

#![no_main]

// The rest of the program uses what this does not.
#[allow(dead_code, unused_imports)]
#[path = "../src/worker/chat/parser/mod.rs"]
mod parser;

libfuzzer_sys::fuzz_target!(|script: &[u8]| parser::trial::assert_loses_nothing(script));
