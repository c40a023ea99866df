//! Responses that a later request may name, kept as notes in the prompt cache and within its cap.
//!
//! Each item is one note, so a client that sends its whole conversation every time adds only what is
//! new. A response is a note that lists the items of its conversation, its own output last.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tracing::warn;

use crate::cache::{Key, Store};
use crate::http::transcript::each;
use crate::protocol::Error;

/// Another process may hold the store. The response is then sent, and stored when that lets go.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub struct Stored(Option<Store>);

impl Stored {
    pub fn new(store: Option<Store>) -> Self {
        Self(store)
    }

    /// The items of the earlier response and then those of `input`, each with the field that gave it.
    pub async fn conversation(
        &self,
        previous: Option<String>,
        input: Value,
    ) -> Result<Vec<(Value, String)>, Error> {
        let mut items = Vec::new();
        if let Some(id) = previous {
            let field = "previous_response_id";
            let lost = || self.not_found(field, "Previous response", &id);
            let keys = self
                .read(vec![key_of_id(&id)])
                .await
                .and_then(|mut lists| lists.pop())
                .ok_or_else(lost)?;
            items.extend(
                self.read(keys)
                    .await
                    .ok_or_else(lost)?
                    .into_iter()
                    .map(|item| (item, field.into())),
            );
        }
        let input =
            if input.is_string() { json!([{"role": "user", "content": input}]) } else { input };
        for (item, field) in each(&input, "input")? {
            let is_reference = item["type"] == "item_reference"
                || (item["type"].is_null() && item["role"].is_null());
            let item = match item["id"].as_str().filter(|_| is_reference) {
                Some(id) => {
                    let found =
                        self.read(vec![key_of_id(id)]).await.and_then(|mut items| items.pop());
                    found
                        .filter(Value::is_object)
                        .ok_or_else(|| self.not_found(&field, "Item", id))?
                }
                None => item.clone(),
            };
            items.push((item, field));
        }
        Ok(items)
    }

    pub async fn keep(self, id: String, input: Vec<Value>, output: Vec<Value>) {
        let Some(store) = self.0 else { return };
        let keeping = spawn_blocking(move || match write(&store, &id, &input, &output) {
            Ok(true) => {}
            Ok(false) => warn!("the response {id} is not stored: it is too large for --cache-size"),
            Err(error) => warn!("the response {id} is not stored: {error:#}"),
        });
        _ = tokio::time::timeout(LONGEST_WAIT, keeping).await;
    }

    /// `None` unless all are there.
    async fn read<T: DeserializeOwned>(&self, keys: Vec<Key>) -> Option<Vec<T>> {
        let store = self.0.clone()?;
        let notes = spawn_blocking(move || store.notes(&keys)).await.ok()?.ok()?;
        notes.into_iter().map(|note| serde_json::from_slice(&note?).ok()).collect()
    }

    /// It begins with OpenAI's words, by which clients know to send the whole conversation.
    fn not_found(&self, field: &str, kind: &str, id: &str) -> Error {
        let cause = match self.0 {
            Some(_) => "It was not stored, or has made way in the prompt cache",
            None => "Nothing is stored while --cache-size is 0",
        };
        Error::invalid(
            field,
            format!("{kind} with id '{id:.100}' not found. {cause}; send the items themselves."),
        )
    }
}

fn write(store: &Store, id: &str, input: &[Value], output: &[Value]) -> anyhow::Result<bool> {
    let note = |item: &Value, id: Option<&str>| {
        let json = item.to_string().into_bytes();
        (id.map_or_else(|| Key::of(&[b"input item", &json]), key_of_id), json)
    };
    let outputs = output.iter().map(|item| note(item, item["id"].as_str()));
    let mut notes: Vec<_> = input.iter().map(|item| note(item, None)).chain(outputs).collect();
    let keys: Vec<_> = notes.iter().map(|(key, _)| *key).collect();
    notes.push((key_of_id(id), serde_json::to_vec(&keys)?));
    store.put_notes(&notes)
}

fn key_of_id(id: &str) -> Key {
    Key::of(&[b"response id", id.as_bytes()])
}
