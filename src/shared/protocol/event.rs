//! What a worker tells of its model, and of a generation.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{DeviceUsage, Sampling, Token, Usage};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ModelInfo {
    /// The longest context of one request.
    pub context_tokens: usize,
    pub trained_context_tokens: usize,
    pub parallel: usize,
    pub architecture: String,
    pub parameters: u64,
    pub embedding_width: usize,
    /// What it takes of RAM and of the GPUs once it is loaded.
    pub host_bytes: u64,
    pub gpu_bytes: u64,
    /// What it takes with a full context, if a flag has set that; or else nothing.
    pub promised: Vec<DeviceUsage>,
    /// Its GPU does not say what other processes hold.
    pub is_blind_to_neighbours: bool,
    pub generates: bool,
    /// It reads a prompt apart from its reply, and each has a context of its own.
    pub has_encoder: bool,
    pub embeds: bool,
    pub ranks: bool,
    /// A reranker's scores are from 0 to 1, and no logits.
    pub scores_are_chances: bool,
    pub sees: bool,
    pub thinks: bool,
    pub infills: bool,
    pub chat_template: String,
    /// What a request that gives no settings gets.
    pub sampling: Sampling,
    /// The spellings of the tokens that begin, end and pad a text.
    pub boundary_tokens: [Option<String>; 3],
}

/// What a request reports as it goes.
pub trait StreamEvent: DeserializeOwned {
    /// If this is the last of a choice, or of a recording.
    fn final_usage(&self) -> Option<&Usage>;
}

impl StreamEvent for Event {
    fn final_usage(&self) -> Option<&Usage> {
        if let Self::Finished { usage, .. } = self { Some(usage) } else { None }
    }
}

/// Each choice of a generation has `Delta`s and then one `Finished`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The next of the prompt's tokens, if their logprobs were asked for.
    Scored {
        choice: usize,
        tokens: Vec<TokenLogprobs>,
    },
    /// After each step that reads the prompt, if that was asked for.
    Progress {
        choice: usize,
        progress: PromptProgress,
    },
    Delta(Delta),
    Finished {
        choice: usize,
        reason: FinishReason,
        usage: Box<Usage>,
    },
}

/// As llama-server has it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PromptProgress {
    pub total: usize,
    pub cache: usize,
    /// With those from the cache.
    pub processed: usize,
    pub time_ms: u64,
}

/// One generated token.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delta {
    pub choice: usize,
    pub token: Token,
    /// What became certain with it: nothing while a character, a tag or a stop string is half formed.
    pub pieces: Vec<Piece>,
    pub logprobs: Option<TokenLogprobs>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Piece {
    Text(String),
    Reasoning(String),
    Call {
        id: String,
        name: String,
    },
    /// More of the latest call's JSON.
    Arguments(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    /// The chosen token's place among all, from 1; or 0 for a prompt's first, which has no logprob.
    pub rank: usize,
    pub top: Vec<Logprob>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Logprob {
    pub token: Token,
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FinishReason {
    End,
    StopString(String),
    ToolCalls,
    /// It reached a limit that the request set.
    Length,
    ContextFull,
}

impl FinishReason {
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::Length | Self::ContextFull)
    }
}
