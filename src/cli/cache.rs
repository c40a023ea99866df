//! `cache list`, `cache verify` and `cache clear`.

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;

use super::flags::{CacheFolder, Output};
use crate::cache::Store;
use crate::paths::Paths;
use crate::report::{self, Cell, Format, Table};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    folder: CacheFolder,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show what is stored for each model
    List(Output),
    /// Check every entry, and remove the damaged ones; exits with 1 if there were any
    Verify,
    /// Delete every stored prompt
    Clear,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    let folder = args.folder.path(paths);
    // The cap is the servers' business; nothing is evicted from here.
    let store = Some(Store::new(&folder, u64::MAX)).filter(Store::exists);
    let unusable = || format!("cannot use the prompt cache in {}", folder.display());
    match &args.action {
        Action::List(output) => list(store.as_ref(), output.format),
        Action::Verify => {
            let verdict = store
                .map(|store| store.verify())
                .transpose()
                .with_context(unusable)?
                .unwrap_or_default();
            report::print(&format!(
                "checked {} entries; faults: {}\n",
                verdict.checked, verdict.faults
            ))?;
            ensure!(
                verdict.faults == 0,
                "the cache was damaged; what was corrupt has been removed, and the rest is sound"
            );
            Ok(())
        }
        Action::Clear => {
            let freed = store.map(|store| store.clear()).transpose().with_context(unusable)?;
            report::print(&format!("freed {}\n", ByteSize(freed.unwrap_or(0))))
        }
    }
}

fn list(store: Option<&Store>, format: Format) -> Result<()> {
    let summaries = store
        .map(|store| store.summaries().or_else(|_| store.repair().and_then(|_| store.summaries())));
    let rows = summaries.transpose()?.into_iter().flatten().map(|held| {
        let count = |count: i64| Cell::Count(count.max(0) as u64);
        vec![
            Cell::Text(held.model),
            count(held.tokens),
            count(held.blocks),
            count(held.checkpoints),
            Cell::Bytes(held.bytes as u64),
            count(held.idle_seconds),
        ]
    });
    Table {
        columns: vec!["model", "tokens", "blocks", "checkpoints", "bytes", "idle_seconds"],
        rows: rows.collect(),
    }
    .print(format)
}
