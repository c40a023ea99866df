//! One reply in the making: its tokens, its sampler, its text and its figures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::sampler::{self, Sampler};
use crate::chat::{Encoded, ReplyText};
use crate::kv::Snapshot;
use crate::llama::Vocab;
use crate::protocol::{
    Delta, Error, ErrorKind, FinishReason, Logprob, Request, RequestId, Token, TokenLogprobs,
    Usage, millis,
};

/// One choice of a validated request.
pub struct Job {
    pub id: RequestId,
    pub choice: usize,
    pub prompt: Arc<Encoded>,
    /// With the model's defaults filled in, and `max_tokens` not yet clamped.
    pub request: Arc<Request>,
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
    text: ReplyText,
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
            usage: Usage { prompt_tokens: tokens.len(), ..Usage::default() },
            sampler: Sampler::new(request.sampling, bias, seed),
            text: ReplyText::new([&request.stop[..], &job.prompt.stops].concat()),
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
        self.usage.figures.times_parked > 0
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

    /// Takes the next token from `logits`. Returns it, and the reason if it is the last.
    pub fn advance(
        &mut self,
        logits: &[f32],
        vocab: &Vocab,
        special: &SpecialTokens,
    ) -> Result<(Delta, Option<FinishReason>), Error> {
        let token = self.sampler.sample(logits, &self.tokens).ok_or_else(|| {
            Error::new(
                ErrorKind::Internal,
                "the model's logits are not numbers; its file may be damaged",
            )
        })?;
        self.tokens.push(token);
        self.usage.completion_tokens += 1;
        self.time_token();

        let is_end = special.end.contains(&token);
        let mut text = if is_end { String::new() } else { self.text.push(&vocab.piece(token)) };
        let finish = match is_end || self.text.stopped() {
            true => Some(FinishReason::Stop),
            false => (self.tokens.len() >= self.limit).then_some(FinishReason::Length),
        };
        if finish.is_some() {
            text += &self.text.finish();
        }
        let logprobs = self.job.request.logprobs.map(|count| logprobs(logits, token, count, vocab));
        Ok((Delta { choice: self.job.choice, token, text, logprobs }, finish))
    }

    /// Counts a step in which this sequence computed `tokens`, among `width` sequences.
    pub fn count_step(&mut self, step: Step, tokens: usize, decoded: bool) {
        let figures = &mut self.usage.figures;
        figures.physical_execution_width = figures.physical_execution_width.max(step.width);
        if decoded {
            figures.decode_ms += millis(step.took);
            return;
        }
        figures.prefill_ms += millis(step.took);
        figures.prefill_tokens += tokens;
        figures.prefill_chunks += 1;
        figures.active_decode_prefill_chunks += usize::from(step.any_decoded);
        figures.max_prefill_chunk_tokens = figures.max_prefill_chunk_tokens.max(tokens);
    }

    fn time_token(&mut self) {
        let (now, figures) = (Instant::now(), &mut self.usage.figures);
        match self.last_token_at.replace(now) {
            None => figures.ttft_ms = millis(now - self.job.received),
            Some(previous) => {
                let since_first = millis(now - self.job.received) - figures.ttft_ms;
                figures.mean_inter_token_ms =
                    since_first / (self.usage.completion_tokens - 1) as f64;
                figures.max_inter_token_ms = figures.max_inter_token_ms.max(millis(now - previous));
            }
        }
    }
}

/// What the sequences in one batch have in common.
#[derive(Clone, Copy)]
pub struct Step {
    pub took: Duration,
    pub width: usize,
    pub any_decoded: bool,
}

/// The model's own logprobs, before any sampler.
fn logprobs(logits: &[f32], chosen: Token, alternatives: usize, vocab: &Vocab) -> TokenLogprobs {
    /// OpenAI's stand-in for minus infinity, which JSON lacks.
    const IMPOSSIBLE: f32 = -9999.0;
    let total = sampler::log_sum_exp(logits);
    let describe = |token: Token| Logprob {
        token,
        bytes: vocab.spelling(token),
        logprob: (logits[token as usize] - total).max(IMPOSSIBLE),
    };
    let top =
        sampler::top(logits, alternatives).into_iter().map(|candidate| describe(candidate.token));
    TokenLogprobs { chosen: describe(chosen), top: top.collect() }
}
