//! Brings a model from the hub or from a local folder or file to where it can be loaded.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use bytesize::ByteSize;
use tracing::{info, warn};

use super::convert::{self, Quant};
use super::hub::download::{self, Witness};
use super::hub::{self, CachedRepo, Reference, RemoteFile, Repo};
use super::installed::{Installed, ModelsFolder};
use super::select::{self, Selection};
use super::{elsewhere, hollow};
use crate::shared::device;

/// What to do about a model that is not here.
#[derive(Clone, Copy)]
pub enum Fetching<'a> {
    Nothing,
    /// Writes hollow files into this folder, which can be planned with but not run.
    Headers(&'a Path),
    Missing,
    /// Also replaces a model that has changed on the hub.
    Latest(&'a dyn Fn(Progress) -> Result<()>),
}

pub struct Progress<'a> {
    pub hash: &'a str,
    pub held: u64,
    pub total: u64,
}

pub struct Fetcher<'a> {
    pub installed: &'a ModelsFolder,
    pub fetching: Fetching<'a>,
}

impl Fetcher<'_> {
    pub fn in_folder(&self, folder: &Path, quant: Option<&str>) -> Result<Vec<PathBuf>> {
        let source = folder.to_string_lossy();
        match select::in_folder(folder, quant).with_context(|| format!("cannot use {source}"))? {
            Selection::Gguf { files, .. } => {
                Ok(files.iter().map(|file| folder.join(file)).collect())
            }
            Selection::Unconverted { files, quant } => {
                let stamp = |file: &String| {
                    fs::metadata(folder.join(file))
                        .and_then(|file| Ok((file.len(), file.modified()?)))
                };
                let stamps = files.iter().map(stamp).collect::<Result<Vec<_>, _>>()?;
                let first =
                    files.iter().zip(&stamps).filter(|(file, _)| select::is_in_first_stamps(file));
                let first = format!("{:?}", Vec::from_iter(first.map(|(_, stamp)| stamp)));
                let model = Installed::new(&source, quant.name(), &format!("{stamps:?}"));
                self.installed.restamp(
                    &model,
                    &first,
                    stamps.iter().map(|&(_, modified)| modified).max(),
                )?;
                self.convert(model, &select::origin(folder, &files), quant)
            }
        }
    }

    pub fn of_pytorch(&self, file: &Path, quant: Option<&str>) -> Result<Vec<PathBuf>> {
        let source = file.to_string_lossy();
        if !file.exists() {
            let kept =
                self.installed.matching(&source, quant)?.into_iter().find(Installed::is_whole);
            return Ok(kept.with_context(|| format!("there is no {source} to convert"))?.weights);
        }
        let quant = quant.map_or(Ok(Quant::Q8_0), Quant::parse)?;
        let state = fs::metadata(file)?;
        let stamp = format!("{:?}", (state.len(), state.modified()?));
        self.convert(Installed::new(&source, quant.name(), &stamp), file, quant)
    }

    pub fn on_hub(&self, reference: &Reference) -> Result<Vec<PathBuf>> {
        let source = reference.source();
        let quant = reference.quant.as_deref();
        let updates = matches!(self.fetching, Fetching::Latest(_)) && !hub::is_offline();
        match self.installed.matching(&source, quant)?.into_iter().find(Installed::is_whole) {
            Some(installed) if updates => return self.update(reference, installed),
            Some(installed) => return Ok(installed.weights),
            None => {}
        }
        if let Some(theirs) = elsewhere::copy_of(reference) {
            return Ok(theirs);
        }
        // Another program may have put all of it into the Hugging Face cache.
        let snapshot = CachedRepo::of(&reference.repo)?.snapshot_of(&reference.revision);
        let cached = snapshot
            .and_then(|snapshot| Some((select::in_folder(&snapshot, quant).ok()?, snapshot)));
        let listed = match (self.fetching, &cached) {
            (_, Some(_)) if !updates => None,
            (Fetching::Nothing, _) => bail!("{source} has not been pulled"),
            (_, Some(_)) => {
                Repo::list(reference).inspect_err(|error| warn_unchecked(&source, error)).ok()
            }
            (_, None) => {
                Some(Repo::list(reference).with_context(|| format!("cannot get {source}"))?)
            }
        };
        let Some(repo) = listed else {
            let (selection, snapshot) =
                cached.context("the hub is asked unless there is a copy")?;
            return self.install(&source, &snapshot, selection);
        };
        let fetched = choose(&repo, quant).and_then(|selection| match self.fetching {
            Fetching::Headers(folder) => hollow::of_repo(&repo, &selection, folder),
            _ => self.download(reference, &repo, selection),
        });
        fetched.with_context(|| format!("cannot get {source}"))
    }

    fn update(&self, reference: &Reference, installed: Installed) -> Result<Vec<PathBuf>> {
        let source = reference.source();
        let latest = Repo::list(reference).and_then(|repo| {
            // Another file may have come that suits the quant's name better, but is another model.
            let same = |link: &PathBuf| Some(repo.file_at(link)?.path.clone());
            let selection = match installed.weights.iter().map(same).collect() {
                Some(files) => Selection::Gguf { files, quant: installed.quant.clone() },
                None => choose(&repo, Some(&installed.quant))?,
            };
            Ok((repo, selection))
        });
        let (repo, selection) = match latest {
            Ok(latest) => latest,
            Err(error) => {
                warn_unchecked(&source, &error);
                return Ok(installed.weights);
            }
        };
        let is_known = |file: &String| installed.sources.iter().any(|link| link.ends_with(file));
        let is_current = installed.sources.iter().all(|link| repo.is_current(link))
            && selection.files().iter().filter(|file| select::is_weights(file)).all(is_known);
        info!("{source} {}", if is_current { "is up to date" } else { "has changed on the hub" });
        // A GGUF moves to the latest commit all the same, where other programs look for it.
        if is_current && matches!(selection, Selection::Unconverted { .. }) {
            return Ok(installed.weights);
        }
        self.download(reference, &repo, selection)
            .with_context(|| format!("cannot update {source}"))
    }

    fn download(
        &self,
        reference: &Reference,
        repo: &Repo,
        selection: Selection,
    ) -> Result<Vec<PathBuf>> {
        let projector = selection.projector(&repo.names()).cloned();
        let wanted = repo.files.iter().filter(|file| {
            selection.files().iter().chain(&projector).any(|path| *path == file.path)
        });
        let (weights, descriptions): (Vec<_>, Vec<_>) =
            wanted.partition(|file| select::is_weights(&file.path));
        descriptions.iter().try_for_each(|file| download::fetch(repo, file, self))?;
        // Refuse before the gigabytes, not after them.
        let converted = match &selection {
            Selection::Unconverted { files, quant } => {
                convert::disk_bytes(&select::origin(&repo.snapshot(), files), *quant)?
            }
            Selection::Gguf { .. } => 0,
        };
        let missing = weights.iter().map(|file| download::missing_bytes(repo, file));
        let missing = missing.fold(0, u64::saturating_add);
        check_room(&[(&repo.cache.folder, missing), (&self.installed.folder, converted)])?;
        weights.iter().try_for_each(|file| download::fetch(repo, file, self))?;
        repo.cache.set_ref(&reference.revision, &repo.commit)?;
        self.install(&reference.source(), &repo.snapshot(), selection)
    }

    fn install(&self, source: &str, snapshot: &Path, selection: Selection) -> Result<Vec<PathBuf>> {
        let weights: Vec<_> = selection.files().iter().map(|file| snapshot.join(file)).collect();
        let projector =
            selection.projector(&select::list(snapshot)?).map(|file| snapshot.join(file));
        let sources: Vec<_> = weights.iter().cloned().chain(projector).collect();
        let only_looks = matches!(self.fetching, Fetching::Nothing | Fetching::Headers(_));
        let is_recorded = |known: &Installed| known.source == source && known.sources == sources;
        match selection {
            Selection::Gguf { .. }
                if only_looks || self.installed.all()?.iter().any(is_recorded) =>
            {
                Ok(weights)
            }
            Selection::Gguf { quant, .. } => self.installed.record(Installed {
                weights,
                sources,
                ..Installed::new(source, &quant, "")
            }),
            Selection::Unconverted { files, quant } => {
                let commit = snapshot.file_name().unwrap_or_default().to_string_lossy();
                let model = Installed { sources, ..Installed::new(source, quant.name(), &commit) };
                self.convert(model, &select::origin(snapshot, &files), quant)
            }
        }
    }

    fn convert(&self, model: Installed, origin: &Path, quant: Quant) -> Result<Vec<PathBuf>> {
        match (self.installed.converted(&model)?, self.fetching) {
            (Some(weights), _) => Ok(weights),
            (None, Fetching::Nothing) => bail!("{} has not been converted; pull it", model.source),
            (None, Fetching::Headers(into)) => hollow::of_unconverted(origin, quant, into),
            (None, _) => {
                self.installed.install_converted(model, |to| convert::convert(origin, quant, to))
            }
        }
    }
}

impl Witness for Fetcher<'_> {
    fn has_downloaded(&self, hash: &str) -> Result<()> {
        self.installed.note_download(hash)
    }

    fn sees(&self, file: &RemoteFile, held: u64) -> Result<()> {
        let Fetching::Latest(report) = self.fetching else { return Ok(()) };
        report(Progress { hash: file.hash(), held, total: file.size })
    }
}

fn warn_unchecked(source: &str, error: &anyhow::Error) {
    warn!("{source} is used as it is here, since it cannot be checked for changes: {error:#}");
}

fn choose(repo: &Repo, quant: Option<&str>) -> Result<Selection> {
    select::choose(&repo.names(), quant, &|path| {
        Ok(String::from_utf8(hollow::small_file(repo, path)?)?)
    })
}

/// Folders on one disk share its room.
fn check_room(needs: &[(&Path, u64)]) -> Result<()> {
    let disk = |folder: &Path| folder.ancestors().find_map(|up| Some(up.metadata().ok()?.dev()));
    for &(folder, _) in needs {
        let sharing = needs.iter().filter(|(other, _)| disk(other) == disk(folder));
        let needed = sharing.fold(0, |sum, &(_, bytes)| bytes.saturating_add(sum));
        if let Some(free) = device::free_disk_bytes(folder).filter(|&free| free < needed) {
            bail!(
                "it needs {} of disk space, but {} has only {} free; make room, or set HF_HOME and LONGWICK_HOME to another disk",
                ByteSize(needed),
                folder.display(),
                ByteSize(free)
            );
        }
    }
    Ok(())
}
