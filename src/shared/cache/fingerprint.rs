//! A hash of everything that changes the values in a model's KV. Every chain starts from it.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use tracing::info;

use super::key::Key;
use super::store::Store;
use crate::shared::protocol::{Compute, FlashAttention, KvType};

/// All that decides what saved state means, beside the weights.
pub struct KvFormat<'a> {
    pub compute: &'a Compute,
    pub has_long_rope: bool,
    /// llama.cpp rotates KV before it quantises it, unless it is told not to.
    pub is_rotation_off: bool,
    pub epoch: u32,
    pub state_form: Option<&'a str>,
}

pub fn fingerprint(store: &Store, weights: &[PathBuf], format: &KvFormat) -> Result<Key> {
    let KvFormat { compute, has_long_rope, is_rotation_off, epoch, state_form } = *format;
    let mut hashes = Vec::new();
    for path in weights {
        let hash =
            content_hash(store, path).with_context(|| format!("cannot read {}", path.display()))?;
        hashes.extend(hash.0);
    }
    // Stored caches depend on this exact text. Add to it only what is absent by default.
    let settings = serde_json::json!([
        compute.kv_type,
        if compute.flash_attention == FlashAttention::Off { "v-transposed" } else { "v-rows" },
        compute.rope_scaling,
        compute.rope_scale,
    ]);
    let additions = [
        has_long_rope.then(|| "long-rope".to_owned()),
        (is_rotation_off && compute.kv_type != KvType::F16).then(|| "unrotated".to_owned()),
        (epoch > 0).then(|| format!("epoch-{epoch}")),
        state_form.map(str::to_owned),
    ];
    let settings = settings.to_string() + &additions.into_iter().flatten().collect::<String>();
    Ok(Key::of(&[&hashes, settings.as_bytes()]))
}

/// Reads a file once, and remembers its hash for as long as it is the same inode, unchanged.
/// The change time is part of that, since no program can set it back.
pub fn content_hash(store: &Store, path: &Path) -> Result<Key> {
    let file = fs::metadata(path)?;
    let stamps = [file.ctime(), file.ctime_nsec(), file.mtime(), file.mtime_nsec()];
    let identity = Key::of(&[format!("{} {} {stamps:?}", file.ino(), file.len()).as_bytes()]);
    if let Ok(Some(hash)) = store.index(false).and_then(|index| index.weights_hash(identity)) {
        return Ok(hash);
    }
    if file.len() > 1 << 30 {
        info!("hashing {} for the prompt cache, this once", path.display());
    }
    let hash = hash_file(&File::open(path)?)?;
    // If the store cannot be written, the only cost is hashing again next time.
    if let Ok(index) = store.index(true) {
        _ = index.remember_weights(identity, hash).and_then(|()| index.commit());
    }
    Ok(hash)
}

pub fn hash_file(mut file: &File) -> io::Result<Key> {
    file.rewind()?;
    Ok(Key::of(&[blake3::Hasher::new().update_reader(file)?.finalize().as_bytes()]))
}
