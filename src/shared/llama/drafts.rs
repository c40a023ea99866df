//! Steps whose last tokens may be taken back. Rows are simply dropped, and recurrent state has a
//! tape, which shim/tape.h explains.

use anyhow::Result;

use super::{Batch, Context, Layout, shim};
use crate::shared::protocol::PromptCell;

impl Context {
    /// For each of these sequences, if they are all that the next step has, in this order.
    pub fn longest_draft(&self, sequences: &[usize]) -> usize {
        let ids: Vec<_> = sequences.iter().map(|&sequence| self.id(sequence)).collect();
        // SAFETY: the handle is alive, and `id` has checked the sequences.
        let on_tape =
            || unsafe { shim::lw_tape_room(self.handle.as_ptr(), ids.as_ptr(), ids.len()) };
        match self.layout {
            Layout::Opaque => 0,
            _ if self.needs_even_drafts() => (on_tape() as usize).saturating_sub(1),
            _ => usize::MAX,
        }
    }

    /// llama.cpp computes recurrent layers only for as many tokens of each sequence at a time.
    pub fn needs_even_drafts(&self) -> bool {
        self.model.has_recurrent_state()
    }

    /// Takes the sequence back to `length`, keeping `kept` of its tokens in the last step, which had
    /// drafts. After a failure it must be cleared.
    pub fn keep_drafted(&mut self, sequence: usize, length: usize, kept: usize) -> bool {
        let handle = self.handle.as_ptr();
        let id = self.id(sequence);
        if let Some(head) = &mut self.head {
            head.keep(sequence, length, kept);
        }
        // SAFETY: the handle is alive, and only a context with a tape has room for even drafts.
        unsafe {
            (!self.needs_even_drafts() || shim::lw_tape_replay(handle, id, kept as i32))
                && shim::lw_truncate(handle, id, length as i32)
        }
    }

    /// Whether drafts can be taken back, which for recurrent state only a trial shows. The context
    /// must be empty, and is left so.
    pub fn try_drafts(&mut self) -> Result<bool> {
        if !self.needs_even_drafts() {
            return Ok(self.layout != Layout::Opaque);
        }
        let mut first = Batch::default();
        first.add(0, 0, PromptCell::of_text(&[0]), 1);
        self.decode(first)?;
        let mut works = self.longest_draft(&[0]) > 0;
        if works {
            let mut drafted = Batch::default();
            drafted.add(0, 1, PromptCell::of_text(&[0, 0]), 2);
            drafted.has_drafts = true;
            self.decode(drafted)?;
            works = self.keep_drafted(0, 2, 1);
        }
        self.clear(0);
        Ok(works)
    }
}
