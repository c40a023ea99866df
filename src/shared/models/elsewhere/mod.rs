//! Models that other programs have downloaded. They are used where they lie, and never changed.

mod lm_studio;
mod ollama;

use std::path::PathBuf;

use anyhow::Result;

use super::catalogue::Flag;
use super::hub::Reference;
use super::select;

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Ollama,
    LmStudio,
}

pub struct Foreign {
    pub store: Store,
    pub name: String,
    pub aliases: Vec<String>,
    /// The GGUF, or Ollama's manifest.
    pub file: PathBuf,
}

impl Store {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ollama => "Ollama",
            Self::LmStudio => "LM Studio",
        }
    }
}

impl Foreign {
    /// Its weights, and what its store says of how to run it.
    pub fn read(&self) -> Result<(Vec<PathBuf>, Vec<Flag>)> {
        match self.store {
            Store::Ollama => ollama::read(self),
            Store::LmStudio => Ok((super::local_parts(&self.file)?, Vec::new())),
        }
    }
}

pub fn all() -> Vec<Foreign> {
    ollama::list().into_iter().chain(lm_studio::list()).collect()
}

pub fn find(name: &str) -> Option<Foreign> {
    let is_it = |known: &String| known.eq_ignore_ascii_case(name);
    let mut all = all();
    let at = (all.iter().position(|model| is_it(&model.name)))
        .or_else(|| all.iter().position(|model| model.aliases.iter().any(is_it)))?;
    Some(all.swap_remove(at))
}

/// LM Studio keeps the hub's files under the hub's names.
pub fn copy_of(reference: &Reference) -> Option<Vec<PathBuf>> {
    let source = reference.source();
    let quant = reference.quant.as_deref();
    let is_it = |model: &Foreign| {
        select::split_quant(&model.name).0.eq_ignore_ascii_case(&source)
            && quant.is_none_or(|quant| {
                select::has_tag(
                    &model.file.file_name().unwrap_or_default().to_string_lossy(),
                    quant,
                )
            })
    };
    let copies = lm_studio::list().into_iter().filter(is_it);
    super::local_parts(
        &copies.min_by_key(|model| quant.map(|_| model.file.as_os_str().len()))?.file,
    )
    .ok()
}
