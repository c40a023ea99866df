//! The store against a model of it: a token's "row" is a function of all the tokens up to it.

use std::fs;
use std::ops::Range;
use std::time::SystemTime;

use proptest::prelude::*;
use tempfile::TempDir;

use super::file::{Header, Kind};
use super::key::{Chain, GRID, Key};
use super::lookup::{self, StoredPrefix};
use super::storage::Storage;
use super::store::Store;
use crate::shared::protocol::{Label, Prompt, Token, common_prefix};

const MODEL: Key = Key([1; 16]);
const ROW_BYTES: usize = 256;

fn new_store(cap: u64) -> (TempDir, Store) {
    let folder = TempDir::new().unwrap();
    let store = Store::new(folder.path(), cap);
    store.repair().unwrap();
    (folder, store)
}

fn chain(tokens: &[Token]) -> Chain {
    Chain::new(MODEL, &Prompt::of_text(tokens))
}

fn find(store: &Store, chain: &Chain) -> StoredPrefix {
    lookup::find(&*store.tree().unwrap(), chain).unwrap().prefix
}

fn rows(tokens: &[Token], range: Range<usize>) -> Vec<u8> {
    let states = tokens.iter().scan(0u64, |state, &token| {
        *state = state.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(token as u64 + 1);
        Some(state.to_le_bytes().repeat(ROW_BYTES / 8))
    });
    states.take(range.end).skip(range.start).flatten().collect()
}

/// Stores what is new of `tokens` and a checkpoint at their end. Returns whether all of it fitted.
fn save(store: &Store, tokens: &[Token]) -> bool {
    let chain = chain(tokens);
    let prefix = find(store, &chain);
    let mut start = prefix.end();
    let mut parent = prefix.blocks.last().map(|block| block.key);
    while start < tokens.len() {
        let end = tokens.len().min((start / GRID + 1) * GRID);
        let header = Header::new(Kind::Block, "model", &chain, start..end, parent);
        if !store.put(&header, &rows(tokens, start..end)).unwrap() {
            return false;
        }
        start = end;
        parent = Some(header.key());
    }
    let header = Header::new(Kind::Checkpoint, "model", &chain, start..start, parent);
    store.put(&header, &rows(tokens, start - 1..start)).unwrap()
}

/// Reads back all that a lookup offers, checks it, and returns how many tokens that covers.
fn restore(store: &Store, tokens: &[Token]) -> usize {
    let chain = chain(tokens);
    let prefix = find(store, &chain);
    let read =
        |part| store.read(part, &chain, &super::buffers::Buffers::on_the_heap()).unwrap().to_vec();
    let mut restored: Vec<u8> = Vec::new();
    for block in &prefix.blocks {
        restored.extend(&read(block)[..(block.end - block.start) * ROW_BYTES]);
    }
    assert!(restored == rows(tokens, 0..prefix.end()), "wrong rows");
    for checkpoint in &prefix.checkpoints {
        assert!(
            read(checkpoint) == rows(tokens, checkpoint.end - 1..checkpoint.end),
            "wrong checkpoint"
        );
    }
    prefix.end()
}

fn folder_bytes(store: &Store) -> u64 {
    fs::read_dir(&store.folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
}

/// Runs of two tokens, with lengths that often meet the grid and each other.
fn prompts() -> impl Strategy<Value = Vec<Token>> {
    let run = (0..2, prop::sample::select(vec![1, 2, 100, 127, 128, 256]));
    prop::collection::vec(run, 1..6)
        .prop_map(|runs| runs.into_iter().flat_map(|(token, length)| vec![token; length]).collect())
}

proptest! {
    #![proptest_config(crate::shared::testing::seeded(24))]

    #[test]
    fn a_lookup_finds_the_longest_prefix_ever_saved(steps in prop::collection::vec((prompts(), 0..8), 1..25)) {
        let (_folder, store) = new_store(u64::MAX);
        let mut saved: Vec<Vec<Token>> = Vec::new();
        for (tokens, action) in steps {
            let longest = saved.iter().map(|saved| common_prefix(saved, &tokens)).max();
            prop_assert_eq!(restore(&store, &tokens), longest.unwrap_or(0));
            match action {
                0 => {
                    fs::write(store.index_path(), "lost").unwrap();
                    prop_assert_eq!(store.repair().unwrap(), 1);
                }
                1..6 => {
                    prop_assert!(save(&store, &tokens));
                    saved.push(tokens);
                }
                _ => {}
            }
        }
    }

    #[test]
    fn eviction_keeps_the_cap_and_leaves_only_whole_chains(
        cap in 100_000..600_000u64, steps in prop::collection::vec((prompts(), 0..6), 1..25),
    ) {
        let (_folder, store) = new_store(cap);
        for (tokens, action) in steps {
            restore(&store, &tokens);
            let prefix = find(&store, &chain(&tokens));
            let keys: Vec<_> = prefix.blocks.iter().map(|block| block.key).collect();
            match action {
                0 => store.count_reuse(&keys, &Label::default()).unwrap(),
                1 => keys.get(keys.len() / 2).map_or(Ok(()), |&key| store.discard(key)).unwrap(),
                _ if save(&store, &tokens) => prop_assert_eq!(restore(&store, &tokens), tokens.len()),
                _ => {}
            }
            prop_assert!(folder_bytes(&store) <= cap);
        }
        let used = store.used_bytes().unwrap();
        prop_assert_eq!(store.verify().unwrap().faults, 0);
        prop_assert_eq!(store.used_bytes().unwrap(), used);
    }
}

/// Saves `tokens`, as a chat that has had so many turns.
fn save_reused(store: &Store, tokens: &[Token], turns: usize) {
    save(store, tokens);
    let StoredPrefix { blocks, checkpoints, .. } = find(store, &chain(tokens));
    let keys: Vec<_> = blocks.iter().chain(&checkpoints).map(|entry| entry.key).collect();
    (0..turns).for_each(|_| store.count_reuse(&keys, &Label::default()).unwrap());
}

#[test]
fn a_new_chat_keeps_its_checkpoints_in_a_cache_that_is_full_of_much_used_ones() {
    let (_folder, store) = new_store(1 << 20);
    (100..130).for_each(|old| save_reused(&store, &[old; 200], 8));
    let side_request = [2; 100];
    for tokens in [&[1; 200][..], &[1; 300], &side_request] {
        assert!(save(&store, tokens));
    }
    let checkpoints = find(&store, &chain(&[1; 300])).checkpoints;
    assert_eq!(Vec::from_iter(checkpoints.iter().map(|entry| entry.end)), [200, 300]);
}

#[test]
fn a_chat_that_fills_the_cache_loses_its_own_checkpoints_before_its_system_prompts() {
    let (_folder, store) = new_store(1 << 20);
    let tokens = [1; 12 * GRID];
    let chain = chain(&tokens);
    let mut parent = None;
    for end in (GRID..=tokens.len()).step_by(GRID) {
        let block = Header::new(Kind::Block, "model", &chain, end - GRID..end, parent);
        store.put(&block, &rows(&tokens, end - GRID..end)).unwrap();
        parent = Some(block.key());
        let mut checkpoint = Header::new(Kind::Checkpoint, "model", &chain, end..end, parent);
        checkpoint.shared = end == GRID;
        store.put(&checkpoint, &[0; 20_000]).unwrap();
        if checkpoint.shared {
            store.count_reuse(&[checkpoint.key(); 2], &Label::default()).unwrap();
        }
    }
    let ends =
        Vec::from_iter(find(&store, &chain).checkpoints.iter().map(|entry| entry.end / GRID));
    assert!(ends.len() < 12 && ends[0] == 1 && ends.ends_with(&[12]), "{ends:?}");
}

#[test]
fn a_lookup_takes_no_more_steps_among_100_000_blocks() {
    let (_folder, store) = new_store(u64::MAX);
    let prompt: Vec<Token> = (0..2000).collect();
    save(&store, &prompt);
    let steps = || {
        let index = store.index(false).unwrap();
        let probe = [&prompt[..100], &[50_000]].concat();
        for (tokens, expected) in [(&prompt, 2000), (&probe, 100)] {
            assert!(lookup::find(&index, &chain(tokens)).unwrap().prefix.end() >= expected);
        }
        index.lookup_steps()
    };
    let alone = steps();

    // The worst case: all of them branch from the same system prompt.
    let first = find(&store, &chain(&prompt)).blocks[0].key;
    let index = store.index(true).unwrap();
    for branch in 1000..101_000 {
        let tokens = [&prompt[..100], &[branch]].concat();
        let header = Header::new(Kind::Block, "model", &chain(&tokens), 100..101, Some(first));
        index.insert(&header, 4096, SystemTime::now()).unwrap();
    }
    index.commit().unwrap();
    assert!(steps() <= alone + alone / 4, "{} steps against {alone}", steps());
}
