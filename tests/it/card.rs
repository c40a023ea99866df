//! What is special to a GPU, on the simulated card: copies, scarce memory, and faults.

use crate::support::card::{MODULE, Panel, Panel::*};
use crate::support::*;

/// Of the plain model: K and V for each of six layers.
const TENSORS: u64 = 12;
const BYTES_A_TOKEN: u64 = 1536;
const STATE: [Panel; 4] = [StateDownloads, StateDownloadBytes, StateUploads, StateUploadBytes];

fn completion(tokens: usize, max_tokens: usize) -> Value {
    with(
        greedy(max_tokens),
        json!({"prompt": letters(0, tokens), "logprobs": null, "top_logprobs": null}),
    )
}

fn kv_bytes(server: &Server, device: &str) -> u64 {
    let ledger = server.ledger();
    number(
        &items(&ledger["devices"]).iter().find(|used| used["name"] == device).unwrap()["kv_bytes"],
    )
}

#[test]
fn a_save_and_a_restore_copy_each_tensor_once_for_each_block() {
    for machine in [Machine::OneCard, Machine::TwoCards] {
        let home = machine.of(Family::Plain);
        let copies = || {
            let server = home.serve("--kv-reserve 1024");
            let cards = || (0..machine.cards()).map(|at| home.card(at));
            let total = || STATE.map(|field| cards().map(|card| card.get(field)).sum::<u64>());
            let before = total();
            server.post(COMPLETIONS, &completion(600, 1));
            server.stop();
            let after = total();
            [0, 1, 2, 3].map(|at| after[at] - before[at])
        };
        // 600 tokens are three blocks.
        assert_eq!(copies(), [3 * TENSORS, 600 * BYTES_A_TOKEN, 0, 0]);
        assert_eq!(copies(), [0, 0, 3 * TENSORS, 599 * BYTES_A_TOKEN]);
    }
}

#[test]
fn a_growth_copies_each_tensor_once_within_the_card_and_has_only_one_of_them_twice() {
    // The hybrid model has two layers of attention, and its recurrent state stays where it is.
    for (family, tensors) in [(Family::Plain, TENSORS), (Family::Hybrid, 4)] {
        // Unified memory has no scratch pool or reserve, which would move the peak.
        let home = Machine::OneCard.of(family).set("LONGWICK_SIMULATED_KIND", "unified");
        let server = home.serve("--kv-reserve 2048 --speculate off");
        let card = home.card(0);
        let request = with(completion(2000, 100), json!({"cache_prompt": false}));
        let [downloads, uploads, copies, bytes] = card
            .count([StateDownloads, StateUploads, InnerCopies, InnerCopyBytes], || {
                _ = server.post(COMPLETIONS, &request)
            });
        let cells = number(&server.ledger()["kv_allocated_tokens"]);
        assert_eq!([cells, downloads, uploads, copies], [3328, 0, 0, tensors], "{family:?}");
        assert!(bytes <= 2048 * 128 * tensors, "{family:?} copied {bytes} bytes");
        assert!(card.get(PeakBytes) <= card.get(AllocatedBytes) + 2048 * 128, "{family:?}");
    }
}

#[test]
fn replies_that_decode_together_are_still_saved_in_one_copy_of_each_tensor() {
    let home = Machine::OneCard.of(Family::Plain);
    let server = home.serve("--kv-reserve 1024 --speculate off");
    let request = with(completion(0, 100), json!({"prompt": ["first", "second"]}));
    let downloads = home.card(0).count([StateDownloads], || {
        server.post(COMPLETIONS, &request);
        server.stop();
    });
    assert_eq!(downloads, [2 * TENSORS]);
}

#[test]
fn a_step_of_decoding_moves_a_few_small_inputs_and_one_row_of_logits() {
    let home = Machine::OneCard.of(Family::Plain);
    let server = home.serve("--speculate off --cache-size 0");
    let request = with(completion(1, 100), json!({"cache_prompt": false}));
    let [uploads, upload_bytes, downloads, download_bytes] =
        home.card(0).count([Uploads, UploadBytes, Downloads, DownloadBytes], || {
            _ = server.post(COMPLETIONS, &request)
        });
    assert_eq!([downloads, download_bytes], [100, 100 * 4 * vocab::SIZE as u64]);
    assert!(uploads <= 100 * 10 && upload_bytes <= 100 * 2600, "{uploads} of {upload_bytes} bytes");
}

#[test]
fn the_first_request_finds_every_kernel_loaded() {
    for family in Family::MEMORIES.into_iter().chain([Family::Experts]) {
        let home = Machine::OneCard.of(family);
        let server = home.serve("");
        assert_eq!(server.ledger()["kv_used_bytes"], 0);
        let request = chat(&["", &letters(0, 300)], 8);
        let loaded = home.card(0).count([KernelsLoaded], || _ = server.post(CHAT, &request));
        assert_eq!(loaded, [0], "{family:?}");
    }
    let home = Machine::OneCard.with(&Tiny::encoder());
    let server = home.serve("");
    let request = json!({"input": letters(0, 100)});
    let loaded =
        home.card(0).count([KernelsLoaded], || _ = server.post("/v1/embeddings", &request));
    assert_eq!(loaded, [0]);
}

/// Whichever allocation it is, and however many follow it.
#[test]
fn a_refused_allocation_costs_no_request_its_reply() {
    let setups = [
        (Machine::OneCard, Family::Plain, ""),
        (Machine::OneCard, Family::Window, "--draft tiny.gguf --draft-length 3"),
        (Machine::OneCard, Family::Delta, "--speculate mtp --draft-length 3"),
        (Machine::TwoCards, Family::Hybrid, ""),
    ];
    for (machine, family, flags) in setups {
        let home = machine.of(family);
        let card = home.card(0);
        let flags = format!("{flags} --kv-reserve 256 --cache-size 0");
        let request = with(chat(&["", &letters(0, 215)], 20), json!({"n": 2}));
        let server = home.serve(&flags);
        let mut expected = Value::Null;
        let [allocations] = card.count([Allocations], || expected = server.post(CHAT, &request));
        assert!(allocations >= 2, "nothing grew");
        drop(server);

        for (granted, refused) in (0..allocations).flat_map(|granted| [(granted, 1), (granted, 9)])
        {
            let server = home.serve(&flags);
            card.refuse(granted, refused);
            let [refusals] = card.count([Refusals], || {
                let reply = server.post(CHAT, &request);
                for choice in items(&reply["choices"]) {
                    server.assert_equivalent(&json!({"choices": [choice]}), &expected);
                }
            });
            card.refuse(0, 0);
            assert!(refusals > 0 && !server.stop().contains("died"), "{family:?} after {granted}");
        }
    }
}

#[test]
fn a_refusal_while_loading_or_embedding_is_waited_out() {
    let home = Machine::OneCard.of(Family::Plain);
    let card = home.card(0);
    let request = json!({"input": "text"});
    let expected = home.serve("").post("/v1/embeddings", &request);
    for granted in 0..card.get(Allocations) {
        card.refuse(granted, 3);
        let server = home.serve("");
        assert_eq!(server.post("/v1/embeddings", &request)["data"], expected["data"]);
        assert_eq!(card.get(AllocationsToRefuse), 0);
        assert_has(&server.stop(), "for memory");
    }
}

#[test]
fn kv_moves_to_ram_while_a_neighbour_has_the_card_and_then_moves_back() {
    // A hybrid's growth has to be more than the tape for its drafts, which gives way first.
    for (family, length) in [(Family::Plain, 200), (Family::Window, 200), (Family::Delta, 1500)] {
        // A larger card's reserve has room for the whole growth in what it rounds off.
        let home = Home::of(family).with_cards(&[96]);
        // With a small step, the KV outweighs the compute buffers, as a real model's does.
        let server = home.serve("--kv-reserve 256 --ubatch-size 16");
        let card = home.card(0);
        let request = chat(&["", &letters(0, length)], 400);
        let expected = cold(&Home::of(family).serve(""), &request);

        card.set(NeighbourBytes, number(&server.ledger()["devices"][1]["free_bytes"]));
        let reply = server.post(CHAT, &request);
        server.assert_equivalent(&reply, &expected);
        assert_eq!(figures(&reply)["prefill_tokens"], prompt_tokens(&reply));
        assert!(kv_bytes(&server, "SIM0") == 0 && kv_bytes(&server, "CPU") > 0, "{family:?}");
        server.wait_for_log("has moved to RAM");

        card.set(NeighbourBytes, 0);
        let next = chat(&["", &letters(0, length), content(&reply), "more"], 4);
        let after = server.post(CHAT, &next);
        assert!(kv_bytes(&server, "SIM0") > 0 && kv_bytes(&server, "CPU") == 0, "{family:?}");
        assert_eq!(cached(&after), prompt_tokens(&reply) + 399);
        server.assert_equivalent(&after, &cold(&server, &next));
    }
}

/// The long prompt has whole blocks before any logits are asked for.
#[test]
fn a_faulted_card_gives_an_error_saves_nothing_and_has_its_worker_restarted() {
    for (family, fault, cause) in [
        (Family::Plain, ReturnsNan, "not numbers"),
        (Family::Window, ReturnsNan, "not numbers"),
        (Family::Hybrid, Fails, "could not compute a step"),
    ] {
        let home = Machine::OneCard.of(family);
        let server = home.serve("");
        let request = chat(&["", &letters(0, 1500)], 4);
        let expected = cold(&server, &request);
        let workers = server.worker_pids();
        home.card(0).set(fault, 1);
        assert_has(server.refusal(CHAT, &request, 500)["message"].as_str().unwrap(), cause);
        home.card(0).set(fault, 0);
        wait_until("it is well again", || server.get_with("/health", &[]).status() == 200);
        assert!(home.entries().is_empty() && server.worker_pids() != workers, "{family:?}");
        server.assert_equivalent(&server.post(CHAT, &request), &expected);
    }
}

#[test]
fn processes_share_a_card_and_a_dead_one_gives_its_memory_back() {
    let home = Machine::OneCard.of(Family::Plain);
    let first = home.serve("");
    let taken = || (CARD_MIB << 20) - number(&first.ledger()["devices"][1]["free_bytes"]);
    let alone = taken();
    let second = home.serve("");
    assert_eq!(taken(), 2 * alone);
    drop(second);
    wait_until("its memory is back", || taken() == alone);
}

#[test]
fn a_module_is_loaded_only_from_the_file_that_is_named() {
    let home = Home::of(Family::Plain);
    std::fs::copy(&*MODULE, home.path("libggml-cuda.so")).unwrap();
    assert_has(&home.run("doctor"), "none that this build can use");
    let report = home.run("doctor --backend-module libggml-cuda.so");
    assert_has(&report, "CPU, RPC, Simulated");
    assert_has(&report, "SIM0 (simulated card), 12.0 GiB free");

    for (files, cause) in [
        ("libm.so.6", "No such file"),
        (".", "not a file"),
        ("tiny.gguf", "failed to load"),
        (&format!("libggml-cuda.so --backend-module {}", *MODULE), "Simulated back end already"),
    ] {
        let error = home.fail(&format!("serve tiny.gguf --port 0 --backend-module {files}"));
        assert_has(&error, "cannot use the back end module");
        assert_has(&error, cause);
    }
    assert_has(
        &home.set("LONGWICK_SIMULATED_MIB", "8GB").fail("doctor --backend-module libggml-cuda.so"),
        "must be like",
    );
}
