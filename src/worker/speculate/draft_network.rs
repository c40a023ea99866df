//! A small encoder-decoder that drafts for a large one. It must first read the same source.

use anyhow::Result;

use super::assistant::Predictor;
use super::drafter::DraftRequest;
use crate::shared::protocol::{DeviceUsage, Logits, PromptCell, Token};
use crate::worker::networks::{Network, Part};

pub struct DraftNetwork(pub Network);

impl Predictor<Network> for DraftNetwork {
    fn is_ready(&self, request: &DraftRequest, target: &Network) -> bool {
        self.backlog(request, target) == 0
    }

    fn backlog(&self, request: &DraftRequest, target: &Network) -> usize {
        let unread =
            target.source(request.slot).filter(|source| !self.0.has_read(request.slot, source));
        unread.map_or(0, |source| target.length_of(source))
    }

    fn catch_up(&mut self, request: &DraftRequest, target: &Network) -> Result<usize> {
        let Some(source) = target.source(request.slot) else { return Ok(0) };
        self.0.encode(request.slot, source).map(|()| target.length_of(source))
    }

    fn predict(
        &mut self,
        requests: &[&DraftRequest],
        length: usize,
        _: &mut Network,
    ) -> Result<Vec<Vec<Token>>> {
        let known = |request: &&DraftRequest| {
            let reply = &request.cells[request.cells.len() - request.reply..];
            [request.opening, &PromptCell::text_of(reply)].concat()
        };
        let known: Vec<_> = requests.iter().map(known).collect();
        let mut drafts = vec![Vec::new(); requests.len()];
        for pass in 0..length {
            let with_room = (0..requests.len()).filter(|&at| pass < requests[at].max_length);
            let replies: Vec<_> =
                with_room.map(|at| (at, [&known[at][..], &drafts[at]].concat())).collect();
            let parts: Vec<_> = replies
                .iter()
                .map(|(at, tokens)| Part { slot: requests[*at].slot, tokens, outputs: 1 })
                .collect();
            self.0.decode(&parts)?;
            for ((at, _), logits) in replies.iter().zip(self.0.logits()) {
                let request = requests[*at];
                let likeliest = Logits::from(logits).likeliest();
                drafts[*at].push(request.guesser.pick(likeliest, request.cells.len() + pass));
            }
        }
        Ok(drafts)
    }

    fn shrink(&mut self) {
        self.0.release();
    }

    fn usage(&self) -> Vec<DeviceUsage> {
        vec![self.0.usage()]
    }
}
