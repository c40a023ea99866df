//! One entry as one file. docs/cache.md gives the layout; changing it needs a new version.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use memmap2::Mmap;
use serde::{Deserialize, Serialize};

use super::key::{Chain, GRID, Key, token_bytes};
use crate::protocol::Token;

pub const VERSION: u32 = 1;
const MAGIC: &[u8; 8] = b"longwick";
const CHECKSUM: Range<usize> = 12..44;
const HEADER_START: usize = 48;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The rows of the tokens from `start` to `end`.
    Block = 0,
    /// The rest of the state, as it was after `end` tokens.
    Checkpoint = 1,
}

/// All that the index knows of an entry, so that it can be rebuilt from the files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub kind: Kind,
    /// For people; the anchors already depend on the model.
    pub model: String,
    /// The block that holds the token before `start`.
    pub parent: Option<Key>,
    pub anchor: Key,
    /// From the anchor to `end`, which may begin before `start`.
    pub tokens: Vec<Token>,
    pub start: usize,
    pub end: usize,
    /// A checkpoint at a prefix that conversations share; thinning spares it.
    pub shared: bool,
}

impl Header {
    pub fn new(
        kind: Kind,
        model: &str,
        chain: &Chain,
        range: Range<usize>,
        parent: Option<Key>,
    ) -> Self {
        let (anchor, tokens) = chain.address(range.end);
        let (model, tokens) = (model.to_owned(), tokens.to_vec());
        Self {
            kind,
            model,
            parent,
            anchor,
            tokens,
            start: range.start,
            end: range.end,
            shared: false,
        }
    }

    /// Whether `end`, which the key does not cover, agrees with the fields that it does.
    pub fn is_consistent(&self) -> bool {
        let last = if self.kind == Kind::Block { self.start } else { self.start.saturating_sub(1) };
        self.end == last / GRID * GRID + self.tokens.len()
    }

    pub fn key(&self) -> Key {
        let start = (self.start as u64).to_le_bytes();
        Key::of(&[&[self.kind as u8], &self.anchor.0, &token_bytes(&self.tokens), &start])
    }
}

pub fn encode_header(header: &Header) -> Vec<u8> {
    serde_json::to_vec(header).expect("a header is plain data")
}

pub fn size(header: &[u8], payload: &[u8]) -> u64 {
    (HEADER_START + header.len() + payload.len()) as u64
}

pub fn write(mut file: File, header: &[u8], payload: &[u8]) -> io::Result<()> {
    let length = (header.len() as u32).to_le_bytes();
    let checksum = blake3::Hasher::new().update(&length).update(header).update(payload).finalize();
    file.write_all(
        &[&MAGIC[..], &VERSION.to_le_bytes(), checksum.as_bytes(), &length, header].concat(),
    )?;
    file.write_all(payload)
}

/// An entry's file in memory. The page cache behind it is the cache's RAM tier.
pub struct Mapped {
    pub header: Header,
    map: Mmap,
    payload_start: usize,
}

impl Mapped {
    /// Reads the header only.
    pub fn open(path: &Path) -> Result<Self> {
        let map = crate::files::map(path)?;
        ensure!(map.len() >= HEADER_START, "it is cut short");
        let number =
            |at: usize| u32::from_le_bytes([map[at], map[at + 1], map[at + 2], map[at + 3]]);
        ensure!(
            map.starts_with(MAGIC) && number(8) == VERSION,
            "it is not a version {VERSION} entry"
        );
        let payload_start = HEADER_START + number(CHECKSUM.end) as usize;
        let header = map.get(HEADER_START..payload_start).context("it is cut short")?;
        let header = serde_json::from_slice(header).ok().context("its header is damaged")?;
        Ok(Self { header, map, payload_start })
    }

    pub fn verified_payload(&self) -> Result<&[u8]> {
        let checksum = blake3::hash(&self.map[CHECKSUM.end..]);
        ensure!(checksum == self.map[CHECKSUM], "its checksum does not match");
        Ok(&self.map[self.payload_start..])
    }
}
