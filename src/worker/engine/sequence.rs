//! One reply in the making: its tokens, its limits and its stats.

use std::sync::Arc;
use std::time::Instant;

use crate::shared::protocol::{
    Cancellation, Delta, Error, Event, FinishReason, Logits, Phases, Piece, Prompt, PromptCell,
    PromptProgress, Request, RequestId, Stats, Token, TokenLogprobs, Usage, millis,
};
use crate::worker::chat::Landmarks;
use crate::worker::kv::Mark;
use crate::worker::sampling::Guesser;

/// Turns one sequence's logits into its reply. Its work for a token must be bounded.
///
/// The next step waits for `choose` and `accept`, so what those can put off is for `take_output`.
pub trait Generator {
    /// Picks the token that follows `history`.
    fn choose(&mut self, logits: &Logits, history: &[PromptCell]) -> Result<Token, Error>;
    /// Takes in the token that was chosen. `at_limit` is why the reply must end there, if it must.
    /// Returns whether it ends there.
    fn accept(&mut self, token: Token, at_limit: Option<FinishReason>) -> Result<bool, Error>;
    /// Gives what the oldest accepted token adds to the reply, once. `history` is all so far.
    fn take_output(&mut self, history: &[PromptCell]) -> Generated;
    /// Whether a shortlist is of no use to it.
    fn needs_all_logits(&self) -> bool;
    /// How a drafter can pick what it will pick.
    fn guesser(&self) -> Guesser {
        Guesser::default()
    }
    /// The tokens that its format all but forces next.
    fn expected(&mut self) -> &[Token];
    /// Without logits, it is for a prompt's first token.
    fn logprobs(&self, logits: Option<&[f32]>, token: Token, alternatives: usize) -> TokenLogprobs;
}

/// What a token adds to a reply.
pub struct Generated {
    pub pieces: Vec<Piece>,
    pub ending: Option<FinishReason>,
    /// So far.
    pub reasoning_tokens: usize,
}

/// What the choices of one request have in common.
pub struct Origin {
    pub id: RequestId,
    /// With the model's defaults filled in.
    pub request: Request,
    pub cancellation: Cancellation,
    pub received: Instant,
}

pub struct Sequence<G> {
    pub origin: Arc<Origin>,
    pub choice: usize,
    /// The prompt, and the reply so far. The last token is always still to be computed.
    pub history: Prompt,
    pub landmarks: Arc<Landmarks>,
    /// The length at which the reply must end.
    pub limit: usize,
    pub marks: Vec<Mark>,
    pub usage: Usage,
    pub generator: G,
    /// Of the prompt's first tokens, as they have been reported.
    pub scores: Vec<TokenLogprobs>,
    /// What the store had of those, until they are reported, and how many that were.
    pub found_scores: Vec<TokenLogprobs>,
    pub stored_scores: usize,
    /// The last tokens of the reply, which have yet to be written out.
    unwritten: Vec<(Token, Option<TokenLogprobs>)>,
    last_token_at: Option<Instant>,
}

/// What the sequences in one batch have in common.
#[derive(Clone, Copy)]
pub struct StepCost {
    pub phases: Phases,
    pub width: usize,
    pub any_decoded: bool,
}

impl StepCost {
    /// Counts it for a sequence that computed `tokens`.
    pub fn charge(self, stats: &mut Stats, tokens: usize, decoded: bool) {
        stats.physical_execution_width = stats.physical_execution_width.max(self.width);
        if decoded {
            stats.decode_ms += self.phases.total_ms();
            stats.decode_phases.add(&self.phases);
            return;
        }
        stats.prefill_ms += self.phases.total_ms();
        stats.prefill_phases.add(&self.phases);
        stats.prefill_tokens += tokens;
        stats.prefill_chunks += 1;
        stats.active_decode_prefill_chunks += usize::from(self.any_decoded);
        stats.max_prefill_chunk_tokens = stats.max_prefill_chunk_tokens.max(tokens);
    }
}

impl<G: Generator> Sequence<G> {
    pub fn new(
        origin: Arc<Origin>,
        choice: usize,
        mut prompt: Prompt,
        landmarks: Arc<Landmarks>,
        context_tokens: usize,
        generator: G,
    ) -> Self {
        let wanted = prompt.len().saturating_add(origin.request.max_tokens.unwrap_or(usize::MAX));
        prompt.first_needed = origin.request.prompt_logprobs.map(|_| 0);
        Self {
            limit: context_tokens.min(wanted),
            usage: Usage { prompt_tokens: prompt.len(), ..Usage::default() },
            marks: Vec::new(),
            scores: Vec::new(),
            found_scores: Vec::new(),
            stored_scores: 0,
            unwritten: Vec::new(),
            last_token_at: None,
            history: prompt,
            origin,
            choice,
            landmarks,
            generator,
        }
    }

    pub fn client(&self) -> &str {
        &self.origin.request.client
    }

    pub fn uses_cache(&self) -> bool {
        self.origin.request.cache_prompt
    }

    pub fn is_cancelled(&self) -> bool {
        self.origin.cancellation.is_set()
    }

    pub fn reply(&self) -> &[PromptCell] {
        &self.history.cells[self.usage.prompt_tokens..]
    }

    /// Where the next step must stop at the latest.
    pub fn next_stop(&self, computed: usize) -> usize {
        if let Some(tile) = self.history.media.iter().find(|cells| cells.contains(&computed)) {
            return tile.end;
        }
        let marks = self.marks.iter().map(|mark| mark.length);
        let tiles = self.history.media.iter().map(|cells| cells.start);
        marks.chain(tiles).filter(|&length| length > computed).fold(self.history.len(), usize::min)
    }

    /// Whether it needs the logits after every token that it computes.
    pub fn is_scoring(&self) -> bool {
        self.origin.request.prompt_logprobs.is_some() && self.reply().is_empty()
    }

    pub fn needs_all_logits(&self) -> bool {
        self.is_scoring()
            || self.origin.request.logprobs.is_some()
            || self.generator.needs_all_logits()
    }

    /// With how many alternatives it scores its prompt, if it does and may share that.
    pub fn shared_scoring(&self) -> Option<usize> {
        self.origin.request.prompt_logprobs.filter(|_| self.uses_cache())
    }

    pub fn progress(&self, computed: usize) -> Event {
        let progress = PromptProgress {
            total: self.usage.prompt_tokens,
            cache: self.usage.cached_tokens,
            processed: computed,
            time_ms: self.usage.stats.prefill_ms as u64,
        };
        Event::Progress { choice: self.choice, progress }
    }

    /// Takes the scores of its prompt's next tokens, and reports them.
    pub fn add_scores(&mut self, tokens: Vec<TokenLogprobs>) -> Event {
        self.scores.extend_from_slice(&tokens);
        let scored = self.scores.len();
        // A token's score comes from the logits of the one before it.
        self.history.first_needed =
            (scored < self.usage.prompt_tokens).then(|| scored.saturating_sub(1));
        Event::Scored { choice: self.choice, tokens }
    }

    /// Reads the logits after the last of `computed` tokens, of which `draft` is the end, and samples
    /// for as long as that was right. Returns how much of it was, and how the reply ended if it did.
    /// The tokens of a reply that goes on wait for `queue_deltas`.
    pub fn take_logits(
        &mut self,
        mut logits: &[Logits],
        computed: usize,
        draft: &[PromptCell],
        mut emit: impl FnMut(Event),
    ) -> (usize, Result<Option<FinishReason>, Error>) {
        if self.is_scoring() {
            let tokens = self.score(computed - logits.len(), logits.iter().map(Logits::all));
            emit(self.add_scores(tokens));
            logits = &logits[logits.len() - usize::from(computed == self.history.len())..];
        }
        let mut accepted = 0;
        let mut ending = Ok(None);
        for row in logits {
            ending = self.sample(row, &mut emit);
            if ending != Ok(None) || self.history.cells.last() != draft.get(accepted) {
                break;
            }
            accepted += 1;
        }
        self.usage.draft_tokens += draft.len();
        self.usage.draft_tokens_accepted += accepted;
        (accepted, ending)
    }

    /// Reports the tokens that have been chosen. Returns the reason if the last ends the reply.
    pub fn queue_deltas(&mut self, mut emit: impl FnMut(Event)) -> Option<FinishReason> {
        let mut reason = None;
        for (token, logprobs) in self.unwritten.drain(..) {
            let Generated { pieces, ending, reasoning_tokens } =
                self.generator.take_output(&self.history.cells);
            self.usage.reasoning_tokens = reasoning_tokens;
            emit(Event::Delta(Delta { choice: self.choice, token, pieces, logprobs }));
            reason = ending;
        }
        reason
    }

    /// `rows` are the logits after the prompt's tokens from `start` on.
    fn score<'a>(&self, start: usize, rows: impl Iterator<Item = &'a [f32]>) -> Vec<TokenLogprobs> {
        let alternatives = self.origin.request.prompt_logprobs.unwrap_or(0);
        let first = self.scores.is_empty().then_some((None, &self.history.cells[0]));
        // Rows come for tokens that have their scores, if the KV of those had to be computed again.
        let new = rows
            .map(Some)
            .zip(&self.history.cells[start + 1..])
            .skip(self.scores.len().saturating_sub(start + 1));
        let describe = |(logits, cell): (_, &PromptCell)| {
            let token = cell.token().expect("a prompt with an image is not scored");
            self.generator.logprobs(logits, token, alternatives)
        };
        first.into_iter().chain(new).map(describe).collect()
    }

    /// Takes the next token from `logits`. Returns the reason if it is the last.
    fn sample(
        &mut self,
        logits: &Logits,
        emit: &mut impl FnMut(Event),
    ) -> Result<Option<FinishReason>, Error> {
        if self.history.len() >= self.limit {
            return Ok(Some(FinishReason::Length));
        }
        let token = self.generator.choose(logits, &self.history.cells)?;
        self.history.cells.push(token.into());
        self.usage.completion_tokens += 1;
        self.time_token();

        let request = &self.origin.request;
        let at_limit = (self.history.len() >= self.limit).then_some(match request.max_tokens {
            Some(wanted) if wanted <= self.usage.completion_tokens => FinishReason::Length,
            _ => FinishReason::ContextFull,
        });
        let is_last = self.generator.accept(token, at_limit)?;
        let describe = |count| self.generator.logprobs(Some(logits.all()), token, count);
        self.unwritten.push((token, request.logprobs.map(describe)));
        Ok(if is_last { self.queue_deltas(emit) } else { None })
    }

    /// `kv_bytes` is the size of its state at the end.
    pub fn final_usage(&mut self, kv_bytes: u64) -> Usage {
        let stats = &mut self.usage.stats;
        stats.kv_bytes = kv_bytes;
        stats.execution_plan = match stats.physical_execution_width {
            1 => "serial-c1".into(),
            width => format!("batched-w{width}"),
        };
        self.usage.clone()
    }

    fn time_token(&mut self) {
        let now = Instant::now();
        let stats = &mut self.usage.stats;
        let since_received = millis(now - self.origin.received);
        match self.last_token_at.replace(now) {
            None => stats.ttft_ms = since_received,
            Some(previous) => {
                let gaps = self.usage.completion_tokens - 1;
                stats.mean_inter_token_ms = (since_received - stats.ttft_ms) / gaps as f64;
                stats.max_inter_token_ms = stats.max_inter_token_ms.max(millis(now - previous));
            }
        }
    }
}
