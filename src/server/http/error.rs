//! The one place where an error becomes a status.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::shared::protocol::{Error, ErrorKind};

/// The status, and OpenAI's `type` and `code`.
fn classify(kind: ErrorKind) -> (StatusCode, &'static str, &'static str) {
    const REQUEST: &str = "invalid_request_error";
    const SERVER: &str = "server_error";
    match kind {
        ErrorKind::Invalid => (StatusCode::BAD_REQUEST, REQUEST, "invalid_request"),
        ErrorKind::ContextExceeded { .. } => {
            (StatusCode::BAD_REQUEST, REQUEST, "context_length_exceeded")
        }
        ErrorKind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, REQUEST, "request_too_large"),
        ErrorKind::Unauthorized => {
            (StatusCode::UNAUTHORIZED, "authentication_error", "invalid_api_key")
        }
        ErrorKind::Forbidden => (StatusCode::FORBIDDEN, "permission_error", "forbidden"),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, REQUEST, "not_found"),
        ErrorKind::UnknownModel => (StatusCode::NOT_FOUND, REQUEST, "model_not_found"),
        ErrorKind::TooSlow => (StatusCode::REQUEST_TIMEOUT, REQUEST, "client_too_slow"),
        ErrorKind::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, REQUEST, "method_not_allowed"),
        ErrorKind::Conflict => (StatusCode::CONFLICT, REQUEST, "conflict"),
        ErrorKind::QueueFull => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", "queue_full"),
        ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, SERVER, "unavailable"),
        ErrorKind::WorkerDied => (StatusCode::INTERNAL_SERVER_ERROR, SERVER, "worker_died"),
        ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, SERVER, "internal_error"),
    }
}

pub fn code(error: &Error) -> &'static str {
    classify(error.kind).2
}

pub fn body(error: &Error) -> Value {
    let (_, kind, code) = classify(error.kind);
    let mut details =
        json!({"message": error.message, "type": kind, "param": error.field, "code": code});
    if let ErrorKind::ContextExceeded { prompt_tokens, context_tokens } = error.kind {
        details["n_prompt_tokens"] = prompt_tokens.into();
        details["n_ctx"] = context_tokens.into();
    }
    json!({"error": details})
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = (classify(self.kind).0, Json(body(&self))).into_response();
        response.extensions_mut().insert(self.clone());
        let (name, value) = match self.kind {
            ErrorKind::QueueFull | ErrorKind::Unavailable => (header::RETRY_AFTER, "2"),
            ErrorKind::Unauthorized => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
