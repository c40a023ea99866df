//! Whole sequences, one call at a time, for the checks that run outside the engine.

use std::ops::Range;

use anyhow::Result;

use super::{Batch, Context};
use crate::shared::protocol::{Payload, PromptCell};

/// A sequence's state, which has been read.
#[derive(Clone)]
pub struct SavedSequence {
    pub length: usize,
    pub rows: Payload,
    pub checkpoint: Payload,
}

impl Context {
    /// Continues the sequence at position `start`, and returns the logits after the last token.
    pub fn read(
        &mut self,
        sequence: usize,
        start: usize,
        tokens: &[PromptCell],
    ) -> Result<Vec<f32>> {
        let limit = self.batch_limit();
        let mut row = 0;
        for (at, part) in tokens.chunks(limit).enumerate() {
            let mut batch = Batch::default();
            row = batch.add(sequence, start + at * limit, part, 1).start;
            self.decode(batch)?;
        }
        Ok(self.logits(row).all().to_vec())
    }

    /// The sequence is `length` long.
    pub fn save_sequence(&mut self, sequence: usize, length: usize) -> SavedSequence {
        let rows = Payload::new(self.save_rows(sequence, 0..length).to_vec());
        let checkpoint = self.save_checkpoint(sequence, self.checkpoint_range(length));
        SavedSequence { length, rows, checkpoint: Payload::new(checkpoint.to_vec()) }
    }

    /// The sequence is empty.
    pub fn load_sequence(&mut self, sequence: usize, saved: &SavedSequence) -> Result<()> {
        self.load_rows(sequence, 0..saved.length, &saved.rows)?;
        self.resume(sequence, saved)
    }

    /// The sequence has the saved rows already.
    pub fn resume(&mut self, sequence: usize, saved: &SavedSequence) -> Result<()> {
        let range = self.checkpoint_range(saved.length);
        self.cut_window(sequence, range.clone());
        self.load_checkpoint(sequence, range, &saved.checkpoint)
    }

    fn checkpoint_range(&self, length: usize) -> Range<usize> {
        length.saturating_sub(self.layout.window())..length
    }
}
