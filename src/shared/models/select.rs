//! Picks a model's files out of a listing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;

use super::convert::{self, Quant};
use crate::shared::files;

/// Files with these marks accompany a model, and are never the model.
const SIDE_FILES: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];
/// As a quant, this names the repository's MTP head.
pub const HEAD: &str = "mtp";
/// Without a quant, the first of these that the repository has.
const PREFERRED: [&str; 11] = [
    "q4_k_m", "q4_0", "mxfp4", "q8_0", "q4_k_xl", "q4_k_l", "q4_k_s", "q4_k", "iq4_xs", "iq4_nl",
    "q4_1",
];
pub const TOKENIZER: &str = "tokenizer.json";
pub const VOCAB: &str = "vocab.json";
pub const MERGES: &str = "merges.txt";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const WORD_LIST: &str = "vocab.txt";
pub const DNA_CONFIG: &str = "dna_config.json";
/// They count only where there is no tokenizer.json.
const OLDER_TOKENIZER: [&str; 4] = [VOCAB, MERGES, ADDED_TOKENS, WORD_LIST];
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub const MODULES: &str = "modules.json";
pub const POOLING: &str = "1_Pooling/config.json";
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub const PREPROCESSOR: &str = "preprocessor_config.json";
const OPTIONAL: [&str; 10] = [
    TOKENIZER,
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    MODULES,
    POOLING,
    PROCESSOR_TEMPLATE,
    PREPROCESSOR,
    DNA_CONFIG,
];
const UNSHARDED: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The words that go on a quant's name, as in `Q4_K_M` and `Q4_0_4_8`.
const QUANT_ENDINGS: [&str; 13] =
    ["k", "s", "m", "l", "xl", "xs", "xxs", "nl", "0", "1", "4", "8", "moe"];

#[derive(Debug, PartialEq)]
pub enum Selection {
    Gguf { files: Vec<String>, quant: String },
    Unconverted { files: Vec<String>, quant: Quant },
}

impl Selection {
    /// The one among `names` that goes with it. That of safetensors is among its own files.
    pub fn projector<'a>(&self, names: &'a [String]) -> Option<&'a String> {
        projector(names).filter(|_| matches!(self, Self::Gguf { quant, .. } if quant != HEAD))
    }

    pub fn files(&self) -> &[String] {
        let (Self::Gguf { files, .. } | Self::Unconverted { files, .. }) = self;
        files
    }
}

/// What a model with these files in this folder is converted from.
pub fn origin(folder: &Path, files: &[String]) -> PathBuf {
    match files {
        [only] if convert::is_pytorch(Path::new(only)) => folder.join(only),
        _ => folder.to_owned(),
    }
}

/// Reads one of the listed files.
pub type Read<'a> = &'a dyn Fn(&str) -> Result<String>;

pub fn in_folder(folder: &Path, quant: Option<&str>) -> Result<Selection> {
    choose(&list(folder)?, quant, &|name| files::read_text(&folder.join(name)))
}

/// The files in a folder and in its subfolders, where publishers put each large quant.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?;
    let relative = |path: &Path| Some(path.strip_prefix(folder).ok()?.to_str()?.to_owned());
    Ok(files::walk(folder, 2).iter().filter_map(|path| relative(path)).collect())
}

pub fn choose(names: &[String], quant: Option<&str>, read: Read) -> Result<Selection> {
    if quant.is_some_and(|quant| quant.eq_ignore_ascii_case(HEAD)) {
        let heads = names.iter().filter(|name| is_gguf(name) && is_head(name));
        let head = heads.min_by_key(|name| preference(name));
        return Ok(Selection::Gguf {
            files: parts(head.context("it has no mtp- file")?),
            quant: HEAD.into(),
        });
    }
    let models = gguf_models(names);
    let tagged =
        |tag: &str| models.iter().filter(|name| has_tag(name, tag)).min_by_key(|name| name.len());
    let found =
        match quant {
            Some(tag) => tagged(tag).map(|name| (name, tag.to_lowercase())),
            None => PREFERRED.iter().find_map(|&tag| Some((tagged(tag)?, tag.to_owned()))).or_else(
                || models.first().filter(|_| models.len() == 1).map(|name| (name, quant_of(name))),
            ),
        };
    let is_listed = |wanted: &str| names.iter().any(|name| name == wanted);
    let shards = if found.is_none() { safetensors(names, read)? } else { Vec::new() };
    let selection = match found {
        Some((first, quant)) => Selection::Gguf { files: parts(first), quant },
        None if !shards.is_empty() => {
            let older = OLDER_TOKENIZER.into_iter().filter(|_| !is_listed(TOKENIZER));
            let optional = OPTIONAL.into_iter().chain(older).filter(|name| is_listed(name));
            let files = ["config.json"]
                .into_iter()
                .chain(optional)
                .map(String::from)
                .chain(shards)
                .collect();
            Selection::Unconverted {
                files,
                quant: quant.map_or_else(|| Ok(usual_quant(read)), Quant::parse)?,
            }
        }
        None if models.is_empty() && names.iter().any(|name| whisper_size(name).is_some()) => {
            let sizes = || names.iter().filter_map(|name| Some((name, whisper_size(name)?)));
            let (file, size) = (sizes()
                .find(|(_, size)| quant.is_some_and(|quant| quant.eq_ignore_ascii_case(size))))
            .or(sizes().next().filter(|_| quant.is_none() && sizes().count() == 1))
            .with_context(|| {
                format!(
                    "name one of {} after a colon",
                    Vec::from_iter(sizes().map(|(_, size)| size)).join(", ")
                )
            })?;
            Selection::Gguf { files: vec![file.clone()], quant: size.to_lowercase() }
        }
        None if models.is_empty() && names.iter().any(|name| name.starts_with("pytorch_model")) => {
            bail!(
                "its weights are only in PyTorch's own format; have transformers load it and `save_pretrained` it, and name that folder"
            )
        }
        None if models.is_empty() => match published_evo2(names)? {
            Some(file) => Selection::Unconverted {
                files: vec![file.clone()],
                quant: quant.map_or(Ok(Quant::Q8_0), Quant::parse)?,
            },
            None => bail!("it holds neither a GGUF model nor model.safetensors"),
        },
        None => {
            let offered: Vec<_> = models.iter().map(|name| quant_of(name)).collect();
            let problem = quant
                .map_or("it has several quants".into(), |tag| format!("it has no quant {tag}"));
            bail!("{problem}; name one of {} after a colon", offered.join(", "))
        }
    };
    for file in selection.files() {
        ensure!(
            names.contains(file),
            "it lacks {file}; look for a whole GGUF of this model instead"
        );
    }
    Ok(selection)
}

fn published_evo2(names: &[String]) -> Result<Option<&String>> {
    for name in names {
        if convert::is_published_evo2(name)? && convert::is_pytorch(Path::new(name)) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Whisper is small, and eight bits change a word or a comma here and there.
fn usual_quant(read: Read) -> Quant {
    let config = read("config.json").ok().and_then(|text| serde_json::from_str(&text).ok());
    let is_whisper =
        config.is_some_and(|config: serde_json::Value| config["model_type"] == "whisper");
    if is_whisper { Quant::F16 } else { Quant::Q8_0 }
}

/// The lowest is taken where no quant is named.
pub fn preference(name: &str) -> usize {
    PREFERRED.iter().position(|tag| has_tag(name, tag)).unwrap_or(usize::MAX)
}

/// Of a repository's projectors, the most precise that is no larger than it need be.
pub fn projector(names: &[String]) -> Option<&String> {
    let rank = |name: &str| {
        ["f16", "bf16", "q8_0"].iter().position(|tag| has_tag(name, tag)).unwrap_or(usize::MAX)
    };
    names
        .iter()
        .filter(|name| is_gguf(name) && file_name(name).contains("mmproj"))
        .min_by_key(|name| rank(name))
}

/// Whether their names differ only from the quant on.
pub fn are_of_one_model(names: &[String]) -> bool {
    let stem = |name: &&String| {
        words(&file_name(name))
            .into_iter()
            .take_while(|word| !opens_quant(word) && word != "ud")
            .collect::<Vec<_>>()
    };
    gguf_models(names).iter().map(stem).collect::<BTreeSet<_>>().len() == 1
}

/// A record of version 1 is stamped with such files alone.
pub fn is_in_first_stamps(name: &str) -> bool {
    ![INDEX, TOOL_TEMPLATE, MODULES, POOLING, PROCESSOR_TEMPLATE, PREPROCESSOR].contains(&name)
}

/// The first part of each model among the files.
pub fn gguf_models(names: &[String]) -> Vec<&String> {
    names
        .iter()
        .filter(|name| is_gguf(name) && !is_side_file(name) && parts(name)[0] == **name)
        .collect()
}

/// The model's safetensors files, whether they are listed or not, and any index. As in transformers,
/// a whole file counts before an index, and shards that the index leaves out do not count.
pub fn safetensors(names: &[String], read: Read) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let is_listed = |wanted| names.iter().any(|name| name == wanted);
    if is_listed(UNSHARDED) {
        return Ok(vec![UNSHARDED.into()]);
    }
    if is_listed(INDEX) {
        let index: Index =
            serde_json::from_str(&read(INDEX)?).with_context(|| format!("cannot parse {INDEX}"))?;
        let shards: BTreeSet<_> = index.weight_map.into_values().collect();
        return Ok([INDEX.into()].into_iter().chain(shards).collect());
    }
    let is_model =
        |name: &&String| name.ends_with(".safetensors") && without_part_suffix(name) == "model";
    Ok(names.iter().find(is_model).map_or_else(Vec::new, |name| parts(name)))
}

pub fn split_quant(typed: &str) -> (&str, Option<&str>) {
    match typed.rsplit_once(':') {
        Some((name, quant)) if !quant.contains('/') => (name, Some(quant)),
        _ => (typed, None),
    }
}

/// What to give `choose` for this file, or for this folder if it is a quant's.
pub fn tag_of(path: &str) -> Option<String> {
    let tag = |path: &str| path.to_lowercase().replace('/', "-");
    match () {
        () if is_gguf(path) && is_head(path) => Some(HEAD.into()),
        () if is_gguf(path) => Some(tag(&without_part_suffix(path))),
        () => words(path).iter().any(|word| opens_quant(word)).then(|| tag(path)),
    }
}

pub fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(".gguf")
}

pub fn is_weights(name: &str) -> bool {
    is_gguf(name)
        || name.ends_with(".safetensors")
        || convert::is_pytorch(Path::new(name))
        || whisper_size(name).is_some()
}

/// Of one of whisper.cpp's files, such as `base.en-q5_1`.
fn whisper_size(name: &str) -> Option<&str> {
    name.strip_prefix("ggml-")?.strip_suffix(".bin")
}

/// Every part of `NAME-00002-of-00003.EXT`, in order; any other name is its own only part.
pub fn parts(name: &str) -> Vec<String> {
    match split(name) {
        Some((stem, count, extension)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.{extension}")).collect()
        }
        None => vec![name.to_owned()],
    }
}

/// Without the extension, too.
pub fn without_part_suffix(name: &str) -> String {
    let stem = split(name).map(|(stem, ..)| stem).or(name.rsplit_once('.').map(|(stem, _)| stem));
    stem.unwrap_or(name).to_owned()
}

fn split(name: &str) -> Option<(&str, u32, &str)> {
    let (rest, extension) = name.rsplit_once('.')?;
    let (rest, count) = rest.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let number =
        |digits: &str| digits.parse::<u32>().ok().filter(|&number| digits.len() == 5 && number > 0);
    number(part).and(Some((stem, number(count)?, extension)))
}

/// The marks that end in a dash count only at the start, since `Model-MTP-Q4_0` is a model.
fn is_side_file(path: &str) -> bool {
    let name = file_name(path);
    let bears = |mark: &&str| match mark.strip_suffix('-') {
        Some(folder) => name.starts_with(mark) || is_in(path, folder),
        None => name.contains(mark),
    };
    SIDE_FILES.iter().any(bears)
}

fn is_head(path: &str) -> bool {
    file_name(path).starts_with("mtp-") || is_in(path, HEAD)
}

fn is_in(path: &str, folder: &str) -> bool {
    path.rsplit('/').skip(1).any(|part| part.eq_ignore_ascii_case(folder))
}

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).to_lowercase()
}

/// A tag is whole words of the name, so `Q4_K` is not in `Q4_K_M`, nor `F16` in `BF16`.
pub fn has_tag(name: &str, tag: &str) -> bool {
    let plain = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    let name = plain(&without_part_suffix(name));
    let tag = plain(tag);
    let spaced = name.replace('_', "-");
    let tag = tag.replace('_', "-");
    spaced.match_indices(&tag).any(|(at, _)| {
        let goes_on = name[at + tag.len() - 1..].strip_prefix('_').map(words);
        !goes_on.is_some_and(|rest| QUANT_ENDINGS.contains(&&*rest[0]))
    })
}

/// The quant in a file's name, or else its last word.
pub fn quant_of(name: &str) -> String {
    let words = words(&without_part_suffix(name));
    let Some(at) = words.iter().rposition(|word| opens_quant(word)) else {
        return words[words.len() - 1].clone();
    };
    let endings = words[at + 1..].iter().take_while(|word| QUANT_ENDINGS.contains(&word.as_str()));
    let dynamic = if at > 0 && words[at - 1] == "ud" { "ud-" } else { "" };
    endings.fold(format!("{dynamic}{}", words[at]), |quant, ending| format!("{quant}_{ending}"))
}

fn words(text: &str) -> Vec<String> {
    text.to_lowercase().split(['-', '.', '/', '_']).map(String::from).collect()
}

fn opens_quant(word: &str) -> bool {
    let kind = word.trim_end_matches(|c: char| c.is_ascii_digit());
    kind != word && ["q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"].contains(&kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(quant: Option<&str>) -> Result<Vec<String>> {
        let names = [
            "mmproj-m-F16.gguf",
            "mtp-m-Q4_0.gguf",
            "m-imatrix.gguf",
            "m-BF16.gguf",
            "m-MTP-Q4_0.gguf",
            "m-UD-Q4_K_M.gguf",
            "m.q4_k_m.GGUF",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "m-Q6_K-00001-of-00002.gguf",
        ];
        among(&names, quant)
    }

    fn among(names: &[&str], quant: Option<&str>) -> Result<Vec<String>> {
        let names: Vec<_> = names.iter().map(|&name| name.into()).collect();
        choose(&names, quant, &|_| bail!("unread")).map(|selection| selection.files().to_vec())
    }

    #[test]
    fn a_folder_of_heads_is_passed_over_and_underscores_may_part_the_words() {
        let names =
            ["MTP/m-Q8_0.gguf", "model-it-Q8_0.gguf", "x_q4_0-it.gguf", "x_q4_0_4_8_it.gguf"];
        assert_eq!(among(&names, Some("q8_0")).unwrap(), ["model-it-Q8_0.gguf"]);
        assert_eq!(among(&names, Some("mtp")).unwrap(), ["MTP/m-Q8_0.gguf"]);
        assert_eq!(among(&names, None).unwrap(), ["x_q4_0-it.gguf"]);
        assert!(
            among(&names[3..], Some("q4_0")).unwrap_err().to_string().contains("one of q4_0_4_8 ")
        );
    }

    #[test]
    fn a_quant_matches_whole_words_in_any_case_and_never_a_side_file() {
        assert_eq!(chosen(None).unwrap(), ["m.q4_k_m.GGUF"]);
        assert_eq!(chosen(Some("ud-q4_k_m")).unwrap(), ["m-UD-Q4_K_M.gguf"]);
        assert_eq!(chosen(Some("Q4_0")).unwrap(), ["m-MTP-Q4_0.gguf"]);
        assert_eq!(chosen(Some("mtp")).unwrap(), ["mtp-m-Q4_0.gguf"]);
        assert_eq!(chosen(Some("q8_0")).unwrap().len(), 2);
    }

    #[test]
    fn a_miss_says_what_there_is() {
        for absent in ["F16", "Q4_K"] {
            assert!(chosen(Some(absent)).unwrap_err().to_string().contains("one of bf16, q4_0,"));
        }
        assert!(
            chosen(Some("Q6_K"))
                .unwrap_err()
                .to_string()
                .contains("lacks m-Q6_K-00002-of-00002.gguf")
        );
    }
}
