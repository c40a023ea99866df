//! A worker, a disk or a lock that stops. What does not depend on it goes on.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

fn health(server: &Server) -> (u16, Value) {
    let mut response = server.get_with("/health", &[]);
    (response.status().as_u16(), response.body_mut().read_json::<Value>().unwrap()["status"].take())
}

fn long_chat() -> Value {
    chat(&["", &letters(0, 900)], 4)
}

/// A server that has nothing in memory, and `long_chat` on disk with the reply that it got.
fn with_a_stored_chat(home: &Home) -> (Server, Value) {
    let first = home.serve("");
    let reply = first.post(CHAT, &long_chat());
    first.stop();
    (home.serve_capped("tiny.gguf"), reply)
}

#[test]
fn a_stopped_worker_shows_in_health_and_is_replaced() {
    let home = Home::of(Family::Plain);
    let server = home.serve_capped("tiny.gguf --hang-timeout 6");
    let stream = endless(&server, 0);
    wait_until("a heartbeat has carried the ledger", || {
        server.signal_workers("STOP");
        let is_known = server.text("/metrics").contains("longwick_kv_used_bytes{");
        is_known || server.signal_workers("CONT") == 0
    });
    wait_until("it shows", || health(&server) == (503, json!("unresponsive")));
    let error = stream.last().unwrap()["error"].take();
    assert_eq!(error["code"], "worker_died");
    assert_has(error["message"].as_str().unwrap(), "no progress");
    assert_eq!(content(&server.post(CHAT, &chat(&["a", "b"], 2))).len(), 2);
    assert_eq!(health(&server), (200, json!("ok")));
}

#[test]
fn a_stopped_worker_does_not_keep_the_server_from_ending() {
    let home = Home::of(Family::Plain);
    let server = home.serve_capped("tiny.gguf");
    server.signal_workers("STOP");
    assert_has(&server.stop(), "does not stop, so it is killed");
}

#[test]
fn a_pause_of_the_whole_machine_is_no_hang() {
    let home = Home::of(Family::Plain);
    let server = home.serve_capped("tiny.gguf --hang-timeout 2");
    let pids: Vec<_> =
        server.worker_pids().into_iter().chain([server.pid()]).map(|pid| pid.to_string()).collect();
    Command::new("kill").arg("-STOP").args(&pids).status().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(3));
    // The server wakes first, as it may.
    Command::new("kill").arg("-CONT").args(pids.iter().rev()).status().unwrap();
    server.post(CHAT, &chat(&["a", "b"], 2));
    assert!(!server.stop().contains("died"));
}

#[test]
fn a_template_that_never_ends_is_refused_and_holds_up_no_other_request() {
    let home = Home::with(&Tiny::thin());
    let loops = "{% for _ in range(1000) %}".repeat(4) + &"{% endfor %}".repeat(4);
    home.write(
        "t.jinja",
        format!("{{% if messages[0].content == 'spin' %}}{loops}{{% endif %}}{}", vocab::TEMPLATE),
    );
    let server = home.serve_capped("tiny.gguf --chat-template t.jinja");
    std::thread::scope(|scope| {
        let spinning = scope.spawn(|| server.refusal(CHAT, &ask("spin"), 400));
        for _ in 0..5 {
            assert_eq!(content(&server.post(CHAT, &chat(&["a", "b"], 2))).len(), 2);
        }
        assert!(!spinning.is_finished());
        assert_has(spinning.join().unwrap()["message"].as_str().unwrap(), "too many steps");
    });
    assert!(!server.stop().contains("died"));
}

#[test]
fn the_ledger_answers_in_the_middle_of_a_batch() {
    let home = Home::of(Family::Plain);
    let server = home.serve_capped("tiny.gguf --batch-size 16384");
    let _stream = server.stream(COMPLETIONS, &json!({"prompt": letters(0, 16_000)}));
    wait_until("it runs", || server.ledger()["sequences"][0]["state"] == "running");
    for _ in 0..20 {
        assert_eq!(server.ledger()["prefilled_tokens"], 0);
    }
}

#[test]
fn while_another_process_holds_the_lock_only_saving_waits() {
    for family in [Family::Plain, Family::Hybrid] {
        let home = Home::of(family);
        let (_, expected) = with_a_stored_chat(&home);
        let lock = File::open(home.path("cache/v1/lock")).unwrap();
        let before = home.entries().len();
        lock.lock().unwrap();
        let server = home.serve_capped("tiny.gguf --parallel 1");
        let other = chat(&["", &letters(1, 600)], 300);
        let replies = [&other, &long_chat(), &other].map(|request| server.post(CHAT, request));
        assert_same_reply(&replies[1], &expected);
        server.assert_equivalent(&replies[2], &replies[0]);
        assert!(cached(&replies[1]) > 900 && cached(&replies[2]) > 600, "{family:?}");
        assert_eq!(home.entries().len(), before);

        lock.unlock().unwrap();
        server.wait_until_saved();
        assert!(home.entries().len() >= before + 4);
        lock.lock().unwrap();
        server.post("/v1/responses", &json!({"input": letters(2, 300), "max_output_tokens": 16}));
        assert_has(&server.stop(), "go unsaved");
    }
}

/// Puts a pipe in place of the block from token 512. Opening it waits until someone writes to it.
/// Returns its path, and what the block held.
fn jam_third_block(home: &Home) -> (PathBuf, Vec<u8>) {
    let is_deep =
        |path: &_| fs::read(path).unwrap().windows(11).any(|text| text == br#""start":512"#);
    let entry = home.entries().into_iter().find(is_deep).unwrap();
    let bytes = fs::read(&entry).unwrap();
    fs::remove_file(&entry).unwrap();
    assert!(Command::new("mkfifo").arg(&entry).status().unwrap().success());
    (entry, bytes)
}

#[test]
fn a_disk_that_never_answers_is_given_up_on() {
    let home = Home::of(Family::Plain);
    let (server, expected) = with_a_stored_chat(&home);
    jam_third_block(&home);
    let reply = server.post(CHAT, &long_chat());
    assert_eq!(cached(&reply), 512);
    server.assert_equivalent(&reply, &expected);
    assert_has(&server.stop(), "has not answered");
}

#[test]
fn a_slow_disk_delays_only_the_request_that_reads_it() {
    let home = Home::of(Family::Plain);
    let (server, expected) = with_a_stored_chat(&home);
    let (entry, bytes) = jam_third_block(&home);
    std::thread::scope(|scope| {
        let delayed = scope.spawn(|| server.post(CHAT, &long_chat()));
        wait_until("it has read up to there", || server.ledger()["sequences"][0]["tokens"] == 512);
        assert!(cached(&server.post(CHAT, &chat(&["", &letters(0, 100)], 600))) > 100);
        assert!(!delayed.is_finished());
        fs::write(&entry, bytes).unwrap();
        let reply = delayed.join().unwrap();
        assert_eq!(cached(&reply), prompt_tokens(&reply) - 1);
        server.assert_equivalent(&reply, &expected);
    });
}

/// A link to itself cannot be opened, whoever asks.
#[test]
fn a_read_that_fails_is_a_miss_and_deletes_nothing() {
    for family in [Family::Plain, Family::Hybrid] {
        let home = Home::of(family);
        let (server, expected) = with_a_stored_chat(&home);
        let entries = home.entries();
        for entry in &entries {
            fs::rename(entry, entry.with_extension("aside")).unwrap();
            std::os::unix::fs::symlink(entry, entry).unwrap();
        }
        let missed = server.post(CHAT, &long_chat());
        assert_same_reply(&missed, &expected);
        assert_eq!(cached(&missed), 0);
        assert_has(&server.stop(), "so it is a miss");

        assert!(entries.iter().all(|entry| entry.is_symlink()));
        entries.iter().for_each(|entry| fs::rename(entry.with_extension("aside"), entry).unwrap());
        assert!(cached(&home.serve("").post(CHAT, &long_chat())) > 900);
    }
}
