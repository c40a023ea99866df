//! A model's projector: llama.cpp's mtmd, which cuts an image into tiles and turns each into rows
//! that the model reads in place of tokens.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null, null_mut};
use std::sync::{Mutex, PoisonError, RwLock};

use anyhow::{Context as _, Result, ensure};
use llama_cpp_sys_2 as sys;

use super::backend::{explained, was_refused_memory};
use super::tiles::Tiles;
use super::{Gpu, Model, Reading, shim};
use crate::files;
use crate::protocol::{Compute, DeviceUsage, HOST, Token};

/// Qwen's would take twice as many, but mtmd reserves memory for no more.
const LONGEST_TILE: usize = 2048;

pub struct Projector {
    /// mtmd's graph points to freed memory once a device has refused it some, so then it is opened anew.
    handle: RwLock<Option<Handle>>,
    open: Box<dyn Fn() -> Result<Handle>>,
    pub uses_mrope: bool,
    /// A hash of all that decides its rows, beside the image.
    pub(super) identity: blake3::Hash,
    /// Otherwise a tile's cells all see each other, so it must be computed in one pass.
    pub(super) is_causal: bool,
    pub(super) longest_tile: usize,
    pub(super) tiles: Tiles,
}

struct Handle(NonNull<sys::mtmd_context>);

/// An image as mtmd lays it out: tiles, and the tokens around them.
pub(super) struct Layout(NonNull<sys::mtmd_input_chunks>);

pub(super) enum Piece {
    Text(Vec<Token>),
    /// Each cell's M-RoPE position from the tile's start, and how far the tile advances the position.
    Tile {
        angles: Vec<[i32; 4]>,
        advance: usize,
    },
}

// SAFETY: mtmd lays images out on any thread, and only the engine's thread encodes.
unsafe impl Send for Projector {}
// SAFETY: likewise.
unsafe impl Sync for Projector {}
// SAFETY: it is plain data.
unsafe impl Send for Layout {}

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

impl Projector {
    fn with_handle<T>(&self, call: impl FnOnce(*mut sys::mtmd_context) -> Option<T>) -> Result<T> {
        loop {
            if let Some(handle) = &*self.handle.read().unwrap_or_else(PoisonError::into_inner) {
                return explained(|| call(handle.0.as_ptr()));
            }
            let mut handle = self.handle.write().unwrap_or_else(PoisonError::into_inner);
            if handle.is_none() {
                *handle = Some((self.open)()?);
            }
        }
    }

    /// Without the pixels, which are red, green and blue, it can be measured but not encoded.
    pub(super) fn lay_out(
        &self,
        [width, height]: [u32; 2],
        pixels: Option<&[u8]>,
    ) -> Result<Layout> {
        assert!(pixels.is_none_or(|pixels| pixels.len() == 3 * width as usize * height as usize));
        // SAFETY: there are as many pixels as the bitmap copies, and it is freed after its last use.
        self.with_handle(|handle| unsafe {
            let layout = Layout(NonNull::new(sys::mtmd_input_chunks_init())?);
            let bitmap =
                sys::mtmd_bitmap_init(width, height, pixels.map_or(null(), <[u8]>::as_ptr));
            let part = sys::mtmd_input_part { text: null(), bitmap };
            let status = sys::mtmd_tokenize_from_parts(
                handle,
                layout.0.as_ptr(),
                [&raw const part].as_ptr(),
                1,
                false,
            );
            sys::mtmd_bitmap_free(bitmap);
            (status == 0).then_some(layout)
        })
    }

    /// The rows of the tile that is piece `index`, each `width` long.
    pub(super) fn encode(&self, layout: &Layout, index: usize, width: usize) -> Result<Vec<f32>> {
        // SAFETY: a piece that does not exist is null, and mtmd has checked that the model's rows are as wide as its own.
        let rows = self.with_handle(|handle| unsafe {
            let tile = sys::mtmd_input_chunks_get(layout.0.as_ptr(), index);
            (!tile.is_null() && sys::mtmd_encode_chunk(handle, tile) == 0).then(|| {
                let length = sys::mtmd_input_chunk_get_n_tokens(tile) * width;
                std::slice::from_raw_parts(sys::mtmd_get_output_embd(handle), length).to_vec()
            })
        });
        if rows.is_err() {
            *self.handle.write().unwrap_or_else(PoisonError::into_inner) = None;
        }
        rows.context("cannot encode an image")
    }
}

impl Layout {
    pub fn pieces(&self) -> Vec<Piece> {
        // SAFETY: the indexes are in range, and each piece is asked only for what its kind has.
        unsafe {
            let describe = |index| {
                let piece = sys::mtmd_input_chunks_get(self.0.as_ptr(), index);
                let (image, mut length) = (sys::mtmd_input_chunk_get_tokens_image(piece), 0);
                if image.is_null() {
                    let tokens = sys::mtmd_input_chunk_get_tokens_text(piece, &raw mut length);
                    return Piece::Text((0..length).map(|at| *tokens.add(at)).collect());
                }
                let angle = |cell| {
                    let sys::mtmd_decoder_pos { t, x, y, z } =
                        sys::mtmd_image_tokens_get_decoder_pos(image, 0, cell);
                    [t, y, x, z].map(|section| section as i32)
                };
                let angles = (0..sys::mtmd_input_chunk_get_n_tokens(piece)).map(angle).collect();
                Piece::Tile { angles, advance: sys::mtmd_input_chunk_get_n_pos(piece) as usize }
            };
            (0..sys::mtmd_input_chunks_size(self.0.as_ptr())).map(describe).collect()
        }
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        unsafe { sys::mtmd_input_chunks_free(self.0.as_ptr()) }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is freed once, while its model is alive.
        unsafe { sys::mtmd_free(self.0.as_ptr()) }
    }
}
