//! Puts a chat's turns in an order that the template accepts, by joining turns or adding short ones.

use super::calls::{NO_RESULT, result_of};
use crate::shared::protocol::{Message, Role};
use crate::worker::chat::probe::{Order, Turn};
use crate::worker::chat::template::Ending;

const GO_ON: &str = "(continue)";
const INTERRUPTED: &str = "(interrupted)";
const EMPTY: &str = "(empty)";

/// A system message after the start becomes the user's. After a tool's result it joins that, since
/// a user's turn there would make templates drop the reasoning of the calls before it.
pub fn without_late_system(messages: Vec<Message>, order: &Order) -> Vec<Message> {
    let mut kept = Vec::<Message>::with_capacity(messages.len());
    for message in messages {
        let is_refused = message.role == Role::System && !order.keeps_late_system;
        match kept.last_mut().filter(|_| is_refused) {
            Some(last) if last.role != Role::Assistant => last.append(&message.content),
            Some(_) => kept.push(Message { role: Role::User, ..message }),
            None => kept.push(message),
        }
    }
    kept
}

/// The chat is also made ready for the reply that follows, if one does.
pub fn accepted(mut messages: Vec<Message>, order: &Order, ending: Ending) -> Vec<Message> {
    let reply = match ending {
        Ending::Opening => Some(Message::new(Role::Assistant, "")),
        Ending::Continued => messages.pop(),
        Ending::Nothing => None,
    };
    let mut chat = Ordered { order, messages: Vec::with_capacity(messages.len()), last: None };
    if let [system, question, ..] = &mut messages[..]
        && (system.role, question.role) == (Role::System, Role::User)
        && !order.accepts(None, Turn::System)
    {
        question.content = [&system.content[..], &question.content].join("\n");
        messages.remove(0);
    }
    messages.into_iter().for_each(|message| chat.add(message));
    let reply = reply.and_then(|reply| {
        chat.add(reply.clone());
        chat.messages.pop();
        (ending == Ending::Continued).then_some(reply)
    });
    let mut messages = chat.messages;
    if order.forgets_system {
        remind_of_system(&mut messages);
    }
    messages.extend(reply);
    messages
}

struct Ordered<'a> {
    order: &'a Order,
    messages: Vec<Message>,
    /// Not counting a system message in mid-conversation.
    last: Option<Turn>,
}

impl Ordered<'_> {
    fn add(&mut self, message: Message) {
        use Turn::{Answer, Call, Result, System, User};
        let turn = Turn::of(&message);
        match (self.last, turn) {
            (Some(User | Answer | Call | Result), System) => self.messages.push(message),
            (last, _) if self.order.accepts(last, turn) => self.push(message),
            // Those of parallel calls, or one that nothing asked for.
            (Some(Result), Result) if self.answers_latest_calls(&message) => self.push(message),
            (Some(System), System) | (Some(User), User) | (Some(Result), Result) => {
                let same = self.messages.iter_mut().rfind(|other| other.role == message.role);
                same.into_iter().for_each(|same| same.append(&message.content));
            }
            (None, System) => self.add(Message::new(Role::User, message.content)),
            (_, Result) => {
                self.add(Message::new(Role::User, format!("Tool result:\n{}", message.content)))
            }
            (Some(Call), _) => {
                let calls = self.latest_calls().map(|call| call.tool_calls.clone());
                for call in calls.unwrap_or_default() {
                    self.push(result_of(&call, Message::new(Role::Tool, NO_RESULT)));
                }
                self.add(message);
            }
            (Some(Result), User) => self.push_after(Role::Assistant, INTERRUPTED, message),
            (None | Some(System | Answer), Answer | Call) => {
                self.push_after(Role::User, GO_ON, message)
            }
            // The usual order. If the template refuses that, its own words tell the client why.
            _ => self.push(message),
        }
    }

    fn push(&mut self, mut message: Message) {
        if message.content.is_empty() && self.order.refuses_empty.contains(&Turn::of(&message)) {
            message.content = EMPTY.into();
        }
        self.last = Some(Turn::of(&message));
        self.messages.push(message);
    }

    fn push_after(&mut self, role: Role, filler: &str, message: Message) {
        self.push(Message::new(role, filler));
        self.push(message);
    }

    fn latest_calls(&self) -> Option<&Message> {
        self.messages.iter().rfind(|message| message.role == Role::Assistant)
    }

    fn answers_latest_calls(&self, result: &Message) -> bool {
        let answered =
            self.messages.iter().rev().take_while(|other| other.role == Role::Tool).count();
        let next = self.latest_calls().and_then(|message| message.tool_calls.get(answered));
        next.is_some_and(|call| Some(&call.id) == result.tool_call_id.as_ref())
    }
}

/// Puts the system prompt where such a template had it when the user last spoke.
fn remind_of_system(messages: &mut Vec<Message>) {
    let asked = messages.iter().rposition(|message| message.role == Role::User);
    if let Some(asked) = asked.filter(|&asked| asked + 1 < messages.len())
        && messages[0].role == Role::System
    {
        let system = messages.remove(0).content;
        messages[asked - 1].content.insert_str(0, &(system + "\n\n"));
    }
}
