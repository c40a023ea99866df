//! What the server asks of a worker.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Chat, Error, Token};

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Generate(Box<Request>),
    /// Stops the request that has this command's id.
    Cancel,
    Embed(Vec<Prompt>),
    Tokenize(Prompt),
    Detokenize(Vec<Token>),
    Ledger,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub prompts: Vec<Prompt>,
    /// Replies to each prompt. Choices are numbered prompt by prompt.
    pub replies: usize,
    /// `None` runs until the end token or the end of the context.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(Token, f32)>,
    pub ignore_eos: bool,
    pub stop: Vec<String>,
    /// Report each token's logprob, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    pub constraint: Option<Constraint>,
    pub cache_prompt: bool,
    /// Who sent it; the queue is fair between clients.
    pub client: String,
}

impl Request {
    pub fn new(prompts: impl Into<Vec<Prompt>>) -> Self {
        Self {
            prompts: prompts.into(),
            prompt_logprobs: None,
            constraint: None,
            replies: 1,
            max_tokens: None,
            sampling: Sampling::default(),
            seed: None,
            logit_bias: Vec::new(),
            ignore_eos: false,
            stop: Vec::new(),
            logprobs: None,
            cache_prompt: true,
            client: String::new(),
        }
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.replies
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Prompt {
    Chat(Chat),
    Text { text: String, add_special: bool },
    Tokens(Vec<Token>),
    Infill(Infill),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    /// The names and texts of other files that may help.
    pub files: Vec<(String, String)>,
}

/// What the text of a reply must keep to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Constraint {
    pub rules: Rules,
    /// The request's field that gave it.
    pub field: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Rules {
    Schema(Value),
    Regex(String),
    Lark(String),
    Gbnf(String),
}

/// Sampler settings. What a request leaves out comes from the catalogue, then from the GGUF.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    pub temperature: Option<f32>,
    /// Zero keeps every token.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub repeat_last_n: Option<usize>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

impl Sampling {
    pub fn or(self, fallback: Self) -> Self {
        Self {
            temperature: self.temperature.or(fallback.temperature),
            top_k: self.top_k.or(fallback.top_k),
            top_p: self.top_p.or(fallback.top_p),
            min_p: self.min_p.or(fallback.min_p),
            repeat_penalty: self.repeat_penalty.or(fallback.repeat_penalty),
            repeat_last_n: self.repeat_last_n.or(fallback.repeat_last_n),
            presence_penalty: self.presence_penalty.or(fallback.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(fallback.frequency_penalty),
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        let bounds = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repeat_penalty", self.repeat_penalty, 0.01, 100.0),
            ("presence_penalty", self.presence_penalty, -2.0, 2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0, 2.0),
        ];
        for (field, value, low, high) in bounds {
            if let Some(value) = value.filter(|value| !(low..=high).contains(value)) {
                let problem = format!("must be from {low} to {high}, but is {value}");
                return Err(Error::invalid(field, problem));
            }
        }
        Ok(())
    }
}
