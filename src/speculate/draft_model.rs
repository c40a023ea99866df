//! A small model that drafts for a large one.
//!
//! It reads only the start and the end of a sequence, and a slice at each step. So a long prompt
//! that the target restored from the cache in a moment never has to wait for it.

use std::time::Instant;

use anyhow::Result;

use super::DraftRequest;
use crate::engine::likeliest;
use crate::llama::{Batch, Context};
use crate::protocol::{Token, common_prefix, millis};

/// Attention leans on the first tokens, whatever they say.
const OPENING: usize = 4;
/// How much of the end it reads when it starts on a sequence.
const RECENT: usize = 256;
const SLICE: usize = 64;

pub struct DraftModel {
    pub context: Context,
    mirrors: Vec<Mirror>,
    /// Tokens that the target lacks are never drafted.
    target_vocabulary: usize,
}

/// What the draft context holds of one sequence.
#[derive(Clone, Default)]
struct Mirror {
    /// How many of the sequence's tokens were left out after the opening.
    skipped: usize,
    tokens: Vec<Token>,
}

impl Mirror {
    fn view(&self, sequence: &[Token]) -> Vec<Token> {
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

    /// The milliseconds that drafting one token takes, and that reading one takes.
    pub fn measure(&mut self) -> Result<(f64, f64)> {
        let slice = 16.min(self.context.batch_limit());
        let mut time = |count: usize| {
            let started = Instant::now();
            self.feed(&[(0, &vec![0; count])]).map(|_| millis(started.elapsed()) / count as f64)
        };
        let passes = [time(1)?, time(1)?, time(1)?];
        let reading = time(slice)?;
        self.forget(0);
        Ok((passes.into_iter().fold(f64::INFINITY, f64::min), reading))
    }

    pub fn forget(&mut self, slot: usize) {
        self.context.clear(slot);
        self.mirrors[slot] = Mirror::default();
    }

    /// How many tokens it must read before it can draft for this sequence. The last few are free,
    /// since they ride along with the first pass.
    pub fn backlog(&self, ask: &DraftRequest) -> usize {
        const RIDE_ALONG: usize = 16;
        let mirror = &self.mirrors[ask.slot];
        let unread = (ask.tokens.len() - mirror.skipped).saturating_sub(mirror.tokens.len());
        if unread <= RIDE_ALONG.min(self.context.batch_limit() / self.mirrors.len()) {
            0
        } else {
            unread.min(OPENING + RECENT)
        }
    }

    /// Reads one slice of the backlog, and returns its length.
    pub fn catch_up(&mut self, ask: &DraftRequest) -> Result<usize> {
        if self.backlog(ask) == OPENING + RECENT {
            self.forget(ask.slot);
            self.mirrors[ask.slot].skipped = ask.tokens.len() - OPENING - RECENT;
        }
        let unread = self.unread(ask);
        let slice = &unread[..(unread.len() - 1).min(SLICE).min(self.context.batch_limit())];
        if slice.is_empty() || !self.make_room(slice.len()) {
            return Ok(0);
        }
        self.feed(&[(ask.slot, slice)]).map(|_| slice.len())
    }

    /// Drafts `length` tokens for each sequence, none of which may have a backlog.
    pub fn draft(&mut self, asks: &[&DraftRequest], length: usize) -> Result<Vec<Vec<Token>>> {
        let mut drafts = vec![Vec::new(); asks.len()];
        let mut inputs: Vec<_> = asks.iter().map(|ask| self.unread(ask)).collect();
        let unread: usize = inputs.iter().map(Vec::len).sum();
        // Rejected drafts may have hidden part of a backlog, which now shows.
        if unread > self.context.batch_limit() || !self.make_room(unread + asks.len() * length) {
            return Ok(drafts);
        }
        // Windows and recurrent state cannot be taken back, so they are put back instead.
        let mut marks = Vec::new();
        for pass in 0..length {
            if pass == 1 && self.context.layout().needs_checkpoints() {
                let mut mark = |slot: usize| {
                    (slot, self.mirrors[slot].tokens.len(), self.context.save_checkpoint(slot))
                };
                marks = asks.iter().map(|ask| mark(ask.slot)).collect();
            }
            let parts: Vec<_> =
                asks.iter().zip(&inputs).map(|(ask, input)| (ask.slot, &input[..])).collect();
            inputs = self.feed(&parts)?.into_iter().map(|token| vec![token]).collect();
            drafts.iter_mut().zip(&inputs).for_each(|(draft, next)| draft.extend(next));
        }
        for (slot, length, state) in marks {
            self.truncate(slot, length);
            self.context.load_checkpoint(slot, &state)?;
        }
        Ok(drafts)
    }

    /// Drops the drafts that were rejected, and returns what is still to read: at least one token.
    fn unread(&mut self, ask: &DraftRequest) -> Vec<Token> {
        let mut view = self.mirrors[ask.slot].view(ask.tokens);
        let agreed = common_prefix(&self.mirrors[ask.slot].tokens, &view[..view.len() - 1]);
        self.truncate(ask.slot, agreed);
        view.split_off(agreed)
    }

    fn truncate(&mut self, slot: usize, length: usize) {
        self.context.truncate_rows(slot, length);
        self.mirrors[slot].tokens.truncate(length);
    }

    /// When the context is full, the longest mirror starts afresh, and this step goes without.
    fn make_room(&mut self, more: usize) -> bool {
        let lengths = self.mirrors.iter().map(|mirror| mirror.tokens.len());
        let has_room = lengths.clone().sum::<usize>() + more <= self.context.shape().cells;
        if !has_room && let Some((_, longest)) = lengths.zip(0..).max() {
            self.forget(longest);
        }
        has_room
    }

    /// Returns the likeliest next token after each part.
    fn feed(&mut self, parts: &[(usize, &[Token])]) -> Result<Vec<Token>> {
        let (mut batch, mut rows) = (Batch::default(), Vec::new());
        let known = self.context.vocab_size().min(self.target_vocabulary);
        for &(slot, tokens) in parts {
            // The target may have a few more tokens, which stand for padding.
            let readable: Vec<_> =
                tokens.iter().map(|&token| token.min(known as Token - 1)).collect();
            rows.extend(batch.add(slot, self.mirrors[slot].tokens.len(), &readable, 1));
            self.mirrors[slot].tokens.extend(tokens);
        }
        self.context.decode(&mut batch)?;
        Ok(rows.into_iter().map(|row| likeliest(&self.context.logits(row)[..known])).collect())
    }
}
