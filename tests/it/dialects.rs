//! Anthropic's, the Responses and Ollama's dialects. tests/clients drives them with their own clients.

use crate::support::tools::*;
use crate::support::*;

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

fn caller() -> Home {
    home(&Tiny::reciting(&format!("<think>\nHm.\n</think>\n\nWait.\n{CALL}")), QWEN)
}

fn types(values: &[Value]) -> Vec<&str> {
    let mut types: Vec<_> = values.iter().map(|value| value["type"].as_str().unwrap()).collect();
    types.retain(|kind| !["ping", "response.in_progress"].contains(kind));
    types.dedup();
    types
}

#[test]
fn anthropic_blocks_stream_in_order_and_the_input_counts_sum_to_count_tokens() {
    let home = caller();
    let server = serve(&home);
    let tools = json!([{"name": "weather", "input_schema": parameters()}, {"type": "web_search_20250305", "name": "web_search"}]);
    let request = with(
        ask("go"),
        json!({"max_tokens": 500, "tools": tools, "thinking": {"type": "enabled", "budget_tokens": 99}}),
    );
    let reply = server.post(MESSAGES, &request);
    assert_eq!(types(items(&reply["content"])), ["thinking", "text", "tool_use"]);
    assert_eq!(
        (&reply["content"][2]["input"], &reply["stop_reason"]),
        (&json!({"city": "Oslo", "days": 2}), &json!("tool_use"))
    );

    let events: Vec<_> = server.stream(MESSAGES, &request).collect();
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    assert_eq!(
        types(&events),
        [&["message_start"][..], &block.repeat(3), &["message_delta", "message_stop"]].concat()
    );
    let total = number(&server.post("/v1/messages/count_tokens", &request)["input_tokens"]);
    let counts = |usage: &Value| {
        ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"]
            .map(|key| number(&usage[key]))
    };
    assert_eq!(
        [&reply, &events[events.len() - 2]].map(|reply| counts(&reply["usage"])),
        [[total, 0, 0], [1, 0, total - 1]]
    );
}

#[test]
fn anthropic_errors_stop_sequences_and_prefill() {
    let home = Home::with(&Tiny::reciting("one two three"));
    let server = home.serve("--ctx-size 100");
    let (status, overflow) = server.try_post(MESSAGES, &ask(&letters(0, 200)));
    assert_eq!(
        (status, &overflow["type"], &overflow["error"]["type"]),
        (400, &json!("error"), &json!("invalid_request_error"))
    );
    assert_eq!(overflow["error"]["message"], "prompt is too long: 219 tokens > 99 maximum");

    let stopped = server.post(MESSAGES, &with(ask("go"), json!({"stop_sequences": ["two"]})));
    assert_eq!(
        [&stopped["stop_reason"], &stopped["stop_sequence"], &stopped["content"][0]["text"]],
        ["stop_sequence", "two", "one "]
    );
    let begun = server.post(MESSAGES, &json!({"messages": [{"role": "user", "content": "go"}, {"role": "assistant", "content": "Count: "}]}));
    assert_eq!(begun["content"][0]["text"], "one two three");
    assert_eq!(begun["usage"]["input_tokens"], "Count: ".len());
}

#[test]
fn responses_events_carry_rising_numbers_and_their_indexes() {
    let home = caller();
    let server = serve(&home);
    let weather = with(json!({"type": "function"}), tool("weather")["function"].clone());
    let others = json!([{"type": "web_search"}, {"type": "custom", "name": "patch"}, {"type": "namespace", "name": "mcp", "tools": [weather]}]);
    let request = json!({"input": "go", "tools": items(&others).iter().chain([&weather]).collect::<Vec<_>>()});
    let events: Vec<_> = server.stream(RESPONSES, &request).collect();
    assert!(events.iter().zip(0..).all(|(event, at)| event["sequence_number"] == at));
    let response = &events.last().unwrap()["response"];
    assert_eq!(types(items(&response["output"])), ["reasoning", "message", "function_call"]);
    for event in events.iter().filter(|event| event["response"].is_null()) {
        let item = &response["output"][number(&event["output_index"]) as usize];
        assert!(event["item_id"] == item["id"] || event["item"]["id"] == item["id"], "{event}");
        assert_eq!(
            event["content_index"] == 0,
            event["item_id"].is_string() && item["type"] != "function_call"
        );
    }
    assert_eq!(
        server.post(RESPONSES, &request)["output"][2]["arguments"],
        response["output"][2]["arguments"]
    );
    assert_eq!(
        server.post(RESPONSES, &with(request, json!({"max_output_tokens": 3})))["status"],
        "incomplete"
    );
    assert_eq!(
        server.refusal(RESPONSES, &json!({"input": "a", "previous_response_id": "x"}), 400)["param"],
        "previous_response_id"
    );
}

#[test]
fn a_custom_tool_in_a_namespace_makes_a_round_trip() {
    let home = home(
        &Tiny::reciting(
            "<tool_call>\n{\"name\": \"edit__patch\", \"arguments\": {\"input\": \"a\\nb\"}}\n</tool_call>",
        ),
        QWEN,
    );
    let server = serve(&home);
    let tools = json!([{"type": "namespace", "name": "edit", "tools": [{"type": "custom", "name": "patch"}]}]);
    let first = server.post(RESPONSES, &json!({"input": "go", "tools": tools}));
    let call = &first["output"][0];
    assert_eq!(
        [&call["type"], &call["namespace"], &call["name"], &call["input"]],
        ["custom_tool_call", "edit", "patch", "a\nb"]
    );
    let result =
        json!({"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "done"});
    let second = server.post(
        RESPONSES,
        &json!({"input": [{"role": "user", "content": "go"}, call, result], "tools": tools}),
    );
    assert_eq!(
        second["usage"]["input_tokens_details"]["cached_tokens"],
        number(&first["usage"]["total_tokens"]) - 1
    );
}

#[test]
fn ollama_streams_lines_and_takes_its_options() {
    let home = caller();
    let server = serve(&home);
    let lines: Vec<_> =
        server.stream("/api/chat", &with(ask("go"), json!({"tools": [tool("weather")]}))).collect();
    let [.., call, last] = &lines[..] else { panic!() };
    assert_eq!(
        call["message"]["tool_calls"][0]["function"]["arguments"],
        json!({"city": "Oslo", "days": 2})
    );
    assert_eq!((&last["done"], &last["done_reason"]), (&json!(true), &json!("stop")));

    let raw = server.post(
        "/api/generate",
        &json!({"prompt": "go", "raw": true, "stream": false, "options": {"num_predict": 2}}),
    );
    assert_eq!(
        (&raw["response"], &raw["prompt_eval_count"], &raw["done_reason"]),
        (&json!("<thi"), &json!(2), &json!("length"))
    );
    assert_has(
        server
            .refusal("/api/chat", &with(ask("go"), json!({"options": {"top_p": 7}})), 400)
            .as_str()
            .unwrap(),
        "top_p",
    );
    assert_eq!(
        server.post("/api/show", &json!({"model": "tiny"}))["capabilities"],
        json!(["completion", "tools", "thinking"])
    );
}

#[test]
fn an_image_is_refused_in_the_newest_message_and_a_placeholder_elsewhere() {
    let home = Home::with(&Tiny::reciting("Fine."));
    let server = home.serve("");
    let user = |kind| json!({"role": "user", "content": [{"type": kind}]});
    let later =
        [json!({"role": "assistant", "content": "a"}), json!({"role": "user", "content": "b"})];
    for (path, list, with_image) in [
        (CHAT, "messages", user("image_url")),
        (MESSAGES, "messages", user("image")),
        (RESPONSES, "input", user("input_image")),
        ("/api/chat", "messages", json!({"role": "user", "content": "", "images": ["AA=="]})),
    ] {
        assert_has(
            &server.refusal(path, &json!({list: [with_image]}), 400).to_string(),
            "reads only text",
        );
        let history = json!({list: [with_image, later[0], later[1]], "stream": false});
        assert_has(&server.post(path, &history).to_string(), "Fine.");
    }
    let screenshot = json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}]});
    server.post(MESSAGES, &json!({"messages": [later[1], later[0], screenshot]}));
    assert_eq!(server.stop().matches("a placeholder stands for").count(), 5);
}
