//! Copying a sequence's state into and out of a context.
//! `kv::KvContext` explains its two parts, rows and checkpoints.

use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use llama_cpp_sys_2 as sys;

use super::backend::explained;
use super::{Batch, Context, Layout, shim};

/// Raise this when a new pin of llama.cpp changes what saved state means, so that state from before
/// is not loaded. It is part of the prompt cache's fingerprint.
pub const KV_EPOCH: u32 = 0;

/// Where the layout has no rows, the row methods move nothing and succeed.
impl Context {
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Cells that hold a row; a shared one counts once.
    pub fn rows_used(&self) -> usize {
        // SAFETY: `rows` checked the layout.
        self.rows().map_or(0, |handle| unsafe { shim::lw_rows_used(handle) as usize })
    }

    /// Lets the empty sequence `to` use the first `count` rows of `from`, without copying them.
    pub fn share_rows(&mut self, from: usize, to: usize, count: usize) {
        if let Some(handle) = self.rows() {
            // SAFETY: `rows` checked the layout, and `id` the sequences.
            unsafe { shim::lw_rows_share(handle, self.id(from), self.id(to), count as i32) }
        }
    }

    pub fn truncate_rows(&mut self, sequence: usize, count: usize) {
        if let Some(handle) = self.rows() {
            // SAFETY: `rows` checked the layout, and `id` the sequence.
            unsafe { shim::lw_rows_truncate(handle, self.id(sequence), count as i32) }
        }
    }

    pub fn save_rows(&mut self, sequence: usize, range: Range<usize>) -> Vec<u8> {
        let Some(handle) = self.rows().filter(|_| !range.is_empty()) else { return Vec::new() };
        let (id, start, end) = (self.id(sequence), range.start as i32, range.end as i32);
        // SAFETY: a null buffer only measures.
        let mut rows =
            vec![0; unsafe { shim::lw_rows_save(handle, id, start, end, null_mut(), 0) }];
        // SAFETY: the shim writes no more than the given capacity.
        let written =
            unsafe { shim::lw_rows_save(handle, id, start, end, rows.as_mut_ptr(), rows.len()) };
        assert_eq!(written, rows.len(), "rows changed size while they were saved");
        rows
    }

    /// Appends `range`, a part of the saved `rows`. All of them need a free cell for a moment.
    pub fn load_rows(&mut self, sequence: usize, range: Range<usize>, rows: &[u8]) -> Result<()> {
        let Some(handle) = self.rows().filter(|_| !range.is_empty()) else { return Ok(()) };
        let (id, start, end) = (self.id(sequence), range.start as i32, range.end as i32);
        // SAFETY: the shim reads no more than the given size.
        let loaded =
            unsafe { shim::lw_rows_load(handle, id, start, end, rows.as_ptr(), rows.len()) };
        ensure!(loaded, "llama.cpp refused the rows of tokens {range:?}");
        Ok(())
    }

    pub fn save_checkpoint(&mut self, sequence: usize) -> Vec<u8> {
        let Some(flags) = self.checkpoint_flags() else { return Vec::new() };
        let (handle, id) = (self.handle.as_ptr(), self.id(sequence));
        // SAFETY: the handle is alive, and llama.cpp writes no more than the given size.
        unsafe {
            let mut state = vec![0; sys::llama_state_seq_get_size_ext(handle, id, flags)];
            sys::llama_state_seq_get_data_ext(handle, state.as_mut_ptr(), state.len(), id, flags);
            state
        }
    }

    /// After a failure the sequence must be cleared.
    pub fn load_checkpoint(&mut self, sequence: usize, state: &[u8]) -> Result<()> {
        let Some(flags) = self.checkpoint_flags() else { return Ok(()) };
        let (handle, id) = (self.handle.as_ptr(), self.id(sequence));
        // SAFETY: the handle is alive, and llama.cpp reads no more than the given size.
        explained(|| unsafe {
            let read =
                sys::llama_state_seq_set_data_ext(handle, state.as_ptr(), state.len(), id, flags);
            (read > 0).then_some(())
        })
    }

    /// How many of the last step's tokens `reject` can take back.
    pub fn rollback_limit(&self) -> usize {
        // SAFETY: the handle is alive.
        let kept_states = unsafe { sys::llama_n_rs_seq(self.handle.as_ptr()) } as usize;
        match (self.model.has_recurrent_state(), self.model.window()) {
            _ if self.layout == Layout::Opaque => 0,
            (false, _) => usize::MAX,
            (true, 0) => kept_states,
            // Such a step is cut into several passes, between which the window may move on.
            (true, _) => 0,
        }
    }

    /// Takes the sequence back to `length`, keeping `kept` of its tokens in the last step. After a
    /// failure it must be cleared.
    pub fn reject(&mut self, sequence: usize, length: usize, kept: usize) -> bool {
        let id = self.id(sequence);
        if let Some(head) = &mut self.head {
            head.keep(sequence, length, kept);
        }
        // SAFETY: the handle is alive.
        unsafe {
            sys::llama_memory_seq_rm(
                sys::llama_get_memory(self.handle.as_ptr()),
                id,
                length as i32,
                -1,
            )
        }
    }

    pub fn clear(&mut self, sequence: usize) {
        let id = self.id(sequence);
        if let Some(head) = &mut self.head {
            head.clear(sequence);
        }
        // SAFETY: the handle is alive; removing a whole sequence cannot fail.
        unsafe {
            sys::llama_memory_seq_rm(sys::llama_get_memory(self.handle.as_ptr()), id, -1, -1)
        };
    }

    /// The size of the sequence's whole state, serialised.
    pub fn state_bytes(&self, sequence: usize) -> u64 {
        // SAFETY: the handle is alive.
        unsafe { sys::llama_state_seq_get_size(self.handle.as_ptr(), self.id(sequence)) as u64 }
    }

    /// Saves and restores two tokens on the empty context, and leaves it empty. The shim reads
    /// llama.cpp's private structures, so this shows at once if the two no longer agree.
    pub fn check_round_trip(&mut self) -> Result<()> {
        let (mut batch, all) = (Batch::default(), 0..2.min(self.pass_limit()));
        batch.add(0, 0, &[0, 1][all.clone()], 0);
        self.decode(&mut batch)?;
        let save =
            |context: &mut Self| (context.save_rows(0, all.clone()), context.save_checkpoint(0));
        let (rows, checkpoint) = save(self);
        self.clear(0);
        self.load_rows(0, all.clone(), &rows)?;
        self.load_checkpoint(0, &checkpoint)?;
        let again = save(self);
        self.clear(0);
        ensure!(again.0 == rows && again.1.len() == checkpoint.len(), "it came back changed");
        Ok(())
    }

    fn rows(&self) -> Option<*mut sys::llama_context> {
        self.layout.has_rows().then_some(self.handle.as_ptr())
    }

    fn checkpoint_flags(&self) -> Option<sys::llama_state_seq_flags> {
        const WHOLE: u32 = 0;
        const PARTIAL_ONLY: u32 = 1;
        match self.layout {
            Layout::Plain => None,
            Layout::Split => Some(PARTIAL_ONLY),
            Layout::Recurrent | Layout::Opaque => Some(WHOLE),
        }
    }

    fn id(&self, sequence: usize) -> i32 {
        assert!(sequence < self.shape().sequences, "sequence {sequence} is not allocated");
        sequence as i32
    }
}

/// Whether the environment has turned off llama.cpp's rotation of quantised KV. It reads the
/// variable with `atoi`.
pub fn is_kv_rotation_off() -> bool {
    let value = std::env::var("LLAMA_ATTN_ROT_DISABLE").unwrap_or_default();
    let number = value.trim_start();
    let digits = number.strip_prefix(['+', '-']).unwrap_or(number);
    digits.trim_start_matches('0').starts_with(|digit: char| digit.is_ascii_digit())
}
