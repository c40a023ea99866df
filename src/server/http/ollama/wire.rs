//! Ollama's replies, as they are sent. Durations are in nanoseconds.

use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::server::http::openai::logprobs::ChatToken;
use crate::shared::protocol::Token;

#[derive(Serialize)]
pub struct Chunk {
    pub model: String,
    pub created_at: String,
    #[serde(flatten)]
    pub said: Said,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<ChatToken>,
    pub done: bool,
    #[serde(flatten)]
    pub ending: Option<Ending>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Said {
    Chat {
        message: Message,
    },
    Generated {
        response: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        thinking: String,
    },
}

#[derive(Serialize)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call>,
}

#[derive(Serialize)]
pub struct Call {
    pub id: String,
    pub function: Function,
}

#[derive(Serialize)]
pub struct Function {
    pub index: usize,
    pub name: String,
    pub arguments: Box<RawValue>,
}

#[derive(Clone, Default, Serialize)]
pub struct Ending {
    pub done_reason: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<Vec<Token>>,
    pub total_duration: u64,
    pub load_duration: u64,
    pub prompt_eval_count: usize,
    pub prompt_eval_duration: u64,
    pub eval_count: usize,
    pub eval_duration: u64,
}

#[derive(Serialize)]
pub struct Embeddings {
    pub model: String,
    pub embeddings: Vec<Vec<f32>>,
    pub total_duration: u64,
    pub load_duration: u64,
    pub prompt_eval_count: usize,
}

#[derive(Serialize)]
pub struct Embedding {
    pub embedding: Vec<f32>,
}

#[derive(Serialize)]
pub struct Models {
    pub models: Vec<Model>,
}

#[derive(Serialize)]
pub struct Model {
    pub name: String,
    pub model: String,
    pub modified_at: String,
    pub size: u64,
    pub digest: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    pub details: Details,
    #[serde(flatten)]
    pub running: Option<Running>,
}

#[derive(Serialize)]
pub struct Running {
    pub size_vram: u64,
    pub context_length: usize,
    pub expires_at: String,
}

#[derive(Serialize)]
pub struct Details {
    pub parent_model: &'static str,
    pub format: &'static str,
    pub family: String,
    pub families: [String; 1],
    pub parameter_size: String,
    pub quantization_level: String,
}

#[derive(Serialize)]
pub struct Shown {
    pub modified_at: String,
    pub details: Details,
    pub size: u64,
    pub template: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameters: Option<String>,
    /// Those that Ollama has no name for.
    pub settings: Value,
    pub capabilities: Vec<&'static str>,
    /// Its keys begin with the model's architecture.
    pub model_info: Value,
}
