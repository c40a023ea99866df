//! The API keys that a server takes.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::shared::files::read_text;

#[derive(clap::Args)]
pub struct KeyFlags {
    /// Required of every request but /health. Each key is a person, with their own part of the prompt cache; repeat the flag, or use commas
    #[arg(
        long,
        env = "LONGWICK_API_KEY",
        hide_env_values = true,
        value_name = "KEY",
        value_delimiter = ','
    )]
    api_key: Vec<String>,
    /// A file with a key on each line
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Listen beyond loopback without a key, so that anyone who can reach the server shares its prompts
    #[arg(long)]
    pub no_api_key: bool,
}

impl KeyFlags {
    /// In the order in which they were named.
    pub fn read(&self) -> Result<Vec<String>> {
        let mut keys: Vec<_> = self.api_key.iter().map(|key| key.trim().to_owned()).collect();
        ensure!(keys.iter().all(|key| !key.is_empty()), "--api-key has an empty key");
        if let Some(path) = &self.api_key_file {
            let text = read_text(path)?;
            let lines = text.lines().map(str::trim);
            let listed = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
            let before = keys.len();
            keys.extend(listed.map(String::from));
            ensure!(keys.len() > before, "{} has no key; write one on each line", path.display());
            ensure!(
                !text.contains(['\0', '\r']),
                "{} is not UTF-8 text with a key on each line",
                path.display()
            );
        }
        ensure!(
            keys.is_empty() || !self.no_api_key,
            "--no-api-key contradicts --api-key, --api-key-file and LONGWICK_API_KEY"
        );
        Ok(keys)
    }
}
