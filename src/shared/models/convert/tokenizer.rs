//! `tokenizer.json` and `tokenizer_config.json`. llama.cpp has its pre-tokenisers compiled in, so
//! only a byte-level BPE that splits text exactly as one of them does can be converted.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::recipe::Metadata;
use crate::shared::files;
use crate::shared::models::gguf::Value;
use crate::shared::models::select::{
    ADDED_TOKENS, MERGES, PROCESSOR_TEMPLATE, TOKENIZER, TOOL_TEMPLATE, VOCAB,
};

const LLAMA_3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const PLAIN: &str = "gpt2";
const GENERIC_CLASSES: [&str; 2] = ["PreTrainedTokenizerFast", "TokenizersBackend"];
/// No model comes near this; a config that does would only exhaust memory.
const LARGEST_VOCAB: usize = 1 << 24;

/// What a model's config says of its tokens.
pub struct Vocabulary {
    pub size: usize,
    pub ends: Vec<u32>,
    /// For a tokenizer that names none.
    pub start: Option<u32>,
}

#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
    model: Bpe,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Added {
    id: usize,
    content: String,
    special: bool,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

/// GGUF's token types.
#[derive(Clone, Copy)]
pub enum Kind {
    Normal = 1,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
}

pub fn metadata(folder: &Path, vocabulary: &Vocabulary) -> Result<Metadata> {
    extended(folder, vocabulary, PLAIN, |_| Ok(()))
}

pub fn settings(folder: &Path) -> Result<Json> {
    files::read_optional_json(&folder.join("tokenizer_config.json"))
}

/// Without the rules by which a text is cut into them.
pub fn byte_tokens(folder: &Path, size: usize) -> Result<Vec<(String, Kind)>> {
    tokens(&Tokenizer::read(folder)?.model.vocab, &[], size)
}

/// `kind` is llama.cpp's name for the tokenizer that results when `extend` has added tokens.
pub fn extended(
    folder: &Path,
    vocabulary: &Vocabulary,
    kind: &str,
    extend: impl FnOnce(&mut [(String, Kind)]) -> Result<()>,
) -> Result<Metadata> {
    let tokenizer = Tokenizer::read(folder)?;
    let settings = settings(folder)?;
    // Carbon's words are Qwen's, which compose their accents first. llama.cpp leaves that out.
    let is_tolerated = kind != PLAIN && tokenizer.normalizer["type"] == "NFC";
    ensure!(
        tokenizer.normalizer.is_null() || is_tolerated,
        "its tokenizer normalises text, as SentencePiece does"
    );
    let splitter = tokenizer.splitter()?;
    let mut tokens = tokens(&tokenizer.model.vocab, &tokenizer.added_tokens, vocabulary.size)?;
    extend(&mut tokens)?;
    let id_of = |text: Option<&str>| {
        tokens.iter().position(|(token, _)| Some(&**token) == text).map(|id| id as u32)
    };
    let named = |key: &str| id_of(settings[key].as_str().or(settings[key]["content"].as_str()));

    // Only a model's own class of tokenizer reads this; the generic one follows tokenizer.json alone.
    let is_generic = GENERIC_CLASSES.iter().any(|&class| settings["tokenizer_class"] == class);
    let opening = match settings["add_bos_token"].as_bool().filter(|_| !is_generic) {
        Some(adds) => id_of(tokenizer.opening_token()?).or(named("bos_token")).filter(|_| adds),
        None => id_of(tokenizer.opening_token()?),
    };
    let mut ends: Vec<u32> = Vec::new();
    for id in named("eos_token").into_iter().chain(vocabulary.ends.iter().copied()) {
        ends.extend((!ends.contains(&id)).then_some(id));
    }
    ensure!(
        (1..=3).contains(&ends.len()),
        "it has {} end tokens, and GGUF holds one to three",
        ends.len()
    );

    let merges = tokenizer.model.merges.iter().map(|merge| match merge {
        Merge::Joined(text) => Value::Text(text.clone()),
        Merge::Pair(pair) => Value::Text(pair.join(" ")),
    });
    let [texts, kinds] = token_lists(&tokens);
    let mut metadata = vec![
        ("ggml.model", Value::Text(kind.into())),
        ("ggml.pre", Value::Text(splitter.into())),
        texts,
        kinds,
        ("ggml.merges", Value::List(merges.collect())),
        ("ggml.add_bos_token", Value::Bool(opening.is_some())),
    ];
    metadata.extend(
        opening
            .or(named("bos_token"))
            .or(vocabulary.start)
            .map(|id| ("ggml.bos_token_id", Value::U32(id))),
    );
    metadata.extend(
        ["ggml.eos_token_id", "ggml.eot_token_id", "ggml.eom_token_id"]
            .into_iter()
            .zip(ends.into_iter().map(Value::U32)),
    );
    for (key, source) in ["chat_template", "chat_template.tool_use"]
        .into_iter()
        .zip(chat_templates(folder, &settings)?)
    {
        metadata.extend(source.map(|source| (key, Value::Text(source))));
    }
    Ok(prefixed(metadata))
}

pub fn prefixed<'a>(settings: impl IntoIterator<Item = (&'a str, Value)>) -> Metadata {
    settings.into_iter().map(|(key, value)| (format!("tokenizer.{key}"), value)).collect()
}

impl Added {
    pub fn ignore_spaces(&mut self) {
        self.single_word = false;
        self.lstrip = false;
        self.rstrip = false;
    }
}

impl Tokenizer {
    fn read(folder: &Path) -> Result<Self> {
        match [TOKENIZER, VOCAB].map(|name| folder.join(name).exists()) {
            [true, _] => {
                files::read_json(&folder.join(TOKENIZER)).context("its tokenizer is not a BPE")
            }
            [false, true] => Self::read_gpt2s_files(folder),
            [false, false] => bail!("it lacks {TOKENIZER}"),
        }
    }

    /// They are older than tokenizer.json, and OPT has only these.
    fn read_gpt2s_files(folder: &Path) -> Result<Self> {
        let (settings, vocab): (_, HashMap<String, usize>) =
            (settings(folder)?, files::read_json(&folder.join(VOCAB))?);
        let class = settings["tokenizer_class"].as_str().unwrap_or("GPT2");
        let is_gpt2s = ["GPT2", "CodeGen", "Whisper"].iter().any(|known| class.starts_with(known));
        ensure!(is_gpt2s, "it lacks {TOKENIZER}, which its {class} needs");
        let merges = files::read_text(&folder.join(MERGES))?;
        let merges =
            merges.lines().filter(|line| !line.starts_with("#version") && !line.is_empty());
        let added = files::read_optional_json(&folder.join(ADDED_TOKENS))?;
        let added = added.as_object().into_iter().flatten().filter_map(|(content, id)| {
            Some(Added { id: id.as_u64()? as usize, content: content.clone(), ..Added::default() })
        });
        let named =
            ["bos_token", "eos_token", "unk_token", "pad_token"].into_iter().filter_map(|key| {
                let content = settings[key].as_str().or(settings[key]["content"].as_str())?;
                Some(Added {
                    id: *vocab.get(content)?,
                    content: content.into(),
                    special: true,
                    ..Added::default()
                })
            });
        Ok(Self {
            added_tokens: added.chain(named).collect(),
            normalizer: Json::Null,
            pre_tokenizer: json!({"type": "ByteLevel", "add_prefix_space": settings["add_prefix_space"] == true}),
            post_processor: Json::Null,
            model: Bpe {
                merges: merges.map(|line| Merge::Joined(line.into())).collect(),
                vocab,
                ignore_merges: false,
            },
        })
    }

    /// llama.cpp's name for the way that this tokenizer splits text.
    fn splitter(&self) -> Result<&'static str> {
        let bytes = |step: &Json, splits: bool| {
            step["type"] == "ByteLevel"
                && step["add_prefix_space"] == false
                && step["use_regex"].as_bool().unwrap_or(true) == splits
        };
        let digits = |step: &Json| step["type"] == "Digits" && step["individual_digits"] == true;
        let qwen = LLAMA_3_SPLIT.replace("{1,3}", "");
        let splits = |step: &Json, pattern: &str| {
            step["pattern"]["Regex"] == pattern
                && step["behavior"] == "Isolated"
                && step["invert"] != true
        };
        Ok(match (steps(&self.pre_tokenizer, "pretokenizers"), self.model.ignore_merges) {
            ([only], false) if bytes(only, true) => "gpt-2",
            ([first, second], false) if digits(first) && bytes(second, true) => "smollm",
            ([first, second], true) if splits(first, LLAMA_3_SPLIT) && bytes(second, false) => {
                "llama-bpe"
            }
            ([first, second], false) if splits(first, &qwen) && bytes(second, false) => "qwen2",
            _ => bail!("its tokenizer does not split text as GPT-2, SmolLM, Qwen or Llama 3 does"),
        })
    }

    /// The token that it puts before every text, if any.
    fn opening_token(&self) -> Result<Option<&str>> {
        let template = steps(&self.post_processor, "processors")
            .iter()
            .find_map(|step| step["single"].as_array());
        match template.map(Vec::as_slice) {
            None | Some([_]) => Ok(None),
            Some([first, text]) if text["Sequence"].is_object() => {
                Ok(first["SpecialToken"]["id"].as_str())
            }
            Some(_) => bail!("its tokenizer adds tokens other than one at the start"),
        }
    }
}

/// One for each row of the embedding, which may have spare rows.
pub fn tokens(
    vocab: &HashMap<String, usize>,
    added: &[Added],
    size: usize,
) -> Result<Vec<(String, Kind)>> {
    ensure!(size <= LARGEST_VOCAB, "its vocab_size is {size}");
    if let Some(odd) = added.iter().find(|added| added.single_word || added.lstrip || added.rstrip)
    {
        bail!("its token {} depends on the spaces around it", odd.content);
    }
    let normal = vocab.iter().map(|(text, &id)| (id, text, Kind::Normal));
    let added = added.iter().map(|added| {
        (added.id, &added.content, if added.special { Kind::Control } else { Kind::UserDefined })
    });
    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
    for (id, text, kind) in normal.chain(added) {
        *tokens
            .get_mut(id)
            .with_context(|| format!("its token {id} lies past its vocab_size"))? =
            (text.clone(), kind);
    }
    Ok(tokens)
}

pub fn token_lists(tokens: &[(String, Kind)]) -> [(&'static str, Value); 2] {
    let texts = tokens.iter().map(|(text, _)| Value::Text(text.clone()));
    let kinds = tokens.iter().map(|&(_, kind)| Value::I32(kind as i32));
    [
        ("ggml.tokens", Value::List(texts.collect())),
        ("ggml.token_type", Value::List(kinds.collect())),
    ]
}

/// A stage of the tokenizer is one step, or a sequence of them under `key`.
pub fn steps<'a>(stage: &'a Json, key: &str) -> &'a [Json] {
    stage[key].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice)
}

/// The default one, and any for chats with tools. Files of their own replace all that `settings` has.
fn chat_templates(folder: &Path, settings: &Json) -> Result<[Option<String>; 2]> {
    let [default, for_tools] = ["chat_template.jinja", TOOL_TEMPLATE]
        .map(|name| Some(folder.join(name)).filter(|file| file.exists()))
        .map(|file| file.as_deref().map(files::read_text).transpose());
    if let in_files @ ([Some(_), _] | [_, Some(_)]) = [default?, for_tools?] {
        return Ok(in_files);
    }
    let of_processor = Some(folder.join(PROCESSOR_TEMPLATE)).filter(|file| file.exists());
    let of_processor = of_processor.map(|file| files::read_json(&file)).transpose()?;
    let settings = of_processor.as_ref().unwrap_or(settings);
    Ok(["default", "tool_use"].map(|name| {
        let source = match &settings["chat_template"] {
            Json::Array(all) => &all.iter().find(|template| template["name"] == name)?["template"],
            Json::Object(all) => all.get(name)?,
            only if name == "default" => only,
            _ => return None,
        };
        source.as_str().map(String::from)
    }))
}
