//! What a checkpoint costs to take, to store and to bring back.

use crate::support::card::Panel::*;
use crate::support::*;

/// Of the model with a window: six layers, of which five see only that.
const BYTES_A_TOKEN: u64 = 1536;

fn wide_window() -> Tiny {
    Tiny { window: 1024, ..Tiny::of(Family::Window) }
}

/// Adds a message of `length` letters to the chat, and the reply.
fn take_turn(server: &Server, turns: &mut Vec<String>, length: usize) -> Value {
    turns.push(letters(turns.len() as u64, length));
    let reply = server.post(CHAT, &chat(&turns.iter().map(String::as_str).collect::<Vec<_>>(), 10));
    turns.push(content(&reply).to_owned());
    reply
}

#[test]
fn a_short_turn_on_a_window_copies_and_writes_its_new_tokens_once_even_after_a_restart() {
    let home = Machine::OneCard.with(&wide_window());
    let mut turns = vec![letters(0, 3000)];
    for is_restart in [false, true] {
        // Rejected drafts leave gaps that a copy spans, and timing decides how many there are.
        let server = home.serve("--speculate off");
        let mut before = take_turn(&server, &mut turns, 70);
        assert_eq!(cached(&before) > 3000, is_restart);
        for _ in 0..15 {
            let written = number(&server.ledger()["written_bytes"]);
            let mut reply = Value::Null;
            let [reads, read_bytes] =
                home.card(0).count([StateDownloads, StateDownloadBytes], || {
                    reply = take_turn(&server, &mut turns, 70)
                });
            let new_bytes = (all_of(&reply) - all_of(&before)) * BYTES_A_TOKEN;
            assert_eq!(cached(&reply), all_of(&before));
            assert_within(0.05, number(&server.ledger()["written_bytes"]) - written, new_bytes);
            assert!(
                reads <= 60 && read_bytes <= 3 * new_bytes,
                "{reads} reads of {read_bytes} bytes"
            );
            before = reply;
        }
        let again =
            chat(&turns[..turns.len() - 1].iter().map(String::as_str).collect::<Vec<_>>(), 10);
        server.assert_equivalent(&before, &cold(&server, &again));
        server.stop();
    }
}

#[test]
fn an_edit_far_back_reads_only_its_checkpoint_and_keeps_the_rows_that_are_live() {
    for model in [wide_window(), Tiny::of(Family::Delta)] {
        let home = Machine::OneCard.with(&model);
        let server = home.serve("");
        let mut turns = vec![letters(0, 3000)];
        let replies: Vec<_> = (0..6).map(|_| take_turn(&server, &mut turns, 200)).collect();
        turns.truncate(5);
        let edited = take_turn(&server, &mut turns, 150);
        assert!(cached(&edited) >= all_of(&replies[1]), "{:?}", model.family);
        // Of the rows alone there are 3,500, each of 256 bytes or more.
        let checkpoint_bytes = if model.family == Family::Window { 1500 * 1280 } else { 100_000 };
        assert!(
            (1..checkpoint_bytes).contains(&number(&figures(&edited)["cache_restore_bytes"])),
            "{}",
            figures(&edited)
        );
        let again = chat(&turns[..6].iter().map(String::as_str).collect::<Vec<_>>(), 10);
        server.assert_equivalent(&edited, &cold(&server, &again));
    }
}

#[test]
fn a_window_that_has_lost_some_of_its_rows_is_a_miss_and_is_then_stored_again() {
    let home = Home::with(&wide_window());
    let server = home.serve("");
    let mut turns = vec![letters(0, 1500)];
    let replies: Vec<_> = (0..3).map(|_| take_turn(&server, &mut turns, 100)).collect();
    server.stop();
    let end = format!(r#""end":{},"shared":false,"window""#, all_of(&replies[0]));
    let is_lost = |entry: &std::path::PathBuf| {
        String::from_utf8_lossy(&std::fs::read(entry).unwrap()).contains(&end)
    };
    std::fs::remove_file(home.entries().into_iter().find(is_lost).unwrap()).unwrap();

    let request = chat(&turns[..6].iter().map(String::as_str).collect::<Vec<_>>(), 10);
    let reused = [(); 2].map(|()| {
        let server = home.serve("");
        let reply = server.post(CHAT, &request);
        server.assert_equivalent(&reply, &replies[2]);
        server.stop();
        cached(&reply)
    });
    assert!(
        (1500..all_of(&replies[0])).contains(&reused[0]) && reused[1] > all_of(&replies[1]),
        "{reused:?}"
    );
}

#[test]
fn a_block_without_flash_attention_reads_about_its_own_size() {
    let home = Machine::OneCard.of(Family::Plain);
    let server = home.serve("--flash-attn off --kv-reserve 8192");
    let request =
        with(greedy(1), json!({"prompt": letters(0, 256), "logprobs": null, "top_logprobs": null}));
    let reads = home
        .card(0)
        .count([StateDownloads, StateDownloadBytes], || _ = server.post(COMPLETIONS, &request));
    assert_eq!(reads, [12, 256 * BYTES_A_TOKEN]);
}

/// The shapes are real, and the card only writes its KV.
#[test]
fn an_agents_day_computes_nothing_twice_and_writes_little_more_than_it_computes() {
    for (shape, most_written) in [("plain", 1.01), ("window", 1.01), ("hybrid", 6.0)] {
        let home = Home::new().with_cards(&[CARD_MIB]).set("LONGWICK_SIMULATED_KIND", "hollow");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/random-model");
        let mut write = std::process::Command::new(script);
        assert!(
            write
                .arg(home.path("day.gguf"))
                .args(["--shape", shape, "--layers", "12"])
                .status()
                .unwrap()
                .success()
        );
        let report = home.json("bench agent day.gguf --tokens 6000 --turns 40 --pause 0.01");
        let row =
            |kind: &str| items(&report["rows"]).iter().find(|row| row["kind"] == kind).unwrap();
        for kind in ["turn", "after a pause", "after a restart", "compaction"] {
            assert_eq!(row(kind)["recomputed_tokens"], 0, "{shape}: {kind}");
        }
        let restored = ["turn", "after a pause", "after a restart"]
            .map(|kind| number(&row(kind)["restored_bytes"]) > 0);
        assert_eq!(restored, [false, false, true], "{shape}");
        let [computed, written] =
            ["computed_bytes", "written_bytes"].map(|bytes| number(&row("turn")[bytes]) as f64);
        assert!(
            written > 0.9 * computed && written < most_written * computed,
            "{shape}: {written} for {computed}"
        );
    }
}

/// llama.cpp may give the oldest cell of a window to another sequence, since no later token sees it.
#[test]
fn an_idle_window_can_still_be_forked_after_others_have_run() {
    let home = Home::of(Family::Window);
    let server = home.serve("--cache-size 0");
    let completion = |prompt: Value, max_tokens| {
        with(greedy(max_tokens), json!({"prompt": prompt, "logprobs": null, "top_logprobs": null}))
    };
    // So that neither has to wait for a slot.
    server.post(
        COMPLETIONS,
        &with(completion(json!(letters(2, 200)), 100), json!({"n": 4, "cache_prompt": false})),
    );
    let first = server.post(COMPLETIONS, &completion(json!(letters(0, 100)), 200));
    server.post(COMPLETIONS, &completion(json!(letters(1, 600)), 1));
    let text = letters(0, 100) + first["choices"][0]["text"].as_str().unwrap();
    let both =
        server.post(COMPLETIONS, &completion(json!([format!("{text}a"), format!("{text}b")]), 1));
    assert_eq!(cached(&both), 2 * all_of(&first));
}
