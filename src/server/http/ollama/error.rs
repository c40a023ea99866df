//! An error in this dialect's form.

use serde_json::{Value, json};

use crate::shared::protocol::Error;

pub fn body(error: &Error) -> Value {
    json!({"error": error.message})
}
