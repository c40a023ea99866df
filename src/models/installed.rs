//! The models that longwick has fetched or converted: a JSON record each, beside the conversions.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::select;
use crate::files;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Installed {
    /// `owner/repo`, or a folder.
    pub source: String,
    pub quant: String,
    /// Changes when a folder's files do.
    pub stamp: String,
    pub weights: Vec<PathBuf>,
    /// The files in the Hugging Face cache that it is, or was made from.
    pub sources: Vec<PathBuf>,
}

impl Installed {
    pub fn new(source: &str, quant: &str, stamp: &str) -> Self {
        Self {
            source: source.into(),
            quant: quant.into(),
            stamp: stamp.into(),
            weights: vec![],
            sources: vec![],
        }
    }

    pub fn is_head(&self) -> bool {
        self.quant == select::HEAD
    }

    pub fn is_whole(&self) -> bool {
        self.weights.iter().all(|part| part.is_file())
    }

    pub fn bytes(&self) -> u64 {
        self.weights.iter().filter_map(|part| fs::metadata(part).ok()).map(|part| part.len()).sum()
    }
}

pub struct ModelsFolder {
    folder: PathBuf,
}

impl ModelsFolder {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned() }
    }

    pub fn all(&self) -> Result<Vec<Installed>> {
        let mut all = Vec::new();
        if !self.folder.exists() {
            return Ok(all);
        }
        for entry in fs::read_dir(&self.folder)
            .with_context(|| format!("cannot read {}", self.folder.display()))?
        {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                match files::read_json(&path) {
                    Ok(installed) => all.push(installed),
                    Err(error) => warn!("skipping a record: {error:#}"),
                }
            }
        }
        all.sort_by_key(|model: &Installed| (model.source.clone(), model.quant.clone()));
        Ok(all)
    }

    /// The hub ignores letter case, and so does this.
    pub fn matching(&self, source: &str, quant: Option<&str>) -> Result<Vec<Installed>> {
        let mut all = self.all()?;
        all.retain(|model| {
            let same_source = if source.starts_with('/') {
                model.source == source
            } else {
                model.source.eq_ignore_ascii_case(source)
            };
            same_source
                && quant.map_or(!model.is_head(), |quant| model.quant.eq_ignore_ascii_case(quant))
        });
        Ok(all)
    }

    pub fn record(&self, model: &Installed) -> Result<()> {
        files::write_json(&self.path(model, "json"), model)
    }

    /// Has `convert` write the model, unless that has been done from the same files.
    pub fn install_converted(
        &self,
        mut model: Installed,
        convert: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Vec<PathBuf>> {
        let _lock = files::lock(&self.folder.join("converting.lock"))?;
        let done = self.matching(&model.source, Some(&model.quant))?;
        if let Some(done) =
            done.into_iter().find(|done| done.stamp == model.stamp && done.is_whole())
        {
            return Ok(done.weights);
        }
        // One name under the lock, so that the next conversion replaces what a killed one left.
        let staged = self.folder.join("converting.part");
        convert(&staged).inspect_err(|_| _ = fs::remove_file(&staged))?;
        model.weights = vec![self.path(&model, "gguf")];
        fs::rename(staged, &model.weights[0])?;
        self.record(&model).map(|()| model.weights)
    }

    /// Marks a blob as ours to delete. The rest of the Hugging Face cache is other programs'.
    pub fn note_download(&self, blob: &Path) -> Result<()> {
        let note = self.note_path(blob);
        files::create_parent(&note)?;
        Ok(fs::write(note, "")?)
    }

    /// Deletes a model's conversion, and the downloads that no other model uses. Returns the bytes.
    pub fn remove(&self, model: &Installed) -> Result<u64> {
        files::remove_if_present(&self.path(model, "json"))?;
        let others = self.all()?.into_iter().flat_map(|other| other.sources);
        let in_use: Vec<_> = others.filter_map(|source| source.canonicalize().ok()).collect();
        let mut doomed = vec![self.path(model, "gguf")];
        for link in &model.sources {
            let blob = link
                .canonicalize()
                .ok()
                .filter(|blob| self.note_path(blob).exists() && !in_use.contains(blob));
            doomed.extend(
                blob.into_iter().flat_map(|blob| [link.clone(), self.note_path(&blob), blob]),
            );
        }
        let sizes = doomed.iter().filter_map(|path| fs::symlink_metadata(path).ok());
        let freed = sizes.filter(fs::Metadata::is_file).map(|file| file.len()).sum();
        doomed.iter().try_for_each(|path| files::remove_if_present(path))?;
        Ok(freed)
    }

    fn note_path(&self, blob: &Path) -> PathBuf {
        self.folder.join("downloaded").join(blob.file_name().unwrap_or_default())
    }

    fn path(&self, model: &Installed, extension: &str) -> PathBuf {
        let name = model.source.rsplit('/').next().unwrap_or_default();
        let distinct = blake3::hash(model.source.as_bytes()).to_hex();
        self.folder.join(format!("{name}-{}-{distinct:.8}.{extension}", model.quant))
    }
}
