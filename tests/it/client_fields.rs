//! Fields of OpenAI's, Anthropic's and Ollama's dialects: each is honoured, or refused by name.

use crate::support::templates::{prompt, prompt_ids};
use crate::support::tools::*;
use crate::support::*;

#[test]
fn half_a_character_becomes_the_replacement_character() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let body = r#"{"messages": [{"role": "user", "content": "cut \ud83d \ud83d\ude00 \ude00 \\ud83d\ud83d"}]}"#;
    let tokens: Value = server.send("/tokenize", body).body_mut().read_json().unwrap();
    assert_eq!(
        items(&tokens["tokens"]),
        prompt_ids(&server, &ask("cut \u{fffd} 😀 \u{fffd} \\ud83d\u{fffd}"))
    );
}

#[test]
fn a_field_that_would_change_the_answer_is_refused_unless_it_asks_for_nothing() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let request = with(ask("go"), json!({"max_tokens": 1}));
    for (field, refused, neutral) in [
        ("mirostat", json!(2), json!(0)),
        ("typical_p", json!(0.5), json!(1.0)),
        ("modalities", json!(["text", "audio"]), json!(["text"])),
        ("web_search_options", json!({}), Value::Null),
        ("bad_words", json!(["no"]), json!([])),
        ("echo", json!(true), json!(false)),
        ("samplers", json!(["temperature", "top_k"]), json!(["top_k", "top_p", "infill"])),
        ("verbosity", json!("terse"), json!("medium")),
        ("documents", (0..125).fold(json!(1), |inner, _| json!([inner])), json!([])),
        ("keep_alive", json!("soon"), json!("5m")),
    ] {
        assert_eq!(
            server.refusal(CHAT, &with(request.clone(), json!({field: refused})), 400)["param"],
            field
        );
        server.post(CHAT, &with(request.clone(), json!({field: neutral})));
    }
    for (path, more, field) in [
        ("/api/chat", json!({"options": {"mirostat": 1}}), "mirostat"),
        ("/api/generate", json!({"prompt": "a", "template": "{{ .System }}"}), "template"),
        ("/v1/messages", json!({"mcp_servers": [{}]}), "mcp_servers"),
        (
            "/v1/messages",
            json!({"context_management": {"edits": [{"type": "compact_20260112"}]}}),
            "context_management",
        ),
        (
            "/v1/responses",
            json!({"input": "a", "tool_choice": {"type": "web_search"}}),
            "tool_choice",
        ),
        ("/v1/responses", json!({"input": "a", "background": true}), "background"),
    ] {
        assert_has(&server.refusal(path, &with(request.clone(), more), 400).to_string(), field);
    }
    let shown = |more| prompt(&server, &with(ask("go"), more));
    assert_has(&shown(json!({"verbosity": "low"})), "system\nKeep your answers brief.");
    assert!(shown(json!({"add_generation_prompt": false})).ends_with("go<|im_end|>\n"));
}

#[test]
fn functions_are_offered_and_called_in_their_own_form() {
    let home = home(&Tiny::reciting(&format!("{CALL}\n{CALL}")), QWEN);
    let server = serve(&home);
    let request = with(
        ask("go"),
        json!({"functions": [tool("weather")["function"]], "function_call": {"name": "weather"}}),
    );
    let first = server.post(CHAT, &request);
    assert_eq!(first["choices"][0]["finish_reason"], "function_call");
    assert_eq!(
        (&message(&first)["function_call"]["name"], calls(&first).len()),
        (&json!("weather"), 0)
    );
    let pieces = server
        .stream(CHAT, &request)
        .map(|chunk| chunk["choices"][0]["delta"]["function_call"]["arguments"].clone());
    let streamed: String = pieces.filter_map(|piece| piece.as_str().map(String::from)).collect();
    assert_eq!(message(&first)["function_call"]["arguments"], streamed);

    let messages = json!([say("user", "go"), message(&first), {"role": "function", "name": "weather", "content": "sun"}]);
    let second = server.post(
        CHAT,
        &with(request, json!({"messages": messages, "function_call": "none", "max_tokens": 1})),
    );
    assert_eq!(cached(&second), all_of(&first));
}

#[test]
fn allowed_tools_narrow_the_calls_but_not_the_prompt() {
    let home = home(&Tiny::reciting(CALL), QWEN);
    let server = serve(&home);
    let only = |name: &str| {
        let allowed = json!({"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]});
        with_tools(
            json!({"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}, "max_tokens": 200, "reasoning_effort": "none"}),
        )
    };
    for name in ["weather", "tides"] {
        assert_eq!(
            message(&server.post(CHAT, &only(name)))["tool_calls"][0]["function"]["name"],
            name
        );
    }
    assert_eq!(prompt_ids(&server, &only("weather")), prompt_ids(&server, &only("tides")));
    assert_eq!(server.refusal(CHAT, &only("nothing"), 400)["param"], "tool_choice");
}

#[test]
fn a_message_tells_a_full_context_from_its_limit_and_an_error_from_a_result() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("--ctx-size 256");
    let request =
        |max_tokens: usize| with(ask("go"), json!({"max_tokens": max_tokens, "ignore_eos": true}));
    let reasons =
        [9, 999].map(|limit| server.post("/v1/messages", &request(limit))["stop_reason"].clone());
    assert_eq!(reasons, ["max_tokens", "model_context_window_exceeded"]);
    assert_eq!(server.post(CHAT, &request(999))["choices"][0]["finish_reason"], "length");

    let count = |is_error: bool| {
        let result = json!([{"type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": is_error}]);
        let request = json!({"messages": [{"role": "user", "content": result}]});
        number(&server.post("/v1/messages/count_tokens", &request)["input_tokens"])
    };
    assert_eq!(count(true) - count(false), "Error: ".len() as u64);
}

#[test]
fn streamed_reasoning_has_the_events_that_the_sdks_wait_for() {
    let home = home(&Tiny::reciting("<think>\nHm.\n</think>\n\nSo."), QWEN);
    let server = serve(&home);
    let kinds = |path, request, pointer| {
        let mut kinds: Vec<_> = server
            .stream(path, &request)
            .filter_map(|chunk| chunk.pointer(pointer).cloned())
            .collect();
        kinds.retain(|kind| kind != "response.in_progress");
        kinds.dedup();
        kinds
    };
    let item = |text: &str| {
        [
            "output_item.added",
            "content_part.added",
            &format!("{text}.delta"),
            &format!("{text}.done"),
            "content_part.done",
            "output_item.done",
        ]
        .map(|kind| format!("response.{kind}"))
    };
    assert_eq!(
        kinds("/v1/responses", json!({"input": "go"}), "/type")[1..13],
        [item("reasoning_text"), item("output_text")].concat()
    );
    let thinking = with(ask("go"), json!({"max_tokens": 99, "thinking": {"type": "adaptive"}}));
    assert_eq!(
        kinds("/v1/messages", thinking, "/delta/type"),
        ["thinking_delta", "signature_delta", "text_delta"]
    );
}

#[test]
fn a_response_is_continued_by_its_id_after_a_restart() {
    let home = home(&Tiny::reciting(CALL), QWEN);
    let server = serve(&home);
    let weather = with(tool("weather")["function"].clone(), json!({"type": "function"}));
    let start = json!([{"type": "additional_tools", "role": "developer", "tools": [weather]}, say("user", "go")]);
    let first =
        server.stream("/v1/responses", &json!({"input": start})).last().unwrap()["response"]
            .clone();
    let call = &first["output"][0];
    assert_eq!(call["name"], "weather");
    let unstored = server.post("/v1/responses", &json!({"input": "go", "store": false}));
    server.stop();

    let server = serve(&home);
    let result =
        json!({"type": "function_call_output", "call_id": call["call_id"], "output": "sun"});
    let second = server
        .post("/v1/responses", &json!({"previous_response_id": first["id"], "input": [result]}));
    assert_eq!(
        number(&second["usage"]["input_tokens_details"]["cached_tokens"]) + 1,
        number(&first["usage"]["total_tokens"])
    );
    let length = |request| server.post("/v1/responses", &request)["usage"]["input_tokens"].clone();
    let by_reference =
        json!([start[0], start[1], {"type": "item_reference", "id": call["id"]}, result]);
    assert_eq!(length(json!({"input": by_reference})), second["usage"]["input_tokens"]);
    let whole = json!([start[0], start[1], call, result, second["output"][0], say("user", "more")]);
    assert_eq!(
        length(json!({"previous_response_id": second["id"], "input": "more"})),
        length(json!({"input": whole}))
    );

    let error = server.refusal(
        "/v1/responses",
        &json!({"previous_response_id": unstored["id"], "input": "a"}),
        400,
    );
    assert_eq!(error["param"], "previous_response_id");
    assert_has(error["message"].as_str().unwrap(), "not found");
}

#[test]
fn stored_responses_stay_within_the_caches_cap() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("--cache-size 1MB");
    let create = |seed| {
        let input = [say("system", "the same"), say("user", &letters(seed, 1500))];
        let request =
            json!({"input": input, "max_output_tokens": 1, "cache_prompt": false, "store": true});
        server.post("/v1/responses", &request)["id"].clone()
    };
    let ids: Vec<_> = (0..64).map(create).collect();
    let status = |id: &Value| {
        server
            .try_post("/v1/responses", &json!({"previous_response_id": id, "max_output_tokens": 1}))
            .0
    };
    assert_eq!([&ids[0], &ids[63]].map(status), [400, 200]);
    assert!(home.cache_bytes() <= 1_000_000);
}

#[test]
fn ollamas_context_continues_a_generation() {
    let home = Home::with(&Tiny::reciting("Yes."));
    let server = home.serve("");
    let generate = |more| {
        server.post("/api/generate", &with(json!({"system": "Rule", "stream": false}), more))
    };
    let first = generate(json!({"prompt": "one", "logprobs": true, "top_logprobs": 2}));
    let said: String =
        items(&first["logprobs"]).iter().map(|token| token["token"].as_str().unwrap()).collect();
    assert_eq!((&said[..], items(&first["logprobs"][0]["top_logprobs"]).len()), ("Yes.", 2));

    let second = generate(json!({"prompt": "two", "context": first["context"]}));
    let chat =
        [say("system", "Rule"), say("user", "one"), say("assistant", "Yes."), say("user", "two")];
    let text = server.post("/detokenize", &json!({"tokens": second["context"]}));
    assert_eq!(text["prompt"], prompt(&server, &json!({"messages": chat})) + "Yes.");
    assert_eq!(
        number(&server.get("/activity")["requests"][0]["usage"]["cached_tokens"]),
        items(&first["context"]).len() as u64
    );
    assert_has(
        server
            .refusal("/api/generate", &json!({"prompt": "a", "context": [-1]}), 400)
            .as_str()
            .unwrap(),
        "context",
    );
}

#[test]
fn ollama_embeds_one_text_and_cuts_a_long_one_unless_told_not_to() {
    let home = Home::with(&Tiny::encoder());
    let server = home.serve("");
    let long = letters(0, 600);
    server.refusal("/api/embed", &json!({"input": long, "truncate": false}), 400);
    let cut = server.post("/api/embed", &json!({"input": long}));
    assert_eq!(cut["prompt_eval_count"], 512);
    assert_eq!(
        server.post("/api/embeddings", &json!({"prompt": long[..512]}))["embedding"],
        cut["embeddings"][0]
    );
}

#[test]
fn ollama_describes_a_model_without_loading_it_and_keeps_one_for_as_long_as_asked() {
    let home = Home::with(&Tiny::thin());
    Tiny::encoder().write(&home.path("encoder.gguf"));
    let server = home.serve("encoder.gguf");
    let loaded = || items(&server.get("/api/ps")["models"]).len();
    server.post("/api/generate", &json!({"model": "tiny", "keep_alive": 0}));
    server.post("/api/embed", &json!({"model": "encoder", "input": "a", "keep_alive": "10ms"}));
    wait_until("both are unloaded", || loaded() == 0);

    let [tiny, encoder] =
        ["tiny", "encoder"].map(|name| server.post("/api/show", &json!({"name": name})));
    assert_eq!(
        [&tiny["capabilities"], &encoder["capabilities"]],
        [&json!(["completion", "tools"]), &json!(["embedding"])]
    );
    assert_eq!(
        (&tiny["template"], &encoder["model_info"]["bert.context_length"]),
        (&json!(vocab::TEMPLATE), &json!(512))
    );
    assert_eq!(loaded(), 0);
    assert_eq!(server.get("/api/tags")["models"][0]["details"]["quantization_level"], "F16");
    assert_eq!(server.get("/api/version")["version"], "0.13.4");
}

#[test]
fn a_desktop_programs_origin_is_allowed_but_no_web_pages() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let status = |origin| server.get_with("/api/tags", &[("origin", origin)]).status().as_u16();
    assert_eq!(
        ["app://obsidian.md", "vscode-webview://1a2b", "https://app.example", "null"].map(status),
        [200, 200, 403, 403]
    );
}

#[test]
fn spaces_before_punctuation_come_back_exactly() {
    let home = Home::with(&Tiny { splitter: "llama-bpe", ..Tiny::thin() });
    let server = home.serve("");
    let text = "Yes , it 's so . Is n't it ?";
    let tokens = server.post("/tokenize", &json!({"content": text}));
    assert_eq!(server.post("/detokenize", &tokens)["content"], text);
    let echo = json!({"prompt": text, "add_special_tokens": false, "echo": true, "max_tokens": 0});
    assert_eq!(server.post(COMPLETIONS, &echo)["choices"][0]["text"], text);
}
