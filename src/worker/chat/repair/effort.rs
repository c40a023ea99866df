//! Tells a template how much to think, in words that it accepts.

use serde_json::{Map, Value, json};

use crate::shared::protocol::{Chat, Thinking};
use crate::worker::chat::probe::{EFFORTS, Probe};

/// The chat's own variables, and those for its thinking.
pub fn thinking_variables(chat: &Chat, probe: &Probe) -> Map<String, Value> {
    let mut variables = chat.variables.clone();
    if let Some(thinking) = &chat.thinking {
        variables.entry("enable_thinking").or_insert(json!(*thinking != Thinking::Off));
        if let Thinking::Effort(effort) = thinking {
            variables.entry("reasoning_effort").or_insert(json!(effort));
        }
    }
    if let Some(accepted) = probe.efforts.as_ref().filter(|accepted| !accepted.is_empty())
        && let Some(Value::String(effort)) = variables.get_mut("reasoning_effort")
        && let Some(wanted) = rank(effort)
    {
        // Between two that are equally near, the one further from the middle.
        let middle = rank("medium").unwrap_or_default();
        let distance = |other: &&&str| {
            rank(other).map(|other| (other.abs_diff(wanted), (other > wanted) != (wanted > middle)))
        };
        *effort = accepted.iter().min_by_key(distance).copied().unwrap_or_default().into();
    }
    variables
}

fn rank(effort: &str) -> Option<usize> {
    EFFORTS.iter().position(|known| known.eq_ignore_ascii_case(effort))
}
