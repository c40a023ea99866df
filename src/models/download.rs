//! Brings one file into the Hugging Face cache: resumed if it was cut short, and checked.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tracing::{info, warn};

use super::hub::{RemoteFile, Repo};
use crate::{files, progress};

/// Attempts in a row that bring no new byte.
const PATIENCE: u32 = 3;

/// Calls `on_download` with the blob if this is what put it there.
pub fn fetch(
    repo: &Repo,
    commit: &str,
    file: &RemoteFile,
    on_download: impl Fn(&Path) -> Result<()>,
) -> Result<()> {
    let blob = repo.blob(file.hash());
    let _lock = files::lock(&repo.lock_path(file.hash()))?;
    if !fs::metadata(&blob).is_ok_and(|blob| blob.len() == file.size) {
        let partial = blob.with_extension("incomplete");
        files::create_parent(&blob)?;
        complete(repo, commit, file, &partial)
            .with_context(|| format!("cannot download {}", file.path))?;
        if !matches_hash(&partial, file)? {
            fs::remove_file(&partial)?;
            bail!("{} arrived with the wrong checksum and was deleted; try again", file.path);
        }
        fs::rename(partial, &blob)?;
        on_download(&blob)?;
    }
    let link = repo.snapshot(commit).join(&file.path);
    files::create_parent(&link)?;
    files::remove_if_present(&link)?;
    let up = "../".repeat(2 + file.path.matches('/').count());
    Ok(std::os::unix::fs::symlink(format!("{up}blobs/{}", file.hash()), link)?)
}

fn complete(repo: &Repo, commit: &str, file: &RemoteFile, partial: &Path) -> Result<()> {
    let partial = File::options().create(true).append(true).open(partial)?;
    let (mut furthest, mut fruitless) = (partial.metadata()?.len(), 0);
    if file.lfs.is_some() {
        let resumed =
            if furthest > 0 { format!(", from {}", ByteSize(furthest)) } else { String::new() };
        info!("downloading {} ({}{resumed})", file.path, ByteSize(file.size));
    }
    loop {
        let Err(error) = append(repo, commit, file, &partial) else { return Ok(()) };
        let held = partial.metadata()?.len();
        (furthest, fruitless) = if held > furthest { (held, 0) } else { (furthest, fruitless + 1) };
        if fruitless == PATIENCE {
            return Err(error);
        }
        warn!("{error:#}; resuming {} from {}", file.path, ByteSize(held));
        std::thread::sleep(Duration::from_millis(500) * fruitless);
    }
}

fn append(repo: &Repo, commit: &str, file: &RemoteFile, mut partial: &File) -> Result<()> {
    let mut held = partial.metadata()?.len();
    if held >= file.size {
        return Ok(());
    }
    let response = repo.open(commit, &file.path, held)?;
    if response.status() != 206 {
        partial.set_len(0)?;
        held = 0;
    }
    let bar = progress::bytes(&file.path, file.size).with_position(held);
    bar.reset_eta();
    let body = bar.wrap_read(response.into_body().into_reader()).take(file.size - held);
    held += io::copy(&mut io::BufReader::with_capacity(1 << 20, body), &mut partial)?;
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
