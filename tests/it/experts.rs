//! The cache of experts on a simulated card. Its replies are held against those of llama.cpp's own
//! way with experts in RAM, which `--expert-cache off` leaves as it is.

use crate::smollm2;
use crate::support::card::Panel::*;
use crate::support::companions::write_experts_adapter;
use crate::support::*;

const MIB: u64 = 1 << 20;
const IN_RAM: &str = "--cpu-moe --ctx-size 2048 --ubatch-size 128";
/// Of the plain mixture.
const EXPERT_BYTES: u64 = 4 * 16 * 3 * 64 * 128 * 2;

fn cache(server: &Server, figure: &str) -> u64 {
    number(&server.ledger()["expert_cache"][figure])
}

/// With a cap, the cache is used although the simulated card is no faster than the CPU.
fn with_half(home: &Home, flags: &str) -> Server {
    home.serve(&format!("{IN_RAM} --expert-cache {} {flags}", EXPERT_BYTES / 2))
}

fn without_cache(home: &Home, flags: &str) -> Server {
    home.serve(&format!("{IN_RAM} --expert-cache off --cache-size 0 {flags}"))
}

/// Long passes, a short turn and single tokens, across a growth of the KV.
fn conversation(server: &Server) -> Vec<Value> {
    let opening = letters(0, 470);
    let first = server.post(CHAT, &chat(&["", &opening], 24));
    let turn = |seed, length| chat(&["", &opening, content(&first), &letters(seed, length)], 12);
    let later =
        [(1, 3), (2, 20), (3, 90)].map(|(seed, length)| server.post(CHAT, &turn(seed, length)));
    [first].into_iter().chain(later).collect()
}

#[track_caller]
fn assert_all_agree(actual: &[Value], expected: &[Value]) {
    for (actual, expected) in actual.iter().zip(expected) {
        part_only_at_a_tie(TOLERANCE, actual, expected);
    }
}

#[test]
fn every_layout_gives_the_replies_that_it_gives_without_the_cache() {
    for (layout, model) in mixtures::all() {
        println!("{layout}");
        let home = Machine::OneCard.with(&model);
        let flags = "--speculate off --kv-reserve 256";
        let expected = conversation(&without_cache(&home, flags));
        let server = with_half(&home, flags);
        assert_all_agree(&conversation(&server), &expected);
        let hits = cache(&server, "hits");
        assert!(hits > 0 && hits < cache(&server, "lookups"), "{}", server.ledger());
        assert!((1..=EXPERT_BYTES / 2).contains(&cache(&server, "bytes")));
    }
}

/// The slab has room for all, for a token's, or for none.
#[test]
fn replies_are_the_same_at_any_size_and_on_two_cards() {
    for machine in [Machine::OneCard, Machine::TwoCards] {
        let home = machine.with(&mixtures::plain());
        let expected = conversation(&without_cache(&home, "--speculate off"));
        for cap in [1 << 30, EXPERT_BYTES * 3 / 4, EXPERT_BYTES / 5, EXPERT_BYTES / 10, 1000] {
            let flags = format!("{IN_RAM} --speculate off --cache-size 0 --expert-cache {cap}");
            let plan = home.json(&format!("plan tiny.gguf {flags}"));
            let server = home.serve(&format!("{flags} --kv-reserve 2048"));
            assert_all_agree(&conversation(&server), &expected);
            assert!(cache(&server, "bytes") <= cap.min(EXPERT_BYTES), "{cap}");
            assert_eq!(cache(&server, "expert_bytes"), EXPERT_BYTES);
            home.assert_cards_hold(&plan, &server.ledger(), 128);
            server.stop();
        }
    }
}

#[test]
fn drafts_and_eight_clients_get_the_same_replies() {
    for (model, flags) in [
        (mixtures::plain(), "--draft tiny.gguf --draft-length 5"),
        (mixtures::fused(), "--speculate mtp --draft-length 2"),
    ] {
        let home = Machine::OneCard.with(&model);
        let request = |seed| chat(&["", &letters(seed, 10 + 9 * seed as usize)], 16);
        let plain = without_cache(&home, "--speculate off");
        let expected: Vec<_> = (0..8).map(|seed| cold(&plain, &request(seed))).collect();
        let server = with_half(&home, flags);
        let alone = cold(&server, &request(0));
        assert!(number(&alone["usage"]["draft_tokens"]) > 0);
        assert_all_agree(&[alone], &expected);
        assert_all_agree(&at_once(0..8, |seed| cold(&server, &request(seed))), &expected);
    }
}

/// The CPU cannot compute with the adapter, which is on the card, so each miss is uploaded.
#[test]
fn an_adapter_of_the_experts_applies() {
    let model = mixtures::plain();
    let home = Machine::OneCard.with(&model);
    write_experts_adapter(&model, &home.path("one.gguf"));
    let request = |name| with(chat(&["", &letters(0, 60)], 16), json!({"model": name}));
    let ask = |server: Server| ["tiny", "one"].map(|name| server.post(CHAT, &request(name)));
    let expected = ask(without_cache(&home, "--lora one=one.gguf"));
    assert_ne!(expected[0]["choices"][0]["logprobs"], expected[1]["choices"][0]["logprobs"]);
    assert_all_agree(&ask(with_half(&home, "--lora one=one.gguf")), &expected);
}

#[test]
fn an_expert_that_is_cached_is_not_sent_again() {
    let home = Machine::OneCard.with(&mixtures::plain());
    let server = home.serve(&format!("{IN_RAM} --expert-cache 1GB"));
    assert_eq!(cache(&server, "bytes"), 0);
    let before = cache(&server, "uploaded_bytes");
    for seed in 0..4 {
        cold(&server, &chat(&["", &letters(seed, 600)], 8));
    }
    let sent = cache(&server, "uploaded_bytes") - before;
    assert!((EXPERT_BYTES / 2..=EXPERT_BYTES).contains(&sent), "{sent}");
}

#[test]
fn experts_are_pinned_if_half_of_the_ram_stays_free_and_else_pass_through_a_ring() {
    let home = Machine::OneCard.with(&mixtures::plain());
    let pins = |flags: &str| {
        home.json(&format!("plan tiny.gguf {IN_RAM} {flags}"))["pins_experts"] == true
    };
    assert!(pins("--ram 1GB") && !pins("--ram 200MB") && !pins("--ram-budget 200MB"));

    let expected = conversation(&without_cache(&home, ""));
    let host_overhead = |flags: &str, most_pinned| {
        home.card(0).set(MostPinnedBytes, most_pinned);
        let server = with_half(&home, &format!("--cache-size 0 {flags}"));
        let [pageable] = home
            .card(0)
            .count([PageableWeightUploads], || assert_all_agree(&conversation(&server), &expected));
        assert!(
            cache(&server, "uploaded_bytes") > 0 && (pageable == 0 || most_pinned > 0),
            "{flags}"
        );
        number(&server.ledger()["devices"][0]["overhead_bytes"])
    };
    let pinned = host_overhead("", 0);
    assert!(host_overhead("--ram-budget 200MB", 0) >= pinned + 4 * MIB);
    // The ring has 4 MiB, but with this limit less is left over of the pinned compute buffer.
    assert!(host_overhead("", MIB) >= pinned + 3 * MIB);
}

/// 24 MiB of experts, and 1 KiB of KV a token, on a card that cannot hold them all.
fn on_a_small_card() -> Home {
    Home::with(&mixtures::wide()).with_cards(&[24])
}

const ON_A_SMALL_CARD: &str =
    "--cpu-moe --ubatch-size 32 --parallel 1 --speculate off --expert-cache 1GB";

#[test]
fn it_gives_way_to_the_kv_and_comes_back_as_that_shrinks() {
    let home = on_a_small_card();
    let server = home.serve(&format!("{ON_A_SMALL_CARD} --kv-shrink-after 2"));
    cold(&server, &chat(&["", "a"], 8));
    let at_first = cache(&server, "bytes");
    assert!(at_first > 10 * MIB, "{}", server.ledger());

    let request = chat(&["", &letters(0, 5000)], 8);
    let reply = server.post(CHAT, &request);
    let ledger = server.ledger();
    let left = number(&ledger["expert_cache"]["bytes"]);
    assert!(left > 0 && left + 4 * MIB < at_first, "{ledger}");
    assert_eq!(home.card(0).get(Refusals), 0);
    let elsewhere = Machine::OneCard.with(&mixtures::wide());
    let plain = elsewhere.serve("--cpu-moe --ubatch-size 32 --expert-cache off");
    assert_all_agree(&[reply], &[plain.post(CHAT, &request)]);

    wait_until("all is given back", || cache(&server, "bytes") == 0);
    cold(&server, &chat(&["", "a"], 8));
    assert_within(0.2, cache(&server, "bytes"), at_first);
    assert!(!server.stop().contains("moved to RAM"));
}

#[test]
fn it_gives_way_to_another_program_during_a_reply_and_between_replies() {
    let home = on_a_small_card();
    let card = home.card(0);
    let server = home.serve(ON_A_SMALL_CARD);
    let request = chat(&["", &letters(0, 60)], 40);
    let expected = cold(&server, &request);
    let at_first = cache(&server, "bytes");

    card.set(NeighbourBytes, 24 * MIB - card.get(AllocatedBytes));
    wait_until("the idle cache gives way", || cache(&server, "bytes") < at_first);

    // From the middle of the reply on, the neighbour takes whatever comes free.
    card.set(GraphsUntilTheft, 200);
    let reply = std::thread::scope(|scope| {
        let reply = scope.spawn(|| cold(&server, &request));
        wait_until("it ends or waits", || {
            reply.is_finished() || server.log().contains("waiting up to")
        });
        wait_until("the cache has gone", || cache(&server, "bytes") == 0);
        card.set(GraphsUntilTheft, 0);
        card.set(NeighbourBytes, 0);
        reply.join().unwrap()
    });
    assert_all_agree(&[reply, cold(&server, &request)], &[expected.clone(), expected]);
    assert_within(0.2, cache(&server, "bytes"), at_first);
}

#[test]
fn it_gives_way_to_another_model_even_during_a_reply() {
    let home = on_a_small_card();
    Tiny { context: 4096, ..Tiny::of(Family::Plain) }.write(&home.path("other.gguf"));
    let server =
        Server::start(&home, &format!("tiny.gguf other.gguf {ON_A_SMALL_CARD} --ctx-size 2048"));
    let mut stream = server.stream(CHAT, &with(chat(&["", "a"], 2000), json!({"model": "tiny"})));
    stream.find(|chunk| !delta_text(chunk).is_empty()).unwrap();
    let workers = server.worker_pids();
    server.post(CHAT, &with(chat(&["", "b"], 2), json!({"model": "other"})));
    assert!(server.worker_pids().contains(&workers[0]) && server.worker_pids().len() == 2);
    drop(stream);
    assert!(!server.stop().contains("run on the CPU"));
}

#[test]
fn it_steps_aside_on_a_card_that_is_slower_than_the_cpu() {
    let home = Machine::OneCard.with(&mixtures::plain());
    let server = home.serve(&format!("{IN_RAM} --speculate off"));
    let lookups_of = |tokens| {
        let before = cache(&server, "lookups");
        cold(&server, &chat(&["", "a"], tokens));
        cache(&server, "lookups") - before
    };
    lookups_of(230);
    home.card(0).set(ExpertDelayMs, 10);
    lookups_of(40);
    assert_eq!(server.ledger()["expert_cache"]["pays"], false);
    assert_eq!(lookups_of(20), lookups_of(1));
    assert_has(&server.stop(), "do without the cache of experts");
}

/// A real mixture, whose routing is local in time.
#[test]
fn granite_matches_transformers_and_hits_more_than_the_share_that_is_cached() {
    let home = Home::new().with_cards(&[2048]);
    let model = smollm2::pulled("ibm-granite/granite-3.1-1b-a400m-instruct:f16");
    std::os::unix::fs::symlink(model, home.path("tiny.gguf")).unwrap();
    let request = with(ask("What is the capital of France?"), greedy(24));
    let request = with(request, json!({"logit_bias": {}, "ignore_eos": true}));
    let flags = "--ctx-size 1024 --speculate off --cache-size 0";
    let expected =
        home.serve(&format!("{flags} --cpu-moe --expert-cache off")).post(CHAT, &request);
    assert_has(content(&expected), "Paris");

    let server = home.serve(&format!("{flags} --cpu-moe --expert-cache 1200MB --ram-budget 4GB"));
    assert_scores_as(&server, include_str!("../data/granite.json"), 0.05);
    let [lookups, hits] = ["lookups", "hits"].map(|figure| cache(&server, figure));
    assert_all_agree(&[server.post(CHAT, &request)], &[expected]);
    assert!(2 * (cache(&server, "hits") - hits) > cache(&server, "lookups") - lookups);
}

#[test]
fn the_metrics_and_the_sweep_show_it() {
    let home = Machine::OneCard.with(&mixtures::plain());
    let server = with_half(&home, "");
    conversation(&server);
    let metrics = server.text("/metrics");
    for (name, figure) in [
        ("bytes", "bytes"),
        ("expert_bytes", "expert_bytes"),
        ("lookups_total", "lookups"),
        ("hits_total", "hits"),
        ("uploaded_bytes_total", "uploaded_bytes"),
    ] {
        let value = cache(&server, figure);
        assert_has(&metrics, &format!("longwick_expert_cache_{name}{{model=\"tiny\"}} {value}\n"));
    }
    assert_eq!(server.ledger()["devices"][1]["expert_cache_bytes"], cache(&server, "bytes"));
    assert!(without_cache(&home, "").ledger()["expert_cache"].is_null());

    let sweep =
        home.json("serve tiny.gguf --cpu-moe --expert-cache 1GB --gen-tokens 16 --bench-ctx 300");
    let row = &sweep["rows"][0];
    assert!(
        row["expert_cache_bytes"] == EXPERT_BYTES && row["expert_hit_share"].as_f64() > Some(0.5),
        "{row}"
    );
}
