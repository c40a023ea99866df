//! The small ways in which agents rewrite their history, and the cache hits that survive them.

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
    std::thread::sleep(std::time::Duration::from_millis(1100));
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
        let (mut known, mut computed, mut changed) = (Vec::<Value>::new(), 0, 0);
        for turn in 0..20 {
            let (role, text) = (if turn % 5 == 0 { "user" } else { "tool" }, letters(turn, 250));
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
