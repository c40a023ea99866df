//! llama-server's own routes and samplers.

use crate::support::*;

/// Three bytes that no test uses serve as the marks.
fn infilling(model: Tiny) -> Home {
    let keys = [
        "tokenizer.ggml.fim_pre_token_id",
        "tokenizer.ggml.fim_suf_token_id",
        "tokenizer.ggml.fim_mid_token_id",
    ];
    Home::with(&Tiny {
        extra: keys.into_iter().zip([4, 5, 6].map(vocab::token)).collect(),
        ..model
    })
}

fn infill(more: Value) -> Value {
    with(json!({"input_prefix": "a", "input_suffix": "b", "temperature": 0}), more)
}

#[test]
fn a_template_is_applied_and_completed_as_a_chat_would_be() {
    let home = Home::with(&Tiny::reciting("Yes."));
    let server = home.serve("--ctx-size 512 --parallel 2");
    let prompt = &server.post("/apply-template", &ask("go"))["prompt"];
    assert_eq!(prompt, "<|im_start|>user\ngo<|im_end|>\n<|im_start|>assistant\n");
    for path in ["/completion", "/completions"] {
        let reply =
            server.post(path, &json!({"prompt": prompt, "n_probs": 2, "return_tokens": true}));
        assert_eq!((&reply["content"], &reply["stop_type"]), (&json!("Yes."), &json!("eos")));
        assert_eq!(
            [&reply["tokens"], &reply["completion_probabilities"]].map(|all| items(all).len()),
            [3, 3]
        );
    }
    let properties = server.get("/props");
    assert_eq!(
        [&properties["default_generation_settings"]["n_ctx"], &properties["total_slots"]],
        [512, 2]
    );
    assert_eq!(properties["chat_template"], vocab::TEMPLATE);
}

#[test]
fn routes_answer_without_their_version() {
    let home = Home::with(&Tiny::reciting("Yes."));
    let server = home.serve("");
    assert_eq!(
        content(&server.post("/chat/completions", &with(ask("go"), json!({"n_predict": 1})))),
        "Ye"
    );
    assert_eq!(
        server.post("/completions", &json!({"model": "any", "prompt": "a"}))["choices"][0]["text"],
        "Yes."
    );
    assert_eq!(server.post("/responses", &json!({"input": "go"}))["status"], "completed");
    assert_eq!(server.post("/embeddings", &json!({"input": "go"}))["object"], "list");
    assert_eq!(server.get("/models"), server.get("/v1/models"));
    assert_eq!(server.get("/v1/health"), server.get("/health"));
}

#[test]
fn dry_and_xtc_and_stop_tokens_reach_the_sampler() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let bias = json!([[vocab::token(b'a'), 50], [vocab::token(b'b'), 40]]);
    let request = json!({"prompt": "x", "n_predict": 5, "temperature": 0, "logit_bias": bias});
    let said = |more| server.post("/completion", &with(request.clone(), more))["content"].clone();
    assert_eq!(said(json!({})), "aaaaa");
    assert_eq!(said(json!({"dry_multiplier": 30})), "aaaba");
    assert_eq!(said(json!({"dry_multiplier": 30, "dry_sequence_breakers": ["a"]})), "aaaaa");
    assert_eq!(said(json!({"dry_multiplier": 30, "samplers": ["temperature"]})), "aaaaa");
    assert_eq!(
        said(
            json!({"xtc_probability": 1, "xtc_threshold": 1e-9, "top_k": 2, "top_p": 1, "min_p": 0})
        ),
        "bbbbb"
    );
    assert_eq!(said(json!({"stop_token_ids": [vocab::token(b'a')]})), "");
}

#[test]
fn an_infill_ends_at_an_outdented_line_or_at_a_line_break_once_its_time_is_up() {
    let home = infilling(Tiny::reciting("x\n    y\n\n  z"));
    let server = home.serve("");
    let reply = server.post("/infill", &infill(json!({"n_indent": 4})));
    assert_eq!(
        (&reply["content"], &reply["stop_type"]),
        (&json!("x\n    y\n\n  "), &json!("limit"))
    );

    let home = infilling(Tiny::thin());
    let server = home.serve("");
    let length = |byte| {
        let bias = json!({"logit_bias": {vocab::token(byte).to_string(): 100}, "t_max_predict_ms": 1, "n_predict": 3000});
        number(&server.post("/infill", &infill(bias))["tokens_predicted"])
    };
    assert!(length(b'\n') < 3000 && length(b'a') == 3000);
}

#[test]
fn an_infill_gives_several_results_with_the_fields_asked_for_and_says_when_files_are_left_out() {
    let home = infilling(Tiny::reciting("ok"));
    let server = home.serve("--ctx-size 256");
    let fields = ["content", "truncated", "tokens_evaluated", "timings/predicted_n"];
    let result = |files: u64| {
        let files: Vec<_> =
            (0..files).map(|seed| json!({"filename": "f", "text": letters(seed, 98)})).collect();
        server.post("/infill", &infill(json!({"input_extra": files, "response_fields": fields, "n_cmpl": 2, "n_predict": 8})))
    };
    let expected = |truncated| json!({"content": "ok", "truncated": truncated, "tokens_evaluated": 213, "timings/predicted_n": 2});
    assert_eq!(
        [2, 5].map(result),
        [false, true].map(|truncated| json!([expected(truncated), expected(truncated)]))
    );
    server.refusal("/infill", &infill(json!({"input_prefix": letters(0, 300)})), 400);
}

#[test]
fn an_editors_keystrokes_are_reused_from_memory_and_never_written() {
    let home = infilling(Tiny::of(Family::Plain));
    let server = home.serve("");
    let computed = |typed: &str| {
        let fields = json!({"input_prefix": letters(0, 600) + typed, "n_predict": 4});
        number(&server.post("/infill", &infill(fields))["timings"]["prompt_n"])
    };
    assert!(computed("x") > 600 && computed("xy") < 10);
    server.stop();
    assert_eq!(home.entries().len(), 0);
}

#[test]
fn tokens_come_with_their_pieces_and_a_prompt_may_mix_them_with_text() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let pieces = server.post("/tokenize", &json!({"content": "aé", "with_pieces": true}));
    let piece = |byte, piece: Value| json!({"id": vocab::token(byte), "piece": piece});
    assert_eq!(
        pieces["tokens"],
        json!([piece(b'a', json!("a")), piece(0xc3, json!([0xc3])), piece(0xa9, json!([0xa9]))])
    );

    let mixed = json!([vocab::token(b'<'), "tide", vocab::token(b'>')]);
    let echoed =
        server.post(COMPLETIONS, &json!({"prompt": [mixed, "ab"], "echo": true, "max_tokens": 0}));
    assert_eq!([0, 1].map(|at| &echoed["choices"][at]["text"]), ["<tide>", "ab"]);
    for bias in [json!([["q", 100]]), json!({"q": 100})] {
        let request =
            json!({"prompt": mixed, "n_predict": 3, "logit_bias": bias, "top_k": 7, "seed": 5});
        let reply = server.post("/completion", &request);
        assert_eq!((&reply["content"], &reply["tokens_evaluated"]), (&json!("qqq"), &json!(6)));
        assert_eq!(
            ["top_k", "seed", "n_predict", "repeat_last_n"]
                .map(|name| &reply["generation_settings"][name]),
            [7, 5, 3, 64]
        );
    }
    assert_eq!(
        server.refusal("/completion", &json!({"prompt": ["a", 1 << 20]}), 400)["param"],
        "prompt"
    );
}

#[test]
fn a_stream_tells_how_far_its_prompt_has_been_read() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("--ubatch-size 128");
    let progress = |path, length| {
        let request = json!({"prompt": letters(0, length), "n_predict": 1, "stream": true, "return_progress": true});
        let steps = server.stream(path, &request).map(|chunk| chunk["prompt_progress"].clone());
        let figures = |step: Value| ["cache", "processed", "total"].map(|name| number(&step[name]));
        steps.filter(Value::is_object).map(figures).collect::<Vec<_>>()
    };
    assert_eq!(progress("/completion", 300), [[0, 128, 300], [0, 256, 300], [0, 300, 300]]);
    assert_eq!(progress(COMPLETIONS, 400), [[300, 400, 400]]);
}

#[test]
fn slots_show_which_are_busy_and_an_embedding_comes_in_its_own_form() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("--parallel 1");
    let is_busy = || server.get("/slots")[0]["is_processing"] == true;
    assert!(!is_busy() && items(&server.get("/slots")).len() == 1);
    let mut reply =
        server.stream("/completion", &json!({"prompt": "a", "ignore_eos": true, "stream": true}));
    reply.next();
    assert!(is_busy());
    assert_eq!(server.get_with("/slots?fail_on_no_slot=1", &[]).status(), 503);
    drop(reply);
    assert_eq!(server.refusal("/slots/0?action=save", &json!({}), 400)["param"], "action");

    let usual = &server.post("/v1/embeddings", &json!({"input": "tide"}))["data"][0]["embedding"];
    for path in ["/embedding", "/embeddings"] {
        let reply = server.post(path, &json!({"content": "tide"}));
        let first = |vector: &Value| vector[0].as_f64().unwrap() as f32;
        assert_eq!(
            (&reply[0]["index"], first(&reply[0]["embedding"][0])),
            (&json!(0), first(usual))
        );
    }
}

#[test]
fn llama_vims_requests_reach_the_only_model_that_fills_in() {
    let home = infilling(Tiny::reciting("ok"));
    Tiny::reciting("Chat.").write(&home.path("chat.gguf"));
    Tiny::encoder().write(&home.path("embedder.gguf"));
    let server = Server::start(&home, "chat.gguf tiny.gguf embedder.gguf");
    let extra = json!([{"text": "fn a() {}\n", "time": 1, "filename": "a.rs"}]);
    let common = json!({"id_slot": 0, "input_extra": extra, "stream": false, "cache_prompt": true, "t_max_prompt_ms": 500});
    let warming = json!({"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]});
    assert_eq!(server.post("/infill", &with(common.clone(), warming)), json!({}));
    let typing = json!({"input_prefix": "a\n", "input_suffix": "\n", "prompt": "  b", "n_predict": 128, "stop": [], "n_indent": 2, "top_k": 40, "top_p": 0.9,
        "samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 1000, "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached"]});
    let reply = server.post("/infill", &with(common, typing));
    assert!(reply["content"] == "ok" && reply["timings/prompt_n"].is_u64(), "{reply}");
    assert_eq!(server.post("/v1/embeddings", &json!({"input": "a"}))["model"], "embedder");
    assert_eq!(server.refusal(CHAT, &ask("a"), 400)["param"], "model");
}

#[test]
fn its_flags_are_honoured_or_said_to_have_no_effect() {
    let home = Home::with(&Tiny::thin());
    let flags = "--pooling last --chat-template chatml --offline --log-file my.log --cache-reuse 256 --slots --no-ui --samplers temp;top-k --min-p 0.3";
    let server = home.serve(flags);
    let settings =
        &server.post("/completion", &json!({"prompt": "a", "n_predict": 1}))["generation_settings"];
    assert_eq!([&settings["top_p"], &settings["min_p"]], [1.0, 0.0]);
    assert_eq!(
        ["/", "/slots"].map(|path| server.get_with(path, &[]).status().as_u16()),
        [404, 200]
    );
    let embed = |server: &Server| server.post("/embedding", &json!({"content": "tide"}));
    let by_last = embed(&server);
    server.stop();
    let log = std::fs::read_to_string(home.path("my.log")).unwrap();
    for line in ["--cache-reuse has no effect here", "cannot change their order", "tiny: context:"]
    {
        assert_has(&log, line);
    }

    let server = home.serve("--no-slots");
    assert_ne!(embed(&server), by_last);
    assert_eq!(server.get_with("/slots", &[]).status(), 404);
    assert_has(&home.fail("serve tiny.gguf --port 0 --pooling rank"), "needs a reranker");
    assert_has(&home.fail("serve tiny.gguf --port 0 --samplers typo"), "it must be among");
    assert_has(
        &home
            .set("HF_HUB_OFFLINE", "0")
            .set("HF_ENDPOINT", "http://127.0.0.1:1")
            .fail("pull owner/repo --offline"),
        "--offline",
    );
}
