//! Replies that are held to a schema, a regular expression or a list of choices.

use crate::support::templates::own_family;
use crate::support::tools::message;
use crate::support::*;

fn asking_for(schema: Value, seed: u64) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"name": "x", "strict": true, "schema": schema}});
    with(
        ask("go"),
        json!({"response_format": format, "seed": seed, "temperature": 1, "max_tokens": 400}),
    )
}

#[track_caller]
fn answer(server: &Server, schema: &Value, seed: u64) -> Value {
    let reply = server.post(CHAT, &asking_for(schema.clone(), seed));
    serde_json::from_str(content(&reply)).unwrap_or_else(|_| panic!("{reply}"))
}

fn is_month(text: &str) -> bool {
    text.len() == 7
        && text
            .bytes()
            .enumerate()
            .all(|(at, byte)| if at == 4 { byte == b'-' } else { byte.is_ascii_digit() })
}

#[test]
fn a_random_model_keeps_to_the_whole_schema_and_drafts_change_nothing() {
    let properties = json!({
        "month": {"type": "string", "pattern": r"^\d{4}-\d{2}$"},
        "price": {"type": "number", "minimum": 2.5, "maximum": 3, "multipleOf": 0.25},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 2, "maxItems": 3},
        "note, \"quoted\": é": {"type": "string", "maxLength": 5},
        "markup": {"enum": ["<|im_end|>"]},
    });
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    let size = json!({"type": "integer", "minimum": 10, "exclusiveMaximum": 13});
    let schema = json!({"type": "object", "properties": properties, "required": required, "$defs": {"size": size}});
    let home = Home::with(&Tiny::thin());
    let plain = home.serve("--speculate off");
    let drafting = home.serve("--draft-length 8");
    for seed in 0..12 {
        let form = answer(&plain, &schema, seed);
        assert_eq!(form.as_object().unwrap().len(), 5, "{form}");
        assert!(is_month(form["month"].as_str().unwrap()), "{form}");
        assert!([2.5, 2.75, 3.0].contains(&form["price"].as_f64().unwrap()), "{form}");
        let sizes = items(&form["sizes"]);
        assert!(
            (2..=3).contains(&sizes.len())
                && sizes.iter().all(|size| (10..13).contains(&number(size))),
            "{form}"
        );
        assert_eq!(form["markup"], "<|im_end|>");
        assert_eq!(answer(&drafting, &schema, seed), form);
    }
}

#[test]
fn the_tokens_that_a_schema_forces_are_drafted() {
    let home = Home::with(&Tiny::thin());
    let key = letters(0, 100);
    let schema =
        json!({"properties": {&key: {"const": "fixed"}}, "required": [key], "type": "object"});
    let usage = &home.serve("--draft-length 9").post(CHAT, &asking_for(schema, 0))["usage"];
    assert!(number(&usage["draft_tokens_accepted"]) >= 95, "{usage}");
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_by_its_keyword() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    for (schema, keyword) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"properties": {"a": {"not": {"type": "string"}}}}), "not"),
        (json!({"if": {"type": "string"}, "then": {"minLength": 1}}), "if"),
        (json!({"type": "string", "format": "isbn"}), "format"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (json!({"type": "array", "minItems": 5, "maxItems": 2}), "minItems"),
        (json!({"type": "string", "pattern": "^(?=a)b$"}), "pattern"),
        (json!({"$ref": "#/nowhere"}), "nowhere"),
    ] {
        let error = server.refusal(CHAT, &asking_for(schema, 0), 400);
        assert_eq!(error["param"], "response_format");
        assert_has(error["message"].as_str().unwrap(), keyword);
    }
}

#[test]
fn a_schema_that_is_ambiguous_at_every_level_is_answered_or_refused() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let nested = |last| json!({"type": "array", "prefixItems": [{"$ref": "#"}, {"const": last}], "minItems": 2});
    let request = asking_for(json!({"anyOf": [nested(1), nested(2), {"const": 0}]}), 0);
    let deeper = json!({"logit_bias": {vocab::token(b'[').to_string(): 100}, "max_tokens": 300});
    let (status, reply) = server.try_post(CHAT, &with(request, deeper));
    assert!(status == 400 || content(&reply) == "[".repeat(300), "{reply}");
}

#[test]
fn every_dialects_way_of_asking_for_structure_is_followed() {
    let home = Home::with(&Tiny::thin());
    let server = home.serve("");
    let schema = json!({"enum": ["yes"]});
    for (more, expected) in [
        (json!({"guided_json": schema}), "\"yes\""),
        (
            json!({"guided_json": schema.to_string(), "response_format": {"type": "json_object"}}),
            "\"yes\"",
        ),
        (json!({"structured_outputs": {"json": schema}}), "\"yes\""),
        (json!({"structured_outputs": {"regex": "ye{2}s"}}), "yees"),
        (json!({"guided_choice": ["y(e\"s"]}), "y(e\"s"),
        (json!({"guided_grammar": "start: \"yes\""}), "yes"),
        (json!({"structured_outputs": {"grammar": "root ::= \"yes\""}}), "yes"),
    ] {
        assert_eq!(content(&server.post(CHAT, &with(ask("go"), more))), expected);
    }
    let format =
        json!({"max_tokens": 9, "output_format": {"type": "json_schema", "schema": schema}});
    assert_eq!(
        server.post("/v1/messages", &with(ask("go"), format))["content"][0]["text"],
        "\"yes\""
    );
    for (more, field) in [
        (
            json!({"structured_outputs": {"structural_tag": "x"}}),
            "structured_outputs.structural_tag",
        ),
        (json!({"guided_json": schema, "guided_regex": "a"}), "guided_regex"),
        (json!({"guided_regex": "("}), "guided_regex"),
    ] {
        assert_eq!(server.refusal(CHAT, &with(ask("go"), more), 400)["param"], field);
    }
}

#[test]
fn a_model_may_think_before_it_keeps_to_a_schema() {
    for (name, start) in [("qwen-style", "<think>\n"), ("coder-style", "")] {
        let (server, _home) = own_family(name)
            .serve_reciting(&format!("{start}Hm.\n</think>\n\n{{\"a\":\"<tool_call>\"}}"));
        let request = with(asking_for(json!({"type": "object"}), 0), json!({"temperature": 0}));
        let reply = server.post(CHAT, &request);
        assert_eq!(message(&reply)["reasoning_content"], "Hm.");
        assert!(content(&reply).starts_with("{\"a\":\""), "{reply}");
        let streamed: String =
            server.stream(CHAT, &request).map(|chunk| delta_text(&chunk).to_owned()).collect();
        assert_eq!(streamed, content(&reply));
    }
}

#[test]
fn a_pattern_or_an_enum_in_a_tools_schema_is_enforced() {
    for name in ["qwen-style", "coder-style", "glm-style"] {
        let (server, _home) = own_family(name).serve_random();
        let properties = json!({"month": {"type": "string", "pattern": r"^\d{4}-\d{2}$"}, "tag": {"enum": ["<think>"]}});
        let tool =
            templates::tide_with(json!({"required": ["month", "tag"], "properties": properties}));
        let no_space: Value =
            b" \n\t".iter().map(|&byte| (vocab::token(byte).to_string(), -20)).collect();
        let more = json!({"tools": [tool], "tool_choice": "required", "parallel_tool_calls": false, "logit_bias": no_space});
        let reply = server.post(CHAT, &templates::ask_tide(more));
        let arguments = &tools::calls(&reply)[0].1;
        assert!(
            is_month(arguments["month"].as_str().unwrap()) && arguments["tag"] == "<think>",
            "{reply}"
        );
    }
}
