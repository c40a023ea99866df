//! Notices when the model's file is written to. Its weights are mapped, so they change with it.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

pub struct Weights(Vec<(File, Metadata)>);

impl Weights {
    /// For before they are read. A file that cannot be opened is left for the load to report.
    pub fn watch(paths: &[PathBuf]) -> Self {
        let open =
            |path| File::open(path).and_then(|file| file.metadata().map(|then| (file, then))).ok();
        Self(paths.iter().filter_map(open).collect())
    }

    /// Deleting a file, or moving another over it, leaves the weights that are in use as they were.
    pub fn are_unchanged(&self) -> bool {
        let content = |file: &Metadata| (file.len(), file.mtime(), file.mtime_nsec());
        // A program can set the time of writing back, but not the time of change.
        let changed = |file: &Metadata| (file.ctime(), file.ctime_nsec());
        self.0.iter().all(|(file, then)| {
            file.metadata().is_ok_and(|now| {
                content(&now) == content(then)
                    && (changed(&now) == changed(then) || now.nlink() != then.nlink())
            })
        })
    }
}
