//! Whose a prompt is, and which conversation it belongs to.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Message, PromptInput, Role};

const OPENING_CHARACTERS: usize = 80;
const REMINDER: (&str, &str) = ("<system-reminder>", "</system-reminder>");

/// The person behind an API key. The default one has what was stored before any key was named.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner(pub i64);

/// Requests in different partitions share nothing that is made from their text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Partition {
    #[serde(skip_serializing_if = "is_default")]
    pub owner: Owner,
    /// A hash of the request's `cache_salt`.
    #[serde(skip_serializing_if = "is_default")]
    pub salt: Option<[u8; 16]>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConversationId(pub i64);

#[derive(Debug, PartialEq)]
pub struct Conversation {
    pub id: ConversationId,
    /// The first words that its user wrote.
    pub opening: String,
    /// Eviction spares it for so long after each use.
    pub retention: Duration,
}

/// It goes with all that is kept of a request. A stored file has only its partition.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Label {
    #[serde(flatten)]
    pub partition: Partition,
    #[serde(skip)]
    pub conversation: Option<Arc<Conversation>>,
    /// It is unlikely to be read again later, so it stays off the disk.
    #[serde(skip)]
    pub is_fleeting: bool,
    /// How many removals from the cache came before its request. Only later ones apply to it.
    #[serde(skip)]
    pub removals_seen: u64,
}

impl Partition {
    pub fn with_salt(self, salt: &str) -> Self {
        let hash = blake3::hash(salt.as_bytes());
        Self { salt: hash.as_bytes().first_chunk().copied().filter(|_| !salt.is_empty()), ..self }
    }

    /// What a hash takes in to belong to this partition. The default one adds nothing, since stored
    /// hashes depend on that.
    pub fn distinction(self) -> Option<Vec<u8>> {
        let salt = self.salt.into_iter().flatten();
        (!is_default(&self)).then(|| self.owner.0.to_le_bytes().into_iter().chain(salt).collect())
    }
}

impl Label {
    pub fn conversation_id(&self) -> Option<ConversationId> {
        self.conversation.as_ref().map(|conversation| conversation.id)
    }
}

impl Conversation {
    /// A chat is known by what comes before the first reply to its user, which every turn repeats.
    pub fn of(prompt: &PromptInput, partition: Partition, retention: Duration) -> Self {
        let texts = match prompt {
            PromptInput::Chat(chat) if !chat.earlier.is_empty() => {
                [vec![format!("{:?}", chat.earlier)], first_turn(&chat.messages)].concat()
            }
            PromptInput::Chat(chat) => first_turn(&chat.messages),
            PromptInput::Text { text, .. } => vec![text.clone()],
            PromptInput::Tokens(tokens) => vec![format!("{tokens:?}")],
            PromptInput::Parts { parts, .. } => vec![serde_json::json!(parts).to_string()],
            PromptInput::Infill(_) => Vec::new(),
        };
        let source = serde_json::to_vec(&(partition, &texts)).expect("it is plain data");
        let id = *blake3::hash(&source).as_bytes().first_chunk().expect("a hash is longer");
        let opening = opening_of(texts.last().map_or("", String::as_str));
        Self { id: ConversationId(i64::from_be_bytes(id)), opening, retention }
    }
}

/// Enough to tell the parts of a cache apart.
impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:06x}", self.owner.0 as u64 >> 40)?;
        self.salt.map_or(Ok(()), |salt| write!(f, "/{}", hex::encode(&salt[..3])))
    }
}

impl fmt::Display for ConversationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

pub fn opening_of(text: &str) -> String {
    let spaced = text.split_whitespace().flat_map(|word| [" ", word]).skip(1);
    spaced.flat_map(str::chars).filter(|it| !it.is_control()).take(OPENING_CHARACTERS).collect()
}

/// The system prompt, and then all that the user says before a reply.
fn first_turn(messages: &[Message]) -> Vec<String> {
    let asked = messages.iter().position(|message| message.role == Role::User);
    let (before, rest) = messages.split_at(asked.unwrap_or(messages.len()));
    let turn = rest.iter().take_while(|message| message.role != Role::Assistant);
    let questions = turn.filter(|message| message.role == Role::User);
    before.iter().chain(questions).map(|message| without_reminders(&message.content)).collect()
}

/// Agents move their reminders from message to message.
fn without_reminders(text: &str) -> String {
    let before_reminder = |part| str::split(part, REMINDER.0).next().map(str::trim);
    text.split(REMINDER.1).filter_map(before_reminder).collect()
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
