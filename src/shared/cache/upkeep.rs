//! Work on the whole store: mending it after damage or a crash, checking it, and emptying it.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::time::SystemTime;

use anyhow::{Context as _, Result};
use rusqlite::ErrorCode;
use tracing::warn;

use super::eviction::Newcomer;
use super::file::{Entry, Header, ReadError};
use super::index::Index;
use super::key::Key;
use super::removals::Removed;
use super::store::{Store, on_disk, private_file};
use crate::shared::files::remove_if_present;
use crate::shared::protocol::Label;

#[derive(Debug, Default)]
pub struct Verdict {
    pub checked: usize,
    /// Damaged entries, and an index that had to be rebuilt.
    pub faults: usize,
}

impl Store {
    /// Makes the index agree with the files, and the folder fit its cap. Returns how many faults
    /// it mended. It reads only the headers that the index lacks.
    pub fn repair(&self) -> Result<usize> {
        self.repair_holding(self.lock()?)
    }

    /// For a start, which must not wait long for another process. Returns whether it was done.
    pub fn repair_unless_locked(&self) -> Result<bool> {
        Ok(self.lock_soon()?.map(|lock| self.repair_holding(lock)).transpose()?.is_some())
    }

    fn repair_holding(&self, _lock: File) -> Result<usize> {
        remove_if_present(&self.incoming_path())?;
        let mut files = self.files()?;
        let mut faults = usize::from(self.replace_index_if_damaged(!files.is_empty())?);
        let index = self.index(true)?;
        if index.is_outdated()? {
            self.upgrade(&index)?;
        }
        index.add_scores_if_absent()?;

        for record in index.all()? {
            match files.get(&record.key) {
                Some(file) if on_disk(file.len()) == record.bytes => _ = files.remove(&record.key),
                file => {
                    let fault = if file.is_some() { "its size changed" } else { "it is missing" };
                    self.report(record.key, &fault);
                    faults += 1;
                    files.remove(&record.key);
                    index.remove(record.key)?;
                    remove_if_present(&self.path(record.key))?;
                }
            }
        }
        for (key, file) in files {
            match self.read_header(key) {
                Ok(header) => {
                    let used = file.modified().unwrap_or_else(|_| SystemTime::now());
                    index.insert(&header, on_disk(file.len()), used)?;
                }
                // It may well be sound, and the next repair may adopt it.
                Err(ReadError::Unreadable(error)) => {
                    warn!("cannot read {}: {error}", self.path(key).display())
                }
                Err(fault) => {
                    self.report(key, &fault);
                    faults += 1;
                    remove_if_present(&self.path(key))?;
                }
            }
        }
        let orphans = remove_orphans(&index)?;
        self.commit_removal(index, &orphans)?;
        self.make_room(Newcomer::default())?;
        Ok(faults)
    }

    /// Reads every entry against its checksum, and removes those that fail.
    pub fn verify(&self) -> Result<Verdict> {
        let mut verdict = Verdict { checked: 0, faults: self.repair()? };
        for key in self.files()?.into_keys().filter(|&key| self.path(key).exists()) {
            verdict.checked += 1;
            let path = self.path(key);
            match Entry::open(&path).and_then(Entry::verified_payload) {
                Ok(_) => {}
                Err(ReadError::Unreadable(error)) => {
                    return Err(error).with_context(|| format!("cannot read {}", path.display()));
                }
                Err(fault) => {
                    self.report(key, &fault);
                    verdict.faults += 1;
                    self.discard(key)?;
                }
            }
        }
        Ok(verdict)
    }

    /// Removes every entry, the responses, and the index, which holds tokens too. Returns the bytes freed.
    pub fn clear(&self) -> Result<u64> {
        let _lock = self.lock()?;
        let files = self.files()?;
        let written = self.written_bytes().unwrap_or(0);
        files.keys().try_for_each(|&key| remove_if_present(&self.path(key)))?;
        self.new_index()?;
        self.announce_removal(&[Removed::Everything])?;
        let responses = self.responses().clear()?;
        let index = self.index(true)?;
        index.count_written(written).and_then(|()| index.commit())?;
        Ok(files.values().map(|file| on_disk(file.len())).sum::<u64>() + responses)
    }

    /// An earlier release may have rebuilt the index, and left out whose each entry is.
    fn upgrade(&self, index: &Index) -> Result<()> {
        self.responses().move_from(index)?;
        index.upgrade()?;
        for record in index.all()? {
            let header = self.read_header(record.key).ok();
            if let Some(header) = header.filter(|header| header.label != Label::default()) {
                index.remove(record.key)?;
                index.insert(&header, record.bytes, SystemTime::now())?;
            }
        }
        Ok(())
    }

    fn report(&self, key: Key, fault: &dyn std::fmt::Display) {
        warn!("dropping the corrupt cache entry {}: {fault:#}", self.path(key).display());
    }

    fn replace_index_if_damaged(&self, has_entries: bool) -> Result<bool> {
        let is_new = !has_entries && !self.index_path().exists();
        let fault = self.index(false).and_then(|index| index.all().and(index.fault()));
        let fault = match fault {
            Ok(None) => return Ok(false),
            Ok(Some(fault)) => fault,
            Err(error) if is_passing(&error) => return Err(error.into()),
            Err(error) => error.to_string(),
        };
        if !is_new {
            warn!("rebuilding the corrupt cache index {}: {fault}", self.index_path().display());
        }
        self.new_index()?;
        Ok(!is_new)
    }

    fn new_index(&self) -> Result<()> {
        let fresh = self.incoming_path();
        private_file(&fresh)?;
        Index::create(&fresh)?;
        remove_if_present(&self.index_path().with_extension("sqlite-journal"))?;
        Ok(fs::rename(fresh, self.index_path())?)
    }

    fn read_header(&self, key: Key) -> Result<Header, ReadError> {
        let header = Entry::open(&self.path(key))?.header;
        let is_sound = header.key() == key && header.is_consistent();
        is_sound.then_some(header).ok_or(ReadError::Corrupt("its header is damaged"))
    }

    /// The entries in the folder. Files with other names are not ours, and are left alone.
    fn files(&self) -> io::Result<HashMap<Key, fs::Metadata>> {
        let mut files = HashMap::new();
        for file in fs::read_dir(&self.folder)? {
            let file = file?;
            let name = file.file_name();
            let stem = name.to_str().and_then(|name| name.strip_suffix(".kv"));
            let key = stem.and_then(|stem| Key::try_from(stem.to_owned()).ok());
            match (key, file.metadata()) {
                (Some(key), Ok(metadata)) => _ = files.insert(key, metadata),
                (Some(_), Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(files)
    }
}

/// Whether the error says nothing about the index itself.
fn is_passing(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseBusy | ErrorCode::OutOfMemory))
}

/// Removes the records that no chain of blocks leads to.
fn remove_orphans(index: &Index) -> Result<Vec<Key>> {
    let mut reachable = HashSet::new();
    let mut orphans = Vec::new();
    for record in index.all()? {
        if record.parent.map_or(record.start == 0, |parent| reachable.contains(&parent)) {
            reachable.insert(record.key);
        } else {
            index.remove(record.key)?;
            orphans.push(record.key);
        }
    }
    Ok(orphans)
}
