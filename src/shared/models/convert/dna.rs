//! The vocabularies of DNA models, which their publishers build in Python code. `llama/dna.rs` has
//! the rules by which they cut a text.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value as Json, json};

use super::recipe::Metadata;
use super::tokenizer::{self, Kind, Vocabulary};
use crate::shared::files;
use crate::shared::llama::{KMER_LENGTH_KEY, kmers};
use crate::shared::models::gguf::Value;
use crate::shared::models::select::{DNA_CONFIG, WORD_LIST};

/// Those of a repository that has no vocab.txt.
const GENERATOR_TAGS: &str = "oov s /s pad mask bog eog bok eok + - cds pseudo tRNA rRNA ncRNA miscRNA \
    mam vrt inv pln fng prt arc bct mit plt plm vir sp0 sp1 sp2";
/// llama.cpp takes it off again. It keeps `CCCCCC` apart from the word that is spelled the same.
const KMER_MARK: char = '\u{e000}';

#[derive(Clone, Copy)]
pub enum Dna {
    Carbon,
    Generator,
}

impl Dna {
    pub fn of(folder: &Path) -> Result<Option<Self>> {
        let settings = tokenizer::settings(folder)?;
        let classes = format!("{} {}", settings["tokenizer_class"], settings["auto_map"]);
        let is_carbon = classes.contains("HybridDNATokenizer") || folder.join(DNA_CONFIG).exists();
        Ok(is_carbon
            .then_some(Self::Carbon)
            .or(classes.contains("DNAKmerTokenizer").then_some(Self::Generator)))
    }

    pub fn metadata(self, folder: &Path, vocabulary: &Vocabulary) -> Result<Metadata> {
        match self {
            Self::Carbon => tokenizer::extended(folder, vocabulary, "hybriddna", |tokens| {
                add_carbons(folder, tokens)
            }),
            Self::Generator => generator(folder, vocabulary.size),
        }
    }
}

/// They follow the last token of text.
fn add_carbons(folder: &Path, tokens: &mut [(String, Kind)]) -> Result<()> {
    let tags = ["<dna>", "</dna>", "<oov>"];
    let config = files::read_optional_json(&folder.join(DNA_CONFIG))?;
    let first = tokens
        .iter()
        .rposition(|(_, kind)| !matches!(kind, Kind::Unused))
        .map_or(0, |last| last + 1);
    let usual = json!({"k": 6, "dna_special_tokens": tags, "auto_dna_tags": false, "tail": "pad_a", "dna_start_id": first});
    for (key, usual) in usual.as_object().into_iter().flatten() {
        let given: &Json = &config[key];
        ensure!(
            given.is_null() || given == usual,
            "{DNA_CONFIG} sets {key} to {given}, and not to {usual}"
        );
    }
    // Were the tags special, llama.cpp would take them out before it looked for DNA.
    let added: Vec<_> = tags
        .map(String::from)
        .into_iter()
        .chain(kmers(6).map(|kmer| format!("{kmer}{KMER_MARK}")))
        .collect();
    let places = tokens
        .get_mut(first..first + added.len())
        .context("its vocab_size leaves no room for the k-mers")?;
    places.iter_mut().zip(added).for_each(|(place, text)| *place = (text, Kind::Normal));
    Ok(())
}

fn generator(folder: &Path, size: usize) -> Result<Metadata> {
    let length = tokenizer::settings(folder)?["k"].as_u64().unwrap_or(6);
    ensure!((1..=10).contains(&length), "its k-mers have {length} bases");
    let list = folder.join(WORD_LIST);
    let length = length as usize;
    let tags: Vec<_> = match list.exists() {
        true => files::read_text(&list)?
            .lines()
            .take_while(|line| line.starts_with('<'))
            .map(String::from)
            .collect(),
        false => GENERATOR_TAGS.split_whitespace().map(|tag| format!("<{tag}>")).collect(),
    };
    ensure!(
        tags.starts_with(&["<oov>", "<s>", "</s>"].map(String::from)),
        "its {WORD_LIST} does not begin as GENERator's does"
    );
    let ids: HashMap<_, _> = tags.iter().cloned().chain(kmers(length)).zip(0..).collect();
    let mut tokens = tokenizer::tokens(&ids, &[], size)?;
    for (text, kind) in &mut tokens[..tags.len()] {
        *kind = if ["<s>", "</s>", "<pad>"].contains(&&**text) {
            Kind::Control
        } else {
            Kind::UserDefined
        };
    }
    // The publisher's class also closes a text with `</s>`, which its examples of generation turn off.
    let settings = [
        ("ggml.model", Value::Text("gpt2".into())),
        ("ggml.pre", Value::Text("gpt-2".into())),
        ("ggml.merges", Value::List(Vec::new())),
        ("ggml.add_bos_token", Value::Bool(true)),
        ("ggml.bos_token_id", Value::U32(1)),
        ("ggml.eos_token_id", Value::U32(2)),
    ];
    let mut metadata =
        tokenizer::prefixed(settings.into_iter().chain(tokenizer::token_lists(&tokens)));
    metadata.push((KMER_LENGTH_KEY.into(), Value::U32(length as u32)));
    Ok(metadata)
}
