//! `cache`: sees and controls what is stored. Servers that are running follow what it does.

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use serde_json::Value;
use tracing::info;

use super::client::ServerFlags;
use super::connection::{Connection, only_model};
use super::flags::{CacheFolder, EngineFlags, MODEL_HELP, Output};
use crate::shared::cache::{Listed, Store};
use crate::shared::files::read_json;
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::shared::protocol::ConversationId;
use crate::shared::report::{self, Cell, Table};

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
    List {
        /// Show each conversation instead
        #[arg(long)]
        prompts: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Remove conversations from the disk, and from the memory of any server
    Rm(Ids),
    /// Keep conversations from being evicted, whatever their age
    Pin(Ids),
    /// Let pinned conversations be evicted again
    Unpin(Ids),
    /// Compute and store the prompt of a saved request
    Warm(Box<Warm>),
    /// Give a new API key all that an old one has stored; "" stands for a server without a key
    Rekey { old: String, new: String },
    /// Check every entry, and remove the damaged ones; exits with 1 if there were any
    Verify,
    /// Delete every stored prompt and response, from the memory of any server too
    Clear,
}

#[derive(clap::Args)]
struct Ids {
    /// As `cache list --prompts` shows it; its start will do
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

#[derive(clap::Args)]
struct Warm {
    /// The JSON body of a request for a chat, a message, a response or a completion
    file: PathBuf,
    #[arg(help = format!("{MODEL_HELP} [default: the request's, or else the one that is loaded, served or installed]"))]
    model: Option<String>,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    let folder = args.folder.path(paths);
    // The cap is the servers' business; nothing is evicted from here.
    let store = Store::new(&folder, u64::MAX);
    let unusable = || format!("cannot use the prompt cache in {}", folder.display());
    match &args.action {
        Action::List { prompts: false, output } => by_model(&store)?.print(output.format),
        Action::List { output, .. } => by_conversation(&store)?.print(output.format),
        Action::Rm(ids) => {
            let ids = ids.find(&store)?;
            store.remove(&ids).with_context(unusable)?;
            ids.iter().try_for_each(|id| report::print(&format!("removed {id}\n")))
        }
        Action::Pin(ids) | Action::Unpin(ids) => {
            let is_pinned = matches!(args.action, Action::Pin(_));
            ids.find(&store)?.into_iter().try_for_each(|id| {
                store.pin(id, is_pinned).with_context(unusable)?;
                report::print(&format!("{} {id}\n", if is_pinned { "pinned" } else { "unpinned" }))
            })
        }
        Action::Warm(warm) => warm.run(paths),
        Action::Rekey { old, new } => {
            store.rekey(old.trim(), new.trim())?;
            report::print("the new key has the old one's cache\n")
        }
        Action::Verify => {
            let verdict = store.exists().then(|| store.verify()).transpose();
            let verdict = verdict.with_context(unusable)?.unwrap_or_default();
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
            let freed = store.exists().then(|| store.clear()).transpose().with_context(unusable)?;
            report::print(&format!("freed {}\n", ByteSize(freed.unwrap_or(0))))
        }
    }
}

impl Ids {
    fn find(&self, store: &Store) -> Result<Vec<ConversationId>> {
        let listed = store.conversations(None)?;
        let find = |given: &String| {
            let start = given.to_lowercase();
            let fits =
                |id: &ConversationId| !start.is_empty() && id.to_string().starts_with(&start);
            match listed.iter().map(|listed| listed.id).filter(fits).collect::<Vec<_>>()[..] {
                [only] => Ok(only),
                [] => {
                    bail!("there is no conversation '{given}'; see `longwick cache list --prompts`")
                }
                _ => bail!(
                    "several conversations have an id that starts with {given}; give more of it"
                ),
            }
        };
        self.ids.iter().map(find).collect()
    }
}

impl Warm {
    fn run(&self, paths: &Paths) -> Result<()> {
        let mut request: Value = read_json(&self.file)?;
        ensure!(request.is_object(), "{} must hold a JSON object", self.file.display());
        // An agent's request may name a model of its maker's, for which a lone model stands in.
        let model = match (&self.model, request["model"].as_str()) {
            (Some(model), _) => model.clone(),
            (None, named) => only_model(&self.server, &self.engine, named, paths)?,
        };
        let connection =
            Connection::open(&model, &self.server, &self.engine, Fetching::Missing, paths)?;
        request["model"] = connection.model.as_str().into();
        let warmed = connection.client.post("/cache/warm", &request)?;
        let model = connection.model.clone();
        // A server of its own saves the rest as it stops.
        drop(connection);
        report::print(&format!("{model} has {} tokens in the cache\n", warmed["prompt_tokens"]))
    }
}

fn by_model(store: &Store) -> Result<Table> {
    let rows = store.summaries(None)?.into_iter().map(|held| {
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
    if let Ok(written) = store.written_bytes() {
        info!("{} of KV has been written here in all", ByteSize(written));
    }
    Ok(Table {
        columns: vec!["model", "tokens", "blocks", "checkpoints", "bytes", "idle_seconds"],
        rows: rows.collect(),
    })
}

fn by_conversation(store: &Store) -> Result<Table> {
    let row = |listed: Listed| {
        vec![
            Cell::Text(listed.id.to_string()),
            Cell::Text(listed.partition.to_string()),
            Cell::Text(listed.model),
            Cell::count(listed.tokens),
            Cell::Bytes(listed.bytes),
            Cell::count(listed.responses),
            Cell::Count(listed.idle_seconds as u64),
            Cell::Flag(listed.pinned),
            Cell::Text(listed.opening),
        ]
    };
    Ok(Table {
        columns: vec![
            "id",
            "part",
            "model",
            "tokens",
            "bytes",
            "responses",
            "idle_seconds",
            "pinned",
            "opening",
        ],
        rows: store.conversations(None)?.into_iter().map(row).collect(),
    })
}
