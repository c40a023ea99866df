//! What a worker tells the server.

use serde::{Deserialize, Serialize};

use super::{Error, Ledger, RequestId, Token, Usage};

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Ready(ModelInfo),
    /// Why the worker is about to exit.
    Fatal(String),
    Event(RequestId, Event),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelInfo {
    /// The longest context of one request.
    pub context_tokens: usize,
    pub trained_context_tokens: usize,
    pub parallel: usize,
}

/// A generation is `Accepted`, then each choice has `Delta`s and one `Finished`.
/// `Failed` may come at any point, and ends the whole request.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The request is valid, and these are its prompts.
    Accepted(Vec<Vec<Token>>),
    Delta(Delta),
    Finished {
        choice: usize,
        reason: FinishReason,
        usage: Box<Usage>,
    },
    Tokens(Vec<Token>),
    Text(String),
    Ledger(Box<Ledger>),
    Failed(Error),
}

/// One generated token.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delta {
    pub choice: usize,
    pub token: Token,
    /// The text that became final with it: none while a character or a stop string is half formed.
    pub text: String,
    pub logprobs: Option<TokenLogprobs>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    pub top: Vec<Logprob>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Logprob {
    pub token: Token,
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
}
