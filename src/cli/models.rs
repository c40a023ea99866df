//! `pull`, `list` and `rm`.

use anyhow::{Result, bail};
use bytesize::ByteSize;
use tracing::info;

use super::flags::{MODEL_HELP, Output};
use crate::llama;
use crate::models::Library;
use crate::paths::Paths;
use crate::report::{self, Cell, Table};

#[derive(clap::Args)]
pub struct Names {
    #[arg(required = true, value_name = "MODEL", help = MODEL_HELP)]
    models: Vec<String>,
}

/// Prints each model's file, for scripts.
pub fn pull(names: &Names, paths: &Paths) -> Result<()> {
    let library = Library::open(paths)?;
    names.models.iter().try_for_each(|name| {
        let model = library.resolve(name)?;
        library.paired_draft(name);
        report::print(&format!("{}\n", model.weights[0].display()))
    })
}

pub fn list(output: &Output, paths: &Paths) -> Result<()> {
    let library = Library::open(paths)?;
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
    let others = library
        .catalogue
        .entries
        .iter()
        .filter(|entry| installed.iter().all(|(name, _)| *name != entry.name));
    rows.extend(others.map(|entry| row(&entry.name, "available", Cell::Empty, &entry.repo)));
    Table { columns: vec!["name", "status", "bytes", "gpu_gb", "source", "about"], rows }
        .print(output.format)
}

pub fn remove(names: &Names, paths: &Paths) -> Result<()> {
    let library = Library::open(paths)?;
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

/// Without the heads that only draft for a model. If there are none, the error suggests one.
pub fn installed_models(paths: &Paths) -> Result<Vec<String>> {
    let library = Library::open(paths)?;
    let installed =
        library.installed.all()?.into_iter().filter(|model| model.is_whole() && !model.is_head());
    let names: Vec<_> = installed.map(|model| library.name_of(&model)).collect();
    if names.is_empty() {
        let fitting =
            library.catalogue.suggest(llama::gpus().iter().map(|gpu| gpu.total_bytes).sum());
        let name = fitting.map_or("MODEL", |entry| &entry.name);
        bail!("no model is installed; try `longwick serve {name}`, or see `longwick list`");
    }
    Ok(names)
}
