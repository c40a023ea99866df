//! A real model, SmolLM2-135M-Instruct, against what transformers computes for it.
//! The first run downloads 270 MB into the Hugging Face cache.

use std::process::Command;
use std::sync::LazyLock;

use crate::support::*;

pub static REFERENCE: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../data/smollm2-135m.json")).unwrap());

pub fn converted(quant: &str) -> String {
    pulled(&format!("smollm2-135m:{quant}"))
}

/// The path of a model's file. The first test to ask fetches and converts it, and the others wait.
pub fn pulled(model: &str) -> String {
    let home = concat!(env!("CARGO_TARGET_TMPDIR"), "/models");
    let mut pull = Command::new(env!("CARGO_BIN_EXE_longwick"));
    let pulled = pull.args(["pull", model]).env("LONGWICK_HOME", home).output().unwrap();
    assert!(pulled.status.success(), "{}", String::from_utf8_lossy(&pulled.stderr));
    String::from_utf8(pulled.stdout).unwrap().trim().to_owned()
}

/// A home in which `tiny.gguf` is the real model.
pub fn home(quant: &str) -> Home {
    let home = Home::new();
    std::os::unix::fs::symlink(converted(quant), home.path("tiny.gguf")).unwrap();
    home
}

#[test]
fn in_f16_it_gives_the_reference_tokens_and_greedy_replies() {
    let home = home("f16");
    let server = home.serve("");
    let scored = &REFERENCE["scored"];
    for case in items(scored) {
        assert_eq!(
            server.post("/tokenize", &json!({"prompt": case["text"]}))["tokens"],
            case["token_ids"]
        );
    }
    for case in items(&REFERENCE["greedy"]) {
        let expected = items(&case["token_ids"]);
        let request = json!({"messages": case["messages"], "temperature": 0,
            "max_tokens": expected.len(), "return_token_ids": true});
        let choice = &server.post(CHAT, &request)["choices"][0];
        assert_eq!(choice["prompt_token_ids"], case["prompt_token_ids"]);
        let parting = items(&choice["token_ids"]).iter().zip(expected).position(|(a, b)| a != b);
        match parting {
            None => assert_eq!(choice["message"]["content"], case["text"]),
            Some(at) => assert!(case["top2_margins"][at].as_f64() < Some(0.1), "{choice}"),
        }
    }
}

#[test]
fn every_quant_still_knows_the_capital_of_france() {
    for quant in ["q8_0", "q4_0", "q4_k_m"] {
        let request = with(
            ask("What is the capital of France?"),
            json!({"temperature": 0, "max_tokens": 12}),
        );
        assert_has(content(&home(quant).serve("").post(CHAT, &request)), "Paris");
    }
}

#[test]
fn its_kv_takes_23040_bytes_a_token() {
    let home = home("q8_0");
    let planned = |kv_type| {
        number(&home.json(&format!("plan tiny.gguf -c 8192 --kv-type {kv_type}"))["kv_bytes"])
    };
    assert_eq!(["f16", "q8_0"].map(planned), [180 << 20, (95.625 * f64::from(1 << 20)) as u64]);
    let sweep = home.json("serve tiny.gguf --threads 1 --bench-ctx 64,192 --gen-tokens 2");
    assert_within(0.01, sweep["kv_fit"]["bytes_per_token"].as_f64().unwrap() as u64, 23_040);
}

#[test]
#[cfg(target_os = "linux")]
fn a_short_chat_takes_under_50_mib_of_private_memory() {
    let home = home("q8_0");
    let server = home.serve("--ctx-size 8192");
    server.post(CHAT, &with(ask("Tell me about lighthouses."), json!({"max_tokens": 40})));
    let total = server.private_kib();
    assert!(total < 50 << 10, "{total} KiB");
}

#[test]
fn prompt_logprobs_match_the_reference_in_both_shapes_cold_and_cached() {
    let home = home("f16");
    let server = home.serve("");
    for (case, is_cached) in
        items(&REFERENCE["scored"]).iter().flat_map(|case| [(case, false), (case, true)])
    {
        let ids = items(&case["token_ids"]);
        let expected = items(&case["logprobs"]);
        if is_cached {
            server.post(COMPLETIONS, &json!({"prompt": ids, "max_tokens": 1}));
        }
        let choice = |more| {
            server.post(COMPLETIONS, &with(json!({"prompt": ids, "max_tokens": 1}), more))["choices"][0].clone()
        };
        let vllm = choice(json!({"prompt_logprobs": 2}));
        let harness = choice(json!({"echo": true, "logprobs": 2}));
        assert!(
            vllm["prompt_logprobs"][0].is_null()
                && harness["logprobs"]["token_logprobs"][0].is_null()
        );
        assert_eq!(items(&vllm["prompt_logprobs"]).len(), ids.len());
        assert_eq!(items(&harness["logprobs"]["tokens"]).len(), ids.len() + 1);
        for at in 1..ids.len() {
            for actual in [
                &vllm["prompt_logprobs"][at][ids[at].to_string()]["logprob"],
                &harness["logprobs"]["token_logprobs"][at],
            ] {
                assert!(
                    (actual.as_f64().unwrap() - expected[at].as_f64().unwrap()).abs() < 0.1,
                    "{actual} at {at}"
                );
            }
        }
    }
}

/// Its activations are rounded to eight bits, which would blow up any difference in a sum's order.
#[test]
fn in_q8_0_a_resumed_prompt_gives_the_reply_of_a_cold_one() {
    let home = home("q8_0");
    let notes = (0..50).map(|day| format!("On day {day} it rained {} times.", day * 7 % 11));
    let notes = notes.collect::<Vec<_>>().join(" ");
    let turn = |question| chat(&[&notes, question], 8);
    let server = home.serve("");
    server.post(CHAT, &turn("Which day was the wettest?"));
    server.stop();
    let server = home.serve("--ubatch-size 100");
    let request = turn("Which day was the driest?");
    let resumed = server.post(CHAT, &request);
    assert!(cached(&resumed) > 500);
    assert_same_reply(&resumed, &cold(&server, &request));
}
