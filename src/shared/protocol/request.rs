//! A request for text, whatever dialect it came in.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Chat, Partition, Sampling, Token};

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
    /// Each holds for all the tokens of its text.
    pub text_bias: Vec<(String, f32)>,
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
    /// Report how far the prompt has been read, after each step.
    pub reports_progress: bool,
    pub constraint: Option<Constraint>,
    pub cache_prompt: bool,
    /// The next prompt will begin with all of this one, so a checkpoint belongs at its very end.
    pub will_be_extended: bool,
    /// Later replies may be drafted from this one.
    pub lends_reply: bool,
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
            text_bias: Vec::new(),
            reports_progress: false,
            ignore_eos: false,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            min_indent: 0,
            time_limit: None,
            dry_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            logprobs: None,
            cache_prompt: true,
            will_be_extended: false,
            lends_reply: true,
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
    Parts { parts: Vec<PromptPart>, add_special: bool },
    Infill(Infill),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum PromptPart {
    Token(Token),
    Text(String),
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
