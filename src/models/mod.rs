//! From the name that a user typed to GGUF files on this disk.

mod catalogue;
mod convert;
mod download;
mod gguf;
mod hub;
mod installed;
mod select;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};

use tracing::warn;

pub use self::catalogue::Catalogue;
use self::hub::Repo;
pub use self::installed::{Installed, ModelsFolder};
use self::select::Selection;
use crate::paths::Paths;
use crate::protocol::Sampling;

pub struct Library {
    pub catalogue: Catalogue,
    pub installed: ModelsFolder,
}

/// A model that is ready to load.
pub struct Resolved {
    pub name: String,
    pub weights: Vec<PathBuf>,
    pub sampling: Sampling,
}

enum Source<'a> {
    File(&'a Path),
    Folder(PathBuf),
    Hub(&'a str),
}

struct Reference<'a> {
    source: Source<'a>,
    quant: Option<&'a str>,
    sampling: Sampling,
}

impl Library {
    pub fn open(paths: &Paths) -> Result<Self> {
        Ok(Self {
            catalogue: Catalogue::load(&paths.catalogue)?,
            installed: ModelsFolder::new(&paths.models),
        })
    }

    /// Downloads and converts whatever is missing. What is here already needs no network.
    pub fn resolve(&self, typed: &str) -> Result<Resolved> {
        let Reference { source, quant, sampling } = self.parse(typed)?;
        let short = |name: Option<&std::ffi::OsStr>| {
            name.unwrap_or_default().to_string_lossy().into_owned()
        };
        let (name, weights) = match source {
            Source::File(path) => {
                (select::without_part_suffix(&short(path.file_name())), local_parts(path)?)
            }
            Source::Folder(folder) => (short(folder.file_name()), self.in_folder(&folder, quant)?),
            Source::Hub(repo) => (typed.to_owned(), self.on_hub(repo, quant)?),
        };
        Ok(Resolved { name, weights, sampling })
    }

    /// The drafter that the catalogue pairs with a model. The model serves without it if need be.
    pub fn paired_draft(&self, typed: &str) -> Option<PathBuf> {
        let draft = self.catalogue.get(split_quant(typed).0)?.draft.as_ref()?;
        let resolved = self
            .resolve(draft)
            .inspect_err(|error| warn!("going without the drafter {draft}: {error:#}"));
        resolved.ok()?.weights.into_iter().next()
    }

    /// The installed models that a name stands for; several, if it leaves the quant open.
    pub fn installed_as(&self, typed: &str) -> Result<Vec<Installed>> {
        let (name, quant) = split_quant(typed);
        // A folder that was converted may be gone by now.
        let mut found = self.installed.matching(name, quant)?;
        if found.is_empty() {
            let reference = self.parse(typed)?;
            found = match reference.source {
                Source::File(path) => {
                    bail!("{} is your own file, which longwick only reads", path.display())
                }
                Source::Folder(folder) => {
                    self.installed.matching(&folder.to_string_lossy(), reference.quant)?
                }
                Source::Hub(repo) => self.installed.matching(repo, reference.quant)?,
            };
        }
        Ok(found)
    }

    /// The shortest name that `resolve` and `installed_as` take for it.
    pub fn name_of(&self, model: &Installed) -> String {
        let entries = || {
            self.catalogue
                .entries
                .iter()
                .filter(|entry| entry.repo.eq_ignore_ascii_case(&model.source))
        };
        let exact = entries().find(|entry| {
            entry.quant.as_ref().is_some_and(|quant| quant.eq_ignore_ascii_case(&model.quant))
        });
        let name = entries().next().map_or(&model.source, |entry| &entry.name);
        exact.map_or_else(|| format!("{name}:{}", model.quant), |entry| entry.name.clone())
    }

    fn parse<'a>(&'a self, typed: &'a str) -> Result<Reference<'a>> {
        let (name, quant) =
            if Path::new(typed).exists() { (typed, None) } else { split_quant(typed) };
        let plain = |source| Ok(Reference { source, quant, sampling: Sampling::default() });
        let path = Path::new(name);
        if path.is_file() {
            ensure!(quant.is_none(), "{name} is used as it is, so it takes no quant");
            return plain(Source::File(path));
        }
        if let Some(entry) = self.catalogue.get(name) {
            let quant = quant.or(entry.quant.as_deref());
            return Ok(Reference {
                source: Source::Hub(&entry.repo),
                quant,
                sampling: entry.sampling,
            });
        }
        if path.is_dir() {
            return plain(Source::Folder(path.canonicalize()?));
        }
        let repo = ["https://huggingface.co/", "hf.co/"]
            .iter()
            .find_map(|site| name.strip_prefix(site))
            .unwrap_or(name);
        if name.starts_with(['.', '/', '~']) || select::is_gguf(name) {
            bail!("there is no file or folder {name}");
        }
        ensure!(
            hub::is_repo_name(repo),
            "`{name}` is not a catalogue name, a file, a folder or owner/repo; see `longwick list`"
        );
        plain(Source::Hub(repo))
    }

    fn in_folder(&self, folder: &Path, quant: Option<&str>) -> Result<Vec<PathBuf>> {
        let source = folder.to_string_lossy();
        match select::choose(&list_files(folder)?, quant)
            .with_context(|| format!("cannot use {source}"))?
        {
            Selection::Gguf { files, .. } => {
                Ok(files.iter().map(|file| folder.join(file)).collect())
            }
            Selection::Safetensors { files, quant } => {
                let stamp = |file: &String| {
                    fs::metadata(folder.join(file))
                        .and_then(|file| Ok((file.len(), file.modified()?)))
                };
                let stamp =
                    format!("{:?}", files.iter().map(stamp).collect::<Result<Vec<_>, _>>()?);
                let model = Installed::new(&source, quant.name(), &stamp);
                self.installed.install_converted(model, |to| convert::convert(folder, quant, to))
            }
        }
    }

    fn on_hub(&self, name: &str, quant: Option<&str>) -> Result<Vec<PathBuf>> {
        if let Some(installed) =
            self.installed.matching(name, quant)?.into_iter().find(Installed::is_whole)
        {
            return Ok(installed.weights);
        }
        let repo = Repo::from_env(name)?;
        let (snapshot, selection) = match cached_selection(&repo, quant) {
            Some(cached) => cached,
            None => self.download(&repo, quant).with_context(|| format!("cannot get {name}"))?,
        };
        let sources: Vec<_> = selection.files().iter().map(|file| snapshot.join(file)).collect();
        match selection {
            Selection::Gguf { quant, .. } => {
                let model = Installed {
                    weights: sources.clone(),
                    sources,
                    ..Installed::new(name, &quant, "")
                };
                self.installed.record(&model).map(|()| model.weights)
            }
            Selection::Safetensors { quant, .. } => {
                let model = Installed { sources, ..Installed::new(name, quant.name(), "") };
                self.installed.install_converted(model, |to| convert::convert(&snapshot, quant, to))
            }
        }
    }

    fn download(&self, repo: &Repo, quant: Option<&str>) -> Result<(PathBuf, Selection)> {
        let listing = repo.list()?;
        let names: Vec<_> = listing.files.iter().map(|file| file.path.clone()).collect();
        let selection = select::choose(&names, quant)?;
        let snapshot = repo.snapshot(&listing.commit);
        let wanted = listing.files.iter().filter(|file| selection.files().contains(&file.path));
        let (weights, descriptions): (Vec<_>, Vec<_>) =
            wanted.partition(|file| select::is_weights(&file.path));
        let fetch = |file| {
            download::fetch(repo, &listing.commit, file, |blob| self.installed.note_download(blob))
        };
        descriptions.into_iter().try_for_each(fetch)?;
        if let Selection::Safetensors { .. } = selection {
            // Refuse before the gigabytes, not after them.
            convert::check(&snapshot)?;
        }
        weights.into_iter().try_for_each(fetch)?;
        repo.set_main(&listing.commit)?;
        Ok((snapshot, selection))
    }
}

/// The model, if another program has already put all of it in the Hugging Face cache.
fn cached_selection(repo: &Repo, quant: Option<&str>) -> Option<(PathBuf, Selection)> {
    let snapshot = repo.main_snapshot()?;
    let selection = select::choose(&list_files(&snapshot).ok()?, quant).ok()?;
    Some((snapshot, selection))
}

fn split_quant(typed: &str) -> (&str, Option<&str>) {
    match typed.rsplit_once(':') {
        Some((name, quant)) if !quant.contains('/') => (name, Some(quant)),
        _ => (typed, None),
    }
}

fn local_parts(path: &Path) -> Result<Vec<PathBuf>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        !name.ends_with(".safetensors"),
        "to convert {name}, give the folder that holds it and its config.json"
    );
    let parts: Vec<_> = select::parts(&name).iter().map(|part| path.with_file_name(part)).collect();
    match parts.iter().find(|part| !part.is_file()) {
        Some(missing) => bail!("a part of this split model is missing: {}", missing.display()),
        None => Ok(parts),
    }
}

/// The files in a folder and in its subfolders, where publishers put each large quant.
fn list_files(folder: &Path) -> Result<Vec<String>> {
    let entries = |folder: &Path| {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()
    };
    let mut paths = entries(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let nested: Vec<_> = paths.iter().flat_map(|path| entries(path).unwrap_or_default()).collect();
    paths.extend(nested);
    let relative = |path: &PathBuf| Some(path.strip_prefix(folder).ok()?.to_str()?.to_owned());
    let mut files: Vec<_> =
        paths.iter().filter(|path| path.is_file()).filter_map(relative).collect();
    files.sort();
    Ok(files)
}
