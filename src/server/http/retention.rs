//! For how long a request asks eviction to spare its prompt.

use std::time::Duration;

use serde_json::{Map, Value};

use crate::shared::protocol::Error;

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// OpenAI's `prompt_cache_retention`, or the longest `ttl` of Anthropic's `cache_control`s.
pub fn read(body: &Map<String, Value>) -> Result<Duration, Error> {
    let given = |field| body.get(field).unwrap_or(&Value::Null);
    let parts = ["system", "messages", "tools"].into_iter().flat_map(|field| items(given(field)));
    let blocks = parts.flat_map(|part| items(&part["content"]).iter().chain([part]));
    let controls = blocks.map(|block| &block["cache_control"]).chain([given("cache_control")]);
    let mut longest = match given("prompt_cache_retention") {
        usual if usual == "in_memory" || usual == "in-memory" => Duration::ZERO,
        other => duration(other, "prompt_cache_retention")?,
    };
    for control in controls {
        longest = longest.max(duration(&control["ttl"], "cache_control.ttl")?);
    }
    Ok(longest.min(LONGEST))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn duration(given: &Value, field: &str) -> Result<Duration, Error> {
    match given.as_str().map(humantime::parse_duration) {
        None if given.is_null() => Ok(Duration::ZERO),
        Some(Ok(duration)) => Ok(duration),
        _ => Err(Error::invalid(field, "must be a duration, such as 5m or 24h")),
    }
}
