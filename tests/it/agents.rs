//! The small ways in which agents rewrite their history, and the cache hits that survive them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::support::templates::for_each_family;
use crate::support::tools::*;
use crate::support::*;

#[test]
fn the_billing_header_stays_out_of_the_prompt() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let computed = |check: &str| {
        let header = format!("x-anthropic-billing-header: cc_version=2.1; cch={check};");
        let system =
            json!([{"type": "text", "text": header}, {"type": "text", "text": letters(0, 100)}]);
        server.post("/v1/messages", &with(ask("go"), json!({"system": system, "max_tokens": 1})))["usage"]["input_tokens"].clone()
    };
    assert_eq!(["a1", "b2"].map(computed), [131, 1]);
}

#[test]
fn a_system_message_in_mid_conversation_keeps_its_place() {
    for template in [vocab::TEMPLATE, QWEN] {
        let home = home(&Tiny::reciting("Yes."), template);
        let server = serve(&home);
        let mut messages = vec![say("system", "be brief"), say("user", "one")];
        let first = server.post(CHAT, &json!({"messages": messages}));
        messages.extend([
            say("assistant", "Yes."),
            say("system", "the file changed"),
            say("user", "two"),
        ]);
        let second = server.post(CHAT, &json!({"messages": messages, "return_token_ids": true}));
        assert_eq!(cached(&second), all_of(&first));
        let tokens = &items(&second["choices"][0]["prompt_token_ids"])[cached(&second) as usize..];
        assert_has(
            &server.post("/detokenize", &json!({"tokens": tokens})).to_string(),
            "the file changed",
        );
    }
}

/// The scripted model's tokens are never what tokenising its text gives.
#[test]
fn what_was_sampled_is_reused_across_a_restart_unless_a_value_changed() {
    for template in [vocab::TEMPLATE, QWEN] {
        let home = home(&Tiny::reciting(&format!("Wait.\n{CALL}")), template);
        let request = |messages: Value| json!({"messages": messages, "tools": [tool("weather")], "max_tokens": 200});
        let server = serve(&home);
        let first = server.post(CHAT, &request(json!([say("user", "go")])));
        server.stop();

        let server = serve(&home);
        let reused = |arguments: &str| {
            let call =
                json!({"id": "other", "function": {"name": "weather", "arguments": arguments}});
            let said = json!({"role": "assistant", "content": "Wait. ", "tool_calls": [call]});
            cached(
                &server.post(CHAT, &request(json!([say("user", "go"), said, say("tool", "sun")]))),
            )
        };
        assert_eq!(reused("{ \"days\": 2,\n \"city\": \"Oslo\" }"), all_of(&first));
        assert_eq!(reused("{\"city\": \"Oslo\", \"days\": 1}"), prompt_tokens(&first));
    }
}

#[test]
fn reasoning_that_the_client_drops_does_not_come_back() {
    let home = home(&Tiny::reciting(&format!("<think>\nHm.\n</think>\n\n{CALL}")), QWEN);
    let server = serve(&home);
    let request = |messages: Value| json!({"messages": messages, "tools": [tool("weather")]});
    let first = server.post(CHAT, &request(json!([say("user", "go")])));
    let said = &first["choices"][0]["message"];
    let reused = |said: &Value| {
        cached(&server.post(CHAT, &request(json!([say("user", "go"), said, say("tool", "sun")]))))
    };
    assert_eq!(reused(said), all_of(&first));
    assert_eq!(
        reused(&with(said.clone(), json!({"reasoning_content": null}))),
        prompt_tokens(&first)
    );
}

#[test]
fn a_conversation_keeps_the_date_that_it_began_with() {
    // A clock that shows seconds has a midnight every second.
    let home = home(
        &Tiny::reciting("Yes."),
        &format!("{{{{ strftime_now('%H:%M:%S') }}}}{}", vocab::TEMPLATE),
    );
    let server = serve(&home);
    let first = server.post(CHAT, &ask("one"));
    server.stop();
    std::thread::sleep(Duration::from_millis(1100));
    let server = serve(&home);
    assert!(cached(&server.post(CHAT, &ask("one more"))) < 8);
    let next =
        json!({"messages": [say("user", "one"), say("assistant", "Yes."), say("user", "two")]});
    assert_eq!(cached(&server.post(CHAT, &next)), all_of(&first));
}

/// A reminder moves to the newest message at every turn, and every fifth turn is a new question, at
/// which the template drops the earlier reasoning. There is a side request, and a restart.
#[test]
fn twenty_turns_of_an_agent_compute_little_more_than_what_changed() {
    for family in [Family::Plain, Family::Window, Family::Hybrid, Family::Delta] {
        let home = home(&Tiny::of(family), QWEN);
        let mut server = serve(&home);
        let mut history = vec![say("system", &letters(100, 1000))];
        let mut known = Vec::<Value>::new();
        let mut computed = 0;
        let mut changed = 0;
        for turn in 0..20 {
            let role = if turn % 5 == 0 { "user" } else { "tool" };
            let text = letters(turn, 250);
            let reminded =
                say(role, &format!("{text}\n\n<system-reminder>turn {turn}</system-reminder>"));
            let messages = [&history[..], &[reminded]].concat();
            let reply = server.post(
                CHAT,
                &with(greedy(20), json!({"messages": messages, "tools": [tool("weather")]})),
            );
            let prompt = items(&reply["choices"][0]["prompt_token_ids"]);
            changed += prompt.len() - prompt.iter().zip(&known).take_while(|(a, b)| a == b).count();
            computed += prompt.len() - cached(&reply) as usize;
            known = [prompt, items(&reply["choices"][0]["token_ids"])].concat();

            let arguments =
                if turn % 2 == 0 { "{\"city\":\"Oslo\"}" } else { "{ \"city\": \"Rome\" }" };
            let call = json!({"function": {"name": "weather", "arguments": arguments}});
            history.extend([say(role, &text), json!({"role": "assistant", "content": content(&reply), "reasoning_content": letters(turn + 50, 40), "tool_calls": [call]})]);
            match turn {
                6 => _ = server.post(CHAT, &chat(&["Write a title.", &text], 5)),
                12 => {
                    server.stop();
                    server = serve(&home);
                }
                _ => {}
            }
        }
        assert!(computed * 10 <= changed * 11, "{family:?} computed {computed} for {changed}");
    }
}

fn anthropic_tool(name: &str, is_deferred: bool) -> Value {
    json!({"name": name, "description": format!("About {name}."), "input_schema": parameters(), "defer_loading": is_deferred})
}

#[test]
fn a_deferred_tool_is_written_where_it_is_loaded_in_every_template_and_can_be_called() {
    for_each_family(|family| {
        let (server, _home) = family.serve_random();
        let ask = |tools: Value, result: Value, more| {
            let call = json!({"type": "tool_use", "id": "call00001", "name": "search", "input": {"city": "Oslo", "days": 1}});
            let result =
                json!({"type": "tool_result", "tool_use_id": "call00001", "content": result});
            let messages = json!([say("user", &letters(0, 200)), {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]);
            server.post(
                "/v1/messages",
                &with(json!({"messages": messages, "tools": tools, "max_tokens": 1}), more),
            )
        };
        let search = anthropic_tool("search", false);
        let all = json!([anthropic_tool("hidden", true), anthropic_tool("loaded", true), search]);
        let reference = json!([{"type": "tool_reference", "tool_name": "loaded"}]);
        let before = ask(json!([search]), json!("You can"), json!({}));
        let after = ask(all, reference, json!({}));
        let [asked, reused, computed] = [
            (&before, "input_tokens"),
            (&after, "cache_read_input_tokens"),
            (&after, "input_tokens"),
        ]
        .map(|(reply, count)| number(&reply["usage"][count]));
        let definition = anthropic_tool("loaded", true).to_string().len() as u64;
        assert!(
            reused + 80 > asked && (definition - 40..2 * definition).contains(&computed),
            "{asked}, {reused}, {computed}"
        );
    });
    let home = home(&Tiny::reciting(CALL), QWEN);
    let tools = [anthropic_tool("search", false), anthropic_tool("weather", true)];
    let reply = serve(&home).post("/v1/messages", &with(ask("go"), json!({"tools": tools})));
    assert_eq!(reply["content"][0]["name"], "weather");
}

#[test]
fn deferred_tools_that_nothing_here_could_load_are_listed() {
    let home = home(&Tiny::thin(), QWEN);
    let server = serve(&home);
    let length = |tools: Value| {
        server.post("/v1/messages/count_tokens", &with(ask("go"), json!({"tools": tools})))
    };
    let hosted = json!({"type": "tool_search_tool_regex_20251119", "name": "tool_search"});
    let [own, listed, deferred] = [("own", false), ("other", false), ("other", true)]
        .map(|(name, defers)| anthropic_tool(name, defers));
    assert_eq!(length(json!([hosted, own, deferred])), length(json!([own, listed])));
    assert_eq!(length(json!([deferred])), length(json!([listed])));
}

#[test]
fn a_miss_that_the_tools_cause_is_blamed_on_them() {
    let home = home(&Tiny::thin(), QWEN);
    let server = serve(&home);
    let blamed = |names: &[&str], question| {
        let tools: Vec<_> = names.iter().map(|name| tool(name)).collect();
        let reply = server.post(CHAT, &with(chat(&["sys", question], 1), json!({"tools": tools})));
        figures(&reply)["cache_diverged_at"]["role"].clone()
    };
    blamed(&["weather", "tides"], "one");
    assert_eq!(blamed(&["weather", "tides"], "two"), "user");
    assert_eq!(blamed(&["tides", "weather"], "one"), "tools");
    assert_eq!(blamed(&["weather", "tides", "more"], "one"), "tools");
    assert_eq!(server.stop().matches("in the tools").count(), 2);
}

#[test]
fn an_image_that_is_pasted_for_a_model_that_cannot_see_does_not_end_the_session() {
    let home = Home::with(&Tiny::reciting("Fine."));
    let server = home.serve("");
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}});
    let text = |text| json!({"type": "text", "text": text});
    let request = |content| json!({"messages": [{"role": "user", "content": content}]});
    let joined = request(json!([text("Look."), image, text("Never mind.")]));
    assert_eq!(server.post("/v1/messages", &joined)["content"][0]["text"], "Fine.");
    let told = request(json!(
        "Look.\n[An attachment was left out here: this model reads only text.]\nNever mind."
    ));
    assert_eq!(server.post("/v1/messages", &told)["usage"]["input_tokens"], 1);
}

#[test]
fn what_another_of_codexs_agents_says_is_a_users_message() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let computed = |item| {
        let usage = server.post("/v1/responses", &json!({"input": [item], "max_output_tokens": 1}))
            ["usage"]
            .clone();
        number(&usage["input_tokens"]) - number(&usage["input_tokens_details"]["cached_tokens"])
    };
    let content = json!([{"type": "input_text", "text": "Done."}, {"type": "encrypted_content", "encrypted_content": "x"}]);
    computed(
        json!({"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": content}),
    );
    assert_eq!(computed(say("user", "Done.")), 1);
}

#[test]
fn an_agent_can_ask_in_its_dialect_for_earlier_reasoning_to_stay_in_the_prompt() {
    let template = format!("{{{{ 'kept' if preserve_thinking }}}}{}", vocab::TEMPLATE);
    let home = home(&Tiny::thin(), &template);
    let server = serve(&home);
    let length = |path: &str, request: Value| {
        server.post(path, &with(request, json!({"max_tokens": 1, "max_output_tokens": 1})));
        number(&server.get("/activity")["requests"][0]["usage"]["prompt_tokens"])
    };
    let edits = json!({"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}});
    let lengths = [
        length("/v1/messages", with(ask("go"), edits)),
        length("/v1/responses", json!({"input": "go", "reasoning": {"context": "all_turns"}})),
        length("/v1/responses?reasoning_context=all_turns", json!({"input": "go"})),
    ];
    assert_eq!(lengths, [length(CHAT, ask("go")) + 4; 3]);
}

#[test]
fn a_chat_that_is_resumed_on_a_later_day_is_told_the_date_once_and_loses_nothing() {
    let home = home(
        &Tiny::reciting("Yes."),
        &format!("{{{{ strftime_now('today') }}}}{}", vocab::TEMPLATE),
    );
    let mut messages = Vec::new();
    let mut turn = |server: &Server| {
        messages.push(say("user", "more"));
        let reply = server.post(CHAT, &json!({"messages": messages, "return_token_ids": true}));
        messages.push(say("assistant", "Yes."));
        (prompt_text(server, &reply).matches("Today is now").count(), reply)
    };
    let server = serve(&home);
    let (told, first) = turn(&server);
    server.stop();
    // A time zone whose midnight has just passed.
    std::thread::sleep(Duration::from_secs(1));
    let second = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() % 86_400;
    let home =
        home.set("TZ", &format!("ZZZ{}:{:02}:{:02}", second / 3600, second / 60 % 60, second % 60));
    let server = serve(&home);
    let (told_later, later) = turn(&server);
    server.stop();
    let (told_last, last) = turn(&serve(&home));
    assert_eq!([told, told_later, told_last], [0, 1, 1]);
    assert_eq!([cached(&later), cached(&last)], [all_of(&first), all_of(&later)]);
}

#[test]
fn a_day_in_the_shape_of_each_real_agent_computes_next_to_nothing_twice() {
    for family in [Family::Plain, Family::Hybrid] {
        let home = home(&Tiny::of(family), QWEN)
            .with_cards(&[CARD_MIB])
            .set("LONGWICK_SIMULATED_KIND", "hollow");
        for agent in ["claude", "codex", "opencode"] {
            let report = home.json(&format!(
                "bench agent tiny.gguf --chat-template chat.jinja --like {agent} --tokens 10000"
            ));
            let is_counted =
                |row: &&Value| row["kind"] != "compaction" && row["kind"] != "second repository";
            let sum = |count: &str| {
                items(&report["rows"])
                    .iter()
                    .filter(is_counted)
                    .map(|row| number(&row[count]))
                    .sum::<u64>()
            };
            let again = sum("recomputed_tokens");
            assert!(
                sum("requests") >= 23 && 50 * again <= sum("computed_tokens") - again,
                "{family:?}: {report}"
            );
        }
    }
}
