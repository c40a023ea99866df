//! `pull`, `list` and `rm`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use serde_json::json;
use tracing::{info, warn};

use super::choice::offer_the_best;
use super::client::{Client, ServerFlags};
use super::flags::{EngineFlags, MODEL_HELP, Output, library};
use crate::shared::models::{Fetching, elsewhere};
use crate::shared::paths::Paths;
use crate::shared::progress;
use crate::shared::report::{self, Cell, Table};

#[derive(clap::Args)]
pub struct Names {
    #[arg(required = true, value_name = "MODEL", help = MODEL_HELP)]
    models: Vec<String>,
}

#[derive(clap::Args)]
pub struct Pull {
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    server: ServerFlags,
}

/// Prints each model's file, for scripts. A server on this machine is only told of it, so that the
/// download has this terminal's token and proxy.
pub fn pull(args: &Pull, paths: &Paths) -> Result<()> {
    if let Some(server) = args.server.named() {
        return args.names.models.iter().try_for_each(|name| pull_through(&server, name));
    }
    let library = library(paths)?;
    let latest = Fetching::Latest(&|_| Ok(()));
    for name in &args.names.models {
        let model = library.resolve(name, latest)?;
        library.paired_draft(name, latest);
        if !library.is_path(name) {
            for server in args.server.on_this_machine(paths).iter() {
                match server
                    .post("/api/pull", &json!({"model": name, "offline": true, "stream": false}))
                {
                    Ok(_) => info!("the server at {} serves {name}", server.url),
                    Err(error) => warn!("a server could not be told of {name}: {error:#}"),
                }
            }
        }
        report::print(&format!("{}\n", model.weights[0].display()))?;
    }
    Ok(())
}

fn pull_through(server: &Client, name: &str) -> Result<()> {
    let bar = progress::bytes(name, 0);
    for line in server.stream("/api/pull", &json!({"model": name}))? {
        let line = line?;
        if line["status"] == "success" {
            bar.finish_and_clear();
            info!("the server at {} serves {name}", server.url);
            return Ok(());
        }
        if let Some((total, held)) = line["total"].as_u64().zip(line["completed"].as_u64()) {
            bar.set_length(total);
            bar.set_position(held);
        }
    }
    bail!("the server at {} stopped before it had {name}", server.url)
}

/// A client over the network must not name this machine's files.
pub fn pull_for_client(name: &str, fetching: Fetching, paths: &Paths) -> Result<()> {
    let library = library(paths)?;
    ensure!(
        !library.is_path(name),
        "a server pulls a catalogue name or owner/repo, and not a path"
    );
    library.resolve(name, fetching)?;
    library.paired_draft(name, fetching);
    Ok(())
}

pub fn list(output: &Output, paths: &Paths) -> Result<()> {
    let library = library(paths)?;
    let installed: Vec<_> = library
        .installed
        .all()?
        .into_iter()
        .map(|model| (library.name_of(&model), model))
        .collect();
    let row = |name: &str, status: &str, bytes, source: &str| {
        let entry = library.catalogue.get(name.split(':').next().unwrap_or(name));
        let gpu = entry.and_then(|entry| entry.gpu_gb).map_or(Cell::Empty, Cell::Count);
        vec![
            Cell::text(name),
            Cell::text(status),
            bytes,
            gpu,
            Cell::text(source),
            Cell::text(entry.map_or("", |entry| &entry.about)),
        ]
    };
    let mut rows = Vec::new();
    for (name, model) in &installed {
        let status = if model.is_whole() { "installed" } else { "missing" };
        rows.push(row(name, status, Cell::Bytes(model.bytes()), &model.source));
    }
    let bytes_of = |weights: Vec<PathBuf>| {
        Cell::Bytes(weights.iter().filter_map(|part| Some(part.metadata().ok()?.len())).sum())
    };
    let mut available = Vec::new();
    for entry in library
        .catalogue
        .entries
        .iter()
        .filter(|entry| installed.iter().all(|(name, _)| *name != entry.name))
    {
        let source = [&entry.repo, &entry.path, &entry.from]
            .into_iter()
            .flatten()
            .next()
            .map_or("", String::as_str);
        match entry.is_own.then(|| library.resolve(&entry.name, Fetching::Nothing)) {
            Some(Ok(model)) => {
                rows.push(row(&entry.name, "installed", bytes_of(model.weights), source))
            }
            _ if entry.repo.is_none() => {
                rows.push(row(&entry.name, "missing", Cell::Empty, source))
            }
            _ => available.push(row(&entry.name, "available", Cell::Empty, source)),
        }
    }
    for model in elsewhere::all() {
        rows.push(match model.read() {
            Ok((weights, _)) => {
                row(&model.name, "installed", bytes_of(weights), model.store.name())
            }
            Err(why) => {
                let mut cells = row(&model.name, "unusable", Cell::Empty, model.store.name());
                cells.pop();
                [cells, vec![Cell::Text(format!("{why:#}"))]].concat()
            }
        });
    }
    rows.extend(available);
    Table { columns: vec!["name", "status", "bytes", "gpu_gb", "source", "about"], rows }
        .print(output.format)
}

pub fn remove(names: &Names, paths: &Paths) -> Result<()> {
    let library = library(paths)?;
    for name in &names.models {
        match &library.installed_as(name)?[..] {
            [] => bail!("{name} is not installed; see `longwick list`"),
            [model] => info!(
                "removed {}, which freed {}",
                library.name_of(model),
                ByteSize(library.installed.remove(model)?)
            ),
            several => {
                let names: Vec<_> = several.iter().map(|model| library.name_of(model)).collect();
                bail!("{name} is installed in several quants; name one of {}", names.join(", "));
            }
        }
    }
    Ok(())
}

/// If there are none, it offers one.
pub fn installed_models(engine: &EngineFlags, paths: &Paths) -> Result<Vec<String>> {
    let names = library(paths)?.installed_names()?;
    if names.is_empty() { Ok(vec![offer_the_best(engine)?]) } else { Ok(names) }
}
