//! Carries the queue's changes out, one at a time.

use std::sync::Arc;
use std::time::Duration;

use tracing::{info, warn};

use super::prompt_cache::PromptCache;
use super::storage::Change;

const WRITER_NICENESS: i32 = 10;
/// An idle model learns this soon that something has been removed from the store.
const REMOVAL_CHECK: Duration = Duration::from_secs(1);

pub struct StoreWriter {
    cache: Arc<PromptCache>,
    /// The latest that was logged.
    failure: Option<String>,
}

impl StoreWriter {
    pub fn new(cache: Arc<PromptCache>) -> Self {
        Self { cache, failure: None }
    }

    /// Runs for good on a thread of its own. A change is dropped unless `is_sound` still holds when
    /// its turn comes. `on_room` is called when a full queue takes entries again.
    pub fn spawn(
        mut self,
        is_sound: impl Fn() -> bool + Send + 'static,
        on_room: impl Fn() + Send + 'static,
    ) {
        std::thread::spawn(move || {
            // Hashing and writing can wait, and a card's next step cannot. Only Linux has a
            // priority for each thread.
            if cfg!(target_os = "linux") {
                _ = rustix::process::nice(WRITER_NICENESS);
            }
            let cache = Arc::clone(&self.cache);
            loop {
                let has_change = cache.queue.wait_for_change(REMOVAL_CHECK);
                cache.look_for_removals();
                if !has_change {
                    continue;
                }
                match is_sound() {
                    true => _ = self.write_next(),
                    false => cache.queue.finish_first(false),
                }
                if cache.queue.take_wish_for_room() {
                    on_room();
                }
            }
        });
    }

    /// Returns false if there was nothing to write.
    pub fn write_next(&mut self) -> bool {
        let PromptCache { storage, queue, .. } = &*self.cache;
        let Some(change) = queue.first() else { return false };
        let outcome = storage.apply(&change);
        match &outcome {
            Err(error) if self.failure.as_ref() != Some(&error.to_string()) => {
                warn!("cannot write the prompt cache in {}: {error}", storage.place());
                self.failure = Some(error.to_string());
            }
            Ok(true) if matches!(*change, Change::Put(..)) && self.failure.take().is_some() => {
                info!("the prompt cache can be written again")
            }
            _ => {}
        }
        queue.finish_first(outcome.unwrap_or(false));
        true
    }
}
