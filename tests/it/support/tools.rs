//! Templates that know tools, and a tool to offer.

use super::{Home, Server, Tiny, Value, ask, json, with};

pub const QWEN: &str = include_str!("../../data/templates/qwen-style.jinja");
pub const GPT_OSS: &str = include_str!("../../data/templates/gpt-oss-style.jinja");

/// Spaced as no template would space it.
pub const CALL: &str = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\":\"Oslo\", \"days\":2}}\n</tool_call>";

pub fn parameters() -> Value {
    json!({"type": "object", "required": ["city", "days"],
        "properties": {"city": {"enum": ["Oslo", "Rome"]}, "days": {"enum": [1, 2]}}})
}

pub fn tool(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters()}})
}

pub fn home(model: &Tiny, template: &str) -> Home {
    let home = Home::with(model);
    home.write("chat.jinja", template);
    home
}

pub fn serve(home: &Home) -> Server {
    home.serve("--chat-template chat.jinja")
}

pub fn with_tools(more: Value) -> Value {
    with(
        with(ask("go"), json!({"tools": [tool("weather"), tool("tides")], "temperature": 0})),
        more,
    )
}

pub fn message(reply: &Value) -> &Value {
    &reply["choices"][0]["message"]
}

pub fn calls(reply: &Value) -> Vec<(String, Value)> {
    let read = |call: &Value| {
        let [name, arguments] =
            ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap());
        (name.to_owned(), serde_json::from_str(arguments).unwrap())
    };
    message(reply)["tool_calls"].as_array().into_iter().flatten().map(read).collect()
}

/// The prompt that a reply was made from, as text. The request must have had `return_token_ids`.
pub fn prompt_text(server: &Server, reply: &Value) -> String {
    let tokens = json!({"tokens": reply["choices"][0]["prompt_token_ids"]});
    server.post("/detokenize", &tokens)["prompt"].as_str().unwrap().to_owned()
}
