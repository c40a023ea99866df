//! What `tune` found for one model on one machine.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::shared::protocol::{Compute, FlashAttention, KvType};
use crate::shared::{device, files};

/// The settings that differ from the defaults; or, from the command line, those that flags give.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub threads: Option<usize>,
    pub ubatch_size: Option<usize>,
    pub flash_attention: Option<FlashAttention>,
}

impl Tuning {
    /// By the model's name and size, which a copy keeps, and by the hardware.
    pub fn path(folder: &Path, weights: &Path) -> PathBuf {
        let cards: Vec<_> = device::nvidia()
            .into_iter()
            .flat_map(|nvidia| nvidia.cards)
            .map(|card| card.name)
            .collect();
        let size = weights.metadata().map_or(0, |file| file.len());
        let machine = format!(
            "{size} {} {} {cards:?} {:?}",
            device::cpu_name(),
            device::physical_cores(),
            device::back_ends()
        );
        let name = weights.file_stem().unwrap_or_default().display();
        folder.join(format!("{name}-{:.8}.json", blake3::hash(machine.as_bytes()).to_hex()))
    }

    /// A file that cannot be read costs only speed.
    pub fn load(path: &Path) -> Self {
        let read = || {
            files::read_json(path)
                .inspect_err(|error| warn!("going without the tuning: {error:#}"))
                .ok()
        };
        path.exists().then(read).flatten().unwrap_or_default()
    }

    pub fn store(&self, path: &Path) -> Result<()> {
        files::write_json(path, self)
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            threads: self.threads.or(other.threads),
            ubatch_size: self.ubatch_size.or(other.ubatch_size),
            flash_attention: self.flash_attention.or(other.flash_attention),
        }
    }

    /// Without what this KV type or this machine cannot run.
    pub fn usable_with(self, kv_type: KvType) -> Self {
        Self {
            threads: self.threads.filter(|threads| (1..=512).contains(threads)),
            ubatch_size: self.ubatch_size.filter(|size| (1..=1 << 16).contains(size)),
            flash_attention: self.flash_attention.filter(|_| kv_type == KvType::F16),
        }
    }

    pub fn apply(self, compute: &Compute) -> Compute {
        let ubatch_size = self.ubatch_size.unwrap_or(compute.ubatch_size);
        Compute {
            threads: self.threads.unwrap_or(compute.threads),
            flash_attention: self.flash_attention.unwrap_or(compute.flash_attention),
            batch_size: ubatch_size,
            ubatch_size,
            ..compute.clone()
        }
    }
}
