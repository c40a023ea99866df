//! Copying a sequence's state into and out of a context.
//! `kv::KvContext` explains its two parts, rows and checkpoints.

use std::ops::Range;
use std::ptr::{NonNull, null_mut};

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

use super::backend::explained;
use super::host_memory::Saved;
use super::shim::lw_cache::{self, LW_ROWS, LW_WINDOW};
use super::{Context, Layout, shim};
use crate::shared::protocol::{Payload, PromptCell};

/// Raise this when a new pin of llama.cpp changes what saved state means, so that state from before
/// is not loaded. It is part of the prompt cache's fingerprint.
pub const KV_EPOCH: u32 = 0;

/// Where the layout has no rows, the row methods move nothing and succeed.
impl Context {
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The width of the model's sliding window, whatever the layout makes of it; or zero.
    pub fn window(&self) -> usize {
        self.model.window()
    }

    /// Cells that hold a row; a shared one counts once.
    pub fn rows_used(&self) -> usize {
        // SAFETY: `having` checked the layout.
        self.having(LW_ROWS).map_or(0, |handle| unsafe { shim::lw_rows_used(handle) as usize })
    }

    /// Lets the empty sequence `to` use the first `count` rows of `from`, without copying them.
    pub fn share_rows(&mut self, from: usize, to: usize, count: usize) {
        if let Some(handle) = self.having(LW_ROWS) {
            // SAFETY: `having` checked the layout, and `id` the sequences.
            unsafe { shim::lw_rows_share(handle, self.id(from), self.id(to), count as i32) }
            self.head.iter_mut().for_each(|head| head.share_rows(from, to, count));
        }
    }

    pub fn truncate_rows(&mut self, sequence: usize, count: usize) {
        self.keep(LW_ROWS, sequence, 0..count);
        self.head.iter_mut().for_each(|head| head.truncate(sequence, count));
    }

    pub fn cut_window(&mut self, sequence: usize, range: Range<usize>) {
        self.keep(LW_WINDOW, sequence, range);
    }

    /// Whether a card copies what is saved, and not the calling thread.
    pub fn downloads_state(&self) -> bool {
        // SAFETY: the handle is alive.
        unsafe { shim::lw_downloads_state(self.handle.as_ptr()) }
    }

    /// The rows must stay as they are until the payload has been read.
    pub fn save_rows(&mut self, sequence: usize, range: Range<usize>) -> Payload {
        self.save(LW_ROWS, sequence, range)
    }

    /// Appends `range`, a part of the saved `rows`. A card goes on uploading them after it returns.
    pub fn load_rows(
        &mut self,
        sequence: usize,
        range: Range<usize>,
        rows: &Payload,
    ) -> Result<()> {
        self.finish_upload();
        self.uploading = Some(rows.clone());
        // SAFETY: `uploading` keeps the rows until the devices have been waited for.
        unsafe { self.load(LW_ROWS, sequence, range, rows) }
    }

    /// Nothing in the context may change until the payload has been read.
    pub fn save_checkpoint(&mut self, sequence: usize, range: Range<usize>) -> Payload {
        if !range.is_empty() || !self.layout.needs_checkpoints() {
            return self.save(LW_WINDOW, sequence, range);
        }
        if self.layout == Layout::Opaque {
            return self.save_whole(sequence);
        }
        // SAFETY: the handle is alive, and `id` has checked the sequence.
        payload(unsafe { shim::lw_checkpoint_save(self.handle.as_ptr(), self.id(sequence)) })
    }

    /// After a failure the sequence must be cleared.
    pub fn load_checkpoint(
        &mut self,
        sequence: usize,
        range: Range<usize>,
        state: &[u8],
    ) -> Result<()> {
        if !range.is_empty() || !self.layout.needs_checkpoints() {
            // SAFETY: the devices are waited for while the state is still borrowed.
            let loaded = unsafe { self.load(LW_WINDOW, sequence, range, state) };
            self.handle.wait();
            return loaded;
        }
        let handle = self.handle.as_ptr();
        let id = self.id(sequence);
        // SAFETY: the handle is alive, and llama.cpp reads no more than the given size.
        explained(|| unsafe {
            shim::lw_checkpoint_load(handle, id, state.as_ptr(), state.len()).then_some(())
        })
    }

    pub fn clear(&mut self, sequence: usize) {
        self.finish_upload();
        let id = self.id(sequence);
        self.head.iter_mut().for_each(|head| head.truncate(sequence, 0));
        // SAFETY: the handle is alive; removing a whole sequence cannot fail.
        unsafe { shim::lw_truncate(self.handle.as_ptr(), id, 0) };
    }

    /// The size of the sequence's whole state, serialised.
    pub fn state_bytes(&self, sequence: usize) -> u64 {
        // SAFETY: the handle is alive.
        unsafe { shim::lw_state_bytes(self.handle.as_ptr(), self.id(sequence)) as u64 }
    }

    /// Saves and restores two tokens on the empty context, and leaves it empty. The shim reads
    /// llama.cpp's private structures, so this shows at once if the two no longer agree.
    pub fn check_round_trip(&mut self) -> Result<()> {
        let length = 2.min(self.pass_limit());
        self.read(0, 0, PromptCell::of_text(&[0, 1][..length]))?;
        let saved = self.save_sequence(0, length);
        let expected = self.read(0, length, &[2.into()])?;
        self.clear(0);
        self.load_sequence(0, &saved)?;
        let rows = self.save_rows(0, 0..length).to_vec();
        let logits = self.read(0, length, &[2.into()])?;
        self.clear(0);
        let is_close = |(a, b): (&f32, &f32)| {
            a.to_bits() == b.to_bits() || (a - b).abs() < 0.1 + 0.01 * a.abs()
        };
        ensure!(rows == *saved.rows, "its rows came back changed");
        ensure!(logits.iter().zip(&expected).all(is_close), "it predicts another token afterwards");
        Ok(())
    }

    fn keep(&mut self, cache: lw_cache, sequence: usize, range: Range<usize>) {
        if let Some(handle) = self.having(cache) {
            // SAFETY: `having` checked the layout, and `span` the sequence.
            unsafe { shim::lw_rows_keep(handle, cache, self.span(sequence, &range)) }
        }
    }

    fn save(&mut self, cache: lw_cache, sequence: usize, range: Range<usize>) -> Payload {
        let Some(handle) = self.having(cache).filter(|_| !range.is_empty()) else {
            return Payload::new(Vec::new());
        };
        // A download has a stream of its own, which would not wait for it.
        self.finish_upload();
        let span = self.span(sequence, &range);
        // SAFETY: `having` checked the layout, and `span` the sequence.
        payload(unsafe { shim::lw_rows_save(handle, cache, span, self.head_rows(cache)) })
    }

    fn head_rows(&self, cache: lw_cache) -> shim::lw_head_rows {
        match &self.head {
            Some(head) if cache == LW_ROWS => head.rows,
            _ => shim::lw_head_rows { context: null_mut(), lag: 0, row_bytes: 0, identity: 0 },
        }
    }

    pub(super) fn finish_upload(&mut self) {
        if self.uploading.is_some() {
            self.handle.wait();
            self.head.iter_mut().for_each(|head| head.context.wait());
            self.uploading = None;
        }
    }

    /// # Safety
    ///
    /// `rows` must last until the devices have been waited for.
    unsafe fn load(
        &mut self,
        cache: lw_cache,
        sequence: usize,
        range: Range<usize>,
        rows: &[u8],
    ) -> Result<()> {
        let Some(handle) = self.having(cache).filter(|_| !range.is_empty()) else { return Ok(()) };
        let span = self.span(sequence, &range);
        let head = self.head_rows(cache);
        // SAFETY: the shim reads no more than the given size.
        let loaded =
            unsafe { shim::lw_rows_load(handle, cache, span, head, rows.as_ptr(), rows.len()) };
        ensure!(loaded, "the rows of tokens {range:?} do not fit this context");
        Ok(())
    }

    fn having(&self, cache: lw_cache) -> Option<*mut sys::llama_context> {
        let has_it =
            if cache == LW_WINDOW { self.layout.window() > 0 } else { self.layout.has_rows() };
        has_it.then_some(self.handle.as_ptr())
    }

    fn span(&self, sequence: usize, range: &Range<usize>) -> shim::lw_span {
        shim::lw_span {
            sequence: self.id(sequence),
            start: range.start as i32,
            end: range.end as i32,
        }
    }

    pub(super) fn id(&self, sequence: usize) -> i32 {
        assert!(sequence < self.shape().sequences, "sequence {sequence} is not allocated");
        sequence as i32
    }
}

fn payload(saved: *mut shim::lw_saved) -> Payload {
    Payload::new(Saved(NonNull::new(saved).expect("the shim aborts if it has no memory")))
}

/// Whether the environment has turned off llama.cpp's rotation of quantised KV. It reads the
/// variable with `atoi`.
pub fn is_kv_rotation_off() -> bool {
    let value = std::env::var("LLAMA_ATTN_ROT_DISABLE").unwrap_or_default();
    let number = value.trim_start();
    let digits = number.strip_prefix(['+', '-']).unwrap_or(number);
    digits.trim_start_matches('0').starts_with(|digit: char| digit.is_ascii_digit())
}
