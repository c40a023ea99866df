//! A head of any kind. It reads the target's hidden states, so it lives in its context.

use anyhow::Result;

use super::assistant::Predictor;
use super::drafter::DraftRequest;
use super::vocabulary::Vocabulary;
use crate::shared::llama::{Batch, Context, Head, HeadKind};
use crate::shared::protocol::Token;

pub struct DraftHead {
    drafts_in_one_pass: bool,
    vocabulary: Option<Vocabulary>,
}

impl DraftHead {
    pub fn new(head: &Head) -> Self {
        Self {
            drafts_in_one_pass: head.kind == HeadKind::DFlash,
            vocabulary: head.vocabulary_rows().map(Vocabulary::new),
        }
    }

    /// Brings the draft vocabulary up to date, and returns it if it will do for all these sequences.
    fn vocabulary_for(
        &mut self,
        requests: &[&DraftRequest],
        head: &mut Head,
    ) -> Option<&Vocabulary> {
        let vocabulary = self.vocabulary.as_mut()?;
        for request in requests {
            for (row, token) in vocabulary.follow(request.slot, request.cells) {
                head.put_in_vocabulary(row, token);
            }
        }
        let covers = requests.iter().all(|request| vocabulary.covers(request.slot));
        (covers && head.can_narrow(requests.len())).then_some(vocabulary)
    }
}

impl Predictor<Context> for DraftHead {
    fn is_ready(&self, request: &DraftRequest, target: &Context) -> bool {
        target.head().is_some_and(|head| head.has_followed(request.slot, request.cells.len() - 1))
    }

    fn predict(
        &mut self,
        requests: &[&DraftRequest],
        length: usize,
        target: &mut Context,
    ) -> Result<Vec<Vec<Token>>> {
        let Some(head) = target.head_mut() else { return Ok(Vec::new()) };
        let mut latest = Batch::default();
        for DraftRequest { slot, cells: tokens, .. } in requests {
            latest.add(*slot, tokens.len() - 1, &tokens[tokens.len() - 1..], 0);
        }
        let vocabulary = self.vocabulary_for(requests, head);
        let pick = |at: usize, position, mut likeliest: Vec<_>| {
            let DraftRequest { slot, guesser, .. } = requests[at];
            if let Some(vocabulary) = vocabulary {
                likeliest = vocabulary.tokens_of(*slot, &likeliest);
            }
            guesser.pick(likeliest, position)
        };
        Ok(head.draft(&latest, length, vocabulary.is_some(), pick))
    }

    fn drafts_in_one_pass(&self) -> bool {
        self.drafts_in_one_pass
    }

    fn set_awake(&mut self, is_awake: bool, target: &mut Context) {
        target.head_mut().into_iter().for_each(|head| head.is_awake = is_awake);
    }

    fn forget(&mut self, slot: usize) {
        self.vocabulary.iter_mut().for_each(|vocabulary| vocabulary.forget(slot));
    }
}
