use serde::{Deserialize, Serialize};

/// Why a request failed, in words meant for its sender.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The request field at fault.
    pub field: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    Invalid,
    ContextExceeded { prompt_tokens: usize, context_tokens: usize },
    TooLarge,
    TooSlow,
    Unauthorized,
    Forbidden,
    NotFound,
    UnknownModel,
    WrongMethod,
    QueueFull,
    Conflict,
    Unavailable,
    WorkerDied,
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), field: None }
    }

    pub fn invalid(field: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            kind: ErrorKind::Invalid,
            message: format!("{field}: {problem}"),
            field: Some(field.to_owned()),
        }
    }

    pub fn context_exceeded(field: &str, prompt_tokens: usize, context_tokens: usize) -> Self {
        Self {
            kind: ErrorKind::ContextExceeded { prompt_tokens, context_tokens },
            message: format!(
                "This model's maximum context length is {context_tokens} tokens, reply included, \
                 but the prompt has {prompt_tokens} tokens. Shorten it, or raise --ctx-size."
            ),
            field: Some(field.to_owned()),
        }
    }

    pub fn cannot_transcribe() -> Self {
        Self::invalid("model", "it cannot transcribe speech; serve a Whisper, such as whisper-base")
    }

    pub fn shutting_down() -> Self {
        Self::new(ErrorKind::Unavailable, "the server is shutting down")
    }
}
