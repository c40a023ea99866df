//! A response, and the events of its stream, as they are sent.

use serde::Serialize;
use serde_json::Value;

use crate::server::http::openai::logprobs::ChatToken;
use crate::server::http::openai::usage::CompletionDetails;
use crate::shared::protocol::Usage;

#[derive(Clone, Default, Serialize)]
#[serde(tag = "object", rename = "response")]
pub struct Response {
    pub id: String,
    pub created_at: u64,
    pub model: String,
    pub status: &'static str,
    pub error: Option<Failure>,
    pub incomplete_details: Option<Incomplete>,
    pub output: Vec<Item>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Counts>,
    pub store: bool,
    pub parallel_tool_calls: bool,
    // As the request gave them.
    pub instructions: Value,
    pub max_output_tokens: Value,
    pub metadata: Value,
    pub previous_response_id: Value,
    pub temperature: Value,
    pub top_p: Value,
    pub tool_choice: Value,
    pub tools: Value,
}

#[derive(Clone, Serialize)]
pub struct Failure {
    pub code: &'static str,
    pub message: String,
}

#[derive(Clone, Serialize)]
pub struct Incomplete {
    pub reason: &'static str,
}

#[derive(Clone, Serialize)]
pub struct Item {
    pub id: String,
    #[serde(flatten)]
    pub kind: Kind,
    pub status: &'static str,
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Kind {
    Message {
        role: &'static str,
        content: Vec<Part>,
    },
    Reasoning {
        summary: [(); 0],
        content: Vec<Part>,
    },
    FunctionCall {
        call_id: String,
        #[serde(flatten)]
        tool: Tool,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        #[serde(flatten)]
        tool: Tool,
        input: String,
    },
}

#[derive(Clone, Serialize)]
pub struct Tool {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(skip)]
    pub is_custom: bool,
}

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Part {
    OutputText { text: String, annotations: [(); 0], logprobs: Vec<ChatToken> },
    ReasoningText { text: String },
}

#[derive(Serialize)]
pub struct Chunk {
    #[serde(rename = "type")]
    pub kind: String,
    pub sequence_number: usize,
    #[serde(flatten)]
    pub place: Option<Place>,
    #[serde(flatten)]
    pub news: News,
}

/// The item that a chunk is about.
#[derive(Serialize)]
pub struct Place {
    pub item_id: String,
    pub output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_index: Option<usize>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum News {
    Response { response: Box<Response> },
    Item { output_index: usize, item: Item },
    Part { part: Part },
    Delta { delta: String },
    TextDelta { delta: String, logprobs: Vec<ChatToken> },
    Text { text: String, logprobs: Vec<ChatToken> },
    Reasoning { text: String },
    Arguments { name: String, arguments: String },
    Input { input: String },
}

#[derive(Clone, Serialize)]
pub struct Counts {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: CompletionDetails,
    total_tokens: usize,
}

#[derive(Clone, Serialize)]
struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

impl From<&Usage> for Counts {
    fn from(usage: &Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputDetails {
                cached_tokens: usage.cached_tokens,
                cache_write_tokens: 0,
            },
            output_tokens: usage.completion_tokens,
            output_tokens_details: CompletionDetails { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
        }
    }
}
