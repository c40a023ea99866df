//! Requests that overlap as chats do, and the reply that each would get alone.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use crate::shared::protocol::{
    Error, FinishReason, Logits, Logprob, Prompt, PromptCell, Request, RequestId, Token,
    TokenLogprobs,
};
use crate::worker::chat::Landmarks;
use crate::worker::engine::{Generated, Generator, Origin, Sequence};
use crate::worker::kv::fake::{logit, next_hash};

/// So few that prompts agree by chance, and that lookup's drafts are often right.
const VOCABULARY: u32 = 2;

/// Any wrong bit of the sequence's state changes its token half the time, and its logprob always.
pub struct FakeGenerator {
    seed: u32,
    /// For each token that it has yet to write, the limit that it reached.
    unwritten: VecDeque<Option<FinishReason>>,
}

impl FakeGenerator {
    fn new(choice: usize) -> Self {
        Self { seed: choice as u32, unwritten: VecDeque::new() }
    }

    fn pick(&self, logit: f32) -> Token {
        ((logit as u32 >> (self.seed % 16)) % VOCABULARY) as Token
    }
}

impl Generator for FakeGenerator {
    fn choose(&mut self, logits: &Logits, _: &[PromptCell]) -> Result<Token, Error> {
        Ok(self.pick(logits.all()[0]))
    }

    fn accept(&mut self, _: Token, at_limit: Option<FinishReason>) -> Result<bool, Error> {
        self.unwritten.push_back(at_limit.clone());
        Ok(at_limit.is_some())
    }

    fn take_output(&mut self, _: &[PromptCell]) -> Generated {
        let ending = self.unwritten.pop_front().expect("no token is written twice");
        Generated { pieces: Vec::new(), ending, reasoning_tokens: 0 }
    }

    fn needs_all_logits(&self) -> bool {
        true
    }

    fn expected(&mut self) -> &[Token] {
        &[]
    }

    fn logprobs(&self, logits: Option<&[f32]>, token: Token, _: usize) -> TokenLogprobs {
        let logprob = logits.map_or(0.0, |logits| logits[0]);
        TokenLogprobs {
            chosen: Logprob { token, bytes: Vec::new(), logprob },
            rank: 1,
            top: Vec::new(),
        }
    }
}

pub struct FakeRequest {
    pub origin: Arc<Origin>,
    pub prompt: Prompt,
}

impl FakeRequest {
    pub fn new(id: RequestId, prompt: Prompt, request: Request) -> Self {
        let request = Request { logprobs: Some(0), ..request };
        let origin =
            Origin { id, request, cancellation: Default::default(), received: Instant::now() };
        Self { origin: Arc::new(origin), prompt }
    }

    /// It repeats, continues or edits one of `earlier`, or else begins anew.
    pub fn random(
        id: RequestId,
        earlier: &[Prompt],
        context_tokens: usize,
        random: &mut ChaCha8Rng,
    ) -> Self {
        let prompt = loop {
            let mut prompt = match earlier.choose(random).filter(|_| random.random_ratio(3, 4)) {
                Some(known) if random.random_ratio(2, 3) => known.clone(),
                Some(known) => {
                    let kept = known.whole_up_to(random.random_range(0..known.len()));
                    let namespace =
                        if random.random_ratio(1, 6) { Some([9; 16]) } else { known.namespace };
                    Prompt::new(namespace, known.cells[..kept].to_vec())
                }
                None => Prompt::new(random.random_ratio(1, 8).then_some([7; 16]), Vec::new()),
            };
            if random.random_ratio(1, 10) {
                prompt.push_medium([random.random_range(0..2); 16], 40);
            }
            let more = *[0, 1, 2, 40, 100, 255, 256, 300].choose(random).unwrap();
            prompt.cells.extend(
                (0..more).map(|_| PromptCell::from(random.random_range(0..VOCABULARY) as Token)),
            );
            if (1..context_tokens).contains(&prompt.len()) {
                break prompt;
            }
        };
        // The intake refuses to score an image.
        let is_text = prompt.cells.iter().all(|cell| cell.token().is_some());
        let scores = random.random_ratio(1, 6) && is_text;
        let request = Request {
            replies: *[1, 1, 1, 2, 3].choose(random).unwrap(),
            max_tokens: Some(*[0, 1, 3, 8, 20, 20, 60, 300].choose(random).unwrap()),
            prompt_logprobs: scores.then_some(0),
            cache_prompt: random.random_ratio(7, 8),
            client: ["a", "b", "c"].choose(random).unwrap().to_string(),
            ..Request::new([])
        };
        Self::new(id, prompt, request)
    }

    pub fn sequence(&self, choice: usize, context_tokens: usize) -> Sequence<FakeGenerator> {
        let system_end = (self.prompt.len() > 50).then_some(40);
        let landmarks = Arc::new(Landmarks { system_end, ..Landmarks::default() });
        let origin = Arc::clone(&self.origin);
        let generator = FakeGenerator::new(choice);
        Sequence::new(origin, choice, self.prompt.clone(), landmarks, context_tokens, generator)
    }

    /// Each token that the choice reports with its logit, worked out without any engine.
    pub fn alone(&self, choice: usize, context_tokens: usize) -> Vec<(Token, f32)> {
        let request = &self.origin.request;
        let generator = FakeGenerator::new(choice);
        let length = context_tokens.min(self.prompt.len() + request.max_tokens.unwrap());
        let mut hash = 0;
        let mut reported = Vec::new();
        for at in 0..length {
            let given = self.prompt.cells.get(at).copied();
            let token = given.unwrap_or_else(|| generator.pick(logit(hash)).into());
            if given.is_none() || request.prompt_logprobs.is_some() {
                reported.push((token.to_bits(), logit(hash)));
            }
            hash = next_hash(hash, self.prompt.namespace, token);
        }
        reported
    }
}
