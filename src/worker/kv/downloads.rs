//! The copies of saved state that a card has yet to make, and who has to wait for which.

use super::context::SlotId;
use crate::shared::protocol::Payload;

#[derive(Default)]
pub struct Downloads(Vec<(Of, Payload)>);

#[derive(Clone, Copy, PartialEq)]
pub enum Of {
    /// They stay as they are for as long as their sequence has them, so steps may go on.
    Rows { slot: SlotId, end: usize },
    /// Any step overwrites a window or a recurrent state.
    Checkpoint,
}

/// What has yet to leave the pinned memory, or to get there.
#[derive(Default)]
pub struct Backlog {
    pub row_bytes: u64,
    pub checkpoint_bytes: u64,
}

impl Downloads {
    pub fn add(&mut self, of: Of, payload: Payload) -> Payload {
        self.0.push((of, payload.clone()));
        self.forget_finished();
        payload
    }

    pub fn wait_before_a_step(&mut self) {
        self.wait_for(|of| of == Of::Checkpoint);
    }

    /// Before the slot loses all but its first `kept` rows.
    pub fn wait_before_truncating(&mut self, slot: SlotId, kept: usize) {
        self.wait_for(|of| match of {
            Of::Rows { slot: owner, end } => owner == slot && end > kept,
            Of::Checkpoint => true,
        });
    }

    /// Before rows move.
    pub fn wait_for_all(&mut self) {
        self.wait_for(|_| true);
    }

    pub fn has_unread(&self) -> bool {
        self.0.iter().any(|(_, payload)| !payload.source().is_read())
    }

    pub fn backlog(&mut self) -> Backlog {
        self.forget_finished();
        let mut backlog = Backlog::default();
        for (of, payload) in &self.0 {
            match of {
                Of::Rows { .. } => backlog.row_bytes += payload.len() as u64,
                Of::Checkpoint => backlog.checkpoint_bytes += payload.len() as u64,
            }
        }
        backlog
    }

    /// They would keep their payloads' memory.
    pub fn forget_finished(&mut self) {
        self.wait_for(|_| false);
    }

    fn wait_for(&mut self, is_in_the_way: impl Fn(Of) -> bool) {
        self.0.retain(|(of, payload)| {
            if is_in_the_way(*of) {
                payload.source().wait_until_read();
            }
            !payload.source().is_finished()
        });
    }
}
