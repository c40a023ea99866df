//! What a model is given to read, in the form by which its KV is found again.

use std::ops::Range;

use super::{Label, PromptCell};

pub type Namespace = [u8; 16];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Prompt {
    /// A hash of what changes the KV of every token, such as an adapter. `None` is the model alone.
    /// Prompts in different namespaces have nothing in common.
    pub namespace: Option<Namespace>,
    /// Nor have prompts in different partitions.
    pub label: Label,
    pub cells: Vec<PromptCell>,
    /// The cells of each tile of an image, in order. One is reused whole or not at all.
    pub media: Vec<Range<usize>>,
    /// Its positions are not its cells', as with M-RoPE after an image, so it shares no step.
    pub runs_alone: bool,
    /// The first token whose logits are needed, if that is not the last.
    pub first_needed: Option<usize>,
}

impl Prompt {
    pub fn new(namespace: Option<Namespace>, cells: Vec<PromptCell>) -> Self {
        Self { namespace, cells, ..Self::default() }
    }

    /// Other cells, in its namespace and with its label.
    pub fn with_cells(&self, cells: Vec<PromptCell>) -> Self {
        Self { label: self.label.clone(), ..Self::new(self.namespace, cells) }
    }

    pub fn may_share_with(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.label.partition == other.label.partition
    }

    #[cfg(test)]
    pub fn of_text(tokens: &[super::Token]) -> Self {
        Self::new(None, PromptCell::of_text(tokens).into())
    }

    #[cfg(test)]
    pub fn push_medium(&mut self, hash: [u8; 16], cells: usize) {
        self.media.push(self.len()..self.len() + cells);
        self.cells.extend(PromptCell::of_image(hash, cells));
    }

    pub fn len(&self) -> usize {
        self.cells.len()
    }

    /// How much of this prompt can be taken from the KV of `other`.
    pub fn common_prefix(&self, other: &Self) -> usize {
        match self.may_share_with(other) {
            true => self.whole_up_to(common_prefix(&self.cells, &other.cells)),
            false => 0,
        }
    }

    /// The longest length up to `length` that cuts no medium.
    pub fn whole_up_to(&self, length: usize) -> usize {
        self.media.iter().find(|cells| cells.contains(&length)).map_or(length, |cells| cells.start)
    }

    /// The most that can be reused. A token whose logits are needed is always computed.
    pub fn reusable_length(&self) -> usize {
        self.whole_up_to(self.first_needed.unwrap_or(self.len() - 1))
    }
}

pub fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    // Slices are compared many tokens at a time, which counts at 100,000 tokens.
    const RUN: usize = 256;
    let runs = a.chunks_exact(RUN).zip(b.chunks_exact(RUN)).take_while(|(a, b)| a == b).count();
    let rest = a[runs * RUN..].iter().zip(&b[runs * RUN..]);
    runs * RUN + rest.take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_medium_is_shared_whole_or_not_at_all_and_only_within_a_namespace() {
        let prompt = |namespace, hash, cells| {
            let mut prompt = Prompt::new(namespace, vec![7.into(); 300]);
            prompt.push_medium([hash; 16], cells);
            prompt
        };
        let others = [(None, 1, 50), (None, 2, 50), (None, 1, 49), (Some([1; 16]), 1, 50)];
        let shared = |(namespace, hash, cells)| {
            prompt(None, 1, 50).common_prefix(&prompt(namespace, hash, cells))
        };
        assert_eq!(others.map(shared), [350, 300, 300, 0]);
        assert_eq!(prompt(None, 1, 50).reusable_length(), 300);
    }
}
