//! Where state lives: all under `LONGWICK_HOME`, or else in the platform's usual folders.

use std::env;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use directories::ProjectDirs;

#[derive(Clone)]
pub struct Paths {
    pub catalogue: PathBuf,
    pub models: PathBuf,
    pub cache: PathBuf,
    pub tuning: PathBuf,
    /// Each running server leaves its address here.
    pub servers: PathBuf,
}

impl Paths {
    pub fn from_env() -> Result<Self> {
        if let Some(home) = variable("LONGWICK_HOME").map(std::path::absolute).transpose()? {
            return Ok(Self {
                catalogue: home.join("models.toml"),
                models: home.join("models"),
                cache: home.join("cache"),
                tuning: home.join("tuning"),
                servers: home.join("servers"),
            });
        }
        let usual = ProjectDirs::from("", "", "longwick")
            .context("there is no home folder; set LONGWICK_HOME")?;
        Ok(Self {
            catalogue: usual.config_dir().join("models.toml"),
            models: usual.data_dir().join("models"),
            cache: usual.cache_dir().to_owned(),
            tuning: usual.data_dir().join("tuning"),
            servers: usual.data_dir().join("servers"),
        })
    }
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// With `~` and `$VARIABLE` replaced, as a shell would.
pub fn expand(path: &str) -> PathBuf {
    shellexpand::full_with_context_no_errors(path, || variable("HOME"), variable)
        .into_owned()
        .into()
}
