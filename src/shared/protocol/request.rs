//! A request for text, whatever dialect it came in.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Chat, Error, Partition, Token};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub prompts: Vec<PromptInput>,
    /// Its place among the model's adapters.
    pub adapter: Option<usize>,
    /// Replies to each prompt. Choices are numbered prompt by prompt.
    pub replies: usize,
    /// `None` runs until the end token or the end of the context.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(Token, f32)>,
    pub ignore_eos: bool,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<Token>,
    /// A line that is indented by less ends the reply.
    pub min_indent: usize,
    /// Once the reply has taken this long, its next line break ends it.
    pub time_limit: Option<Duration>,
    /// DRY sees no repetition across a token that holds one of these.
    pub dry_breakers: Vec<String>,
    /// Report each token's logprob, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    pub constraint: Option<Constraint>,
    pub cache_prompt: bool,
    pub partition: Partition,
    /// Eviction spares its prompt for so long.
    pub retention: Duration,
    /// Who sent it; the queue is fair between clients.
    pub client: String,
}

impl Request {
    pub fn new(prompts: impl Into<Vec<PromptInput>>) -> Self {
        Self {
            prompts: prompts.into(),
            adapter: None,
            prompt_logprobs: None,
            constraint: None,
            replies: 1,
            max_tokens: None,
            sampling: Sampling::default(),
            seed: None,
            logit_bias: Vec::new(),
            ignore_eos: false,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            min_indent: 0,
            time_limit: None,
            dry_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            logprobs: None,
            cache_prompt: true,
            partition: Partition::default(),
            retention: Duration::ZERO,
            client: String::new(),
        }
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.replies
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum PromptInput {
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
    pub dry_multiplier: Option<f32>,
    pub dry_base: Option<f32>,
    pub dry_allowed_length: Option<usize>,
    pub dry_penalty_last_n: Option<usize>,
    pub xtc_probability: Option<f32>,
    pub xtc_threshold: Option<f32>,
}

impl Sampling {
    /// For settings that nobody gives. They are llama-server's.
    pub const USUAL: Self = Self {
        temperature: Some(0.8),
        top_k: Some(40),
        top_p: Some(0.95),
        min_p: Some(0.05),
        repeat_penalty: Some(1.0),
        repeat_last_n: Some(64),
        presence_penalty: Some(0.0),
        frequency_penalty: Some(0.0),
        dry_multiplier: Some(0.0),
        dry_base: Some(1.75),
        dry_allowed_length: Some(2),
        dry_penalty_last_n: None,
        xtc_probability: Some(0.0),
        xtc_threshold: Some(0.1),
    };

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
            dry_multiplier: self.dry_multiplier.or(fallback.dry_multiplier),
            dry_base: self.dry_base.or(fallback.dry_base),
            dry_allowed_length: self.dry_allowed_length.or(fallback.dry_allowed_length),
            dry_penalty_last_n: self.dry_penalty_last_n.or(fallback.dry_penalty_last_n),
            xtc_probability: self.xtc_probability.or(fallback.xtc_probability),
            xtc_threshold: self.xtc_threshold.or(fallback.xtc_threshold),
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
            ("dry_multiplier", self.dry_multiplier, 0.0, 100.0),
            ("dry_base", self.dry_base, 1.0, 100.0),
            ("xtc_probability", self.xtc_probability, 0.0, 1.0),
            ("xtc_threshold", self.xtc_threshold, 0.0, 1.0),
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
