//! Images in a prompt. Each tile's cells hold its hash, and by that a step finds the tile again.
//! Nothing is decoded, resized or encoded unless a step needs the tile's rows.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::Result;
use llama_cpp_sys_2 as sys;

use crate::shared::protocol::{PromptCell, Token};

/// An image's red, green and blue.
pub type Pixels = Box<dyn Fn() -> Result<Vec<u8>> + Send + Sync>;

/// The tiles of the requests that are under way.
#[derive(Default)]
pub(super) struct Tiles(pub Mutex<Vec<Weak<Tile>>>);

/// An image as a prompt has it. Its tiles can be computed for as long as it lives.
pub struct Picture {
    pub cells: Vec<PromptCell>,
    pub(super) _tiles: Vec<Arc<Tile>>,
}

pub(super) struct Tile {
    pub(super) cells: Vec<PromptCell>,
    pub(super) angles: Vec<[i32; 4]>,
    pub(super) advance: usize,
    pub(super) image: Arc<Image>,
    /// Among the image's parts.
    pub(super) index: usize,
    pub(super) is_last: bool,
    /// While some of its cells are computed, and some are not.
    pub(super) rows: Mutex<Option<Vec<f32>>>,
}

pub(super) struct Image {
    pub(super) size: [u32; 2],
    pub(super) pixels: Pixels,
    /// From the encoding of its first missing tile to that of its last.
    pub(super) layout: Mutex<Option<Layout>>,
}

/// An image as mtmd lays it out: tiles, and the tokens around them.
pub(super) struct Layout(pub NonNull<sys::mtmd_input_chunks>);

pub(super) enum ImagePart {
    Text(Vec<Token>),
    /// Each cell's M-RoPE position from the tile's start, and how far the tile advances the position.
    Tile {
        angles: Vec<[i32; 4]>,
        advance: usize,
    },
}

// SAFETY: it is plain data.
unsafe impl Send for Layout {}

impl Layout {
    pub fn parts(&self) -> Vec<ImagePart> {
        // SAFETY: the indexes are in range, and each part is asked only for what its kind has.
        unsafe {
            let describe = |index| {
                let part = sys::mtmd_input_chunks_get(self.0.as_ptr(), index);
                let image = sys::mtmd_input_chunk_get_tokens_image(part);
                let mut length = 0;
                if image.is_null() {
                    let tokens = sys::mtmd_input_chunk_get_tokens_text(part, &raw mut length);
                    return ImagePart::Text((0..length).map(|at| *tokens.add(at)).collect());
                }
                let angle = |cell| {
                    let sys::mtmd_decoder_pos { t, x, y, z } =
                        sys::mtmd_image_tokens_get_decoder_pos(image, 0, cell);
                    [t, y, x, z].map(|section| section as i32)
                };
                let angles = (0..sys::mtmd_input_chunk_get_n_tokens(part)).map(angle).collect();
                ImagePart::Tile { angles, advance: sys::mtmd_input_chunk_get_n_pos(part) as usize }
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

pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
