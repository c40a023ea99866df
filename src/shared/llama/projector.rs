//! A model's projector: llama.cpp's mtmd, which cuts an image into tiles and turns each into rows
//! that the model reads in place of cells.

use std::ops::Range;
use std::ptr::{NonNull, null};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use anyhow::{Context as _, Result, ensure};
use llama_cpp_sys_2 as sys;

use super::backend::explained;
use super::tiles::{Image, ImagePart, Layout, Picture, Pixels, Tile, Tiles, locked};
use crate::shared::protocol::PromptCell;

pub struct Projector {
    /// mtmd's graph points to freed memory once a device has refused it some, so then it is opened anew.
    pub(super) handle: RwLock<Option<Handle>>,
    pub(super) open: Box<dyn Fn() -> Result<Handle>>,
    pub uses_mrope: bool,
    /// A hash of all that decides its rows, beside the image.
    pub(super) identity: blake3::Hash,
    /// Otherwise a tile's cells all see each other, so it must be computed in one pass.
    pub(super) is_causal: bool,
    pub(super) longest_tile: usize,
    pub(super) tiles: Tiles,
}

pub(super) struct Handle(pub NonNull<sys::mtmd_context>);

// SAFETY: mtmd lays images out on any thread, and only the engine's thread encodes.
unsafe impl Send for Projector {}
// SAFETY: likewise.
unsafe impl Sync for Projector {}

impl Projector {
    /// `content` is a hash of the image's file.
    pub fn picture(
        &self,
        content: blake3::Hash,
        size: [u32; 2],
        pixels: Pixels,
    ) -> Result<Picture> {
        let parts = self.lay_out(size, None)?.parts();
        let last = parts.iter().rposition(|part| matches!(part, ImagePart::Tile { .. }));
        let image = Arc::new(Image { size, pixels, layout: Mutex::default() });
        let mut cells = Vec::new();
        let mut tiles = Vec::new();
        for (index, part) in parts.into_iter().enumerate() {
            let (angles, advance) = match part {
                ImagePart::Tile { angles, advance } => (angles, advance),
                ImagePart::Text(text) => {
                    cells.extend(PromptCell::of_text(&text));
                    continue;
                }
            };
            ensure!(
                (1..=self.longest_tile).contains(&angles.len()),
                "it takes {} tokens at once; raise --ubatch-size",
                angles.len()
            );
            let mut hash = [0; 16];
            let mut hasher = blake3::Hasher::new_keyed(self.identity.as_bytes());
            hasher
                .update(content.as_bytes())
                .update(&index.to_le_bytes())
                .finalize_xof()
                .fill(&mut hash);
            let own = PromptCell::of_image(hash, angles.len());
            let image = Arc::clone(&image);
            cells.extend(&own);
            tiles.push(Arc::new(Tile {
                cells: own,
                angles,
                advance,
                image,
                index,
                is_last: Some(index) == last,
                rows: Mutex::default(),
            }));
        }
        let mut known = locked(&self.tiles.0);
        known.retain(|tile| tile.strong_count() > 0);
        known.extend(tiles.iter().map(Arc::downgrade));
        Ok(Picture { cells, _tiles: tiles })
    }

    /// The cells of each tile among the cells.
    pub fn media_in(&self, cells: &[PromptCell]) -> Result<Vec<Range<usize>>> {
        Ok(self
            .tiles_in(cells)?
            .iter()
            .map(|(start, tile)| *start..start + tile.cells.len())
            .collect())
    }

    /// Each with its start. The last may be only begun.
    pub(super) fn tiles_in(&self, cells: &[PromptCell]) -> Result<Vec<(usize, Arc<Tile>)>> {
        let known: Vec<_> = locked(&self.tiles.0).iter().filter_map(Weak::upgrade).collect();
        let mut found = Vec::new();
        let mut start = 0;
        // Every step of a model with M-RoPE asks, and most chats have no image.
        if known.is_empty() && cells.last().is_some_and(|cell| !cell.is_image()) {
            return Ok(found);
        }
        while let Some(gap) =
            cells.get(start..).and_then(|rest| rest.iter().position(|cell| cell.is_image()))
        {
            start += gap;
            let is_it =
                |tile: &&Arc<Tile>| tile.cells.iter().zip(&cells[start..]).all(|(a, b)| a == b);
            let tile = known.iter().find(is_it).context("a prompt has an image that is gone")?;
            found.push((start, Arc::clone(tile)));
            start += tile.cells.len();
        }
        Ok(found)
    }

    pub(super) fn rows(&self, tile: &Tile, cells: Range<usize>, width: usize) -> Result<Vec<f32>> {
        let mut kept = locked(&tile.rows);
        let rows = kept.take().map_or_else(|| self.encode_tile(tile, width), Ok)?;
        let wanted = rows
            .get(cells.start * width..cells.end * width)
            .context("a step has more than one tile")?
            .to_vec();
        *kept = (cells.end < tile.cells.len()).then_some(rows);
        Ok(wanted)
    }

    fn encode_tile(&self, tile: &Tile, width: usize) -> Result<Vec<f32>> {
        let Image { size, pixels, layout } = &*tile.image;
        let mut kept = locked(layout);
        let layout = kept.take().map_or_else(|| self.lay_out(*size, Some(&pixels()?)), Ok)?;
        let rows = self.encode(&layout, tile.index, width)?;
        *kept = (!tile.is_last).then_some(layout);
        Ok(rows)
    }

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

    /// The rows of the tile that is part `index`, each `width` long.
    pub(super) fn encode(&self, layout: &Layout, index: usize, width: usize) -> Result<Vec<f32>> {
        // SAFETY: a part that does not exist is null, and mtmd has checked that the model's rows are as wide as its own.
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

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is freed once, while its model is alive.
        unsafe { sys::mtmd_free(self.0.as_ptr()) }
    }
}
