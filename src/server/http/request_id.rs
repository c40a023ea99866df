//! One id for a request, from its reply to the log of the worker that answers it.

use axum::extract::Request;
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use tracing::{Instrument, info_span};

use crate::shared::protocol::RequestId;

tokio::task_local! {
    static CURRENT: RequestId;
}

pub async fn assign(request: Request, next: Next) -> Response {
    let id: RequestId = rand::random();
    let text = format!("{id:016x}");
    let answer = next.run(request).instrument(info_span!("request", id = %text));
    let mut response = CURRENT.scope(id, answer).await;
    let value = HeaderValue::try_from(text).expect("an id has only digits and letters");
    response.headers_mut().insert("x-request-id", value);
    response
}

/// The id of the request whose handler is running. Outside a handler, it is a new one each time.
pub fn current() -> RequestId {
    CURRENT.try_with(|id| *id).unwrap_or_else(|_| rand::random())
}
