//! A multi-token prediction head. It reads the target's hidden states, so it lives in its context.

use anyhow::Result;

use super::assistant::Predictor;
use super::drafter::DraftRequest;
use crate::llama::{Batch, Context};
use crate::protocol::Token;

pub struct MtpHead;

impl Predictor<Context> for MtpHead {
    fn is_ready(&self, request: &DraftRequest, target: &Context) -> bool {
        target.head().is_some_and(|head| head.has_followed(request.slot, request.tokens.len() - 1))
    }

    fn predict(
        &mut self,
        requests: &[&DraftRequest],
        length: usize,
        target: &mut Context,
    ) -> Result<Vec<Vec<Token>>> {
        let mut latest = Batch::default();
        for DraftRequest { slot, tokens, .. } in requests {
            latest.add(*slot, tokens.len() - 1, &tokens[tokens.len() - 1..], 0);
        }
        Ok(target.head_mut().map_or_else(Vec::new, |head| head.draft(&latest, length)))
    }

    fn set_awake(&mut self, is_awake: bool, target: &mut Context) {
        target.head_mut().into_iter().for_each(|head| head.is_awake = is_awake);
    }
}
