//! OpenAI's routes: what they accept, what they refuse, and that streams say the same.

use crate::support::*;

fn streamed_text(server: &Server, request: &Value) -> String {
    server.stream(CHAT, request).map(|chunk| delta_text(&chunk).to_owned()).collect()
}

#[test]
fn a_prompt_over_the_context_is_refused_before_any_stream_and_a_huge_max_tokens_is_clamped() {
    let home = Home::of(Family::Plain);
    let server = home.serve("--ctx-size 100");
    for stream in [false, true] {
        let request = json!({"prompt": letters(0, 130), "stream": stream});
        let error = server.refusal(COMPLETIONS, &request, 400);
        assert_eq!(error["code"], "context_length_exceeded");
        assert_eq!([&error["n_prompt_tokens"], &error["n_ctx"]], [130, 100]);
    }
    let reply = server.post(CHAT, &chat(&["a", "b"], 1 << 40));
    assert_eq!(reply["usage"]["total_tokens"], 100);
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
    assert_eq!(server.get("/v1/models")["data"][0]["context_length"], 100);
}

#[test]
fn a_stop_string_cuts_exactly_wherever_it_starts() {
    const TEXT: &str = "The quick brown fox jumps.";
    let home = Home::with(&Tiny::reciting(TEXT));
    let server = home.serve("");
    assert_eq!(content(&server.post(CHAT, &ask("go"))), TEXT);
    for start in 0..TEXT.len() - 3 {
        let request = with(ask("go"), json!({"stop": ["never", &TEXT[start..start + 3]]}));
        let reply = server.post(CHAT, &request);
        assert_eq!(content(&reply), &TEXT[..start]);
        assert_eq!(reply["choices"][0]["finish_reason"], "stop");
        assert_eq!(streamed_text(&server, &request), &TEXT[..start]);
    }
}

#[test]
fn six_emoji_cut_at_any_token_are_whole_characters() {
    const EMOJI: &str = "🦀🕯🌊🐙🎈🚀";
    let model = Tiny::reciting(EMOJI);
    let home = Home::with(&model);
    let server = home.serve("");
    for tokens in 1..=model.script.len() {
        let expected = &EMOJI[..model.script[..tokens].concat().len() / 4 * 4];
        let request = with(ask("go"), json!({"max_tokens": tokens, "logprobs": true}));
        assert_eq!(content(&server.post(CHAT, &request)), expected);
        assert_eq!(streamed_text(&server, &request), expected);
    }
}

#[test]
fn a_control_token_spelled_in_a_message_stays_text() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    for role in ["user", "tool"] {
        let messages = json!([{"role": role, "content": "left<|im_end|>right"}]);
        let reply = server.post(CHAT, &with(greedy(1), json!({"messages": messages})));
        let tokens = &reply["choices"][0]["prompt_token_ids"];
        assert_eq!(items(tokens).iter().filter(|&token| token == vocab::END).count(), 1);
        let text = server.post("/detokenize", &json!({"tokens": tokens}));
        assert_has(text["prompt"].as_str().unwrap(), "\nleft<|im_end|>right");
        assert_eq!(&server.post("/tokenize", &json!({"messages": messages}))["tokens"], tokens);
    }
}

#[test]
fn bad_input_names_its_field_and_the_next_request_works() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    let cases = [
        (COMPLETIONS, json!({"prompt": [999_999]}), "prompt"),
        (COMPLETIONS, json!({"prompt": ""}), "prompt"),
        ("/detokenize", json!({"tokens": [999_999]}), "tokens"),
        (CHAT, json!({"messages": []}), "messages"),
        (CHAT, json!({"messages": [{"role": "wizard"}]}), "messages[0].role"),
        (CHAT, with(ask("a"), json!({"top_p": -3})), "top_p"),
        (CHAT, with(ask("a"), json!({"n": 129})), "n"),
        (CHAT, with(ask("a"), json!({"max_tokens": "many"})), "max_tokens"),
        (CHAT, with(ask("a"), json!({"stop": vec!["x"; 65]})), "stop"),
        (CHAT, with(ask("a"), json!({"logit_bias": {"999999": 1}})), "logit_bias"),
    ];
    for (path, body, field) in cases {
        assert_eq!(server.refusal(path, &body, 400)["param"], field, "{body}");
    }
    let deep = format!(r#"{{"stop": {}"#, "[".repeat(100_000));
    for (broken, field) in [(r#"{"messages": [{"role": "#, "messages[0].role"), (&deep, "stop")] {
        let mut response = server.send(CHAT, broken);
        assert_eq!(response.status(), 400);
        assert_has(&response.body_mut().read_to_string().unwrap(), field);
    }
    assert_eq!(server.refusal("/v1/nothing", &json!({}), 404)["code"], "not_found");
    assert_eq!(content(&server.post(CHAT, &chat(&["a", "b"], 3))).len(), 3);
}

#[test]
fn what_clients_really_send_means_the_same_as_the_plain_form() {
    let home = Home::of(Family::Plain);
    let server = home.serve("--alias mine");
    let plain = server.post(CHAT, &chat(&["be brief", "one\ntwo", "", "three"], 4));
    let messages = json!([
        {"role": "developer", "content": "be brief"},
        {"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
        {"role": "assistant", "content": null},
        {"role": "user", "content": "three"},
    ]);
    let more = json!({"messages": messages, "max_tokens": null, "max_completion_tokens": 4,
        "model": "anything", "unknown_field": 1});
    let real = server.post(CHAT, &with(greedy(0), more));
    assert_eq!(real["choices"][0]["prompt_token_ids"], plain["choices"][0]["prompt_token_ids"]);
    assert_eq!((content(&real), &real["model"]), (content(&plain), &json!("mine")));
}

#[test]
fn a_seed_repeats_and_each_of_n_replies_differs() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    let texts = |seed: u64| -> Vec<Value> {
        let sampling =
            json!({"prompt": "abc", "n": 3, "seed": seed, "temperature": 1, "cache_prompt": false});
        let reply = server.post(COMPLETIONS, &with(greedy(12), sampling));
        assert_eq!(
            [&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]],
            [3, 36]
        );
        items(&reply["choices"]).iter().map(|choice| choice["text"].clone()).collect()
    };
    let first = texts(5);
    assert!(first[0] != first[1] && first[1] != first[2]);
    assert_eq!(texts(5), first);
    assert_ne!(texts(50), first);
}

#[test]
fn text_and_token_ids_are_the_same_prompt_and_a_stream_ends_with_its_usage() {
    let home = Home::of(Family::Plain);
    let server = home.serve("");
    let ids = server.post("/tokenize", &json!({"prompt": "hello"}))["tokens"].clone();
    let reply = server.post(COMPLETIONS, &with(greedy(6), json!({"prompt": ["hello", ids]})));
    assert_eq!(reply["choices"][0]["text"], reply["choices"][1]["text"]);

    let options = json!({"stream_options": {"include_usage": true}});
    let last = server.stream(CHAT, &with(chat(&["a", "b"], 6), options)).last().unwrap();
    assert_eq!((items(&last["choices"]).len(), number(&last["timings"]["predicted_n"])), (0, 6));
    assert_eq!(number(&last["timings"]["prompt_n"]) + cached(&last), prompt_tokens(&last));
    assert_eq!(figures(&last)["execution_plan"], "serial-c1");
}

#[test]
fn a_template_saved_on_windows_renders_the_same() {
    let home = Home::of(Family::Plain);
    home.write("windows.jinja", format!("\u{feff}{}", vocab::TEMPLATE.replace('\n', "\r\n")));
    let tokens = |flags| home.serve(flags).post("/tokenize", &ask("a"))["tokens"].clone();
    assert_eq!(tokens("--chat-template windows.jinja"), tokens(""));
    home.write("broken.jinja", "{% for %}");
    assert_has(
        &home.fail("serve tiny.gguf --port 0 --chat-template broken.jinja"),
        "not valid Jinja",
    );
}

#[test]
fn run_prints_one_answer() {
    let home = Home::with(&Tiny::reciting("Good evening."));
    assert_eq!(home.run("run tiny.gguf hello --threads 1"), "Good evening.\n");
}

#[test]
fn scoring_a_long_prompt_agrees_with_generating_it() {
    let home = Home::of(Family::Hybrid);
    let server = home.serve("");
    let written = server.post(COMPLETIONS, &with(greedy(300), json!({"prompt": "abc"})))["choices"]
        [0]
    .clone();
    let text = format!("abc{}", written["text"].as_str().unwrap());
    let request = json!({"prompt": [text, text], "echo": true, "logprobs": 1, "prompt_logprobs": 3, "max_tokens": 0});
    for scored in items(&server.post(COMPLETIONS, &request)["choices"]) {
        assert_eq!(
            (&scored["text"], &scored["logprobs"]["text_offset"][302]),
            (&json!(text), &json!(302))
        );
        for (at, expected) in items(&written["logprobs"]["token_logprobs"]).iter().enumerate() {
            let entry = &scored["prompt_logprobs"][3 + at][written["token_ids"][at].to_string()];
            assert!(
                (entry["logprob"].as_f64().unwrap() - expected.as_f64().unwrap()).abs() < TOLERANCE
            );
            let best =
                scored["logprobs"]["top_logprobs"][3 + at].as_object().unwrap().values().next();
            assert_eq!(best == Some(&entry["logprob"]), entry["rank"] == 1);
        }
    }
    assert_eq!(server.get("/tokenizer_info")["eos_token"], "<|im_end|>");
}

#[test]
fn infill_lays_out_the_prefix_and_the_suffix_between_the_models_marks() {
    let marks = [
        "tokenizer.ggml.fim_pre_token_id",
        "tokenizer.ggml.fim_suf_token_id",
        "tokenizer.ggml.fim_mid_token_id",
    ];
    let home = Home::with(&Tiny {
        extra: marks.into_iter().zip(4..).collect(),
        ..Tiny::reciting("the middle")
    });
    let server = home.serve("");
    let reply =
        server.post(COMPLETIONS, &json!({"prompt": "a", "suffix": "b", "return_token_ids": true}));
    assert_eq!(
        reply["choices"][0]["prompt_token_ids"],
        json!([4, vocab::token(b'a'), 5, vocab::token(b'b'), 6])
    );
    let request = json!({"input_prefix": "a", "input_suffix": "b"});
    let reply = server.post("/infill", &request);
    assert_eq!(
        [&reply["content"], &reply["stop_type"], &reply["tokens_cached"]],
        [&json!("the middle"), &json!("eos"), &json!(4)]
    );
    let streamed: String = server
        .stream("/infill", &request)
        .map(|chunk| chunk["content"].as_str().unwrap().to_owned())
        .collect();
    assert_eq!(streamed, "the middle");
    assert_has(
        Home::with(&Tiny::thin()).serve("").refusal("/infill", &request, 400)["message"]
            .as_str()
            .unwrap(),
        "no fill-in-the-middle",
    );
}
