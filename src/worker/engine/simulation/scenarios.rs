//! Particular courses of events, for what is about speed or order and so shows in no reply's tokens.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::requests::FakeRequest;
use super::world::{Setup, World};
use crate::shared::cache::fake::{Faulty, InRam};
use crate::shared::llama::{Layout, Shape};
use crate::shared::protocol::{Prompt, Request, RequestId, Token};
use crate::worker::engine::Pace;
use crate::worker::kv::fake::{FakeModel, STATE_BYTES};

const LAYOUTS: [Layout; 5] =
    [Layout::Plain, Layout::Windowed(300), Layout::Split, Layout::Recurrent, Layout::Opaque];

fn setup(layout: Layout, cells: usize, sequences: usize) -> Setup {
    Setup {
        model: FakeModel { layout, batch_limit: 128, window: 0, faults: Default::default() },
        min_shape: Shape { cells: 256, sequences },
        max_shape: Shape { cells, sequences },
        draft_length: None,
        queue_bytes: 1 << 20,
        storage: Some(Arc::new(Faulty::new(Box::new(InRam::new(1000))))),
    }
}

/// Prompts of different `topic`s have nothing in common.
fn request(
    id: RequestId,
    client: &str,
    topic: Token,
    length: usize,
    max_tokens: usize,
) -> FakeRequest {
    let request =
        Request { max_tokens: Some(max_tokens), client: client.into(), ..Request::new([]) };
    FakeRequest::new(id, Prompt::of_text(&vec![topic; length]), request)
}

/// The disk takes no writes meanwhile, and the fetch at `stuck` gets no turn.
fn run_until_idle(world: &mut World, stuck: Option<usize>) {
    while (world.step() != Pace::Idle) | world.read_all_but(stuck) {}
}

/// Leaves a prompt of 900 tokens on topic 5 in the store, and none in memory.
fn with_a_stored_prompt(setup: Setup) -> World {
    let mut world = World::with(setup);
    world.submit(request(0, "", 5, 900, 1));
    run_until_idle(&mut world, None);
    while world.write() {}
    world.crash();
    world
}

#[test]
fn a_read_that_never_ends_delays_only_its_own_request() {
    for layout in LAYOUTS {
        let mut world = with_a_stored_prompt(setup(layout, 4096, 2));
        world.submit(request(1, "", 5, 900, 4));
        while world.step() == Pace::Busy {}
        world.read_all_but(None);
        // It has the same opening, as chats do.
        world.submit(request(2, "", 5, 100, 4));
        run_until_idle(&mut world, Some(0));
        assert!(world.finished.contains_key(&2) && !world.finished.contains_key(&1), "{layout:?}");
        run_until_idle(&mut world, None);
        assert_eq!(world.finished[&1].cached_tokens, 899, "{layout:?}");
    }
}

#[test]
fn what_waits_to_be_written_is_reused_all_the_same() {
    for layout in LAYOUTS {
        let mut world = World::with(setup(layout, 4096, 1));
        for (id, topic) in [(0, 5), (1, 6), (2, 5)] {
            world.submit(request(id, "", topic, 600, 4));
            run_until_idle(&mut world, None);
        }
        assert_eq!(world.finished[&2].cached_tokens, 599, "{layout:?}");
    }
}

#[test]
fn the_grid_is_skipped_while_the_disk_is_behind() {
    let checkpoints = |queue_bytes| {
        let mut world = World::with(Setup { queue_bytes, ..setup(Layout::Recurrent, 8192, 1) });
        world.submit(request(0, "", 5, 5000, 1));
        run_until_idle(&mut world, None);
        world.finished[&0].stats.cache_snapshot_bytes / STATE_BYTES
    };
    // The grid has one for every 1,024 tokens.
    assert_eq!(checkpoints(1 << 20) - checkpoints(1), 4);
}

#[test]
fn a_read_that_fails_once_is_one_miss() {
    let setup = setup(Layout::Plain, 4096, 1);
    let mut world = with_a_stored_prompt(setup.clone());
    setup.storage.unwrap().read_fails.store(true, Relaxed);
    for (id, length, reused) in [(1, 10, 0), (2, 900, 899)] {
        world.submit(request(id, "", 5, length, 1));
        run_until_idle(&mut world, None);
        while world.write() {}
        assert_eq!(world.finished[&id].cached_tokens, reused);
        world.crash();
    }
}

#[test]
fn a_preempted_sequence_computes_nothing_twice_with_the_disk_or_without() {
    for (layout, has_disk) in [Layout::Plain, Layout::Windowed(300), Layout::Split]
        .into_iter()
        .flat_map(|layout| [(layout, true), (layout, false)])
    {
        let setup = setup(layout, 1024, 2);
        let mut world =
            World::with(Setup { storage: setup.storage.clone().filter(|_| has_disk), ..setup });
        (0..2).for_each(|id| world.submit(request(id, "", 5 + id as Token, 100, 700)));
        run_until_idle(&mut world, None);
        let second = &world.finished[&1].stats;
        assert_eq!((second.times_preempted, second.prefill_tokens), (1, 100), "{layout:?}");
    }
}

#[test]
fn a_busy_client_neither_blocks_nor_preempts_a_quiet_one() {
    let mut world = World::with(setup(Layout::Plain, 1024, 3));
    (0..3).for_each(|id| world.submit(request(id, "busy", 5 + id as Token, 20, 450)));
    world.submit(request(3, "quiet", 9, 20, 450));
    run_until_idle(&mut world, None);
    let stats = |id| &world.finished[&id].stats;
    assert_eq!(
        [
            stats(3).resident_requests_at_admission,
            stats(3).times_preempted,
            stats(1).times_preempted
        ],
        [2, 0, 1]
    );
}

#[test]
fn a_busy_client_is_preempted_before_a_quiet_one_that_came_later() {
    let mut world = World::with(setup(Layout::Plain, 1024, 3));
    (0..2).for_each(|id| world.submit(request(id, "busy", 5 + id as Token, 20, 450)));
    for _ in 0..20 {
        world.step();
        world.read_all_but(None);
    }
    world.submit(request(2, "quiet", 9, 20, 450));
    run_until_idle(&mut world, None);
    assert_eq!([0, 1, 2].map(|id| world.finished[&id].stats.times_preempted), [0, 1, 0]);
}

#[test]
fn a_stream_of_short_prompts_does_not_starve_a_long_one() {
    let mut world = World::with(setup(Layout::Plain, 4096, 4));
    world.submit(request(0, "", 5, 1000, 1));
    for id in 1..100 {
        world.submit(request(id, "", 5 + id as Token, 200, 1));
        world.step();
        while world.read_all_but(None) {}
    }
    assert!(world.finished.contains_key(&0) && world.finished.len() < 100);
}
