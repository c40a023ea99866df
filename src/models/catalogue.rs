//! The models known by name: those compiled in, and those in the user's own `models.toml`.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;

use super::hub;
use crate::files;
use crate::protocol::Sampling;

const BUILT_IN: &str = include_str!("../../models.toml");

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Catalogue {
    #[serde(default, rename = "model")]
    pub entries: Vec<Entry>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub name: String,
    pub repo: String,
    pub quant: Option<String>,
    /// A model that drafts for it, named as on the command line.
    pub draft: Option<String>,
    /// The card that it is estimated to need; absent for models meant for a CPU.
    pub gpu_gb: Option<u64>,
    #[serde(default)]
    pub about: String,
    #[serde(default)]
    pub sampling: Sampling,
}

impl Catalogue {
    /// The user's entries replace built-in ones of the same name.
    pub fn load(own_path: &Path) -> Result<Self> {
        let mut catalogue = Self::parse(BUILT_IN)?;
        if own_path.exists() {
            let own = Self::parse(&files::read_text(own_path)?)
                .with_context(|| format!("cannot use {}", own_path.display()))?;
            catalogue.entries.retain(|entry| own.get(&entry.name).is_none());
            catalogue.entries.extend(own.entries);
        }
        Ok(catalogue)
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name.eq_ignore_ascii_case(name))
    }

    /// The last entry among those for the largest card that `gpu_bytes` is enough for.
    pub fn suggest(&self, gpu_bytes: u64) -> Option<&Entry> {
        let fitting = self.entries.iter().filter(|entry| {
            !entry.name.contains("embedding")
                && entry.gpu_gb.unwrap_or(0) <= gpu_bytes / 1_000_000_000
        });
        fitting.max_by_key(|entry| entry.gpu_gb)
    }

    fn parse(text: &str) -> Result<Self> {
        let catalogue: Self = toml::from_str(text)?;
        for Entry { name, repo, sampling, .. } in &catalogue.entries {
            let is_word =
                !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || ":/".contains(c));
            ensure!(is_word, "the name `{name}` must be one word, without : or /");
            let namesakes =
                catalogue.entries.iter().filter(|other| other.name.eq_ignore_ascii_case(name));
            ensure!(namesakes.count() == 1, "the name `{name}` is used twice");
            ensure!(
                hub::is_repo_name(repo),
                "the repo of `{name}` must be owner/name, but is `{repo}`"
            );
            sampling.check().with_context(|| format!("in the sampling of `{name}`"))?;
        }
        Ok(catalogue)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_suggestion_follows_the_card() {
        let catalogue = Catalogue::parse(BUILT_IN).unwrap();
        let names =
            [0, 8, 16, 48].map(|gib: u64| catalogue.suggest(gib << 30).unwrap().name.as_str());
        assert_eq!(names, ["smollm2-1.7b", "qwen3.5-9b", "gpt-oss-20b", "qwen3.8-27b"]);
    }
}
