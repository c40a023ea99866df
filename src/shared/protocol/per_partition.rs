//! State that is made from users' text, kept apart for the partitions that were active last.

use super::Partition;

/// Salts cost a client nothing, so what they can take of the memory is bounded.
const KEPT: usize = 8;

/// The most recently used comes first.
pub struct PerPartition<T>(Vec<(Partition, T)>);

impl<T> Default for PerPartition<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PerPartition<T> {
    pub fn get(&self, partition: Partition) -> Option<&T> {
        self.0.iter().find(|(known, _)| *known == partition).map(|(_, state)| state)
    }

    pub fn entry(&mut self, partition: Partition, make: impl FnOnce() -> T) -> &mut T {
        match self.0.iter().position(|(known, _)| *known == partition) {
            Some(at) => self.0[..=at].rotate_right(1),
            None => {
                // A key's salts make way for each other before they take another key's place.
                let own = self
                    .0
                    .iter()
                    .rposition(|(known, _)| known.owner == partition.owner && known.salt.is_some());
                if self.0.len() == KEPT {
                    self.0.remove(own.unwrap_or(KEPT - 1));
                }
                self.0.insert(0, (partition, make()));
            }
        }
        &mut self.0[0].1
    }
}
