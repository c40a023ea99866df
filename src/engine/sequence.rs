//! One reply in the making: its tokens, its sampler, its text and its figures.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::logprobs;
use super::sampler::Sampler;
use crate::chat::{Encoded, Guide, Output, ReplyText, Said, Sampled};
use crate::kv::Snapshot;
use crate::llama::Vocab;
use crate::protocol::{
    Delta, Error, ErrorKind, FinishReason, Piece, Request, RequestId, Token, TokenLogprobs, Usage,
    millis,
};

/// One choice of a validated request.
pub struct Job {
    pub id: RequestId,
    pub choice: usize,
    pub prompt: Arc<Encoded>,
    /// With the model's defaults filled in, and `max_tokens` not yet clamped.
    pub request: Arc<Request>,
    /// The tokens that hold one of the request's DRY breakers.
    pub breakers: Arc<HashSet<Token>>,
    pub received: Instant,
}

/// The tokens that a model treats specially when it generates.
pub struct SpecialTokens {
    pub end: Vec<Token>,
    pub suppressed: Vec<Token>,
}

/// A length at which the prefill stops for a checkpoint.
#[derive(Debug, Clone, Copy)]
pub struct Mark {
    pub length: usize,
    pub shared: bool,
}

pub struct Sequence {
    pub job: Job,
    /// The prompt, then the reply. The last token is always still to be computed.
    pub tokens: Vec<Token>,
    /// The length at which the reply must end.
    pub limit: usize,
    pub marks: Vec<Mark>,
    /// Its state while it is parked, unless the store has that.
    pub snapshot: Option<Snapshot>,
    pub usage: Usage,
    sampler: Sampler,
    guide: Guide,
    text: ReplyText,
    output: Output,
    /// How many of the prompt's tokens have had their logprobs reported.
    scored: usize,
    last_token_at: Option<Instant>,
}

impl Sequence {
    pub fn new(job: Job, context_tokens: usize, special: &SpecialTokens) -> Self {
        let (request, tokens) = (&job.request, job.prompt.tokens.clone());
        let ends = if request.ignore_eos { &special.end[..] } else { &[] };
        let bans = ends.iter().chain(&special.suppressed).map(|&token| (token, f32::NEG_INFINITY));
        let bias = request.logit_bias.iter().copied().chain(bans).collect();
        let reply = (job.choice % request.replies) as u64;
        let seed = request.seed.map_or_else(rand::random, |seed| seed.wrapping_add(reply));
        Self {
            limit: context_tokens
                .min(tokens.len().saturating_add(request.max_tokens.unwrap_or(usize::MAX))),
            marks: Vec::new(),
            snapshot: None,
            usage: Usage {
                prompt_tokens: tokens.len(),
                files_left_out: job.prompt.files_left_out,
                ..Usage::default()
            },
            sampler: Sampler::new(request.sampling, bias, seed)
                .with_breakers(Arc::clone(&job.breakers)),
            text: ReplyText::new(
                [&request.stop[..], &job.prompt.format.stops].concat(),
                request.min_indent,
            ),
            guide: Guide::new(&job.prompt.format, special.end.first().copied()),
            output: Output::new(&job.prompt.format),
            scored: 0,
            last_token_at: None,
            tokens,
            job,
        }
    }

    pub fn client(&self) -> &str {
        &self.job.request.client
    }

    pub fn uses_cache(&self) -> bool {
        self.job.request.cache_prompt
    }

    pub fn was_parked(&self) -> bool {
        self.usage.stats.times_parked > 0
    }

    /// Whether, with `computed` tokens done, only the latest token of the reply remains.
    pub fn is_decoding(&self, computed: usize) -> bool {
        self.usage.completion_tokens > 0 && computed + 1 == self.tokens.len()
    }

    /// Where the next step must stop at the latest.
    pub fn next_stop(&self, computed: usize) -> usize {
        let marks = self.marks.iter().map(|mark| mark.length).filter(|&length| length > computed);
        marks.fold(self.tokens.len(), usize::min)
    }

    /// Whether it needs the logits after every token that it computes.
    pub fn is_scoring(&self) -> bool {
        self.job.request.prompt_logprobs.is_some() && self.usage.completion_tokens == 0
    }

    /// `rows` are the logits after the prompt's tokens from `start` on.
    pub fn score<'a>(
        &mut self,
        start: usize,
        rows: impl Iterator<Item = &'a [f32]>,
        vocab: &Vocab,
    ) -> Vec<TokenLogprobs> {
        let alternatives = self.job.request.prompt_logprobs.unwrap_or(0);
        let first = (self.scored == 0).then(|| logprobs::of_first(self.tokens[0], vocab));
        // Rows come a second time if the sequence was parked and had to be recomputed.
        let new = rows.zip(&self.tokens[start + 1..]).skip(self.scored.saturating_sub(start + 1));
        let scored: Vec<_> = first
            .into_iter()
            .chain(new.map(|(logits, &token)| logprobs::of(logits, token, alternatives, vocab)))
            .collect();
        self.scored += scored.len();
        scored
    }

    /// Takes the next token from `logits`. Returns it, and the reason if it is the last.
    pub fn advance(
        &mut self,
        logits: &[f32],
        vocab: &Vocab,
        special: &SpecialTokens,
    ) -> Result<(Delta, Option<FinishReason>), Error> {
        let draw = |logits: &[f32]| self.sampler.sample(logits, &self.tokens);
        let token = self.guide.choose(logits, self.text.is_between_characters(), vocab, draw)?;
        let token = token.ok_or_else(|| {
            Error::new(
                ErrorKind::Internal,
                "the model's logits are not numbers; its file may be damaged",
            )
        })?;
        self.sampler.accept(token);
        self.tokens.push(token);
        self.usage.completion_tokens += 1;
        self.time_token();

        let is_end = special.end.contains(&token) || self.job.request.stop_tokens.contains(&token);
        let said = if is_end { Said::default() } else { self.guide.accept(token, vocab)? };
        let mut pieces = self.read(&said);
        let is_last = is_end || self.text.stopped_at.is_some() || self.has_reached_a_limit();
        if is_last {
            let undecided = self.guide.finish();
            pieces.extend(self.read(&undecided));
            pieces.extend(self.output.finish(&self.text.finish()));
        }
        let finish = is_last.then(|| self.conclude(is_end));
        let logprobs =
            self.job.request.logprobs.map(|count| logprobs::of(logits, token, count, vocab));
        Ok((Delta { choice: self.job.choice, token, pieces, logprobs }, finish))
    }

    /// The tokens that its format all but forces next.
    pub fn expected(&mut self) -> &[Token] {
        self.guide.expected()
    }

    fn has_reached_a_limit(&self) -> bool {
        let taken_ms = || millis(self.job.received.elapsed()) - self.usage.stats.ttft_ms;
        let is_late = self.job.request.time_limit.is_some_and(|limit| taken_ms() > millis(limit));
        self.tokens.len() >= self.limit
            || self.text.is_outdented
            || (is_late && self.text.has_line_break)
    }

    fn read(&mut self, said: &Said) -> Vec<Piece> {
        let mut pieces = Vec::new();
        if said.is_verbatim && !self.output.is_verbatim() {
            pieces = self.output.begin_verbatim(&self.text.finish());
        }
        if !said.bytes.is_empty() {
            pieces.extend(self.output.push(&self.text.push(&said.bytes)));
        }
        pieces
    }

    fn conclude(&mut self, is_end: bool) -> FinishReason {
        self.usage.reasoning_tokens = self.guide.thinking_tokens;
        if let Some(turn) = self.job.prompt.turn.as_ref().filter(|_| self.uses_cache()) {
            let sampled = Sampled {
                message: &self.output.message(),
                tokens: &self.tokens,
                prompt_length: self.usage.prompt_tokens,
            };
            turn.remember(&sampled, self.text.stopped_at.is_none() && !self.text.is_outdented);
        }
        let wanted_more =
            self.job.request.max_tokens.is_none_or(|most| self.usage.completion_tokens < most);
        match self.text.stopped_at.clone() {
            None if !is_end && wanted_more && self.tokens.len() >= self.limit => {
                FinishReason::ContextFull
            }
            None if !is_end => FinishReason::Length,
            _ if self.output.ends_with_call() => FinishReason::ToolCalls,
            None => FinishReason::End,
            Some(stop) => FinishReason::StopString(stop),
        }
    }

    /// Counts a step in which this sequence computed `tokens`, among `width` sequences.
    pub fn count_step(&mut self, step: Step, tokens: usize, decoded: bool) {
        let stats = &mut self.usage.stats;
        stats.physical_execution_width = stats.physical_execution_width.max(step.width);
        if decoded {
            stats.decode_ms += millis(step.took);
            stats.device_ms += millis(step.on_device);
            return;
        }
        stats.prefill_ms += millis(step.took);
        stats.prefill_tokens += tokens;
        stats.prefill_chunks += 1;
        stats.active_decode_prefill_chunks += usize::from(step.any_decoded);
        stats.max_prefill_chunk_tokens = stats.max_prefill_chunk_tokens.max(tokens);
    }

    fn time_token(&mut self) {
        let (now, stats) = (Instant::now(), &mut self.usage.stats);
        match self.last_token_at.replace(now) {
            None => stats.ttft_ms = millis(now - self.job.received),
            Some(previous) => {
                let since_first = millis(now - self.job.received) - stats.ttft_ms;
                stats.mean_inter_token_ms = since_first / (self.usage.completion_tokens - 1) as f64;
                stats.max_inter_token_ms = stats.max_inter_token_ms.max(millis(now - previous));
            }
        }
    }
}

/// What the sequences in one batch have in common.
#[derive(Clone, Copy)]
pub struct Step {
    pub took: Duration,
    pub on_device: Duration,
    pub width: usize,
    pub any_decoded: bool,
}
