//! The engine, its KV manager and the prompt cache over a fake model, with every arrival, fault and
//! delay drawn from one seed.
//!
//! `LONGWICK_SEEDS=1000000` tries more seeds than the usual 10,000, and `LONGWICK_SEED=N` replays one.
//! With both, it tries that many from there on.

mod checks;
mod requests;
mod scenarios;
mod world;

use std::panic::catch_unwind;
use std::sync::Mutex;

use self::checks::Tally;
use self::world::World;

/// Returns what happened, in which every token and the step that gave it are hashed.
fn simulate(seed: u64) -> Tally {
    let mut world = World::new(seed);
    world.run_stormy_spell();
    world.run_until_done();
    world.tally
}

fn from_environment(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|number| number.parse().unwrap())
}

#[test]
fn every_reply_is_right_and_none_starves_whatever_goes_wrong() {
    let first = from_environment("LONGWICK_SEED");
    let count = from_environment("LONGWICK_SEEDS");
    if let (Some(seed), None) = (first, count) {
        return println!("{:#?}", simulate(seed));
    }
    let first = first.unwrap_or(0);
    let seeds = Mutex::new(first..first + count.unwrap_or(10_000));
    let total = Mutex::new(Tally::default());
    let next_seed = || seeds.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    let tally = catch_unwind(|| simulate(seed)).unwrap_or_else(|_| {
                        *seeds.lock().unwrap() = 0..0;
                        panic!("LONGWICK_SEED={seed} replays this failure")
                    });
                    total.lock().unwrap().add(&tally);
                }
            });
        }
    });
    let total = total.into_inner().unwrap();
    println!("{total:#?}");
    total.assert_covers_everything();
}

/// A restore failed in a fork, whose context then overflowed.
#[test]
fn a_seed_that_once_failed_passes() {
    assert!(simulate(31_535).of("replies") > 0);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..200 {
        assert_eq!(simulate(seed), simulate(seed), "seed {seed}");
    }
    assert_ne!(simulate(1), simulate(2));
}
