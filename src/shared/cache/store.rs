//! A folder of entries under one size cap, shared by every model and process.
//!
//! Whoever changes it holds its lock file; readers take no lock. A file appears by rename, after
//! room has been made for it and before its record, and goes after its record. So a crash can leave
//! a file without a record, which `repair` adopts, but never a record of half a file.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::buffers::Buffers;
use super::eviction::Newcomer;
use super::file::{self, Entry, Header, Kind, ReadError, Record, VERSION};
use super::index::{Index, Summary};
use super::key::{Chain, Key};
use super::lookup::{StoredPrefix, Tree};
use super::removals::Removals;
use super::scores::Score;
use super::storage::{Change, Storage};
use super::thinning;
use crate::shared::files::remove_if_present;
use crate::shared::protocol::{Label, Partition, Payload};

/// Room under the cap for the index's growth and its journal during one write.
const INDEX_HEADROOM: u64 = 64 * 1024;
const DISK_BLOCK: u64 = 4096;

#[derive(Clone)]
pub struct Store {
    pub(super) folder: PathBuf,
    pub cap: u64,
}

impl Store {
    /// Touches nothing yet. Each format version has its own folder inside `cache_dir`.
    pub fn new(cache_dir: &Path, cap: u64) -> Self {
        Self { folder: cache_dir.join(format!("v{VERSION}")), cap }
    }

    pub fn exists(&self) -> bool {
        self.folder.exists()
    }

    /// Returns false for an entry that lacks its parent, or room beside its ancestors.
    pub fn put(&self, header: &Header, payload: &[u8]) -> Result<bool> {
        let _lock = self.lock()?;
        if self.read_removals().cover(&header.label) {
            return Ok(true);
        }
        let index = self.index(false)?;
        // More of a window replaces less of it.
        if index.get(header.key())?.is_some_and(|held| held.start <= header.start) {
            return Ok(true);
        }
        if header.parent.map(|parent| index.get(parent)).transpose()? == Some(None) {
            return Ok(false);
        }
        drop(index);
        let bytes = on_disk(file::size(&file::encode_header(header), payload));
        let owner = Some(header.label.partition.owner);
        if !self.make_room(Newcomer { owner, bytes, parent: header.parent })? {
            return Ok(false);
        }
        self.write_file(header, payload)?;
        self.record(header, bytes).inspect_err(|_| _ = fs::remove_file(self.path(header.key())))?;
        Ok(true)
    }

    pub fn count_reuse(&self, keys: &[Key], label: &Label) -> Result<()> {
        let _lock = self.lock()?;
        let index = self.index(true)?;
        for &key in keys {
            index.get(key)?.map_or(Ok(()), |record| index.count_reuse(&record))?;
        }
        index.count_use(label)?;
        Ok(index.commit()?)
    }

    /// Notes may take a small share of the cap; beyond it, the oldest go.
    /// Returns whether there was room.
    pub fn put_note(&self, key: Key, value: &[u8], label: &Label) -> Result<bool> {
        let _lock = self.lock()?;
        let share = (self.cap / 64).min(32 << 20);
        // A note that is kept already is written again only once it is half-way out.
        if self.read_removals().cover(label)
            || self.index(false)?.has_recent_note(key, value, share / 2)?
        {
            return Ok(true);
        }
        let bytes = value.len() as u64;
        let newcomer = Newcomer { owner: Some(label.partition.owner), bytes, parent: None };
        let has_room = bytes <= share && self.make_room(newcomer)?;
        if has_room {
            let index = self.index(true)?;
            index.insert_note(key, value, label, share)?;
            index.commit()?;
        }
        Ok(has_room)
    }

    /// Removes an entry, and all that continue it.
    pub fn discard(&self, key: Key) -> Result<()> {
        let _lock = self.lock()?;
        self.discard_holding_lock(key)
    }

    pub(super) fn discard_holding_lock(&self, key: Key) -> Result<()> {
        let index = self.index(true)?;
        let mut doomed = vec![key];
        let mut next = 0;
        while let Some(&key) = doomed.get(next) {
            index.remove(key)?;
            doomed.extend(index.children(key)?.iter().map(|child| child.key));
            next += 1;
        }
        self.commit_removal(index, &doomed)
    }

    /// Of one partition, or of all.
    pub fn summaries(&self, within: Option<Partition>) -> Result<Vec<Summary>> {
        match self.exists() {
            true => self.mending(|| Ok(self.index(false)?.summaries(within)?)),
            false => Ok(Vec::new()),
        }
    }

    /// Whether anything is stored for a model file of this name.
    pub fn holds(&self, weights: &Path) -> bool {
        let label = format!("{} (", weights.file_stem().unwrap_or_default().display());
        self.summaries(None)
            .is_ok_and(|held| held.iter().any(|held| held.model.starts_with(&label)))
    }

    pub fn used_bytes(&self) -> Result<u64> {
        Ok(self.index(false)?.total_bytes()? + self.responses().bytes())
    }

    /// Of all the KV that has ever been written here.
    pub fn written_bytes(&self) -> Result<u64> {
        Ok(self.index(false)?.written_bytes()?)
    }

    /// Tries again after a repair, if the index may be what is at fault.
    pub(super) fn mending<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        attempt().or_else(|error| match error.is::<io::Error>() {
            true => Err(error),
            false => self.repair().and_then(|_| attempt()),
        })
    }

    /// Returns what it takes on the disk.
    pub(super) fn write_file(&self, header: &Header, payload: &[u8]) -> io::Result<u64> {
        let encoded = file::encode_header(header);
        let incoming = self.incoming_path();
        private_file(&incoming)
            .and_then(|file| file::write(file, &encoded, payload))
            .and_then(|()| fs::rename(&incoming, self.path(header.key())))
            .inspect_err(|_| _ = fs::remove_file(&incoming))?;
        Ok(on_disk(file::size(&encoded, payload)))
    }

    fn record(&self, header: &Header, bytes: u64) -> Result<()> {
        let index = self.index(true)?;
        index.remove(header.key())?;
        index.insert(header, bytes, SystemTime::now())?;
        let mut surplus = Vec::new();
        if let (Kind::Checkpoint | Kind::Window, Some(parent)) = (header.kind, header.parent) {
            let prefix = StoredPrefix::leading_to(&index, parent, header.end)?;
            surplus
                .extend(thinning::surplus(&prefix, header.window).iter().map(|record| record.key));
        }
        surplus.iter().try_for_each(|&key| index.remove(key))?;
        self.commit_removal(index, &surplus)
    }

    /// Evicts leaves until the newcomer fits. If it cannot, evicts nothing.
    pub(super) fn make_room(&self, newcomer: Newcomer) -> Result<bool> {
        let bytes = newcomer.bytes;
        // The last write may have used some of the headroom, which is no reason to evict now.
        let headroom = if bytes == 0 { INDEX_HEADROOM / 2 } else { INDEX_HEADROOM };
        let index_bytes = fs::metadata(self.index_path()).map_or(0, |index| index.len());
        let overhead = headroom + index_bytes + self.responses().bytes();
        let Some(room) = self.cap.saturating_sub(overhead).checked_sub(bytes) else {
            return Ok(false);
        };
        let index = self.index(true)?;
        let mut victims = Vec::new();
        while index.total_bytes()? > room {
            let Some(victim) = index.next_victim(newcomer, self.cap / 4)? else { return Ok(false) };
            index.remove(victim)?;
            victims.push(victim);
        }
        self.commit_removal(index, &victims)?;
        Ok(true)
    }

    pub(super) fn commit_removal(&self, index: Index, keys: &[Key]) -> Result<()> {
        index.commit()?;
        Ok(keys.iter().try_for_each(|&key| remove_if_present(&self.path(key)))?)
    }

    /// Held until the result is dropped, or the process dies.
    pub(super) fn lock(&self) -> io::Result<File> {
        let lock = self.create_private("lock")?;
        lock.lock().map(|()| lock)
    }

    /// For one who must not wait long. Another server holds it for some milliseconds at each write.
    pub(super) fn lock_soon(&self) -> io::Result<Option<File>> {
        let lock = self.create_private("lock")?;
        for _ in 0..50 {
            if lock.try_lock().is_ok() {
                return Ok(Some(lock));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(None)
    }

    /// Leaves a file that is there as it is.
    pub(super) fn create_private(&self, name: &str) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        File::options().append(true).create(true).mode(0o600).open(self.folder.join(name))
    }

    pub(super) fn index(&self, writes: bool) -> rusqlite::Result<Index> {
        Index::open(&self.index_path(), writes)
    }

    pub(super) fn index_path(&self) -> PathBuf {
        self.folder.join("index.sqlite")
    }

    /// One name will do, since only the holder of the lock writes.
    pub(super) fn incoming_path(&self) -> PathBuf {
        self.folder.join("incoming")
    }

    pub(super) fn path(&self, key: Key) -> PathBuf {
        self.folder.join(format!("{key}.kv"))
    }
}

impl Storage for Store {
    fn tree(&self) -> Result<Box<dyn Tree>> {
        Ok(Box::new(self.index(false)?))
    }

    fn read(&self, part: &Record, chain: &Chain, buffers: &Buffers) -> Result<Payload, ReadError> {
        let mut entry = Entry::open(&self.path(part.key))?;
        let header = &entry.header;
        let (anchor, tokens) = chain.address(part.end);
        let fits = header.anchor == anchor
            && header.tokens.starts_with(tokens)
            && header.start <= part.start;
        if !fits || header.key() != part.key {
            return Err(ReadError::Corrupt("it holds other tokens than the index says"));
        }
        match entry.payload_size() {
            Ok(size) if !part.is_checkpoint() => {
                buffers.fill(size, |payload| entry.read_verified(payload))
            }
            _ => entry.verified_payload().map(Payload::new),
        }
    }

    fn apply(&self, change: &Change) -> Result<bool> {
        self.mending(|| match change {
            Change::Put(header, payload) => self.put(header, payload),
            Change::CountReuse(keys, label) => self.count_reuse(keys, label).map(|()| true),
            Change::Note(key, value, label) => self.put_note(*key, value, label),
            Change::Scores(scores) => self.put_scores(scores),
            Change::Discard(key) => self.discard(*key).map(|()| true),
            Change::Repair => self.repair().map(|_| true),
        })
    }

    fn notes(&self, keys: &[Key]) -> Result<Vec<Option<Vec<u8>>>> {
        let index = self.index(false)?;
        keys.iter().map(|&key| Ok(index.note(key)?)).collect()
    }

    fn scores(&self, chain: &Chain, alternatives: usize) -> Result<Vec<Score>> {
        self.read_scores(chain, alternatives)
    }

    fn removals(&self) -> Removals {
        self.read_removals()
    }

    fn place(&self) -> String {
        self.folder.display().to_string()
    }
}

pub(super) fn on_disk(bytes: u64) -> u64 {
    bytes.next_multiple_of(DISK_BLOCK)
}

/// The files hold users' prompts, so only their owner may read them.
pub(super) fn private_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}
