//! A message, and the events of its stream, as they are sent.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::shared::protocol::Usage;

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename = "message")]
pub struct Message {
    pub id: String,
    pub role: &'static str,
    pub model: String,
    pub content: Vec<Block>,
    #[serde(flatten)]
    pub stop: Stop,
    pub usage: Counts,
    pub diagnostics: (),
}

#[derive(Clone, Default, Serialize)]
pub struct Stop {
    pub stop_reason: Option<&'static str>,
    pub stop_sequence: Option<String>,
    pub stop_details: (),
    pub container: (),
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Block {
    Text { text: String, citations: () },
    Thinking { thinking: String, signature: String },
    ToolUse { id: String, name: String, input: Box<RawValue>, caller: Caller },
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Caller {
    Direct,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Chunk {
    MessageStart { message: Message },
    ContentBlockStart { index: usize, content_block: Block },
    ContentBlockDelta { index: usize, delta: Delta },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Stop, usage: Counts },
    MessageStop,
    Ping,
}

#[derive(Serialize)]
#[serde(tag = "type")]
pub enum Delta {
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "signature_delta")]
    Signature { signature: String },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: String },
}

/// The three input counts are disjoint. Nothing counts as creation, since all is cached for free.
#[derive(Clone, Default, Serialize)]
pub struct Counts {
    input_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
    output_tokens: usize,
    // The SDKs' types want these, if only as null.
    cache_creation: (),
    inference_geo: (),
    output_tokens_details: (),
    server_tool_use: (),
    service_tier: (),
    speed: (),
}

impl From<&Usage> for Counts {
    fn from(usage: &Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens: usage.cached_tokens,
            output_tokens: usage.completion_tokens,
            ..Self::default()
        }
    }
}
