//! What CUDA takes beside its buffers, and a card that has no room for it. There the simulated card
//! aborts its process, as CUDA does.

use std::io::Read;
use std::thread;

use crate::images;
use crate::support::card::{Card, Panel::*};
use crate::support::*;

const MIB: u64 = 1 << 20;

fn fill(card: &Card) {
    card.set(NeighbourBytes, CARD_MIB * MIB - card.get(AllocatedBytes));
}

/// The neighbour leaves once the request has ended, or has had to wait for it.
fn outlast_the_neighbour<T: Send>(
    server: &Server,
    card: &Card,
    ask: impl FnOnce() -> T + Send,
) -> T {
    let waits = || server.log().matches("waiting up to").count();
    let before = waits();
    thread::scope(|scope| {
        let request = scope.spawn(ask);
        wait_until("it ends or waits", || request.is_finished() || waits() > before);
        card.set(GraphsUntilTheft, 0);
        card.set(NeighbourBytes, 0);
        request.join().unwrap()
    })
}

/// The request is restored, read in several passes, forked, drafted for and grown. From one of its
/// graphs on, the neighbour takes every byte that comes free.
#[test]
fn a_card_that_is_filled_at_any_stage_of_a_request_costs_no_worker_and_no_reply() {
    for (family, flags) in [
        (Family::Plain, "--flash-attn off"),
        (Family::Window, "--draft tiny.gguf --draft-length 2"),
        (Family::Delta, "--speculate mtp --draft-length 2"),
        (Family::Experts, "--n-cpu-moe 1"),
    ] {
        let home = Machine::OneCard.of(family);
        let flags = format!("{flags} --kv-reserve 256 --ubatch-size 64");
        let opening = letters(0, 100);
        let server = home.serve(&flags);
        let first = server.post(CHAT, &chat(&["", &opening], 1));
        server.stop();
        let card = home.card(0);
        for graph in [0, 1, 2, 3, 4, 6, 9, 13, 18, 24, 31] {
            let turns = ["", &opening, content(&first), &letters(graph + 1, 100)];
            let request = with(chat(&turns, 24), json!({"n": 2}));
            let server = home.serve(&flags);
            let workers = server.worker_pids();
            if graph == 0 {
                fill(&card);
            }
            card.set(GraphsUntilTheft, graph);
            let reply = outlast_the_neighbour(&server, &card, || server.post(CHAT, &request));
            assert!(cached(&reply) >= 100 && server.worker_pids() == workers, "{family:?} {graph}");
            let expected = cold(&server, &request);
            for choice in items(&reply["choices"]) {
                server.assert_equivalent(&json!({"choices": [choice]}), &expected);
            }
        }
    }
}

#[test]
fn a_reply_goes_on_from_the_reserve_when_the_card_is_full() {
    let home = Machine::OneCard.of(Family::Plain);
    let server = home.serve("--kv-reserve 2048");
    let card = home.card(0);
    let reserve = || number(&server.ledger()["devices"][1]["reserve_bytes"]);
    let whole = reserve();
    fill(&card);
    // Its batches are wider than any before, and its graphs are new.
    server.post(CHAT, &chat(&["", &letters(0, 1000)], 40));
    assert!(reserve() < whole, "{whole}");
    let log = server.stop();
    assert!(!log.contains("waiting up to") && !log.contains("moved to RAM"), "{log}");
}

/// The KV is in RAM by then, but a step over more cells needs a larger buffer on the card.
#[test]
fn a_compute_buffer_grows_into_the_reserve_of_a_full_card() {
    for (family, drafter) in [(Family::Plain, "off"), (Family::Delta, "mtp")] {
        let home = Home::of(family).with_cards(&[96]);
        let server =
            home.serve(&format!("--kv-reserve 256 --ubatch-size 16 --speculate {drafter}"));
        for length in [300, 900] {
            home.card(0).set(NeighbourBytes, 96 * MIB - home.card(0).get(AllocatedBytes));
            server.post(CHAT, &chat(&["", &letters(0, length)], 4));
        }
        let log = server.stop();
        assert!(log.contains("has moved to RAM") && !log.contains("waiting up to"), "{log}");
    }
}

#[test]
fn kv_leaves_a_card_that_stays_too_full_to_compute_on() {
    let home = Home::of(Family::Plain).with_cards(&[256]);
    let server = home.serve("--kv-reserve 8192 --ctx-size 8192 --parallel 1 --ubatch-size 16");
    let card = home.card(0);
    let request = chat(&["", &letters(0, 50)], 8);
    let expected = cold(&server, &request);
    // The first graph is launched on the reserve, which the neighbour then takes.
    card.set(NeighbourBytes, 256 * MIB - card.get(AllocatedBytes));
    card.set(GraphsUntilTheft, 1);
    let reply = thread::scope(|scope| {
        let reply = scope.spawn(|| cold(&server, &request));
        server.wait_for_log("waiting up to");
        card.set(GraphsUntilTheft, 0);
        reply.join().unwrap()
    });
    server.assert_equivalent(&reply, &expected);
    assert_has(&server.stop(), "has moved to RAM");
}

#[test]
fn every_other_kind_of_work_waits_for_a_full_card() {
    let home = Home::with_every_kind().with_cards(&[CARD_MIB]);
    let server = Server::start(&home, "");
    let card = home.card(0);
    let sound = sound::wav(&sound::sentence(1), sound::RATE, 1);
    let answer = |path: &str, body: Value| server.post(path, &body)["object"].to_string();
    let works: [(&str, &(dyn Fn(usize) -> String + Sync)); 4] = [
        ("whisper", &|_| server.transcribe_as_text(&sound, "model=whisper&language=en")),
        ("t5", &|size| {
            answer(
                COMPLETIONS,
                json!({"model": "t5", "prompt": "a ".repeat(size), "max_tokens": 3}),
            )
        }),
        ("embedding", &|size| {
            answer("/v1/embeddings", json!({"model": "eyes", "input": letters(0, 9 * size)}))
        }),
        ("image", &|size| {
            answer(
                CHAT,
                with(
                    images::about(&[images::url(&images::png(size as u8))], "a"),
                    json!({"model": "eyes"}),
                ),
            )
        }),
    ];
    for (name, work) in works {
        let expected = work(1);
        let workers = server.worker_pids();
        fill(&card);
        assert_eq!(outlast_the_neighbour(&server, &card, || work(20)), expected);
        assert_eq!(server.worker_pids(), workers, "{name}");
    }
}

/// Without flash attention each pass needs more scratch than the last, and the pool keeps all.
#[test]
fn the_scratch_pool_does_not_pile_up_as_the_context_grows() {
    let home = Home::of(Family::Plain).with_cards(&[512]);
    let flags = "--flash-attn off --ctx-size 4096 --parallel 1 --ubatch-size 256 --cache-size 0";
    let planned =
        number(&home.json(&format!("plan tiny.gguf {flags}"))["devices"][1]["overhead_bytes"]);
    home.serve(flags).post(CHAT, &chat(&["", &letters(0, 4000)], 1));
    let peak = home.card(0).get(PeakScratchBytes);
    assert!((planned / 4..=3 * planned / 2).contains(&peak), "{peak} against {planned}");
}

#[test]
fn the_ledger_has_what_the_driver_takes_beside_the_buffers() {
    let home = Machine::OneCard.of(Family::Plain);
    // Each tensor of KV then has 1.25 MiB, and takes 2.
    let server = home.serve("--kv-reserve 10240 --ctx-size 10240 --parallel 1");
    let held = &server.ledger()["devices"][1];
    let unasked = home.card(0).get(AllocatedBytes) - home.card(0).get(BufferBytes);
    let counted = number(&held["overhead_bytes"]) - number(&held["reserve_bytes"]);
    // The rest is cuBLAS's 8 MiB, and the rounding of the few other buffers.
    assert!(counted >= 9 * MIB && unasked.abs_diff(counted) < 14 * MIB, "{held} and {unasked}");
}

#[test]
fn a_plan_for_a_card_that_is_not_here_has_the_copy_of_quantised_kv() {
    let model = Tiny { head: 64, kv_heads: 4, ..Tiny::of(Family::Plain) };
    let flags = "plan tiny.gguf --ctx-size 8192 --parallel 1 --ubatch-size 16";
    let compute = |home: &Home, more: &str| {
        number(&home.json(&format!("{flags} {more}"))["devices"][1]["compute_bytes"])
    };
    let imagined = ["f16", "q8_0"]
        .map(|kind| compute(&Home::with(&model), &format!("--vram 4GiB --kv-type {kind}")));
    let one_layer = 8192 * 2 * 256 * 2;
    assert!(imagined[0] < one_layer && imagined[1] > one_layer, "{imagined:?}");
    assert_eq!(compute(&Machine::OneCard.with(&model), "--kv-type q8_0"), imagined[1]);
}

#[test]
fn attention_that_quantised_kv_sends_to_the_cpu_is_named() {
    let home = Machine::OneCard.with(&Tiny { head: 160, ..Tiny::of(Family::Plain) });
    let warning =
        |flags: &str| home.json(&format!("plan tiny.gguf {flags}"))["attention_warning"].clone();
    assert_eq!(warning(""), Value::Null);
    for flags in ["--kv-type q8_0", "--kv-type q8_0 --vram 8GiB"] {
        assert_has(warning(flags).as_str().unwrap(), "heads of 160; --kv-type f16");
    }
    assert_has(&home.serve("--kv-type q8_0").stop(), "attention runs on the CPU");
}

/// Metal tells each process only of its own buffers.
/// The memory holds the full context of only one of the models.
fn two_models_on_unified_memory() -> Home {
    let home = Home::new().with_cards(&[16]).set("LONGWICK_SIMULATED_KIND", "unified");
    for (name, seed) in [("a.gguf", 1), ("b.gguf", 2)] {
        Tiny { seed, context: 6144, ..Tiny::of(Family::Plain) }.write(&home.path(name));
    }
    home
}

#[test]
fn two_models_do_not_overfill_unified_memory() {
    let home = two_models_on_unified_memory();
    for flags in ["", "--ctx-size 6144 --kv-reserve 6144"] {
        let server = Server::start(&home, &format!("a.gguf b.gguf --ubatch-size 32 {flags}"));
        for model in ["a", "b"] {
            server.post(CHAT, &with(chat(&["", &letters(0, 4500)], 2), json!({"model": model})));
        }
        assert_eq!(home.card(0).get(Refusals), 0, "{flags}");
        assert!(home.card(0).get(PeakBytes) <= 16 * MIB, "{flags}");
        server.stop();
    }
}

#[test]
fn a_model_knows_at_once_what_another_has_just_taken_of_unified_memory() {
    let home = two_models_on_unified_memory();
    let server = Server::start(&home, "a.gguf b.gguf --ubatch-size 32");
    let request = |model| json!({"model": model, "prompt": letters(0, 4500), "max_tokens": 1});
    // Its first report of progress comes once its KV has grown.
    let growing = with(request("a"), json!({"stream": true, "return_progress": true}));
    let mut stream = server.send("/completion", &growing.to_string());
    stream.body_mut().as_reader().read_exact(&mut [0; 6]).unwrap();
    drop(stream);
    server.post(COMPLETIONS, &request("b"));
    assert_eq!(home.card(0).get(Refusals), 0);
}
