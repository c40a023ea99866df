//! Our kernels inside llama.cpp, and the threads that compute.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::support::*;

const FALLBACK: &str = "uses ggml's kernel";

#[test]
fn attention_agrees_with_the_plain_products_of_ggml() {
    let capped = Tiny { architecture: "gemma2", ..Tiny::of(Family::Window) };
    let request = with(chat(&["", &letters(1, 700)], 12), json!({"cache_prompt": false}));
    for model in [Tiny::of(Family::Plain), Tiny::of(Family::Window), capped] {
        let home = Home::with(&model);
        let serve = |flags| home.command(&format!("serve tiny.gguf --port 0 --threads 3 {flags}"));
        let [ours, plain] =
            ["", "--flash-attn off"].map(|flags| Server::start_within(PATIENCE, serve(flags)));
        plain.assert_equivalent_within(
            0.02,
            &ours.post(CHAT, &request),
            &plain.post(CHAT, &request),
        );
        assert!(!ours.stop().contains(FALLBACK));
    }
}

#[test]
fn the_kernels_can_be_narrowed_by_name() {
    let with_kernels = |name| Home::new().set("LONGWICK_CPU_KERNELS", name);
    assert_has(&with_kernels("ggml").run("doctor"), "ggml's for attention, ggml's for quantised");
    if cfg!(target_arch = "x86_64") {
        assert_has(&with_kernels("AVX2").run("doctor"), "AVX2 for attention, AVX2 for quantised");
    }
    assert_has(&with_kernels("sse").fail("doctor"), "`sse`, which is none of avx-512");
}

#[test]
fn a_shape_that_is_left_to_ggml_is_said_once() {
    let home = Home::with(&Tiny { head: 24, ..Tiny::of(Family::Plain) });
    let server = home.serve("");
    server.post(CHAT, &chat(&["", "a"], 4));
    let log = server.stop();
    assert_eq!(log.matches(FALLBACK).count(), 1);
    assert_has(&log, "a multiple of 16");
}

#[test]
#[cfg(target_os = "linux")]
fn threads_give_way_to_other_programs() {
    let home = Home::of(Family::Plain);
    let cpus = std::thread::available_parallelism().unwrap().get();
    let command = home.command(&format!("serve tiny.gguf --port 0 --threads {}", cpus.max(2)));
    let server = Server::start_within(PATIENCE, command);
    let is_done = AtomicBool::new(false);
    let started = std::time::Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) && started.elapsed() < PATIENCE {
                std::hint::spin_loop()
            }
        });
        let _reply = endless(&server, 0);
        server.wait_for_log("their number follows the machine's load");
        is_done.store(true, Ordering::Relaxed);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn the_cpu_starts_no_threads_while_a_card_has_every_layer() {
    let threads_with = |flags: &str| {
        let home = Home::of(Family::Plain).with_cards(&[CARD_MIB]);
        let server = Server::start_within(
            PATIENCE,
            home.command(&format!("serve tiny.gguf --port 0 {flags}")),
        );
        server.post(CHAT, &chat(&["", "a"], 4));
        // Those that looked the prompt up have ended by then.
        std::thread::sleep(Duration::from_millis(200));
        status_kib(server.worker_pids()[0], "Threads:").unwrap()
    };
    assert!(threads_with("--threads 8") < threads_with("--threads 1") + 4);
}
