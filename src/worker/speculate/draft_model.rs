//! A small model that drafts for a large one.
//!
//! It reads only the start and the end of a sequence, and a slice at each step. So a long prompt
//! that the target restored from the cache in a moment never has to wait for it.

use std::time::Instant;

use anyhow::Result;

use super::assistant::Predictor;
use super::drafter::DraftRequest;
use crate::shared::llama::{Batch, Context};
use crate::shared::protocol::{Candidate, DeviceUsage, PromptCell, Token, common_prefix, millis};

/// Attention leans on the first tokens, whatever they say.
const OPENING: usize = 4;
/// How much of the end it reads when it starts on a sequence.
const RECENT: usize = 256;
const SLICE: usize = 64;

pub struct DraftModel {
    context: Context,
    mirrors: Vec<Mirror>,
    /// Tokens that the target lacks are never drafted.
    target_vocabulary: usize,
}

/// What the draft context holds of one sequence.
#[derive(Clone, Default)]
struct Mirror {
    /// How many of the sequence's tokens were left out after the opening.
    skipped: usize,
    tokens: Vec<PromptCell>,
}

impl Mirror {
    fn view(&self, sequence: &[PromptCell]) -> Vec<PromptCell> {
        let (opening, rest) = sequence.split_at(OPENING.min(sequence.len()));
        [opening, &rest[self.skipped..]].concat()
    }
}

impl DraftModel {
    pub fn new(context: Context, target_vocabulary: usize) -> Self {
        Self {
            mirrors: vec![Mirror::default(); context.shape().sequences],
            context,
            target_vocabulary,
        }
    }

    /// Drops the drafts that were rejected, and returns what is still to read: at least one token.
    fn unread(&mut self, request: &DraftRequest) -> Vec<PromptCell> {
        let mut view = self.mirrors[request.slot].view(request.cells);
        let agreed = common_prefix(&self.mirrors[request.slot].tokens, &view[..view.len() - 1]);
        self.truncate(request.slot, agreed);
        view.split_off(agreed)
    }

    fn truncate(&mut self, slot: usize, length: usize) {
        self.context.truncate_rows(slot, length);
        self.mirrors[slot].tokens.truncate(length);
    }

    /// When the context is full, the longest mirror starts afresh, and this step goes without.
    fn make_room(&mut self, more: usize) -> bool {
        let lengths = self.mirrors.iter().map(|mirror| mirror.tokens.len());
        let has_room = lengths.clone().sum::<usize>() + more <= self.context.max_tokens();
        if !has_room && let Some((_, longest)) = lengths.zip(0..).max() {
            self.forget(longest);
        }
        has_room
    }

    /// Returns the likeliest tokens after each part.
    fn feed(&mut self, parts: &[(usize, &[PromptCell])]) -> Result<Vec<Vec<Candidate>>> {
        let mut batch = Batch::default();
        let mut rows = Vec::new();
        let known = self.context.vocab_size().min(self.target_vocabulary);
        for &(slot, tokens) in parts {
            // The target may have a few more tokens, which stand for padding, and an image's cells are none.
            let readable: Vec<_> = tokens
                .iter()
                .map(|cell| cell.token().unwrap_or(0).min(known as Token - 1).into())
                .collect();
            rows.extend(batch.add(slot, self.mirrors[slot].tokens.len(), &readable, 1));
            self.mirrors[slot].tokens.extend(tokens);
        }
        batch.shortlists = true;
        self.context.decode(batch)?;
        let likeliest = |row| {
            let mut candidates = self.context.logits(row).likeliest();
            candidates.retain(|candidate| (candidate.token as usize) < known);
            candidates
        };
        Ok(rows.into_iter().map(likeliest).collect())
    }
}

impl Predictor<Context> for DraftModel {
    fn is_ready(&self, request: &DraftRequest, target: &Context) -> bool {
        self.backlog(request, target) == 0
    }

    fn measure(&mut self) -> Result<(f64, f64)> {
        let slice = 16.min(self.context.batch_limit());
        let mut time = |count: usize| {
            let started = Instant::now();
            self.feed(&[(0, &vec![0.into(); count])])
                .map(|_| millis(started.elapsed()) / count as f64)
        };
        let passes = [time(1)?, time(1)?, time(1)?];
        let reading = time(slice)?;
        self.forget(0);
        Ok((passes.into_iter().fold(f64::INFINITY, f64::min), reading))
    }

    fn forget(&mut self, slot: usize) {
        self.context.clear(slot);
        self.mirrors[slot] = Mirror::default();
    }

    /// The last few are free, since they ride along with the first pass.
    fn backlog(&self, request: &DraftRequest, _: &Context) -> usize {
        const RIDE_ALONG: usize = 16;
        let mirror = &self.mirrors[request.slot];
        let unread = (request.cells.len() - mirror.skipped).saturating_sub(mirror.tokens.len());
        if unread <= RIDE_ALONG.min(self.context.batch_limit() / self.mirrors.len()) {
            0
        } else {
            unread.min(OPENING + RECENT)
        }
    }

    fn catch_up(&mut self, request: &DraftRequest, target: &Context) -> Result<usize> {
        if self.backlog(request, target) == OPENING + RECENT {
            self.forget(request.slot);
            self.mirrors[request.slot].skipped = request.cells.len() - OPENING - RECENT;
        }
        let unread = self.unread(request);
        let slice = &unread[..(unread.len() - 1).min(SLICE).min(self.context.batch_limit())];
        if slice.is_empty() || !self.make_room(slice.len()) {
            return Ok(0);
        }
        self.feed(&[(request.slot, slice)]).map(|_| slice.len())
    }

    fn predict(
        &mut self,
        requests: &[&DraftRequest],
        length: usize,
        _: &mut Context,
    ) -> Result<Vec<Vec<Token>>> {
        let mut drafts = vec![Vec::new(); requests.len()];
        let mut inputs: Vec<_> = requests.iter().map(|request| self.unread(request)).collect();
        let unread: usize = inputs.iter().map(Vec::len).sum();
        // Rejected drafts may have hidden part of a backlog, which now shows.
        if unread > self.context.batch_limit() || !self.make_room(unread + requests.len() * length)
        {
            return Ok(drafts);
        }
        // Windows and recurrent state cannot be taken back, so they are put back instead.
        let mut marks = Vec::new();
        for pass in 0..length {
            if pass == 1 && self.context.layout().needs_checkpoints() {
                let mut mark = |slot: usize| {
                    let state = self.context.save_checkpoint(slot, 0..0);
                    state.source().wait_until_read();
                    (slot, self.mirrors[slot].tokens.len(), state)
                };
                marks = requests.iter().map(|request| mark(request.slot)).collect();
            }
            let parts: Vec<_> = requests
                .iter()
                .zip(&inputs)
                .map(|(request, input)| (request.slot, &input[..]))
                .collect();
            let pick = |(likeliest, request): (_, &&DraftRequest)| {
                request.guesser.pick(likeliest, request.cells.len() + pass)
            };
            let picked: Vec<Token> =
                self.feed(&parts)?.into_iter().zip(requests).map(pick).collect();
            drafts.iter_mut().zip(&picked).for_each(|(draft, &next)| draft.push(next));
            inputs = picked.into_iter().map(|next| vec![next.into()]).collect();
        }
        for (slot, length, state) in marks {
            self.truncate(slot, length);
            self.context.load_checkpoint(slot, 0..0, &state)?;
        }
        Ok(drafts)
    }

    fn usage(&self) -> Vec<DeviceUsage> {
        self.context.usage()
    }
}
