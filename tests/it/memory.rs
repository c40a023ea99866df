//! The ledger, elastic KV, and admission under a budget.

use crate::support::*;

on_each_machine!(
    the_plan_is_what_is_then_allocated,
    a_reply_that_crosses_growths_matches_one_from_a_fixed_context,
    idle_memory_is_given_back_and_nothing_is_recomputed,
    four_requests_finish_whole_under_a_budget_that_holds_fewer,
    a_preempted_sequence_resumes_without_recomputing,
    replies_that_share_a_prompt_each_get_room_for_a_wide_window,
);

fn total(devices: &Value) -> u64 {
    let parts = |device: &Value| {
        ["weights_bytes", "compute_bytes", "kv_bytes", "draft_bytes"]
            .map(|part| number(&device[part]))
    };
    items(devices).iter().flat_map(parts).sum()
}

/// With just enough KV for `tokens`, over all requests together.
fn serve_with_budget(home: &Home, tokens: u64, flags: &str) -> Server {
    let flags = format!("--ctx-size {tokens} {flags}");
    let ledger = home.serve(&flags).ledger();
    let surplus =
        (number(&ledger["kv_budget_tokens"]) - tokens) * number(&ledger["kv_bytes_per_token"]);
    home.serve(&format!("{flags} --kv-budget {}", number(&ledger["kv_budget_bytes"]) - surplus))
}

fn the_plan_is_what_is_then_allocated(machine: Machine) {
    let families =
        Family::MEMORIES.into_iter().chain([Family::Experts]).map(|family| (family, "f16"));
    for (family, kv_type) in families.chain([(Family::Plain, "q8_0"), (Family::Window, "q4_0")]) {
        let home = machine.of(family);
        let flags = format!("--ctx-size 8192 --kv-reserve 8192 --kv-type {kv_type}");
        let plan = home.json(&format!("plan tiny.gguf {flags}"));
        let server = home.serve(&flags);
        server.post(CHAT, &chat(&["", &letters(0, 600)], 2));
        let ledger = server.ledger();
        assert_within(0.01, number(&plan["kv_bytes"]), number(&ledger["kv_allocated_bytes"]));
        assert_within(0.05, total(&plan["devices"]), total(&ledger["devices"]));
        assert_eq!(plan["kv_bytes_per_token"], ledger["kv_bytes_per_token"], "{family:?}");
        assert_eq!(items(&plan["devices"]).len(), 1 + machine.cards());
        home.assert_cards_hold(&plan, &ledger, 512);
    }
}

#[test]
fn bytes_a_token_count_only_the_layers_that_keep_every_token() {
    // A layer has two heads of 32 halves, for K and for V.
    let layers =
        |family| number(&Home::of(family).json("plan tiny.gguf")["kv_bytes_per_token"]) / 256;
    assert_eq!(Family::MEMORIES.map(layers), [6, 1, 2, 2, 0]);
}

fn a_reply_that_crosses_growths_matches_one_from_a_fixed_context(machine: Machine) {
    for family in Family::MEMORIES {
        let home = machine.of(family);
        let request = chat(&["", &letters(0, 200)], 900);
        let fixed = cold(&home.serve("--kv-reserve 2048"), &request);
        let server = home.serve("--kv-reserve 256");
        let grown = server.post(CHAT, &request);
        let ledger = server.ledger();
        server.assert_equivalent(&grown, &fixed);
        assert_eq!(figures(&grown)["prefill_tokens"], prompt_tokens(&grown));
        let used = number(&ledger["kv_used_bytes"]);
        let allocated = number(&ledger["kv_allocated_bytes"]);
        assert!(used <= allocated && allocated <= 2 * used, "{family:?}: {ledger}");
    }
}

fn idle_memory_is_given_back_and_nothing_is_recomputed(machine: Machine) {
    let home = machine.of(Family::Window);
    let server = home.serve("--kv-shrink-after 0.5");
    let shape =
        || ["kv_allocated_tokens", "allocated_slots"].map(|key| number(&server.ledger()[key]));
    assert_eq!(shape(), [512, 1]);
    let company = endless(&server, 1);
    let request = chat(&["", &letters(0, 2000)], 2);
    server.post(CHAT, &request);
    assert!(shape()[0] > 2000 && shape()[1] == 2);
    drop(company);
    wait_until("it shrinks", || shape() == [512, 1]);
    assert!(cached(&server.post(CHAT, &request)) > 2000);
}

fn four_requests_finish_whole_under_a_budget_that_holds_fewer(machine: Machine) {
    for (family, cache) in [
        (Family::Plain, "0"),
        (Family::Plain, "1GB"),
        (Family::Hybrid, "0"),
        (Family::Hybrid, "1GB"),
    ] {
        let home = machine.of(family);
        let server = serve_with_budget(&home, 2048, &format!("--parallel 4 --cache-size {cache}"));
        assert_eq!(server.ledger()["kv_budget_tokens"], 2048);
        let request = |seed| chat(&[&letters(seed, 771), ""], 400);
        let replies = at_once(0..4, |seed| server.post(CHAT, &request(seed)));
        let preemptions = replies.iter().map(|reply| number(&figures(reply)["times_parked"]));
        assert!(preemptions.sum::<u64>() > 0, "{family:?}: nothing was preempted");
        for (reply, seed) in replies.iter().zip(0..) {
            assert_eq!(
                [prompt_tokens(reply), number(&reply["usage"]["completion_tokens"])],
                [800, 400]
            );
            assert!(
                number(&figures(reply)["prefill_tokens"]) <= 800,
                "preempting recomputed tokens"
            );
            server.assert_equivalent(reply, &cold(&server, &request(seed)));
        }
    }
}

fn a_preempted_sequence_resumes_without_recomputing(machine: Machine) {
    for (family, cache) in
        [(Family::Plain, "0"), (Family::Plain, "1GB"), (Family::Delta, "0"), (Family::Delta, "1GB")]
    {
        let home = machine.of(family);
        let server = serve_with_budget(&home, 1024, &format!("--parallel 2 --cache-size {cache}"));
        // One request, so that both replies start together.
        let request = with(chat(&["", "hello"], 800), json!({"n": 2}));
        let reply = server.post(CHAT, &request);
        // Whichever gave way, the prompt was computed once and nothing after it twice.
        let metrics = server.text("/metrics");
        let preemptions = metrics
            .lines()
            .find_map(|line| line.strip_prefix(r#"longwick_parkings_total{model="tiny"} "#));
        assert_eq!(preemptions, Some("1"), "{family:?}");
        assert_eq!(server.ledger()["prefilled_tokens"], prompt_tokens(&reply) + 1, "{family:?}");
        server.assert_equivalent(&json!({"choices": [reply["choices"][1]]}), &reply);
    }
}

#[test]
fn metrics_count_tokens_and_bytes() {
    let home = Home::of(Family::Plain);
    let server = home.serve(r#"--alias a"b"#);
    let request = with(greedy(5), json!({"prompt": letters(0, 100)}));
    for _ in 0..2 {
        server.post(COMPLETIONS, &request);
    }
    let metrics = server.text("/metrics");
    for line in [
        r#"longwick_prompt_tokens_total{model="a\"b",source="cache"} 99"#,
        r#"longwick_generated_tokens_total{model="a\"b"} 10"#,
        r#"longwick_time_to_first_token_seconds_count{model="a\"b"} 2"#,
        &format!(r#"longwick_kv_used_bytes{{model="a\"b"}} {}"#, 104 * 1536),
    ] {
        assert_has(&metrics, line);
    }
}

#[test]
fn settings_that_cannot_work_are_one_line_errors_that_say_what_to_change() {
    let home = Home::of(Family::Plain);
    for (flags, advice) in [
        ("--kv-type q8_0 --flash-attn off", "--kv-type f16"),
        ("--ctx-size 8192 --kv-budget 7MB", "--ctx-size 4352, or --kv-type q8_0"),
        ("--kv-budget 1KB", "a larger --kv-budget"),
    ] {
        let error = home.fail(&format!("serve tiny.gguf --port 0 {flags}"));
        assert_has(&error, advice);
        assert_eq!(error.lines().count(), 1);
    }
    assert_has(&home.run("doctor"), "back ends      CPU, RPC");
}

#[test]
fn a_long_rope_model_rotates_its_keys_one_way_whatever_has_been_allocated() {
    let extra = vec![("llama.rope.scaling.original_context_length", 1024)];
    let home = Home::with(&Tiny { has_long_rope: true, extra, ..Tiny::of(Family::Plain) });
    let request = chat(&["", &letters(0, 200)], 8);
    let server = home.serve("");
    let before = server.post(CHAT, &request);
    server.post(CHAT, &chat(&["", &letters(1, 1500)], 1));
    server.assert_equivalent(&cold(&server, &request), &before);
    server.stop();

    let short = home.serve("--ctx-size 1024");
    assert_eq!(
        (cached(&short.post(CHAT, &request)), &short.ledger()["kv_budget_tokens"]),
        (0, &json!(1024))
    );
}

fn replies_that_share_a_prompt_each_get_room_for_a_wide_window(machine: Machine) {
    let home = machine.with(&Tiny { window: 1024, ..Tiny::of(Family::Window) });
    let server = home.serve("--cache-size 0");
    let reply = server.post(CHAT, &with(chat(&["", &letters(0, 400)], 4), json!({"n": 3})));
    server.assert_equivalent(&json!({"choices": [reply["choices"][2]]}), &reply);
    assert_eq!(server.ledger()["prefilled_tokens"], prompt_tokens(&reply) + 2);
}

#[test]
fn a_warning_of_llama_cpp_is_logged_once() {
    let home = Home::of(Family::Plain).set("LLAMA_GRAPH_REUSE_DISABLE", "1");
    let server = home.serve("--draft tiny.gguf");
    server.post(CHAT, &chat(&["", &letters(0, 1000)], 2));
    let log = server.stop();
    assert_eq!(
        log.lines().filter(|line| line.contains("WARN") && line.contains("graph reuse")).count(),
        1,
        "{log}"
    );
}
