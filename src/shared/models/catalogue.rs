//! The models known by name: those compiled in, and those in the user's own `models.toml`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;
use toml::{Spanned, Value};

use super::Sizes;
use super::hub::Reference;
use crate::shared::files;
use crate::shared::paths::expand;
use crate::shared::protocol::Sampling;

const BUILT_IN: &str = include_str!("../../../models.toml");

pub struct Catalogue {
    pub entries: Vec<Entry>,
    /// Relative paths start here.
    folder: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File<T> {
    #[serde(default = "Vec::new")]
    model: Vec<T>,
}

#[derive(Debug, Deserialize)]
pub struct Entry {
    pub name: String,
    #[serde(default)]
    pub aliases: Vec<String>,
    pub repo: Option<String>,
    pub path: Option<String>,
    /// A model in Ollama's store or LM Studio's.
    pub from: Option<String>,
    pub quant: Option<String>,
    /// A model that drafts for it, named as on the command line.
    pub draft: Option<String>,
    /// The card that it is estimated to need; absent for models meant for a CPU.
    pub gpu_gb: Option<u64>,
    #[serde(default)]
    pub about: String,
    #[serde(default)]
    pub sampling: Sampling,
    /// Its template has a form for tool calls, and it was trained to use it.
    #[serde(default)]
    pub tools: bool,
    #[serde(default)]
    pub images: bool,
    /// With these, `plan` ranks a built-in entry among the models to chat with.
    pub sizes: Option<Sizes>,
    #[serde(flatten)]
    other_fields: toml::Table,
    /// The other fields.
    #[serde(skip)]
    pub flags: Vec<Flag>,
    #[serde(skip)]
    pub is_own: bool,
}

/// A setting by its flag's name. The command line knows which there are, and checks them.
#[derive(Debug, Clone)]
pub struct Flag {
    pub key: String,
    pub values: Vec<String>,
    /// Where it was written.
    pub origin: String,
}

impl Entry {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }

    /// An entry that gives no source of its own changes the settings of the built-in one.
    fn inherit(&mut self, built_in: Self) {
        if self.sources() == 0 {
            self.repo = built_in.repo;
            self.quant = self.quant.take().or(built_in.quant);
            self.draft = self.draft.take().or(built_in.draft);
            self.gpu_gb = self.gpu_gb.or(built_in.gpu_gb);
            self.sampling = self.sampling.or(built_in.sampling);
        }
    }

    fn sources(&self) -> usize {
        [&self.repo, &self.path, &self.from].into_iter().flatten().count()
    }

    fn check(&self, all: &[Self]) -> Result<()> {
        let Self { name, repo, sampling, .. } = self;
        let is_word =
            !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || ":/".contains(c));
        ensure!(is_word, "the name `{name}` must be one word, without : or /");
        for name in self.names() {
            let namesakes =
                all.iter().flat_map(Self::names).filter(|other| other.eq_ignore_ascii_case(name));
            ensure!(namesakes.count() == 1, "the name `{name}` is used twice");
        }
        ensure!(self.sources() == 1, "`{name}` needs exactly one of repo, path and from");
        if let Some(repo) = repo.as_ref().filter(|repo| Reference::parse(repo).is_none()) {
            bail!("the repo of `{name}` must be owner/name, but is `{repo}`");
        }
        sampling.check().with_context(|| format!("in the sampling of `{name}`"))
    }
}

impl Catalogue {
    /// In the order of their file.
    pub fn built_in() -> Result<Vec<Entry>> {
        Ok(toml::from_str::<File<Entry>>(BUILT_IN)?.model)
    }

    /// The user's entries replace built-in ones of the same name. `check` judges their flags.
    pub fn load(own_path: &Path, check: impl Fn(&Flag) -> Result<()>) -> Result<Self> {
        let mut entries = Self::built_in()?;
        if own_path.exists() {
            let own = read_own(own_path, &mut entries, check);
            entries.extend(own.with_context(|| format!("cannot use {}", own_path.display()))?);
        }
        Ok(Self { entries, folder: own_path.parent().unwrap_or(own_path).into() })
    }

    /// The user's own alias counts before a built-in name.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries
            .iter()
            .rfind(|entry| entry.names().any(|known| known.eq_ignore_ascii_case(name)))
    }

    /// A path as the user's file has it.
    pub fn path(&self, written: &str) -> PathBuf {
        self.folder.join(expand(written))
    }
}

/// Takes the entries that it replaces out of `built_in`.
fn read_own(
    path: &Path,
    built_in: &mut Vec<Entry>,
    check: impl Fn(&Flag) -> Result<()>,
) -> Result<Vec<Entry>> {
    let text = files::read_text(path)?;
    let mut entries = toml::from_str::<File<Entry>>(&text)?.model;
    let tables = toml::from_str::<File<BTreeMap<Spanned<String>, Value>>>(&text)?.model;
    let line = |entry: usize, key: &str| {
        let start = tables[entry]
            .keys()
            .find(|known| known.get_ref() == key)
            .map_or(0, |key| key.span().start);
        format!("line {}", 1 + text[..start].matches('\n').count())
    };
    for (at, entry) in entries.iter_mut().enumerate() {
        for (key, value) in std::mem::take(&mut entry.other_fields) {
            let origin = format!("{}, {}", path.display(), line(at, &key));
            let flag = Flag { values: texts(value), key, origin };
            check(&flag).with_context(|| line(at, &flag.key))?;
            entry.flags.push(flag);
        }
        entry.is_own = true;
        if let Some(namesake) =
            built_in.iter().position(|other| other.name.eq_ignore_ascii_case(&entry.name))
        {
            entry.inherit(built_in.remove(namesake));
        }
    }
    for (at, entry) in entries.iter().enumerate() {
        entry.check(&entries).with_context(|| line(at, "name"))?;
    }
    Ok(entries)
}

/// As they would be typed after the flag.
fn texts(value: Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.into_iter().flat_map(texts).collect(),
        Value::Table(table) => vec![serde_json::json!(table).to_string()],
        other => vec![other.to_string()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_is_sound_and_those_that_chat_have_their_sizes() {
        let catalogue = Catalogue::load(Path::new("absent"), |_| Ok(())).unwrap();
        for entry in &catalogue.entries {
            entry.check(&catalogue.entries).unwrap();
            assert!(entry.other_fields.is_empty());
            let kinds = ["embedding", "reranker", "whisper"];
            let chats = !kinds.iter().any(|kind| entry.name.contains(kind));
            assert_eq!(entry.sizes.is_some(), chats, "{}", entry.name);
        }
    }
}
