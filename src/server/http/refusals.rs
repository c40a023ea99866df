//! Keeps account of the requests that are refused, in the activity and in the log.

use std::cell::Cell;

use axum::extract::Request;
use axum::http::{Method, header};
use axum::middleware::Next;
use axum::response::Response;
use tracing::info;

use super::app::Shared;
use super::{caller, guard};
use crate::shared::protocol::Error;

tokio::task_local! {
    /// The request has reached a model, whose queue records how it ends.
    static HAS_MODEL: Cell<bool>;
}

pub fn note_that_a_model_is_reached() {
    HAS_MODEL.try_with(|has_model| has_model.set(true)).ok();
}

/// Notes the requests that are refused before they reach a model.
pub async fn note_refusals(app: Shared, request: Request, next: Next) -> Response {
    let is_work = request.method() == Method::POST && !guard::is_public(request.uri().path());
    let answer = async { (next.run(request).await, HAS_MODEL.with(Cell::get)) };
    let (response, has_model) = HAS_MODEL.scope(Cell::new(false), answer).await;
    if is_work
        && !has_model
        && let Some(error) = response.extensions().get::<Error>()
    {
        app.activity.note_failure(caller::partition(), None, Default::default(), Some(error));
    }
    response
}

/// The dashboard asks several times a second while it waits for its key, which is left out.
pub async fn log_refusal(request: Request, next: Next) -> Response {
    let is_polling =
        request.method() == Method::GET && request.headers().contains_key(header::REFERER);
    let what = format!("{} {:.100}", request.method(), request.uri().path());
    let response = next.run(request).await;
    let error = response.extensions().get::<Error>();
    if response.status().is_client_error()
        && !is_polling
        && let Some(error) = error
    {
        let message = format!("{:.300}", error.message).replace(char::is_control, " ");
        info!("refused {what} with {}: {message}", response.status().as_u16());
    }
    response
}
