//! Picks a model's files out of a listing, by their names alone.

use anyhow::{Context as _, Result, bail, ensure};

use super::convert::Quant;

/// Files with these marks accompany a model, and are never the model.
const SIDE_FILES: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];
/// As a quant, this names the repository's MTP head.
pub const HEAD: &str = "mtp";
/// Without a quant, the first of these that the repository has.
const PREFERRED: [&str; 4] = ["q4_k_m", "q4_0", "mxfp4", "q8_0"];
const REQUIRED: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 2] = ["generation_config.json", "chat_template.jinja"];

#[derive(Debug, PartialEq)]
pub enum Selection {
    Gguf { files: Vec<String>, quant: String },
    Safetensors { files: Vec<String>, quant: Quant },
}

impl Selection {
    pub fn files(&self) -> &[String] {
        let (Self::Gguf { files, .. } | Self::Safetensors { files, .. }) = self;
        files
    }
}

pub fn choose(names: &[String], quant: Option<&str>) -> Result<Selection> {
    if quant.is_some_and(|quant| quant.eq_ignore_ascii_case(HEAD)) {
        let heads =
            names.iter().filter(|name| is_gguf(name) && file_name(name).starts_with("mtp-"));
        let head = heads.min_by_key(|name| {
            PREFERRED.iter().position(|tag| has_tag(name, tag)).unwrap_or(usize::MAX)
        });
        return Ok(Selection::Gguf {
            files: parts(head.context("it has no mtp- file")?),
            quant: HEAD.into(),
        });
    }
    let models: Vec<_> = names
        .iter()
        .filter(|name| is_gguf(name) && !is_side_file(name) && parts(name)[0] == **name)
        .collect();
    let tagged =
        |tag: &str| models.iter().filter(|name| has_tag(name, tag)).min_by_key(|name| name.len());
    let found =
        match quant {
            Some(tag) => tagged(tag).map(|name| (name, tag.to_lowercase())),
            None => PREFERRED.iter().find_map(|&tag| Some((tagged(tag)?, tag.to_owned()))).or_else(
                || models.first().filter(|_| models.len() == 1).map(|name| (name, last_word(name))),
            ),
        };
    let shards = safetensors(names);
    let selection = match found {
        Some((first, quant)) => Selection::Gguf { files: parts(first), quant },
        None if !shards.is_empty() => {
            let optional =
                OPTIONAL.into_iter().filter(|optional| names.iter().any(|name| name == optional));
            let files =
                REQUIRED.into_iter().chain(optional).map(String::from).chain(shards).collect();
            Selection::Safetensors { files, quant: quant.map_or(Ok(Quant::Q8_0), Quant::parse)? }
        }
        None if models.is_empty() => bail!("it holds neither a GGUF model nor model.safetensors"),
        None => {
            let offered: Vec<_> = models.iter().map(|name| last_word(name)).collect();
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

/// The names of all the model's safetensors files, whether they are listed or not.
pub fn safetensors(names: &[String]) -> Vec<String> {
    let is_model =
        |name: &&String| name.ends_with(".safetensors") && without_part_suffix(name) == "model";
    names.iter().find(is_model).map_or_else(Vec::new, |name| parts(name))
}

pub fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(".gguf")
}

pub fn is_weights(name: &str) -> bool {
    is_gguf(name) || name.ends_with(".safetensors")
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
    SIDE_FILES
        .iter()
        .any(|mark| if mark.ends_with('-') { name.starts_with(mark) } else { name.contains(mark) })
}

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).to_lowercase()
}

/// A tag is whole words of the name, so `Q4_K` is not in `Q4_K_M`, nor `F16` in `BF16`.
fn has_tag(name: &str, tag: &str) -> bool {
    let words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    words(&without_part_suffix(name)).contains(&words(tag))
}

fn last_word(name: &str) -> String {
    without_part_suffix(name).rsplit(['-', '.', '/']).next().unwrap_or_default().to_lowercase()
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
        choose(&names.map(String::from), quant).map(|selection| selection.files().to_vec())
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
