//! Pairs each call with its result, under an id that the template accepts.

use std::collections::{HashMap, HashSet};

use crate::chat::probe::ToolSupport;
use crate::protocol::{Message, Role, ToolCall};

pub const NO_RESULT: &str = "(no result)";
/// Mistral's templates accept only ids of this many letters and digits.
const STRICT_ID_LENGTH: usize = 9;

/// By a message's place: the ids that the model itself wrote into its calls.
pub type WrittenIds = HashMap<usize, Vec<String>>;

/// Puts the results that follow a message in the order of its calls, by which most templates pair
/// them. A system message among them moves behind them.
pub fn paired(messages: Vec<Message>, written: &WrittenIds, support: &ToolSupport) -> Vec<Message> {
    let (mut paired, mut used_ids) = (Vec::with_capacity(messages.len()), HashSet::new());
    let mut messages = messages.into_iter().enumerate().peekable();
    while let Some((at, mut message)) = messages.next() {
        let mut results = vec![None; message.tool_calls.len()];
        let mut others = Vec::new();
        let is_in_round = |(_, next): &(_, Message)| matches!(next.role, Role::Tool | Role::System);
        while let Some((_, next)) =
            messages.next_if(|next| !results.is_empty() && is_in_round(next))
        {
            match call_answered_by(&next, &message.tool_calls, &results) {
                Some(call) => results[call] = Some(next),
                None => others.push(next),
            }
        }
        for (index, call) in message.tool_calls.iter_mut().enumerate() {
            let own = written.get(&at).and_then(|ids| ids.get(index)).filter(|id| !id.is_empty());
            // Some clients give every call the same id.
            let given = if used_ids.insert(call.id.clone()) { &call.id } else { "" };
            call.id = accepted_id(own.map_or(given, String::as_str), (at, index), support);
        }
        for unasked in others.iter_mut().chain([&mut message]).filter(|m| m.role == Role::Tool) {
            let id = unasked.tool_call_id.take().unwrap_or_default();
            unasked.tool_call_id = Some(accepted_id(&id, (at, usize::MAX), support));
        }
        paired.extend(round(message, results, support));
        paired.extend(others);
    }
    paired
}

pub fn result_of(call: &ToolCall, result: Message) -> Message {
    Message { name: Some(call.name.clone()), tool_call_id: Some(call.id.clone()), ..result }
}

/// By its id; or else, as Ollama's clients send none, the first of its name that has no result yet.
fn call_answered_by(
    result: &Message,
    calls: &[ToolCall],
    so_far: &[Option<Message>],
) -> Option<usize> {
    let open = || (0..calls.len()).filter(|&at| so_far[at].is_none() && result.role == Role::Tool);
    let by_id = open().find(|&at| Some(&calls[at].id) == result.tool_call_id.as_ref());
    let by_name = || open().find(|&at| Some(&calls[at].name) == result.name.as_ref());
    by_id.or_else(by_name).or_else(|| open().next())
}

fn accepted_id(id: &str, place: (usize, usize), support: &ToolSupport) -> String {
    let is_strict = id.len() == STRICT_ID_LENGTH && id.bytes().all(|c| c.is_ascii_alphanumeric());
    if is_strict || (support.takes_any_id && !id.is_empty()) {
        return id.into();
    }
    let source = if id.is_empty() { &format!("{place:?}") } else { id };
    blake3::hash(source.as_bytes()).to_hex()[..STRICT_ID_LENGTH].into()
}

/// A message and its results; or, where a template shows one call, a message for each.
fn round(
    mut message: Message,
    mut results: Vec<Option<Message>>,
    support: &ToolSupport,
) -> Vec<Message> {
    // A gap would give the later results to the wrong calls.
    results.truncate(results.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    let mut results = message.tool_calls.clone().into_iter().zip(results).map(|(call, result)| {
        result_of(&call, result.unwrap_or_else(|| Message::new(Role::Tool, NO_RESULT)))
    });
    if support.shows_parallel_calls || message.tool_calls.is_empty() {
        return [message].into_iter().chain(results).collect();
    }
    let alone = |call| Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") };
    let later = message.tool_calls.split_off(1).into_iter().map(alone);
    [message]
        .into_iter()
        .chain(later)
        .flat_map(|call| [Some(call), results.next()])
        .flatten()
        .collect()
}
