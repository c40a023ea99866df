//! From logits to a reply's text: the sampler, the format that guides it, and the reading of it.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use crate::shared::protocol::{
    Error, ErrorKind, FinishReason, Logits, Piece, PromptCell, Token, TokenLogprobs,
};
use crate::worker::chat::{Encoded, Guide, Lexicon, Output, ParseEvent, ReplyText, Sampled};
use crate::worker::engine::{Generated, Generator, Origin};
use crate::worker::sampling::{Guesser, Sampler, logprobs};

/// A model, with the tokens that it treats specially when it generates.
pub struct SpecialTokens {
    lexicon: Arc<Lexicon>,
    end: Vec<Token>,
    suppressed: Vec<Token>,
    /// A reply is a text of its own, whose first word has a space that is not part of it.
    drops_first_space: bool,
}

impl SpecialTokens {
    pub fn of(lexicon: &Arc<Lexicon>) -> Self {
        let vocab = lexicon.model.vocab();
        Self {
            lexicon: Arc::clone(lexicon),
            end: vocab.end_tokens(),
            suppressed: vocab.suppressed_tokens(),
            drops_first_space: lexicon.model.has_encoder(),
        }
    }
}

pub struct TextGenerator {
    special: Arc<SpecialTokens>,
    origin: Arc<Origin>,
    prompt: Arc<Encoded>,
    sampler: Sampler,
    guide: Guide,
    unwritten: VecDeque<Unwritten>,
    output: Output,
    first_token_at: Option<Instant>,
}

/// What a token has added to the reply, which its client does not have yet.
struct Unwritten {
    pieces: Vec<Piece>,
    /// For the last: whether it is a token that ends replies, and the limit that it has reached.
    end: Option<(bool, Option<FinishReason>)>,
}

impl TextGenerator {
    /// `breakers` are the tokens that hold one of the request's DRY breakers.
    pub fn new(
        special: Arc<SpecialTokens>,
        origin: Arc<Origin>,
        prompt: Arc<Encoded>,
        breakers: Arc<HashSet<Token>>,
        reply: usize,
    ) -> Self {
        let request = &origin.request;
        let ends = if request.ignore_eos { &special.end[..] } else { &[] };
        let bans = ends.iter().chain(&special.suppressed).map(|&token| (token, f32::NEG_INFINITY));
        let bias = request.logit_bias.iter().copied().chain(bans).collect();
        let seed = request.seed.map_or_else(rand::random, |seed| seed.wrapping_add(reply as u64));
        let answer = ReplyText::new(request.stop.clone(), request.min_indent);
        let guidance = Arc::clone(&prompt.guidance);
        Self {
            sampler: Sampler::new(request.sampling, bias, seed).with_breakers(breakers),
            output: Output::new(&guidance, answer),
            guide: Guide::new(Arc::clone(&special.lexicon), guidance, special.end.first().copied()),
            unwritten: VecDeque::new(),
            first_token_at: None,
            special,
            origin,
            prompt,
        }
    }

    /// Whether its text has come to one of the ends that the request set, or to a limit.
    fn is_cut(&self) -> bool {
        let taken = self.first_token_at.map(|at| at.elapsed()).unwrap_or_default();
        let is_late = self.origin.request.time_limit.is_some_and(|limit| taken > limit);
        let answer = &self.output.answer;
        answer.has_ended() || (is_late && answer.has_line_break) || self.guide.is_too_deep()
    }

    fn conclude(
        &self,
        tokens: &[PromptCell],
        is_end: bool,
        at_limit: Option<FinishReason>,
    ) -> FinishReason {
        if self.origin.request.cache_prompt
            && let Some(turn) = self.prompt.turn.as_ref()
        {
            let sampled = Sampled {
                message: &self.output.message,
                tokens,
                prompt_length: self.prompt.cells.len(),
            };
            turn.remember(&sampled, !self.output.answer.has_ended(), &self.prompt.label);
        }
        match self.output.answer.stopped_at.clone() {
            None if !is_end => at_limit.unwrap_or(FinishReason::Length),
            _ if self.output.ends_with_call() => FinishReason::ToolCalls,
            None => FinishReason::End,
            Some(stop) => FinishReason::StopString(stop),
        }
    }
}

impl Generator for TextGenerator {
    fn choose(&mut self, logits: &Logits, history: &[PromptCell]) -> Result<Token, Error> {
        let draw = |logits: &Logits| self.sampler.sample(logits, history);
        let token = self.guide.choose(logits, self.output.is_between_characters(), draw)?;
        token.ok_or_else(|| {
            Error::new(
                ErrorKind::Internal,
                "the model's logits are not numbers; its file may be damaged",
            )
        })
    }

    fn accept(&mut self, token: Token, at_limit: Option<FinishReason>) -> Result<bool, Error> {
        let is_first = self.first_token_at.is_none();
        self.first_token_at.get_or_insert_with(Instant::now);
        self.sampler.accept(token);
        let is_end =
            self.special.end.contains(&token) || self.origin.request.stop_tokens.contains(&token);
        let mut events = if is_end { Vec::new() } else { self.guide.accept(token)? };
        if is_first
            && self.special.drops_first_space
            && let Some(ParseEvent::Answer(text)) = events.first_mut()
            && text.starts_with(b" ")
        {
            text.remove(0);
        }
        let mut pieces = Vec::new();
        self.output.add(events, &mut pieces);
        let is_last = self.is_cut() || is_end || at_limit.is_some();
        if is_last {
            self.output.add(self.guide.finish(!is_end), &mut pieces);
            self.output.finish(&mut pieces);
        }
        self.unwritten.push_back(Unwritten { pieces, end: is_last.then_some((is_end, at_limit)) });
        Ok(is_last)
    }

    fn take_output(&mut self, tokens: &[PromptCell]) -> Generated {
        let Unwritten { pieces, end } = self.unwritten.pop_front().expect("a token was accepted");
        let ending = end.map(|(is_end, at_limit)| self.conclude(tokens, is_end, at_limit));
        Generated { pieces, ending, reasoning_tokens: self.guide.thinking_tokens }
    }

    fn needs_all_logits(&self) -> bool {
        self.sampler.needs_all_logits()
    }

    fn guesser(&self) -> Guesser {
        self.sampler.guesser()
    }

    fn expected(&mut self) -> &[Token] {
        self.guide.expected()
    }

    fn logprobs(&self, logits: Option<&[f32]>, token: Token, alternatives: usize) -> TokenLogprobs {
        let vocab = self.special.lexicon.model.vocab();
        match logits {
            Some(logits) => logprobs::of(logits, token, alternatives, &vocab),
            None => logprobs::of_first(token, &vocab),
        }
    }
}
