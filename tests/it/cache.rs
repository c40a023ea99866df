//! What the prompt cache reuses, what it writes, and what it must not reuse.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

on_each_machine!(
    after_a_restart_every_family_reuses_what_chats_share,
    a_live_sequence_is_reused_with_the_disk_off,
    a_short_live_hit_does_not_hide_a_longer_stored_one,
    twenty_turns_store_and_write_little_more_than_the_final_kv,
    concurrent_requests_compute_a_common_prefix_once,
    a_prefill_that_is_cancelled_or_stopped_keeps_its_progress,
    a_stored_cache_of_format_1_opens_whole,
);

/// `<|im_start|>assistant\n`, before which a model with checkpoints resumes a repeated prompt.
const OPENING: u64 = 11;

/// The tokens of a system message of this length, and of the start of the user's.
fn system_tokens(length: u64) -> u64 {
    length + "<system\n>\n<user\n".len() as u64
}

fn after_a_restart_every_family_reuses_what_chats_share(machine: Machine) {
    let [system, first, second, other] =
        [(1, 300), (2, 200), (3, 150), (4, 90)].map(|(seed, length)| letters(seed, length));
    for family in Family::MEMORIES {
        let home = machine.of(family);
        let after_restart = |turns: &[&str]| {
            let server = home.serve("");
            let request = chat(turns, 20);
            let reply = server.post(CHAT, &request);
            server.assert_equivalent(&reply, &cold(&server, &request));
            server.stop();
            reply
        };
        let is_plain = family == Family::Plain;
        let opening = after_restart(&[&system, &first]);
        assert_eq!(
            (cached(&opening), &figures(&opening)["cache_miss_reason"]),
            (0, &json!("no_checkpoint"))
        );
        let length = prompt_tokens(&opening);

        let same = after_restart(&[&system, &first]);
        assert_eq!(cached(&same), length - if is_plain { 1 } else { OPENING }, "{family:?}");
        assert_eq!(figures(&same)["cache_disk_hit"], true);
        let next = after_restart(&[&system, &first, content(&opening), &second]);
        assert_eq!(cached(&next), length + 19, "{family:?}");
        assert_eq!(cached(&after_restart(&[&system, &other])), system_tokens(300), "{family:?}");

        let edited = format!("{}!{}", &second[..100], &second[100..]);
        let edited = after_restart(&[&system, &first, content(&opening), &edited]);
        let agreed = length + 20 + ">\n<user\n".len() as u64 + 100;
        assert_eq!(cached(&edited), if is_plain { agreed } else { length + 19 }, "{family:?}");
        assert_eq!(figures(&edited)["cache_common_prefix_tokens"], agreed);
        assert_eq!(figures(&edited)["cache_diverged_at"], json!({"index": 3, "role": "user"}));
    }
}

fn a_live_sequence_is_reused_with_the_disk_off(machine: Machine) {
    for family in Family::MEMORIES {
        let home = machine.of(family);
        let server = home.serve("--cache-size 0");
        let first = server.post(CHAT, &chat(&["sys", &letters(0, 300)], 10));
        let request = chat(&["sys", &letters(0, 300), content(&first), "more"], 10);
        let next = server.post(CHAT, &request);
        assert_eq!(cached(&next), prompt_tokens(&first) + 9);
        assert_same_reply(&next, &cold(&server, &request));
        server.wait_for_log("reused from memory");
        assert!(!home.path("cache").exists());
    }
}

fn a_short_live_hit_does_not_hide_a_longer_stored_one(machine: Machine) {
    let home = machine.of(Family::Plain);
    let server = home.serve("--parallel 1");
    let long = chat(&[&letters(0, 100), &letters(1, 600)], 1);
    server.post(CHAT, &long);
    server.post(CHAT, &chat(&[&letters(0, 100), "short"], 1));
    let again = server.post(CHAT, &long);
    assert_eq!(cached(&again), prompt_tokens(&again) - 1);
}

fn twenty_turns_store_and_write_little_more_than_the_final_kv(machine: Machine) {
    let home = machine.of(Family::Plain);
    let server = home.serve("");
    let mut turns = vec![letters(100, 200)];
    let mut kv_bytes = 0;
    for turn in 0..20 {
        turns.push(letters(turn, 100));
        let request = chat(&turns.iter().map(String::as_str).collect::<Vec<_>>(), 30);
        let reply = server
            .post(CHAT, &with(request, json!({"logprobs": false, "return_token_ids": false})));
        kv_bytes = number(&figures(&reply)["kv_bytes"]);
        turns.push(content(&reply).to_owned());
    }
    wait_until("all is stored", || home.cache_bytes() >= kv_bytes);
    if let Ok(counters) = fs::read_to_string(format!("/proc/{}/io", server.worker_pids()[0])) {
        let written = counters.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap();
        assert!(written.parse::<u64>().unwrap() <= 2 * kv_bytes, "{written} for {kv_bytes}");
    }
    server.stop();
    assert_within(0.3, home.cache_bytes(), kv_bytes);
}

#[test]
fn other_weights_under_the_same_name_or_other_settings_reuse_nothing() {
    let home = Home::of(Family::Plain);
    let reused = |flags| {
        let server = home.serve(flags);
        let reply = server.post(CHAT, &chat(&["", &letters(0, 300)], 1));
        server.stop();
        cached(&reply) > 0
    };
    let flags = ["", "", "--kv-type q8_0", "--flash-attn off", "--rope-scale 2", "--kv-type q8_0"];
    assert_eq!(flags.map(reused), [false, true, false, false, false, true]);

    let path = home.path("tiny.gguf");
    let modified = path.metadata().unwrap().modified().unwrap();
    Tiny { seed: 8, ..Tiny::of(Family::Plain) }.write(&path);
    fs::File::open(&path).unwrap().set_modified(modified).unwrap();
    assert!(!reused(""));
}

fn concurrent_requests_compute_a_common_prefix_once(machine: Machine) {
    for family in Family::MEMORIES {
        let home = machine.of(family);
        let server = home.serve("");
        let request = |seed| chat(&[&letters(99, 1500), &letters(seed, 20)], 4);
        let replies = at_once(0..4, |seed| server.post(CHAT, &request(seed)));
        let computed: u64 = replies.iter().map(|reply| prompt_tokens(reply) - cached(reply)).sum();
        assert!(computed <= prompt_tokens(&replies[0]) + 3 * 40, "{family:?} computed {computed}");
        server.assert_equivalent(&replies[3], &cold(&server, &request(3)));
    }
}

fn a_prefill_that_is_cancelled_or_stopped_keeps_its_progress(machine: Machine) {
    for family in [Family::Plain, Family::Hybrid] {
        let home = machine.of(family);
        let request = chat(&["", &letters(0, 30_000)], 1);
        let mut reached = 0;
        for stops_server in [false, true, false] {
            let server = home.serve("--stream-keep-alive 0.01 --batch-size 64");
            let stream = server.stream(CHAT, &request);
            let held = || server.ledger()["sequences"][0]["tokens"].as_u64().unwrap_or(0);
            wait_until("the prefill gets further", || held() > reached);
            if !stops_server {
                drop(stream);
                server.wait_for_log("stopped after");
            }
            let log = server.stop();
            let count = log.split("stopped after ").nth(1).unwrap().split(' ').next().unwrap();
            reached = count.parse().unwrap();
            assert_eq!(home.json("cache list")[0]["tokens"], reached, "{family:?}");
        }
    }
}

#[test]
fn cache_prompt_false_neither_reads_nor_writes() {
    let home = Home::of(Family::Hybrid);
    let server = home.serve("");
    let request = chat(&["", &letters(0, 300)], 4);
    cold(&server, &request);
    assert_eq!(cached(&server.post(CHAT, &request)), 0);
    let reply = cold(&server, &request);
    assert_eq!((cached(&reply), &figures(&reply)["cache_miss_reason"]), (0, &json!("disabled")));
}

#[test]
fn the_files_are_their_owners_alone_and_clear_removes_them() {
    let home = Home::of(Family::Window);
    let server = home.serve("");
    server.post(CHAT, &chat(&["", &letters(0, 300)], 4));
    server.stop();
    for path in home
        .entries()
        .into_iter()
        .chain(["cache/v1", "cache/v1/index.sqlite"].map(|name| home.path(name)))
    {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    assert_has(
        &home.run("cache verify"),
        &format!("checked {} entries; faults: 0", home.entries().len()),
    );
    home.run("cache clear");
    assert_eq!((home.entries().len(), home.json("cache list")), (0, json!([])));
}

#[test]
fn two_servers_share_one_cap_and_a_common_system_prompt_outlives_single_chats() {
    const CAP: u64 = 3_000_000;
    let home = Home::of(Family::Plain);
    let flags = format!("--cache-size {CAP} --parallel 1");
    let servers = [home.serve(&flags), home.serve(&flags)];
    let system = letters(99, 400);
    for seed in 0..3 {
        servers[0].post(CHAT, &chat(&[&system, &letters(seed, 50)], 1));
    }
    at_once(servers.iter().zip([10, 20]), |(server, first)| {
        for seed in first..first + 8 {
            server.post(CHAT, &chat(&[&letters(seed, 300), "hello"], 1));
            let lock = fs::File::open(home.path("cache/v1/lock")).unwrap();
            lock.lock().unwrap();
            assert!(home.cache_bytes() <= CAP);
        }
    });
    _ = servers.map(Server::stop);
    assert!((CAP / 2..=CAP).contains(&home.cache_bytes()));
    assert_has(&home.run("cache verify"), "faults: 0");
    assert_eq!(
        cached(&home.serve(&flags).post(CHAT, &chat(&[&system, "!"], 1))),
        system_tokens(400)
    );
}

#[test]
fn a_system_prompt_outlives_the_checkpoints_of_the_long_chat_that_it_opens() {
    // That has room for all of the chat's blocks, but not for all of its checkpoints.
    let home = Home::of(Family::Window);
    let flags = "--cache-size 2MB";
    let mut texts = vec![letters(99, 400)];
    // The second server does not have that checkpoint in memory, and cannot write it again.
    for turns in [0..2, 2..30] {
        let server = home.serve(flags);
        for turn in turns {
            texts.push(letters(turn, 20));
            let history = Vec::from_iter(texts.iter().map(String::as_str));
            let reply = server.post(CHAT, &chat(&history, 4));
            texts.push(content(&reply).into());
            server.wait_until_saved();
        }
        server.stop();
    }
    let summarised = home.serve(flags).post(CHAT, &chat(&[&texts[0], "!"], 1));
    assert_eq!(cached(&summarised), system_tokens(400));
}

/// These were written by version 0.1.0, which stored windows whole. Every later version must open them.
fn a_stored_cache_of_format_1_opens_whole(machine: Machine) {
    for (family, folder) in [(Family::Hybrid, "cache-v1"), (Family::Window, "cache-v1-window")] {
        let narrow = Tiny { width: 32, heads: 1, kv_heads: 1, window: 16, ..Tiny::of(family) };
        let home =
            machine.with(&Tiny { layers: if family == Family::Hybrid { 3 } else { 6 }, ..narrow });
        let stored = format!("{}/tests/data/{folder}", env!("CARGO_MANIFEST_DIR"));
        for file in fs::read_dir(stored).unwrap().map(Result::unwrap) {
            home.write(
                &format!("cache/v1/{}", file.file_name().display()),
                fs::read(file.path()).unwrap(),
            );
        }
        let server = home.serve("");
        let request = chat(&[&letters(1, 200), &letters(2, 100)], 4);
        let reply = server.post(CHAT, &request);
        assert_eq!(cached(&reply), prompt_tokens(&reply) - OPENING, "{family:?}");
        assert_same_reply(&reply, &cold(&server, &request));
        assert!(!server.log().contains("corrupt"));
    }
}
