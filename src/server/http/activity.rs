//! Each partition's latest requests, how each ended, and what the prompt cache has saved since the start.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use serde::Serialize;
use serde_json::{Value, json};

use super::error;
use crate::server::pool::Hold;
use crate::shared::protocol::{Error, Owner, Partition, PerPartition, Usage, unix_time};
use crate::shared::report::merge;

const KEPT: usize = 50;
/// A shorter prefill does not fill a batch, so its speed would flatter the cache.
const FAIR_PREFILL_TOKENS: usize = 128;

/// What a request has waited for before it reached its model.
#[derive(Default, Serialize)]
pub struct Waits {
    pub held_by: Option<Hold>,
    pub held_ms: f64,
    pub load_ms: f64,
}

#[derive(Default)]
pub struct Activity(Mutex<HashMap<Owner, PerPartition<Log>>>);

/// Newest first. Failures are kept apart, so that a client that retries cannot push the replies out.
#[derive(Default)]
struct Log {
    replies: VecDeque<Value>,
    failures: VecDeque<Value>,
    count: u64,
    savings: HashMap<String, Savings>,
}

#[derive(Default)]
struct Savings {
    reused_tokens: usize,
    restore_ms: f64,
    prefill_tokens: usize,
    prefill_ms: f64,
}

impl Activity {
    pub fn note_reply(&self, partition: Partition, model: &str, waits: Waits, usage: &Usage) {
        let mut reply = json!({"model": model, "reuse": usage.describe_reuse(), "usage": usage});
        merge(&mut reply, json!(waits));
        self.with_log(partition, |log| {
            log.savings.entry(model.to_owned()).or_default().add(usage);
            log.push(|log| &mut log.replies, reply);
        })
    }

    /// Without an error, its client has left.
    pub fn note_failure(
        &self,
        partition: Partition,
        model: Option<&str>,
        waits: Waits,
        error: Option<&Error>,
    ) {
        let (code, message) = error
            .map_or(("cancelled", "the client left before the end"), |error| {
                (error::code(error), &error.message)
            });
        let mut failure =
            json!({"model": model, "code": code, "message": format!("{message:.500}")});
        merge(&mut failure, json!(waits));
        self.with_log(partition, |log| log.push(|log| &mut log.failures, failure));
    }

    pub fn report(&self, partition: Partition) -> Value {
        self.with_log(partition, |log| {
            let tokens: usize = log.savings.values().map(|savings| savings.reused_tokens).sum();
            // A sum that left out a model would be given for all of the tokens.
let reusing = log.savings.values().filter(|savings| savings.reused_tokens > 0);
let ms: Option<f64> = if tokens > 0 { reusing.map(Savings::ms).sum() } else { None };
            json!({"requests": log.replies, "failures": log.failures, "saved": {"tokens": tokens, "ms": ms}})
        })
    }

    fn with_log<T>(&self, partition: Partition, act: impl FnOnce(&mut Log) -> T) -> T {
        let mut logs = self.0.lock().expect("nothing panics while holding the logs");
        act(logs.entry(partition.owner).or_default().entry(partition, Log::default))
    }
}

impl Log {
    fn push(&mut self, list: fn(&mut Self) -> &mut VecDeque<Value>, mut entry: Value) {
        self.count += 1;
        merge(&mut entry, json!({"order": self.count, "time": unix_time()}));
        list(self).push_front(entry);
        list(self).truncate(KEPT);
    }
}

impl Savings {
    fn add(&mut self, usage: &Usage) {
        self.reused_tokens += usage.cached_tokens;
        self.restore_ms += usage.stats.cache_restore_ms;
        if usage.stats.prefill_tokens >= FAIR_PREFILL_TOKENS {
            self.prefill_tokens += usage.stats.prefill_tokens;
            self.prefill_ms += usage.stats.prefill_ms;
        }
    }

    /// `None` until the model's speed is known.
    fn ms(&self) -> Option<f64> {
        let ms_per_token =
            (self.prefill_tokens > 0).then(|| self.prefill_ms / self.prefill_tokens as f64)?;
        Some((self.reused_tokens as f64 * ms_per_token - self.restore_ms).max(0.0))
    }
}
