//! Requests that once froze the server or filled its memory. Each gets an answer, and others go on.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::support::*;

fn serve(model: &Tiny) -> (Server, Home) {
    let home = Home::with(model);
    (home.serve_capped("tiny.gguf"), home)
}

fn schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
}

/// How many tokens another client gets while `act` runs.
fn streamed_during(server: &Server, act: impl FnOnce()) -> u64 {
    let count = AtomicU64::new(0);
    let is_over = AtomicBool::new(false);
    let stream = endless(server, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            stream
                .take_while(|_| !is_over.load(Relaxed))
                .for_each(|_| _ = count.fetch_add(1, Relaxed))
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(act));
        is_over.store(true, Relaxed);
        outcome.unwrap();
        count.load(Relaxed)
    })
}

#[track_caller]
fn assert_unharmed(server: Server) {
    assert_eq!(content(&server.post(CHAT, &chat(&["a", "b"], 2))).len(), 2);
    assert!(!server.stop().contains("died"));
}

#[test]
fn an_ambiguous_grammar_or_schema_gets_its_reply() {
    let (server, _home) = serve(&Tiny::thin());
    let grammar = json!({"grammar": r#"root ::= "a" root "b" | "a" root "c""#, "max_tokens": 500});
    assert_eq!(content(&server.post(CHAT, &with(ask("go"), grammar))), "a".repeat(500));

    let nested = |last| json!({"type": "array", "prefixItems": [{"$ref": "#"}, {"const": last}], "minItems": 1});
    let recursive = with(
        schema(json!({"anyOf": [nested(1), nested(2), {"const": 0}]})),
        json!({"max_tokens": 200, "logit_bias": {vocab::token(b'[').to_string(): 100}}),
    );
    assert_eq!(content(&server.post(CHAT, &with(ask("go"), recursive))), "[".repeat(200));
    assert_unharmed(server);
}

#[test]
fn what_would_grow_without_end_is_refused() {
    let (server, _home) = serve(&Tiny::thin());
    let doubling: String =
        (0..40).map(|at| format!("r{at} ::= r{0} [a] | r{0} [b]\n", at + 1)).collect();
    let deep = (0..123).fold(json!(1), |inner, _| json!({"a": inner}));
    for (more, cause) in [
        (schema(json!({"type": "array", "minItems": 5, "maxItems": 2})), "minItems"),
        (json!({"grammar": format!("root ::= r0\n{doubling}r40 ::= [c]")}), "too many ways"),
        (
            json!({"grammar": format!("root ::= \"{}\"{{1999}}", "a".repeat(200_000))}),
            "repetitions",
        ),
        (json!({"grammar": "root ::= [a]{5,2}"}), "wrong order"),
        (json!({"chat_template_kwargs": deep}), "nested"),
    ] {
        assert_has(
            server.refusal(CHAT, &with(ask("go"), more), 400)["message"].as_str().unwrap(),
            cause,
        );
    }
    assert_unharmed(server);
}

#[test]
fn a_value_of_any_depth_anywhere_gets_an_answer() {
    let (server, _home) = serve(&Tiny::thin());
    for depth in 116..126 {
        let deep = (0..depth).fold(json!(1), |inner, _| json!([inner]));
        let tool = json!({"type": "function", "function": {"name": "f", "note": deep}});
        let (status, answer) =
            server.try_post(CHAT, &with(ask("go"), json!({"tools": [tool], "max_tokens": 1})));
        assert!([200, 400].contains(&status), "{depth}: {answer}");
    }
    assert_unharmed(server);
}

/// "About" shows that it was not tokenised to its end.
#[test]
fn a_prompt_of_12_mib_is_refused_by_its_length() {
    let (server, _home) = serve(&Tiny::thin());
    let text = "word ".repeat((12 << 20) / 5);
    let history =
        json!({"messages": [say("user", "a"), say("assistant", &text), say("user", "b")]});
    for (path, body) in [
        (CHAT, ask(&text)),
        (CHAT, history),
        (COMPLETIONS, json!({"prompt": text})),
        ("/v1/embeddings", json!({"input": text})),
    ] {
        let error = server.refusal(path, &body, 400);
        assert_eq!(error["code"], "context_length_exceeded");
        assert_has(error["message"].as_str().unwrap(), "has about");
        assert_within(0.01, number(&error["n_prompt_tokens"]), text.len() as u64);
    }
    assert_unharmed(server);
}

#[test]
fn a_million_logprobs_of_a_prompt_take_under_400_mib_and_more_are_refused() {
    let (server, _home) = serve(&Tiny::thin());
    let request =
        |n| json!({"prompt": letters(0, 2500), "prompt_logprobs": 100, "n": n, "max_tokens": 1});
    let mut response = server.send(COMPLETIONS, &request(4).to_string());
    let bytes = std::io::copy(&mut response.body_mut().as_reader(), &mut std::io::sink()).unwrap();
    assert!(response.status() == 200 && bytes > 40 << 20, "{bytes}");
    let pids = server.worker_pids().into_iter().chain([server.pid()]);
    let peak_kib: u64 =
        pids.filter_map(|pid| status_kib(pid, "VmHWM:").or(status_kib(pid, "VmRSS:"))).sum();
    assert!(peak_kib < 400 << 10, "{peak_kib} KiB");
    assert_eq!(server.refusal(COMPLETIONS, &request(5), 400)["param"], "prompt_logprobs");
}

#[test]
fn other_streams_go_on_beside_a_large_enum_with_128_replies() {
    let (server, _home) = serve(&Tiny::thin());
    let words: Vec<_> = (0..8000).map(|seed| letters(seed, 20)).collect();
    let request =
        with(with(ask("go"), schema(json!({"enum": words}))), json!({"n": 128, "seed": 1}));
    let streamed = streamed_during(&server, || {
        for choice in items(&server.post(CHAT, &request)["choices"]) {
            let word: String =
                serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
            assert!(words.contains(&word));
        }
    });
    assert!(streamed >= 50, "{streamed}");
}

#[test]
fn other_streams_go_on_between_the_parts_of_a_long_text_to_embed() {
    let (server, _home) = serve(&Tiny::thin());
    let request = json!({"input": vec![vocab::token(b'a'); 128 * 100]});
    let streamed = streamed_during(&server, || _ = server.post("/v1/embeddings", &request));
    assert!(streamed >= 90, "{streamed}");
}
