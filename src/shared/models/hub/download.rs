//! Brings one file into the Hugging Face cache: resumed if it was cut short, and checked.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tracing::{info, warn};

use super::client::Refusal;
use super::{RemoteFile, Repo};
use crate::shared::{files, progress};

/// Attempts in a row that bring no new byte.
const PATIENCE: u32 = 3;

/// Hears of each blob that a download has put into the cache, and of the bytes on their way.
pub trait Witness {
    fn has_downloaded(&self, hash: &str) -> Result<()>;
    /// An error ends the download.
    fn sees(&self, file: &RemoteFile, held: u64) -> Result<()>;
}

/// The bytes that `fetch` would add to the disk.
pub fn missing_bytes(repo: &Repo, file: &RemoteFile) -> u64 {
    let blob = repo.cache.blob(file.hash());
    let held = fs::metadata(&blob).or_else(|_| fs::metadata(blob.with_extension("incomplete")));
    file.size.saturating_sub(held.map_or(0, |held| held.len()))
}

pub fn fetch(repo: &Repo, file: &RemoteFile, witness: &impl Witness) -> Result<()> {
    let blob = repo.cache.blob(file.hash());
    let _lock = repo.cache.lock(file.hash())?;
    if !fs::metadata(&blob).is_ok_and(|blob| blob.len() == file.size) {
        let partial = blob.with_extension("incomplete");
        files::create_parent(&blob)?;
        complete(repo, file, &partial, witness)
            .with_context(|| format!("cannot download {}", file.path))?;
        if !matches_hash(&partial, file)? {
            fs::remove_file(&partial)?;
            bail!("{} arrived with the wrong checksum and was deleted; try again", file.path);
        }
        fs::rename(partial, &blob)?;
        witness.has_downloaded(file.hash())?;
    }
    repo.cache.link(&repo.commit, &file.path, file.hash())
}

/// Writes some of a file, and leaves the cache alone.
pub fn copy(repo: &Repo, file: &RemoteFile, bytes: Range<u64>, to: &mut impl Write) -> Result<()> {
    let Range { start, end } = bytes;
    let response = repo.open(&file.path, Some(bytes))?;
    let unwanted = if response.status() == 206 { 0 } else { start };
    let mut body = response.into_body().into_reader();
    io::copy(&mut (&mut body).take(unwanted), &mut io::sink())?;
    let copied = io::copy(&mut body.take(end - start), to)?;
    ensure!(copied == end - start, "the hub sent too little of {}", file.path);
    Ok(())
}

fn complete(repo: &Repo, file: &RemoteFile, partial: &Path, witness: &impl Witness) -> Result<()> {
    let partial = File::options().create(true).append(true).open(partial)?;
    let mut furthest = partial.metadata()?.len();
    let mut fruitless = 0;
    if file.lfs.is_some() {
        let resumed =
            if furthest > 0 { format!(", from {}", ByteSize(furthest)) } else { String::new() };
        info!("downloading {} ({}{resumed})", file.path, ByteSize(file.size));
    }
    loop {
        let Err(error) = append(repo, file, &partial, witness) else { return Ok(()) };
        let held = partial.metadata()?.len();
        witness.sees(file, held)?;
        (furthest, fruitless) = if held > furthest { (held, 0) } else { (furthest, fruitless + 1) };
        let kind = error.downcast_ref().map(io::Error::kind);
        let is_full = matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded));
        if fruitless == PATIENCE || is_full || error.is::<Refusal>() {
            return Err(error);
        }
        warn!("{error:#}; resuming {} from {}", file.path, ByteSize(held));
        std::thread::sleep(Duration::from_millis(500) * fruitless);
    }
}

fn append(
    repo: &Repo,
    file: &RemoteFile,
    mut partial: &File,
    witness: &impl Witness,
) -> Result<()> {
    const PIECE: u64 = 4 << 20;
    let mut held = partial.metadata()?.len();
    if held >= file.size {
        return Ok(());
    }
    let response = repo.open(&file.path, (held > 0).then_some(held..u64::MAX))?;
    if response.status() != 206 {
        partial.set_len(0)?;
        held = 0;
    }
    let bar = progress::bytes(&file.path, file.size).with_position(held);
    bar.reset_eta();
    let body = bar.wrap_read(response.into_body().into_reader()).take(file.size - held);
    let mut body = io::BufReader::with_capacity(1 << 20, body);
    while let copied @ 1.. = io::copy(&mut (&mut body).take(PIECE), &mut partial)? {
        held += copied;
        witness.sees(file, held)?;
    }
    ensure!(held == file.size, "the hub sent {held} of {} bytes", file.size);
    Ok(())
}

fn matches_hash(path: &Path, file: &RemoteFile) -> Result<bool> {
    let content = File::open(path)?;
    let hash = match file.lfs {
        Some(_) => digest(Sha256::new(), content)?,
        None => {
            let header = format!("blob {}\0", content.metadata()?.len());
            digest(Sha1::new_with_prefix(header), content)?
        }
    };
    Ok(hash.eq_ignore_ascii_case(file.hash()))
}

/// A piece at a time, since a file may be larger than the RAM.
fn digest(mut hasher: impl Digest, mut content: File) -> io::Result<String> {
    let mut piece = vec![0; 1 << 20];
    while let read @ 1.. = content.read(&mut piece)? {
        hasher.update(&piece[..read]);
    }
    Ok(hex::encode(hasher.finalize()))
}
