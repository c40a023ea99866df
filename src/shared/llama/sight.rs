//! Gives a model its projector, and a step the rows of its images.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

use super::backend::{explained, was_refused_memory};
use super::projector::{Handle, Projector};
use super::tiles::Tiles;
use super::{Batch, Context, Gpu, Model, Reading, shim};
use crate::shared::files;
use crate::shared::protocol::{Compute, DeviceUsage, HOST, PromptCell};

/// Qwen's would take twice as many, but mtmd reserves memory for no more.
const LONGEST_TILE: usize = 2048;

impl Model {
    /// A dry run only counts it.
    pub fn add_projector(
        &mut self,
        path: &Path,
        gpu: Option<&Gpu>,
        compute: &Compute,
    ) -> Result<()> {
        let name = CString::new(path.as_os_str().as_bytes())?;
        let needs = needs(path, &name)?;
        if self.reading() == Reading::Whole {
            let longest_tile =
                if needs.is_causal { LONGEST_TILE } else { compute.ubatch_size.min(LONGEST_TILE) };
            let must_shrink = i64::from(needs.longest_tile) > longest_tile as i64;
            // SAFETY: the device exists, and the rest only returns values.
            let params = unsafe {
                sys::mtmd_context_params {
                    use_gpu: gpu.is_some(),
                    device: gpu.map_or(null_mut(), |gpu| sys::ggml_backend_dev_get(gpu.index)),
                    print_timings: false,
                    n_threads: compute.threads as i32,
                    image_max_tokens: if must_shrink { longest_tile as i32 } else { -1 },
                    ..sys::mtmd_context_params_default()
                }
            };
            let model = self.as_ptr();
            let open = Box::new(move || {
                explained(|| {
                    // SAFETY: the model owns the projector, and so outlives it.
                    let handle = unsafe { sys::mtmd_init_from_file(name.as_ptr(), model, params) };
                    NonNull::new(handle).map(Handle).filter(|_| !was_refused_memory())
                })
            });
            let handle = open()?;
            // SAFETY: the handle is alive.
            let (sees, uses_mrope) = unsafe {
                (
                    sys::mtmd_support_vision(handle.0.as_ptr()),
                    sys::mtmd_decode_use_mrope(handle.0.as_ptr()),
                )
            };
            ensure!(sees, "it hears, but does not see");
            self.projector = Some(Projector {
                handle: RwLock::new(Some(handle)),
                open,
                uses_mrope,
                identity: blake3::Hasher::new()
                    .update(&files::map(path)?)
                    .update(&longest_tile.to_le_bytes())
                    .finalize(),
                is_causal: needs.is_causal,
                longest_tile: if needs.is_causal { usize::MAX } else { longest_tile },
                tiles: Tiles::default(),
            });
        }
        let name = gpu.map_or(HOST, |gpu| &gpu.name).into();
        self.projector_usage =
            Some(DeviceUsage { name, weights_bytes: needs.bytes as u64, ..DeviceUsage::default() });
        Ok(())
    }

    pub fn projector(&self) -> Option<&Projector> {
        self.projector.as_ref()
    }
}

/// A plan asks many times, and each answer builds a graph.
fn needs(path: &Path, name: &CString) -> Result<shim::lw_projector_needs> {
    static KNOWN: Mutex<BTreeMap<PathBuf, shim::lw_projector_needs>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if !known.contains_key(path) {
        let read = || {
            // SAFETY: the string outlives the call.
            Some(unsafe { shim::lw_projector_needs_of(name.as_ptr()) })
                .filter(|needs| needs.bytes > 0)
        };
        known.insert(path.into(), explained(read)?);
    }
    Ok(known[path])
}

impl Context {
    /// For a batch that is the end of one sequence, which has these cells. If it is of a tile, it
    /// holds nothing else.
    pub fn launch_one_sequence(&mut self, mut batch: Batch, cells: &[PromptCell]) -> Result<()> {
        let model = Arc::clone(&self.model);
        let start = cells.len() - batch.tokens.len();
        let is_tile = cells[start].is_image();
        let Some(projector) = model.projector().filter(|projector| is_tile || projector.uses_mrope)
        else {
            return self.launch(batch);
        };
        let mut tiles = projector.tiles_in(cells)?;
        let own = tiles.pop_if(|_| is_tile);
        if let Some((first, tile)) = &own {
            batch.rows =
                projector.rows(tile, start - first..cells.len() - first, model.input_width())?;
        }
        if projector.uses_mrope && (is_tile || !tiles.is_empty()) {
            let saved: i32 =
                tiles.iter().map(|(_, tile)| tile.cells.len() as i32 - tile.advance as i32).sum();
            let angle = |section: usize, at: usize| match &own {
                Some((first, tile)) if section == 3 => tile.angles[at - first][section],
                Some((first, tile)) => *first as i32 - saved + tile.angles[at - first][section],
                None => at as i32 - saved,
            };
            batch.angles = (0..4)
                .flat_map(|section| (start..cells.len()).map(move |at| (section, at)))
                .map(|(section, at)| angle(section, at))
                .collect();
        }
        let context = self.handle.as_ptr();
        // SAFETY: the handle is alive.
        let set_causal = |is_causal| unsafe { sys::llama_set_causal_attn(context, is_causal) };
        set_causal(projector.is_causal || !is_tile);
        let launched = self.launch(batch);
        set_causal(true);
        launched
    }
}
