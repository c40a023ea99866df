//! Made-up prose for prompts: any length, the same for the same seed, and not repetitive.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const WHO: [&str; 10] = [
    "The keeper",
    "A young pilot",
    "The harbour master",
    "Her brother",
    "An old surveyor",
    "The night crew",
    "One passenger",
    "The ship's cook",
    "A visiting engineer",
    "The clerk",
];
const DID: [&str; 10] = [
    "repaired",
    "counted",
    "described",
    "carried away",
    "inspected",
    "painted",
    "forgot about",
    "ordered",
    "measured",
    "argued about",
];
const WHAT: [&str; 10] = [
    "the brass lamp",
    "a crate of charts",
    "the spare anchor",
    "several barrels of oil",
    "the tide tables",
    "a broken winch",
    "the eastern stairs",
    "two letters from the mainland",
    "the fog signal",
    "a coil of new rope",
];
const WHEN: [&str; 8] = [
    "before the storm arrived",
    "while the others slept",
    "soon after sunrise",
    "although nobody had asked",
    "as the ferry left",
    "because the inspector was due",
    "during a long, calm afternoon",
    "and wrote it all down",
];

/// At least `words` words.
pub fn prose(words: usize, seed: u64) -> String {
    const FEWEST_IN_A_SENTENCE: usize = 8;
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut text = String::new();
    for sentence in 0..words.div_ceil(FEWEST_IN_A_SENTENCE) {
        if sentence % 6 == 0 {
            text += &format!(
                "{}Day {}.",
                if sentence == 0 { "" } else { "\n\n" },
                random.random_range(1..1000)
            );
        }
        let parts = [&WHO[..], &DID, &WHAT, &WHEN]
            .map(|list| *list.choose(&mut random).expect("no list is empty"));
        text += &format!(" {}.", parts.join(" "));
    }
    text
}
