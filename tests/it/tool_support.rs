//! Templates that do only a part of using tools. Their part is used, and only the rest is filled in.

use crate::support::tools::*;
use crate::support::*;

const SMOLLM3: &str = include_str!("../data/templates/smollm3-style.jinja");
const OUR_LIST: &str = "You can call these functions";
const OUR_EXAMPLE: &str = "To call one, write";

/// The model says `script`, which calls for the weather in Oslo. Returns the prompt of the turn that
/// brings the result, having checked that it continues the first.
#[track_caller]
fn round_trip(template: &str, script: &str) -> String {
    let home = home(&Tiny::reciting(script), template);
    let server = serve(&home);
    let request = |messages: Value| {
        with_tools(
            json!({"messages": messages, "reasoning_effort": "none", "return_token_ids": true}),
        )
    };
    let first = server.post(CHAT, &request(json!([say("user", "go")])));
    assert_eq!(calls(&first), [("weather".into(), json!({"city": "Oslo", "days": 2}))], "{first}");
    let second = server
        .post(CHAT, &request(json!([say("user", "go"), message(&first), say("tool", "sun")])));
    assert_eq!(cached(&second), all_of(&first));

    // With the history edited, the past call is written anew.
    let edited = json!([say("user", "Go"), message(&first), say("tool", "sun")]);
    prompt_text(&server, &server.post(CHAT, &request(edited)))
}

#[test]
fn a_template_that_lists_tools_but_writes_no_calls_gets_only_the_calls_written() {
    let styles = [
        (
            "<tool_call></tool_call>",
            CALL,
            "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\":\"Oslo\",\"days\":2}}\n</tool_call>",
        ),
        (
            "<|tool_call|>",
            r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}]"#,
            r#"<|tool_call|>[{"name": "weather", "arguments": {"city":"Oslo","days":2}}]"#,
        ),
    ];
    for (hint, script, written) in styles {
        let prompt = round_trip(&SMOLLM3.replace("<tool_call></tool_call>", hint), script);
        assert_has(&prompt, &format!("Answer in {hint} tags."));
        assert_has(
            &prompt,
            &format!("</think>\n{written}<|im_end|>\n<|im_start|>user\nsun<|im_end|>"),
        );
        assert!(!prompt.contains(OUR_LIST) && !prompt.contains(OUR_EXAMPLE), "{prompt}");
    }
}

#[test]
fn a_template_whose_calls_are_python_gets_past_ones_written_so() {
    let template = vocab::TEMPLATE.replacen(
        "{%",
        "<|tool_list_start|>{{ tools | tojson }}<|tool_list_end|>{%",
        1,
    );
    let call = r#"<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>"#;
    assert_has(&round_trip(&template, call), &format!("{call}<|im_end|>\n<|im_start|>tool\nsun"));
}

#[test]
fn a_template_that_lists_tools_but_names_no_style_gets_an_example_and_no_second_list() {
    let prompt = round_trip(&SMOLLM3.replace("<tool_call></tool_call>", "any"), CALL);
    assert!(prompt.contains(OUR_EXAMPLE) && !prompt.contains(OUR_LIST), "{prompt}");
}

#[test]
fn a_template_that_writes_calls_but_lists_no_tools_gets_a_list_and_its_own_example() {
    let template =
        QWEN.replace("{%- if tools %}", "{%- if false %}").replace("tool_call>", "invoke>");
    let prompt = round_trip(&template, &CALL.replace("tool_call>", "invoke>"));
    assert_has(&prompt, OUR_LIST);
    assert_has(&prompt, &format!("{OUR_EXAMPLE}:\n<invoke>\n{{\"name\": \"its_name\""));
    assert!(!prompt.contains("<tool_call>"), "{prompt}");
}

#[test]
fn a_template_that_knows_no_tools_gets_every_part() {
    let prompt = round_trip(vocab::TEMPLATE, CALL);
    for part in [OUR_LIST, OUR_EXAMPLE, "<|im_start|>user\n<tool_response>\nsun\n</tool_response>"]
    {
        assert_has(&prompt, part);
    }
}

#[test]
fn reasoning_and_several_calls_are_read_where_the_template_writes_neither() {
    let home = home(&Tiny::reciting(&format!("<think>\nHm.\n</think>\n{CALL}\n{CALL}")), SMOLLM3);
    let reply = serve(&home).post(CHAT, &with_tools(json!({})));
    assert_eq!(message(&reply)["reasoning_content"], "Hm.");
    assert_eq!((&message(&reply)["content"], calls(&reply).len()), (&Value::Null, 2));
}
