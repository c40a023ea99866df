//! Prompts as strings of base64, which JSON carries several times as fast as numbers.

use base64::prelude::*;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

use super::PromptCell;

pub fn serialize<S: Serializer>(lists: &[Vec<PromptCell>], to: S) -> Result<S::Ok, S::Error> {
    let bytes = |list: &Vec<PromptCell>| {
        list.iter().flat_map(|cell| cell.to_bits().to_le_bytes()).collect::<Vec<_>>()
    };
    to.collect_seq(lists.iter().map(|list| BASE64_STANDARD.encode(bytes(list))))
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Vec<PromptCell>>, D::Error> {
    let unpack = |text: String| {
        let bytes = BASE64_STANDARD.decode(text).map_err(D::Error::custom)?;
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .map(|&cell| PromptCell::from_bits(i32::from_le_bytes(cell)))
            .collect())
    };
    Vec::deserialize(from)?.into_iter().map(unpack).collect()
}
