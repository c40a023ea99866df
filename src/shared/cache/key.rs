//! Names for what the store holds, derived from the model and the tokens.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::shared::protocol::{Label, Partition, Prompt, PromptCell, common_prefix};

/// No block crosses a multiple of this many tokens.
pub const GRID: usize = 256;

/// The first half of a BLAKE3 hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Key(pub [u8; 16]);

impl Key {
    /// Hashes the parts with their lengths, so that moving a boundary changes the key.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        let mut key = [0; 16];
        hasher.finalize_xof().fill(&mut key);
        Self(key)
    }

    /// The same name, as this partition has it.
    pub fn within(self, partition: Partition) -> Self {
        partition.distinction().map_or(self, |own| Self::of(&[b"partition", &self.0, &own]))
    }

    pub fn first_number(self) -> i64 {
        i64::from_be_bytes(*self.0.first_chunk().expect("a key is longer"))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.to_string()
    }
}

impl TryFrom<String> for Key {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

/// Big-endian, so that the bytes sort as the tokens do.
pub fn token_bytes(tokens: &[PromptCell]) -> Vec<u8> {
    tokens.iter().flat_map(|cell| cell.to_bits().to_be_bytes()).collect()
}

/// Tokens with their hash chain. Anchor `n` names the model, the namespace, the partition and the
/// first `n * GRID` tokens.
pub struct Chain {
    pub cells: Vec<PromptCell>,
    pub label: Label,
    anchors: Vec<Key>,
    fingerprint: Key,
}

impl Chain {
    pub fn new(fingerprint: Key, prompt: &Prompt) -> Self {
        let mut chain = Self {
            cells: Vec::new(),
            label: Label::default(),
            anchors: vec![fingerprint],
            fingerprint,
        };
        chain.follow(prompt);
        chain
    }

    /// Becomes the chain of `prompt`, and hashes only what that does not share with it.
    pub fn follow(&mut self, prompt: &Prompt) {
        let in_namespace = |namespace: [u8; 16]| Key::of(&[&self.fingerprint.0, &namespace]);
        let root =
            prompt.namespace.map_or(self.fingerprint, in_namespace).within(prompt.label.partition);
        self.label.clone_from(&prompt.label);
        let common =
            if root == self.anchors[0] { common_prefix(&self.cells, &prompt.cells) } else { 0 };
        self.cells.truncate(common);
        self.cells.extend(&prompt.cells[common..]);
        self.anchors.truncate(1 + common / GRID);
        self.anchors[0] = root;
        for stretch in self.cells.chunks_exact(GRID).skip(common / GRID) {
            let before = self.anchors[self.anchors.len() - 1];
            self.anchors.push(Key::of(&[&before.0, &token_bytes(stretch)]));
        }
    }

    /// The last anchor before position `end`, and the tokens from there to `end`.
    pub fn address(&self, end: usize) -> (Key, &[PromptCell]) {
        let at = end.saturating_sub(1) / GRID;
        (self.anchors[at], &self.cells[at * GRID..end])
    }
}
