//! Stand-ins for a model that has not been fetched: its real header, and a hole where the weights
//! would be. That is all that a plan reads.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use tracing::warn;

use super::convert::{self, Quant};
use super::hub::{RemoteFile, Repo, download};
use super::select::{self, Selection};
use crate::shared::{files, llama};

/// Of a header, a tokenizer or an index. The largest in use have about 35 MB.
const LARGEST_DESCRIPTION: u64 = 256 << 20;

pub fn of_repo(repo: &Repo, selection: &Selection, into: &Path) -> Result<Vec<PathBuf>> {
    let folder = own_folder(into)?;
    match selection {
        Selection::Gguf { files, .. } => {
            let flat = |path: &String| {
                of_gguf(
                    repo,
                    repo.file(path)?,
                    folder.join(path.rsplit('/').next().unwrap_or(path)),
                )
            };
            if let Some(Err(error)) = selection.projector(&repo.names()).map(flat) {
                warn!("its projector is not counted: {error:#}");
            }
            files.iter().map(flat).collect()
        }
        Selection::Unconverted { files, quant } => {
            for path in files.iter().filter(|path| !select::is_weights(path)) {
                files::create_parent(&folder.join(path))?;
                fs::write(folder.join(path), small_file(repo, path)?)?;
            }
            of_unconverted(&select::origin(&folder, files), *quant, into)
        }
    }
}

/// The config gives every tensor's shape, or a published Evo2's name does, so no weights are needed.
pub fn of_unconverted(origin: &Path, quant: Quant, into: &Path) -> Result<Vec<PathBuf>> {
    let path = own_folder(into)?.join("model.gguf");
    let files = [path.clone(), convert::projector_of(&path)];
    for ((header, data_bytes), path) in convert::outline(origin, quant)?.into_iter().zip(files) {
        let mut hollow = File::create(path)?;
        hollow.write_all(&header)?;
        hollow.set_len(header.len() as u64 + data_bytes)?;
    }
    Ok(vec![path])
}

pub fn small_file(repo: &Repo, path: &str) -> Result<Vec<u8>> {
    let file = repo.file(path)?;
    let mut content = Vec::new();
    ensure!(
        file.size <= LARGEST_DESCRIPTION,
        "{path} is larger than {}",
        ByteSize(LARGEST_DESCRIPTION)
    );
    if file.size > 0 {
        download::copy(repo, file, 0..file.size, &mut content)?;
    }
    Ok(content)
}

/// A header does not say how long it is, so more is fetched until it can be read.
fn of_gguf(repo: &Repo, file: &RemoteFile, path: PathBuf) -> Result<PathBuf> {
    files::create_parent(&path)?;
    let mut hollow = File::create(&path)?;
    let mut held = 0;
    while !llama::has_whole_header(&path) {
        let mut magic = [0; 4];
        let is_gguf = File::open(&path)?.read_exact(&mut magic).is_err() || &magic == b"GGUF";
        ensure!(
            is_gguf && held < file.size.min(LARGEST_DESCRIPTION),
            "{} has no GGUF header",
            file.path
        );
        let end = file.size.min(held + held.clamp(256 << 10, 4 << 20));
        download::copy(repo, file, held..end, &mut hollow)?;
        held = end;
    }
    hollow.set_len(file.size)?;
    Ok(path)
}

fn own_folder(within: &Path) -> Result<PathBuf> {
    Ok(tempfile::tempdir_in(within)?.keep())
}
