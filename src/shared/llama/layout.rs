//! Which parts a model's state has.

use super::shim;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Rows only.
    Plain,
    /// Rows, and a checkpoint that is a sliding window: the rows of this many last tokens.
    Windowed(usize),
    /// Rows, and a checkpoint that can be had only whole: hybrid models.
    Split,
    /// A checkpoint of fixed size only.
    Recurrent,
    /// The base tier: the checkpoint is a snapshot of the whole sequence.
    Opaque,
}

impl Layout {
    pub(super) fn from_shim(layout: shim::lw_layout, window: usize) -> Self {
        match layout {
            shim::lw_layout::LW_PLAIN => Self::Plain,
            // The next token counts as one of those that it sees, so the oldest cell is free for reuse.
            shim::lw_layout::LW_WINDOWED => Self::Windowed(window - 1),
            shim::lw_layout::LW_SPLIT => Self::Split,
            shim::lw_layout::LW_RECURRENT => Self::Recurrent,
            shim::lw_layout::LW_OPAQUE => Self::Opaque,
        }
    }

    pub fn has_rows(self) -> bool {
        matches!(self, Self::Plain | Self::Windowed(_) | Self::Split)
    }

    /// How many tokens' rows a checkpoint is made of; zero if it is not made of rows.
    pub fn window(self) -> usize {
        if let Self::Windowed(window) = self { window } else { 0 }
    }

    pub fn needs_checkpoints(self) -> bool {
        self != Self::Plain
    }
}
