//! A repository's folder in the cache that Hugging Face's programs share.
//!
//! `blobs/` holds each file under its hash, `snapshots/COMMIT/` links to those under their names, and
//! `refs/` says which commit a branch is at. The others give up on a folder in which a link or a ref
//! leads nowhere.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::client::{home, path_in};
use super::is_hash;
use crate::shared::files;

pub struct CachedRepo {
    pub folder: PathBuf,
}

impl CachedRepo {
    pub fn of(repo: &str) -> Result<Self> {
        let cache = path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"));
        let cache = std::path::absolute(cache.unwrap_or_else(|| home().join("hub")))?;
        Ok(Self { folder: cache.join(format!("models--{}", repo.replace('/', "--"))) })
    }

    /// The repository in which a link lies, and the snapshot.
    pub fn holding(link: &Path) -> Option<(Self, &Path)> {
        let is_snapshot =
            |folder: &&Path| folder.parent().is_some_and(|up| up.ends_with("snapshots"));
        let snapshot = link.ancestors().find(is_snapshot)?;
        Some((Self { folder: snapshot.parent()?.parent()?.to_owned() }, snapshot))
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// Waits for other programs that fetch the same file.
    pub fn lock(&self, hash: &str) -> Result<fs::File> {
        fs::create_dir_all(self.folder.join("snapshots"))?;
        let locks =
            self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        files::lock(&locks.join(format!("{hash}.lock")))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn snapshot_of(&self, revision: &str) -> Option<PathBuf> {
        if is_hash(revision) {
            return Some(self.snapshot(revision));
        }
        Some(
            self.snapshot(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim()),
        )
    }

    pub fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if revision != commit {
            let path = self.folder.join("refs").join(revision);
            files::create_parent(&path)?;
            fs::write(path, commit)?;
        }
        Ok(())
    }

    pub fn link(&self, commit: &str, path: &str, hash: &str) -> Result<()> {
        let link = self.snapshot(commit).join(path);
        files::create_parent(&link)?;
        files::remove_if_present(&link)?;
        let up = "../".repeat(2 + path.matches('/').count());
        Ok(std::os::unix::fs::symlink(format!("{up}blobs/{hash}"), link)?)
    }

    /// Deletes a link, and its blob if that was the last. Returns the bytes that this has freed.
    pub fn unlink(&self, link: &Path, hash: &str) -> Result<Option<u64>> {
        let _lock = self.lock(hash)?;
        let snapshots = self.folder.join("snapshots");
        fs::remove_file(link)?;
        let emptied = link.ancestors().skip(1).take_while(|&folder| folder != snapshots);
        emptied.for_each(|folder| _ = fs::remove_dir(folder));
        for branch in files::walk(&self.folder.join("refs"), usize::MAX) {
            if !self.snapshot(fs::read_to_string(&branch)?.trim()).exists() {
                fs::remove_file(branch)?;
            }
        }
        let links = files::walk(&snapshots, usize::MAX);
        if links.iter().any(|other| linked_hash(other).as_deref() == Some(hash)) {
            return Ok(None);
        }
        let blob = fs::symlink_metadata(self.blob(hash)).ok().filter(fs::Metadata::is_file);
        files::remove_if_present(&self.blob(hash))?;
        if links.is_empty() && fs::remove_dir(self.folder.join("blobs")).is_ok() {
            fs::remove_dir_all(&self.folder)?;
        }
        Ok(Some(blob.map_or(0, |blob| blob.len())))
    }
}

pub fn linked_hash(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned())
}
