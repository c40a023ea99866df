//! Templates that know tools, and a tool to offer.

use super::{Home, Server, Tiny, Value, json};

pub const QWEN: &str = include_str!("../../data/qwen-style.jinja");
pub const GPT_OSS: &str = include_str!("../../data/gpt-oss-style.jinja");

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
