//! Notices when the model's file is written to. Its weights are mapped, so they change with it.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use crate::shared::cache::{Key, Store, content_hash, hash_file};

/// Without a prompt cache, nothing else has to read all of a file, and only a small one is hashed.
const QUICKLY_HASHED: u64 = 256 << 20;

pub struct Weights(Vec<Watched>);

struct Watched {
    path: PathBuf,
    file: File,
    /// When its bytes were last known to be the ones that were loaded.
    seen: Mutex<Metadata>,
    hash: OnceLock<Key>,
}

impl Weights {
    /// For before they are read. A file that cannot be opened is left for the load to report.
    pub fn watch(paths: &[PathBuf]) -> Self {
        let open = |path: &PathBuf| {
            let file = File::open(path).ok()?;
            let seen = Mutex::new(file.metadata().ok()?);
            Some(Watched { path: path.clone(), file, seen, hash: OnceLock::new() })
        };
        Self(paths.iter().filter_map(open).collect())
    }

    /// From then on, a file that has only been touched can be told from one that has been written.
    pub fn learn_hashes(&self, store: Option<&Store>) {
        for watched in &self.0 {
            let seen = watched.seen.lock().expect("nothing panics while holding it");
            let hash = match store {
                Some(store) => content_hash(store, &watched.path).ok(),
                None if seen.len() <= QUICKLY_HASHED => hash_file(&watched.file).ok(),
                None => None,
            };
            let is_as_seen =
                |now: Metadata| (now.ino(), stamps(&now)) == (seen.ino(), stamps(&seen));
            if watched.path.metadata().is_ok_and(is_as_seen)
                && let Some(hash) = hash
            {
                _ = watched.hash.set(hash);
            }
        }
    }

    /// After a change to a file's times, it waits until that has been read again.
    pub fn are_unchanged(&self) -> bool {
        self.0.iter().all(Watched::is_unchanged)
    }
}

impl Watched {
    fn is_unchanged(&self) -> bool {
        let mut seen = self.seen.lock().expect("nothing panics while holding it");
        let Ok(now) = self.file.metadata() else { return false };
        // Deleting a file, moving another over it and `chmod` explain a new time of change. A
        // program can set the time of writing back, but not that.
        let rights = |file: &Metadata| (file.nlink(), file.mode(), file.uid(), file.gid());
        let [(written, changed), (was_written, was_changed)] = [&now, &*seen].map(stamps);
        let is_explained =
            written == was_written && (changed == was_changed || rights(&now) != rights(&seen));
        let has_same_bytes =
            || self.hash.get().is_some_and(|&hash| hash_file(&self.file).ok() == Some(hash));
        let is_unchanged = now.len() == seen.len() && (is_explained || has_same_bytes());
        if is_unchanged {
            *seen = now;
        }
        is_unchanged
    }
}

/// When it was written, and when anything about it changed.
fn stamps(file: &Metadata) -> ((i64, i64), (i64, i64)) {
    ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()))
}
