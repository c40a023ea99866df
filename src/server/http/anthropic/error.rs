//! An error in this dialect's form.

use serde_json::{Value, json};

use crate::shared::protocol::{Error, ErrorKind};

pub fn body(error: &Error) -> Value {
    let kind = match error.kind {
        ErrorKind::Invalid
        | ErrorKind::Conflict
        | ErrorKind::ContextExceeded { .. }
        | ErrorKind::WrongMethod => "invalid_request_error",
        ErrorKind::TooLarge => "request_too_large",
        ErrorKind::TooSlow => "timeout_error",
        ErrorKind::Unauthorized => "authentication_error",
        ErrorKind::Forbidden => "permission_error",
        ErrorKind::NotFound | ErrorKind::UnknownModel => "not_found_error",
        ErrorKind::QueueFull => "rate_limit_error",
        ErrorKind::Unavailable => "overloaded_error",
        ErrorKind::WorkerDied | ErrorKind::Internal => "api_error",
    };
    let message = match error.kind {
        // Agents look for these words, and then shorten their history.
        ErrorKind::ContextExceeded { prompt_tokens, context_tokens } => {
            format!("prompt is too long: {prompt_tokens} tokens > {} maximum", context_tokens - 1)
        }
        _ => error.message.clone(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
