//! Responses that a later request may name, and the routes that read and delete them.

use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use serde_json::{Value, json};
use tracing::warn;

use crate::server::http::app::{App, Shared};
use crate::server::http::caller;
use crate::server::http::transcript::each;
use crate::shared::cache::NewResponse;
use crate::shared::protocol::{Error, ErrorKind};

/// A response that is to be stored once it is whole.
pub struct Keeping {
    pub app: Arc<App>,
    pub response: NewResponse,
}

impl Keeping {
    /// Returns whether it is stored.
    pub async fn keep(self, body: Value) -> bool {
        let id = body["id"].clone();
        let response = NewResponse { body, ..self.response };
        let cause = match self.app.with_store(move |store| store.responses().keep(&response)).await
        {
            Ok(Some(true)) => return true,
            Ok(_) => "--cache-size has no room for it, or its conversation has been removed".into(),
            Err(error) => error.message,
        };
        warn!("the response {id} is not stored: {cause}");
        false
    }
}

pub async fn get(app: Shared, Path(id): Path<String>) -> Result<Json<Value>, Error> {
    let missing = missing(&id);
    let owner = caller::partition().owner;
    let found = app.with_store(move |store| store.responses().get(owner, &id)).await?;
    found.flatten().map(Json).ok_or(missing)
}

pub async fn delete(app: Shared, Path(id): Path<String>) -> Result<Json<Value>, Error> {
    let missing = missing(&id);
    let answer = json!({"id": id, "object": "response", "deleted": true});
    let owner = caller::partition().owner;
    let was_there = app.with_store(move |store| store.responses().delete(owner, &id)).await?;
    (was_there == Some(true)).then_some(Json(answer)).ok_or(missing)
}

/// The items of the earlier response and then those of `input`, each with the field that gave it.
pub async fn conversation(
    app: &App,
    previous: Option<String>,
    input: Value,
) -> Result<Vec<(Value, String)>, Error> {
    let partition = caller::partition();
    let mut items = Vec::new();
    if let Some(id) = previous {
        let field = "previous_response_id";
        let lost = not_found(app, field, "Previous response", &id);
        let found = app.with_store(move |store| store.responses().items(partition, &id)).await;
        let found = found.ok().flatten().flatten().ok_or(lost)?;
        items.extend(found.into_iter().map(|item| (item, field.into())));
    }
    let input = if input.is_string() { json!([{"role": "user", "content": input}]) } else { input };
    for (item, field) in each(&input, "input")? {
        let is_reference =
            item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null());
        let item = match item["id"].as_str().filter(|_| is_reference).map(String::from) {
            Some(id) => {
                let lost = not_found(app, &field, "Item", &id);
                let found =
                    app.with_store(move |store| store.responses().item(partition, &id)).await;
                found.ok().flatten().flatten().ok_or(lost)?
            }
            None => item.clone(),
        };
        items.push((item, field));
    }
    Ok(items)
}

/// It begins with OpenAI's words, by which clients know to send the whole conversation.
fn not_found(app: &App, field: &str, kind: &str, id: &str) -> Error {
    let cause = match app.options.store {
        Some(_) => "It was not stored, or has been removed, or has made way for newer ones",
        None => "Nothing is stored while --cache-size is 0",
    };
    let problem =
        format!("{kind} with id '{id:.100}' not found. {cause}; send the items themselves.");
    Error::invalid(field, problem)
}

fn missing(id: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("Response with id '{id:.100}' not found."))
}
