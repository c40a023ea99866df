//! Each family's way of calling a tool: read in every dialect, held to the request, and reused.

use crate::support::templates::*;
use crate::support::tools::{calls, message};
use crate::support::*;

fn for_each_call(test: impl Fn(&ChatFamily, &str) + Sync) {
    for_each_family(|family| family.sample_call.iter().for_each(|call| test(family, call)));
}

fn arguments() -> Value {
    json!({"port": "Brest", "days": 2})
}

#[track_caller]
fn assert_calls_tide(reply: &Value) {
    assert_eq!(calls(reply), [("tide".into(), arguments())], "{reply}");
    assert_eq!(message(reply)["content"], Value::Null, "{reply}");
}

/// The strings at `pointer` in a stream's chunks, joined.
fn streamed(server: &Server, path: &str, request: &Value, pointer: &str) -> String {
    server
        .stream(path, request)
        .filter_map(|chunk| Some(chunk.pointer(pointer)?.as_str()?.to_owned()))
        .collect()
}

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| panic!("`{text}` is not JSON"))
}

#[test]
fn a_call_is_read_and_streamed_in_every_dialect_and_reused_by_the_next_turn() {
    for_each_call(|family, call| {
        let (server, _home) = family.serve_reciting(call);
        let function = &tide()["function"];

        let request = ask_tide(json!({}));
        let first = server.post(CHAT, &request);
        assert_calls_tide(&first);
        let pointer = "/choices/0/delta/tool_calls/0/function";
        assert_eq!(streamed(&server, CHAT, &request, &format!("{pointer}/name")), "tide");
        assert_eq!(
            parsed(&streamed(&server, CHAT, &request, &format!("{pointer}/arguments"))),
            arguments()
        );
        let result = json!({"role": "tool", "tool_call_id": message(&first)["tool_calls"][0]["id"], "content": "Noon"});
        let second = ask_tide(
            json!({"messages": [say("user", "When?"), message(&first), result], "max_tokens": 1}),
        );
        assert!(
            cached(&server.post(CHAT, &second)) >= all_of(&first),
            "{}",
            prompt(&server, &second)
        );

        let tool = json!({"name": "tide", "input_schema": function["parameters"]});
        let request =
            with(ask("Messages?"), json!({"tools": [tool], "max_tokens": 300, "temperature": 0}));
        let first = server.post("/v1/messages", &request);
        let used = &first["content"][0];
        assert_eq!((&used["name"], &used["input"]), (&json!("tide"), &arguments()));
        assert_eq!(
            parsed(&streamed(&server, "/v1/messages", &request, "/delta/partial_json")),
            arguments()
        );
        let result = json!([{"type": "tool_result", "tool_use_id": used["id"], "content": "Noon"}]);
        let messages = json!([say("user", "Messages?"), {"role": "assistant", "content": first["content"]}, {"role": "user", "content": result}]);
        let second = server
            .post("/v1/messages", &with(request, json!({"messages": messages, "max_tokens": 1})));
        let counts = ["input_tokens", "cache_read_input_tokens", "output_tokens"]
            .map(|key| number(&first["usage"][key]));
        assert!(number(&second["usage"]["cache_read_input_tokens"]) + 1 >= counts.iter().sum());

        let tool = with(function.clone(), json!({"type": "function"}));
        let request = json!({"input": "Responses?", "tools": [tool], "temperature": 0, "reasoning": {"effort": "none"}});
        let first = server.post("/v1/responses", &request);
        let item = &first["output"][0];
        assert_eq!(
            (&item["name"], parsed(item["arguments"].as_str().unwrap())),
            (&json!("tide"), arguments())
        );
        assert_eq!(parsed(&streamed(&server, "/v1/responses", &request, "/delta")), arguments());
        let input = json!([say("user", "Responses?"), item, {"type": "function_call_output", "call_id": item["call_id"], "output": "Noon"}]);
        let second = server
            .post("/v1/responses", &with(request, json!({"input": input, "max_output_tokens": 1})));
        assert!(
            number(&second["usage"]["input_tokens_details"]["cached_tokens"]) + 1
                >= number(&first["usage"]["total_tokens"])
        );

        let request = with(
            ask("Ollama?"),
            json!({"tools": [tide()], "think": false, "stream": false, "options": {"temperature": 0}}),
        );
        let first = server.post("/api/chat", &request);
        assert_eq!(first["message"]["tool_calls"][0]["function"]["arguments"], arguments());
        assert_eq!(
            streamed(
                &server,
                "/api/chat",
                &request,
                "/message/tool_calls/0/function/arguments/port"
            ),
            "Brest"
        );
        let messages = json!([say("user", "Ollama?"), first["message"], say("tool", "Noon")]);
        server.post(
            "/api/chat",
            &with(request, json!({"messages": messages, "options": {"num_predict": 1}})),
        );
        let reused = number(&server.get("/activity")["requests"][0]["usage"]["cached_tokens"]);
        assert!(reused + 1 >= number(&first["prompt_eval_count"]) + number(&first["eval_count"]));
    });
}

#[test]
fn a_call_after_thinking_has_its_reasoning_apart_and_is_made_only_if_it_may_be() {
    for_each_call(|family, call| {
        let request = ask_tide(json!({"reasoning_effort": null}));
        let thought = family.thought("Ask.", &request);
        let (server, _home) = family.serve_reciting(&(thought.clone().unwrap_or_default() + call));
        let schema =
            json!({"response_format": {"type": "json_schema", "schema": {"enum": ["yes"]}}});
        for more in [json!({}), json!({"tool_choice": "required"}), schema] {
            let reply = server.post(CHAT, &with(request.clone(), more));
            assert_calls_tide(&reply);
            assert_eq!(
                message(&reply)["reasoning_content"],
                json!(thought.as_ref().map(|_| "Ask."))
            );
        }
        let reply = server.post(CHAT, &with(request, json!({"tool_choice": "none"})));
        assert!(
            calls(&reply).is_empty()
                && !content(&reply).contains(&call[..call.find("tide").unwrap()]),
            "{reply}"
        );
    });
}

#[test]
fn an_answer_keeps_its_first_spaces_and_any_text_when_tools_are_offered() {
    for_each_family(|family| {
        let (server, _home) =
            family.serve_reciting(&format!("{}  <b> [1] < 2", family.answer_lead()));
        for choice in ["auto", "none"] {
            assert_eq!(
                content(&server.post(CHAT, &ask_tide(json!({"tool_choice": choice})))),
                "  <b> [1] < 2"
            );
        }
    });
}

#[test]
fn a_random_model_makes_the_call_that_is_required_or_keeps_to_the_schema() {
    for_each_family(|family| {
        let (server, _home) = family.serve_random();
        // Some formats let a model write spaces, or an id, for as long as it likes.
        let bias = json!({vocab::token(b' ').to_string(): -5, vocab::token(b'\n').to_string(): -5, vocab::token(b'\t').to_string(): -100});
        let request = ask_tide(
            json!({"tools": [tide_with(json!({"properties": {}}))], "logit_bias": bias, "max_tokens": 100}),
        );
        let reply = server.post(
            CHAT,
            &with(request.clone(), json!({"tool_choice": "required", "return_token_ids": true})),
        );
        let said = server.post("/detokenize", &json!({"tokens": reply["choices"][0]["token_ids"]}));
        assert_has(said["prompt"].as_str().unwrap(), "tide");

        let schema =
            json!({"type": "json_schema", "schema": {"enum": ["<tool_call>", "</think>"]}});
        let reply = server
            .post(CHAT, &with(request, json!({"response_format": schema, "tool_choice": "none"})));
        assert!(["\"<tool_call>\"", "\"</think>\""].contains(&content(&reply)), "{reply}");
    });
}

#[test]
fn with_tools_and_a_schema_an_answer_is_kept() {
    for_each_family(|family| {
        let answer = r#"{"name": "Brest", "high": true}"#;
        let (server, _home) = family.serve_reciting(&[family.answer_lead(), answer].concat());
        let format = json!({"response_format": {"type": "json_object"}});
        assert_eq!(content(&server.post(CHAT, &ask_tide(format))), answer);
    });
}

#[test]
fn arguments_come_in_any_order_and_a_part_that_no_grammar_can_follow_is_free() {
    for_each_call(|family, call| {
        let (server, _home) = family.serve_reciting(call);
        let text = json!({"type": "string"});
        let count = json!({"type": "integer"});
        let object = json!({"type": "object", "properties": {"days": count, "port": text}});
        let with_port =
            |port: Value| json!({"type": "object", "properties": {"port": port, "days": count}});
        for parameters in [
            object.clone(),
            with(object.clone(), json!({"required": ["days"]})),
            with(object.clone(), json!({"required": ["days", "port"]})),
            json!({"$ref": "#/$defs/all", "$defs": {"all": object}}),
            json!({"$ref": "#/nowhere"}),
            json!({"type": "object"}),
            json!(true),
            with_port(json!(true)),
            with_port(json!({"$ref": "#"})),
            with_port(json!({"$ref": "#/nowhere"})),
            with_port(json!({"enum": []})),
            with_port(json!({"type": "str", "minLength": 9, "maxLength": 2})),
        ] {
            let reply =
                server.post(CHAT, &ask_tide(json!({"tools": [tide_with(parameters.clone())]})));
            assert_eq!(calls(&reply), [("tide".into(), arguments())], "{parameters} gave {reply}");
        }
    });
}

#[test]
fn a_call_cannot_end_without_a_required_argument() {
    for name in ["qwen-style", "coder-style", "glm-style"] {
        let family = own_family(name);
        let (server, _home) = family.serve_reciting(family.sample_call.as_ref().unwrap());
        let mut tool = tide();
        tool["function"]["parameters"]["properties"]["year"] = json!({"const": 1999});
        tool["function"]["parameters"]["required"] = json!(["year"]);
        let reply = server.post(CHAT, &ask_tide(json!({"tools": [tool]})));
        let is_whole = reply["choices"][0]["finish_reason"] == "tool_calls";
        assert!(!is_whole || calls(&reply)[0].1["year"] == 1999, "{name}: {reply}");
    }
}

#[test]
fn a_result_names_its_call_by_the_id_that_the_model_wrote() {
    let family = own_family("mistral-style");
    let (server, _home) = family.serve_reciting(family.sample_call.as_ref().unwrap());
    let first = server.post(CHAT, &ask_tide(json!({})));
    let result = json!({"role": "tool", "tool_call_id": message(&first)["tool_calls"][0]["id"], "content": "Noon"});
    let second = ask_tide(json!({"messages": [say("user", "When?"), message(&first), result]}));
    assert!(
        prompt(&server, &second)
            .ends_with("\"abcdefgh0\"}]</s>[TOOL_RESULTS]abcdefgh0 Noon[/TOOL_RESULTS]")
    );
}
