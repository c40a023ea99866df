//! The models that longwick has fetched or converted: a JSON record each, beside the conversions.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::convert::projector_of;
use super::hub::{CachedRepo, linked_hash};
use super::select;
use crate::shared::files;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Installed {
    /// `owner/repo`, with any `@revision`, or a folder.
    pub source: String,
    pub quant: String,
    /// Changes when the files that it was converted from do.
    pub stamp: String,
    pub weights: Vec<PathBuf>,
    /// The files in the Hugging Face cache that it is, or was made from.
    pub sources: Vec<PathBuf>,
    /// A name without a quant means its source's lowest, which was installed first.
    #[serde(default)]
    pub rank: u32,
}

impl Installed {
    pub fn new(source: &str, quant: &str, stamp: &str) -> Self {
        Self {
            source: source.into(),
            quant: quant.into(),
            stamp: stamp.into(),
            weights: vec![],
            sources: vec![],
            rank: 0,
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
    pub folder: PathBuf,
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
        all.sort_by_key(|model: &Installed| {
            (model.source.clone(), model.rank, model.quant.clone())
        });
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

    /// Returns its weights. What only an earlier version of it needed is deleted.
    pub fn record(&self, mut model: Installed) -> Result<Vec<PathBuf>> {
        let earlier = self.matching(&model.source, Some(&model.quant))?.pop();
        let last = self.matching(&model.source, None)?.iter().map(|other| other.rank + 1).max();
        model.rank = earlier.as_ref().map(|earlier| earlier.rank).or(last).unwrap_or(0);
        files::write_json(
            &self.path(earlier.as_ref().unwrap_or(&model), "json"),
            &Installed {
                source: earlier.as_ref().unwrap_or(&model).source.clone(),
                ..model.clone()
            },
        )?;
        if let Some(earlier) = earlier {
            self.release(&earlier)?;
        }
        Ok(model.weights)
    }

    /// Its weights, if it has been converted from the same files.
    pub fn converted(&self, model: &Installed) -> Result<Option<Vec<PathBuf>>> {
        let mut done = self.matching(&model.source, Some(&model.quant))?.into_iter();
        Ok(done.find(|done| done.stamp == model.stamp && done.is_whole()).map(|done| done.weights))
    }

    /// Migrates a record whose `earlier` stamp left some files out, if it was converted after the
    /// `latest` change to any of them.
    pub fn restamp(
        &self,
        model: &Installed,
        earlier: &str,
        latest: Option<SystemTime>,
    ) -> Result<()> {
        for known in self.matching(&model.source, Some(&model.quant))? {
            let converted =
                known.weights.first().and_then(|file| file.metadata().ok()?.modified().ok());
            if known.stamp == earlier && known.stamp != model.stamp && converted >= latest {
                self.record(Installed { stamp: model.stamp.clone(), ..known })?;
            }
        }
        Ok(())
    }

    /// Has `convert` write the model, unless another process has just done so.
    pub fn install_converted(
        &self,
        mut model: Installed,
        convert: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Vec<PathBuf>> {
        let _lock = files::lock(&self.folder.join("converting.lock"))?;
        if let Some(weights) = self.converted(&model)? {
            return Ok(weights);
        }
        // One name under the lock, so that the next conversion replaces what a killed one left.
        let staged = self.folder.join("converting.part");
        let projector = projector_of(&staged);
        let discard = |file: &Path| _ = fs::remove_file(file);
        discard(&projector);
        convert(&staged)
            .inspect_err(|_| [&staged, &projector].into_iter().for_each(|file| discard(file)))?;
        model.weights = vec![self.path(&model, "gguf")];
        if projector.exists() {
            fs::rename(projector, projector_of(&model.weights[0]))?;
        }
        fs::rename(staged, &model.weights[0])?;
        self.record(model)
    }

    /// Marks a blob as ours to delete. The rest of the Hugging Face cache is other programs'.
    pub fn note_download(&self, hash: &str) -> Result<()> {
        let note = self.note_path(hash);
        files::create_parent(&note)?;
        Ok(fs::write(note, "")?)
    }

    /// Returns the bytes that are freed.
    pub fn remove(&self, model: &Installed) -> Result<u64> {
        files::remove_if_present(&self.path(model, "json"))?;
        self.release(model)
    }

    /// Deletes a model's conversion and its downloads, but for those that a record still names.
    fn release(&self, model: &Installed) -> Result<u64> {
        let records = self.all()?.into_iter();
        let in_use: Vec<_> =
            records.flat_map(|other| [other.weights, other.sources].concat()).collect();
        let conversion = self.path(model, "gguf");
        let mut freed = 0;
        for file in [&conversion, &projector_of(&conversion)]
            .into_iter()
            .filter(|_| !in_use.contains(&conversion))
        {
            freed += fs::metadata(file).map_or(0, |file| file.len());
            files::remove_if_present(file)?;
        }
        for link in model.sources.iter().filter(|link| !in_use.contains(link)) {
            let ours = linked_hash(link).filter(|hash| self.note_path(hash).exists());
            if let Some((hash, (repo, _))) = ours.zip(CachedRepo::holding(link))
                && let Some(bytes) = repo.unlink(link, &hash)?
            {
                files::remove_if_present(&self.note_path(&hash))?;
                freed += bytes;
            }
        }
        Ok(freed)
    }

    fn note_path(&self, hash: &str) -> PathBuf {
        self.folder.join("downloaded").join(hash)
    }

    fn path(&self, model: &Installed, extension: &str) -> PathBuf {
        let name = model.source.rsplit('/').next().unwrap_or_default();
        let distinct = blake3::hash(model.source.as_bytes()).to_hex();
        self.folder.join(format!("{name}-{}-{distinct:.8}.{extension}", model.quant))
    }
}
