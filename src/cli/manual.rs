//! Man pages and shell completions, from the same definition as `--help`.

use std::path::Path;

use anyhow::{Context as _, Result};
use clap::CommandFactory;

use super::Cli;
use crate::shared::report;

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "longwick", &mut script);
    report::print(&String::from_utf8(script)?)
}

pub fn write_pages(folder: &Path) -> Result<()> {
    clap_mangen::generate_to(Cli::command(), folder)
        .with_context(|| format!("cannot write into {}", folder.display()))
}
