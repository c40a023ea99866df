//! Pairs each call with its result, under an id that the template accepts.

use std::collections::{HashMap, HashSet};

use crate::shared::protocol::{Message, Role, ToolCall};
use crate::worker::chat::probe::{ToolSupport, id_with_name};

pub const NO_RESULT: &str = "(no result)";
/// Mistral's templates accept only ids of this many letters and digits.
const STRICT_ID_LENGTH: usize = 9;

/// By a message's place: the ids that the model itself wrote into its calls.
pub type WrittenIds = HashMap<usize, Vec<String>>;

/// Puts the results that follow a message in the order of its calls, by which most templates pair
/// them. A system message among them moves behind them.
pub fn paired(messages: Vec<Message>, written: &WrittenIds, support: &ToolSupport) -> Vec<Message> {
    let mut paired = Vec::with_capacity(messages.len());
    let mut used_ids = HashSet::new();
    let mut calls_so_far = 0;
    let mut messages = messages.into_iter().enumerate().peekable();
    while let Some((at, mut message)) = messages.next() {
        let has_calls = !message.tool_calls.is_empty();
        let is_in_round =
            |(_, next): &(_, Message)| has_calls && matches!(next.role, Role::Tool | Role::System);
        let mut others: Vec<_> =
            std::iter::from_fn(|| messages.next_if(is_in_round)).map(|(_, next)| next).collect();
        let results = take_results(&message.tool_calls, &mut others);
        for (index, call) in message.tool_calls.iter_mut().enumerate() {
            let own = written.get(&at).and_then(|ids| ids.get(index)).filter(|id| !id.is_empty());
            // Some clients give every call the same id.
            let given = if used_ids.insert(call.id.clone()) { &call.id } else { "" };
            call.id = match support.has_name_in_id {
                true => id_with_name(&call.name, calls_so_far),
                false => accepted_id(own.map_or(given, String::as_str), (at, index), support),
            };
            calls_so_far += 1;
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

/// Each call's result: by its id or else, as Ollama's clients send none, by its name or its place.
fn take_results(calls: &[ToolCall], round: &mut Vec<Message>) -> Vec<Option<Message>> {
    let has_id_of =
        |result: &Message, call: &ToolCall| result.tool_call_id.as_ref() == Some(&call.id);
    let mut results = vec![None::<Message>; calls.len()];
    let mut give_to = |is_its: &dyn Fn(&Message, &ToolCall) -> bool, may_add: bool| {
        round.retain(|result| {
            let mut own = (0..calls.len())
                .filter(|&at| result.role == Role::Tool && is_its(result, &calls[at]));
            let open = own.clone().find(|&at| results[at].is_none());
            let Some(at) = open.or(own.next().filter(|_| may_add)) else { return true };
            match &mut results[at] {
                Some(first_part) => first_part.append(&result.content),
                none => *none = Some(result.clone()),
            }
            false
        })
    };
    give_to(&has_id_of, true);
    give_to(&|result, call| result.name.as_ref() == Some(&call.name), false);
    give_to(&|_, _| true, false);
    results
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
