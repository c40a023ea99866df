//! Whose request is being answered.

use std::cell::Cell;

use crate::shared::protocol::{Owner, Partition};

tokio::task_local! {
    static PARTITION: Cell<Partition>;
}

pub async fn as_owner<T>(owner: Owner, answer: impl Future<Output = T>) -> T {
    PARTITION.scope(Cell::new(Partition { owner, salt: None }), answer).await
}

pub fn add_salt(salt: &str) {
    PARTITION.with(|partition| partition.set(partition.get().with_salt(salt)));
}

/// For a route's handler. The body of a stream outlives that, and cannot ask.
pub fn partition() -> Partition {
    PARTITION.with(Cell::get)
}
