//! Made-up prose for prompts: any length, the same for the same seed, and not repetitive.

use rand::SeedableRng;
use rand::seq::IndexedRandom;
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

fn sentences(seed: u64) -> impl Iterator<Item = String> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    std::iter::repeat_with(move || {
        let parts = [&WHO[..], &DID, &WHAT, &WHEN]
            .map(|list| *list.choose(&mut random).expect("no list is empty"));
        parts.join(" ") + "."
    })
}

/// Exactly `words` words, as a log with a paragraph for each day.
pub fn prose(words: usize, seed: u64) -> String {
    let dated = |(at, sentence)| match at % 6 {
        0 => format!("Day {}. {sentence} ", at / 6 + 1),
        5 => format!("{sentence}\n\n"),
        _ => format!("{sentence} "),
    };
    let split =
        |text: String| text.split_inclusive([' ', '\n']).map(String::from).collect::<Vec<_>>();
    let mut left = words;
    let fits =
        |piece: &String| piece == "\n" || left.checked_sub(1).map(|fewer| left = fewer).is_some();
    sentences(seed)
        .enumerate()
        .map(dated)
        .flat_map(split)
        .take_while(fits)
        .collect::<String>()
        .trim_end()
        .to_owned()
}
