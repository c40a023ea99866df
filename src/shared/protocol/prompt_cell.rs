//! What one cell of KV is computed from: a token, or a part of an image.

use bytemuck::TransparentWrapper;
use serde::{Deserialize, Serialize};

use super::Token;

/// An image's cells hold parts of its hash, as negative numbers, so that it is keyed, compared and
/// stored as text is. Only `token` leads from a cell to the vocabulary.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    TransparentWrapper,
)]
#[repr(transparent)]
#[serde(transparent)]
pub struct PromptCell(i32);

impl PromptCell {
    pub fn of_text(tokens: &[Token]) -> &[Self] {
        Self::wrap_slice(tokens)
    }

    pub fn of_image(hash: [u8; 16], count: usize) -> Vec<Self> {
        let parts =
            hash.as_chunks().0.iter().map(|&part| Self(i32::from_le_bytes(part) | i32::MIN));
        parts.cycle().take(count).collect()
    }

    /// The tokens among the cells, without the images.
    pub fn text_of(cells: &[Self]) -> Vec<Token> {
        cells.iter().filter_map(|cell| cell.token()).collect()
    }

    pub fn token(self) -> Option<Token> {
        (self.0 >= 0).then_some(self.0)
    }

    pub fn is_image(self) -> bool {
        self.token().is_none()
    }

    /// For keys and files.
    pub fn to_bits(self) -> i32 {
        self.0
    }

    pub const fn from_bits(bits: i32) -> Self {
        Self(bits)
    }
}

impl From<Token> for PromptCell {
    fn from(token: Token) -> Self {
        Self(token)
    }
}
