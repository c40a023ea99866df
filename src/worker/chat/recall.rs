//! What the model really wrote in earlier turns.
//!
//! A reply comes back from the client as text and parsed calls. Rendered again, its keys may be in
//! another order, its spaces other, its tokens cut differently, and the cache would miss from there
//! on. So each reply leaves a note of its tokens, under a key made of what it *means*. Others keep
//! the date that the template printed, and the later dates that the model has been told.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::repair::WrittenIds;
use super::template::date_of;
use crate::shared::cache::{Key, Notes};
use crate::shared::llama::Vocab;
use crate::shared::protocol::{Chat, Label, Message, PromptCell, Role};

/// The notes on one chat's replies.
pub struct Recall<'a> {
    notes: &'a Notes,
    /// Each with its place in the chat.
    replies: Vec<(usize, &'a Message, Note)>,
    began_at: u64,
    /// Each with the place of the message that it was added to.
    told_dates: Vec<(usize, String)>,
    /// If this turn is the first of a new day.
    today: Option<String>,
    thread: Thread,
}

/// The place in a conversation at which a reply is being written.
pub struct Turn {
    notes: Notes,
    thread: Thread,
    history_end: usize,
    time: u64,
    told_date: Option<String>,
}

/// A finished reply.
pub struct Sampled<'a> {
    pub message: &'a Message,
    /// The prompt and the reply.
    pub tokens: &'a [PromptCell],
    pub prompt_length: usize,
}

#[derive(Serialize, Deserialize)]
struct Note {
    /// The tokens before the assistant's opening.
    history: (usize, Key),
    opening: Vec<PromptCell>,
    reply: Vec<PromptCell>,
    reasoning: Key,
    /// The ids that the model wrote into its calls, in formats that have it do so.
    #[serde(default)]
    call_ids: Vec<String>,
}

/// A conversation so far, by its meaning.
#[derive(Clone, Copy)]
struct Thread {
    whole: Key,
    /// Only the tools and the first message. `None` if no date is printed.
    start: Option<Key>,
    length: usize,
}

impl Thread {
    fn then(self, message: &Message) -> Self {
        Self {
            whole: Key::of(&[&self.whole.0, &meaning(message)]),
            length: self.length + 1,
            ..self
        }
    }

    /// The date must outlast an edit to any other message, so its key leaves those out.
    fn date_key(self, reply: &Message) -> Option<Key> {
        self.start.map(|start| Key::of(&[&start.0, &self.length.to_le_bytes(), &meaning(reply)]))
    }
}

impl<'a> Recall<'a> {
    pub fn new(notes: &'a Notes, chat: &'a Chat, is_dated: bool, now: u64) -> Self {
        let tools = Key::of(&[json!(chat.tools).to_string().as_bytes()]);
        let first = chat.messages.first().map(meaning).unwrap_or_default();
        let mut thread = Thread {
            whole: tools,
            start: is_dated.then(|| Key::of(&[&tools.0, &first])),
            length: 0,
        };
        let mut replies = Vec::new();
        let mut reply_keys = Vec::new();
        let mut date_keys = Vec::new();
        let mut places = Vec::new();
        for (at, message) in chat.messages.iter().enumerate() {
            let before = thread;
            thread = thread.then(message);
            if message.role == Role::Assistant {
                replies.push((at, message));
                places.push(at);
                reply_keys.push(thread.whole);
                date_keys.extend(before.date_key(message));
            }
        }
        let found = replies.into_iter().zip(notes.read(&reply_keys));
        let replies =
            found.filter_map(|((at, message), note)| Some((at, message, note?))).collect();
        let began_at = notes.read(&date_keys).into_iter().flatten().min().unwrap_or(now);
        let told = notes.read(&date_keys.into_iter().map(told_key).collect::<Vec<_>>());
        let told =
            places.into_iter().zip(told).filter_map(|(at, date)| Some((at.checked_sub(1)?, date?)));
        let mut told_dates: Vec<_> = told.collect();
        let known =
            told_dates.last().map_or_else(|| date_of(began_at), |(_, date)| String::clone(date));
        let last = chat.messages.len().saturating_sub(1 + usize::from(chat.continues));
        let is_asked = chat.messages.get(last).is_some_and(|last| last.role != Role::Assistant);
        let today = Some(date_of(now)).filter(|today| *today != known && is_asked);
        told_dates.extend(today.clone().map(|today| (last, today)));
        Self { notes, replies, began_at, told_dates, today, thread }
    }

    /// What the template's clock shows, so that the prompt's start stays the same.
    pub fn time(&self) -> u64 {
        self.began_at
    }

    /// The first message of each later day says what day that is.
    pub fn with_dates(&self, messages: &[Message]) -> Vec<Message> {
        let mut messages = messages.to_vec();
        for (at, date) in &self.told_dates {
            messages[*at].append(&format!("(Today is now {date}.)"));
        }
        messages
    }

    /// A call's result must name it as its reused tokens do, not as the client does.
    pub fn written_ids(&self) -> WrittenIds {
        self.replies.iter().map(|(at, _, note)| (*at, note.call_ids.clone())).collect()
    }

    /// Replaces each reply in the rendered tokens by what was sampled for it.
    pub fn reuse_sampled(&self, rendered: Vec<PromptCell>, vocab: &Vocab) -> Vec<PromptCell> {
        let mut history = History::default();
        let mut rest = &rendered[..];
        for (_, message, note) in &self.replies {
            let (length, key) = note.history;
            let Some((before, after)) =
                length.checked_sub(history.tokens.len()).and_then(|gap| rest.split_at_checked(gap))
            else {
                continue;
            };
            let Some(end) = after.iter().position(|&cell| is_end(cell, vocab)) else { continue };
            if history.key_with(before) == key
                && let Some(sampled) = note.stands_for(&after[..=end], message, vocab)
            {
                history.extend(&[before, &sampled].concat());
                rest = &after[end + 1..];
            }
        }
        [&history.tokens, rest].concat()
    }

    pub fn into_turn(self, history_end: usize) -> Turn {
        Turn {
            notes: self.notes.clone(),
            thread: self.thread,
            history_end,
            time: self.began_at,
            told_date: self.today,
        }
    }
}

impl Note {
    /// The sampled tokens, if they say what `turn` says: a rendered turn, up to its end token.
    fn stands_for(
        &self,
        turn: &[PromptCell],
        message: &Message,
        vocab: &Vocab,
    ) -> Option<Vec<PromptCell>> {
        let &end = turn.last()?;
        let decode = |cells: &[PromptCell]| vocab.decode(&PromptCell::text_of(cells));
        let text = decode(turn);
        let mut sampled = [&self.opening[..], &self.reply].concat();
        if !is_end(*sampled.last()?, vocab) {
            // It was cut short, so the template may have closed something that it left open.
            sampled.push(end);
            return (decode(&sampled) == text).then_some(sampled);
        }
        // A format may end a call with a token of its own, for which the server put the usual one.
        if !message.tool_calls.is_empty() {
            *sampled.last_mut()? = end;
        }
        let controls = |cells: &[PromptCell]| {
            PromptCell::text_of(cells).into_iter().filter(|&token| vocab.is_control(token)).count()
        };
        let is_one_turn = sampled.last() == Some(&end) && controls(turn) <= controls(&sampled);
        // What the client or the template has left out of the history must not come back. The empty
        // thinking tags before a call may, or an agent would recompute every call that it makes.
        let is_bare_call = !message.tool_calls.is_empty() && reasoning(message).is_empty();
        let shows_all = (is_bare_call || text.starts_with(decode(&self.opening).trim_end()))
            && self.reasoning == Key::of(&[reasoning(message).as_bytes()])
            && text.contains(reasoning(message));
        (is_one_turn && shows_all).then_some(sampled)
    }
}

impl Turn {
    /// `is_verbatim` says that the message holds all that the tokens say.
    pub fn remember(&self, sampled: &Sampled, is_verbatim: bool, label: &Label) {
        let Sampled { message, tokens, prompt_length } = *sampled;
        if let Some(key) = self.thread.date_key(message) {
            self.notes.write(key, &self.time, label);
            self.told_date.iter().for_each(|date| self.notes.write(told_key(key), date, label));
        }
        if is_verbatim {
            let note = Note {
                history: (
                    self.history_end,
                    History::default().key_with(&tokens[..self.history_end]),
                ),
                opening: tokens[self.history_end..prompt_length].to_vec(),
                reply: tokens[prompt_length..].to_vec(),
                reasoning: Key::of(&[reasoning(message).as_bytes()]),
                call_ids: message.tool_calls.iter().map(|call| call.id.clone()).collect(),
            };
            self.notes.write(self.thread.then(message).whole, &note, label);
        }
    }
}

fn is_end(cell: PromptCell, vocab: &Vocab) -> bool {
    cell.token().is_some_and(|token| vocab.is_end(token))
}

fn told_key(date_key: Key) -> Key {
    Key::of(&[b"told", &date_key.0])
}

/// Without what clients change freely: reasoning, call ids, the order of keys, and spaces at the ends.
fn meaning(message: &Message) -> Vec<u8> {
    let sorted = |mut arguments: Value| {
        arguments.sort_all_objects();
        arguments
    };
    let calls: Vec<_> =
        message.tool_calls.iter().map(|call| (&call.name, sorted(call.object()))).collect();
    json!([message.role, message.content.trim(), calls]).to_string().into()
}

fn reasoning(message: &Message) -> &str {
    message.reasoning.as_deref().unwrap_or_default().trim()
}

/// Tokens, hashed as they come.
#[derive(Default)]
struct History {
    tokens: Vec<PromptCell>,
    hasher: blake3::Hasher,
}

impl History {
    fn extend(&mut self, tokens: &[PromptCell]) {
        self.tokens.extend(tokens);
        self.hasher.update(&bytes_of(tokens));
    }

    fn key_with(&self, more: &[PromptCell]) -> Key {
        Key::of(&[self.hasher.clone().update(&bytes_of(more)).finalize().as_bytes()])
    }
}

fn bytes_of(tokens: &[PromptCell]) -> Vec<u8> {
    tokens.iter().flat_map(|cell| cell.to_bits().to_le_bytes()).collect()
}
