//! A completion, or a chunk of one, as it is sent.

use serde::Serialize;

use super::logprobs::{Logprobs, PromptToken};
use super::usage::Report;
use crate::shared::protocol::{PromptCell, PromptProgress, Token};

#[derive(Serialize)]
pub struct Completion {
    #[serde(flatten)]
    pub envelope: Envelope,
    pub choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_progress: Option<PromptProgress>,
    #[serde(flatten)]
    pub report: Option<Report>,
}

/// The fields that every chunk repeats.
#[derive(Clone, Serialize)]
pub struct Envelope {
    pub id: String,
    pub object: &'static str,
    pub created: u64,
    pub model: String,
}

#[derive(Serialize)]
pub struct Choice {
    pub index: usize,
    #[serde(flatten)]
    pub said: Said,
    pub logprobs: Option<Logprobs>,
    pub finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_logprobs: Vec<PromptToken>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<Vec<Token>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Vec<PromptCell>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Said {
    Text(String),
    Message(Message),
    Delta(Message),
}

#[derive(Serialize)]
pub struct Message {
    #[serde(flatten)]
    pub start: Option<Start>,
    /// Null beside calls, and absent in a chunk that is about something else.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function_call: Option<Function>,
}

#[derive(Serialize)]
pub struct Start {
    pub role: &'static str,
    pub refusal: (),
}

#[derive(Serialize)]
pub struct Call {
    pub index: usize,
    #[serde(flatten)]
    pub start: Option<CallStart>,
    pub function: Function,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
pub struct CallStart {
    pub id: String,
}

#[derive(Serialize)]
pub struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub arguments: String,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "list")]
pub struct List<T> {
    pub data: Vec<T>,
}

#[derive(Serialize)]
pub struct Embeddings {
    #[serde(flatten)]
    pub list: List<Embedding>,
    pub model: String,
    pub usage: EmbeddingUsage,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "embedding")]
pub struct Embedding {
    pub index: usize,
    pub embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
pub struct EmbeddingUsage {
    pub prompt_tokens: usize,
    pub total_tokens: usize,
}

#[derive(Serialize)]
#[serde(tag = "object", rename = "model")]
pub struct Model {
    pub id: String,
    pub created: u64,
    pub owned_by: &'static str,
    pub context_length: Option<usize>,
    pub max_model_len: Option<usize>,
    pub trained_context_length: Option<usize>,
}
