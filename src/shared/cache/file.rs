//! One entry as one file. docs/cache.md gives the layout; changing it needs a new version.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::key::{Chain, GRID, Key, token_bytes};
use crate::shared::protocol::{Label, PromptCell};

pub const VERSION: u32 = 1;
const MAGIC: &[u8; 8] = b"longwick";
const HEADER_START: usize = 48;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The rows of the tokens from `start` to `end`.
    Block = 0,
    /// The rest of the state, as it was after `end` tokens.
    Checkpoint = 1,
    /// Where that is a sliding window, its rows from `start` to `end`. Earlier entries have the rest.
    Window = 2,
}

/// Enough of an entry for the index to be rebuilt from the files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub kind: Kind,
    /// For people; the anchors already depend on the model.
    pub model: String,
    /// The block that holds the token before a block, or the last token before any other `end`.
    pub parent: Option<Key>,
    pub anchor: Key,
    /// From the anchor to `end`, which may begin before `start`.
    pub tokens: Vec<PromptCell>,
    pub start: usize,
    pub end: usize,
    /// A checkpoint at a prefix that conversations share; thinning spares it.
    pub shared: bool,
    /// How wide the window is, for an entry that has some of its rows.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub window: usize,
    #[serde(flatten)]
    pub label: Label,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// An entry's place in the tree.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Record {
    pub key: Key,
    pub kind: Kind,
    pub parent: Option<Key>,
    pub start: usize,
    pub end: usize,
    pub bytes: u64,
    pub shared: bool,
    pub hits: u32,
}

impl Record {
    pub fn is_checkpoint(&self) -> bool {
        self.kind != Kind::Block
    }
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
        let model = model.to_owned();
        let tokens = tokens.to_vec();
        Self {
            kind,
            model,
            parent,
            anchor,
            tokens,
            start: range.start,
            end: range.end,
            shared: false,
            window: 0,
            label: chain.label.clone(),
        }
    }

    /// Whether the end or the start that the key does not cover agrees with the fields that it does.
    pub fn is_consistent(&self) -> bool {
        let last =
            if self.kind == Kind::Block { self.start } else { self.place().saturating_sub(1) };
        self.start <= self.end && self.end == last / GRID * GRID + self.tokens.len()
    }

    /// As the index would have it, if its payload had this size.
    pub fn record(&self, bytes: u64) -> Record {
        let Self { kind, parent, start, end, shared, .. } = *self;
        Record { key: self.key(), kind, parent, start, end, bytes, shared, hits: 0 }
    }

    pub fn key(&self) -> Key {
        let place = (self.place() as u64).to_le_bytes();
        Key::of(&[&[self.kind as u8], &self.anchor.0, &token_bytes(&self.tokens), &place])
    }

    /// A window's rows are found by where they end, however many they are.
    fn place(&self) -> usize {
        if self.kind == Kind::Window { self.end } else { self.start }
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

/// Why an entry could not be had.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// It will never be of use.
    #[error("{0}")]
    Corrupt(&'static str),
    /// The system could not read it this time, which says nothing about the entry.
    #[error(transparent)]
    Unreadable(io::Error),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Corrupt("it is missing"),
            io::ErrorKind::UnexpectedEof => Self::Corrupt("it is cut short"),
            _ => Self::Unreadable(error),
        }
    }
}

/// An entry's file, read as far as its header. It is not mapped, since a disk's error in a mapping
/// ends the process. The page cache behind it is the cache's RAM tier.
pub struct Entry {
    pub header: Header,
    file: File,
    checksum: blake3::Hash,
    /// Of what has been read.
    hasher: blake3::Hasher,
}

impl Entry {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let mut file = File::open(path)?;
        let magic = read_array(&mut file)?;
        let version = read_array(&mut file)?;
        if (&magic, u32::from_le_bytes(version)) != (MAGIC, VERSION) {
            return Err(ReadError::Corrupt("it is not an entry of this version"));
        }
        let checksum = read_array(&mut file)?.into();
        let length = read_array(&mut file)?;
        let mut encoded = Vec::new();
        let mut hasher = blake3::Hasher::new();
        (&file).take(u32::from_le_bytes(length).into()).read_to_end(&mut encoded)?;
        hasher.update(&length).update(&encoded);
        let header = serde_json::from_slice(&encoded)
            .or(Err(ReadError::Corrupt("its header is damaged")))?;
        Ok(Self { header, file, checksum, hasher })
    }

    pub fn payload_size(&mut self) -> io::Result<usize> {
        Ok(self.file.metadata()?.len().saturating_sub(self.file.stream_position()?) as usize)
    }

    pub fn verified_payload(mut self) -> Result<Vec<u8>, ReadError> {
        let mut payload = Vec::new();
        self.file.read_to_end(&mut payload)?;
        self.hasher.update(&payload);
        self.verify().map(|()| payload)
    }

    /// `payload` must have the size of the entry's.
    pub fn read_verified(mut self, payload: &mut [u8]) -> Result<(), ReadError> {
        // Each part is hashed while it is still in the CPU's cache.
        for part in payload.chunks_mut(512 << 10) {
            self.file.read_exact(part)?;
            self.hasher.update(part);
        }
        self.verify()
    }

    fn verify(&self) -> Result<(), ReadError> {
        match self.hasher.finalize() == self.checksum {
            true => Ok(()),
            false => Err(ReadError::Corrupt("its checksum does not match")),
        }
    }
}

fn read_array<const N: usize>(file: &mut File) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map(|()| bytes)
}
