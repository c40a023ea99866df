//! Validates requests and turns them into work for a backend: it renders, tokenises and compiles
//! grammars. Any error comes from here, before a stream starts.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use super::decoder::Choices;
use super::encoder::EmbeddingJob;
use super::generator::{SpecialTokens, TextGenerator};
use crate::shared::llama::Passage;
use crate::shared::protocol::{
    Accepted, Cancellation, Conversation, Defaults, Embed, Error, ErrorKind, Label, ModelInfo,
    Namespace, Partition, Prompt, PromptCell, PromptInput, Request, RequestId, Token,
    TokenLogprobs, opening_of,
};
use crate::worker::chat::{Encoded, LengthLimit, Tokenizer};
use crate::worker::engine::{Origin, Sequence};
use crate::worker::speech::{Transcriber, Whisper};

/// Of a prompt's tokens and their alternatives, in all choices together. A reply that is not
/// streamed holds them all at once.
const MAX_PROMPT_LOGPROBS: usize = 1 << 20;
const OPENING_TOKENS: usize = 80;

/// What a model takes.
pub enum Reception {
    Text(Box<Intake>),
    Speech { whisper: Arc<Whisper>, transcriber: Sender<Transcriber> },
}

pub struct Intake {
    pub tokenizer: Tokenizer,
    pub special: Arc<SpecialTokens>,
    pub info: ModelInfo,
    pub defaults: Defaults,
    /// Of each adapter.
    pub namespaces: Vec<Namespace>,
    pub generation_queue: Sender<Choices>,
    pub embedding_queue: Sender<EmbeddingJob>,
}

impl Reception {
    pub fn text(&self) -> Result<&Intake, Error> {
        match self {
            Self::Text(intake) => Ok(intake),
            Self::Speech { .. } => {
                Err(Error::invalid("model", "it transcribes speech; use /v1/audio/transcriptions"))
            }
        }
    }
}

impl Intake {
    /// One for each choice, in order; or none, if any part of the request is at fault.
    pub fn sequences(
        &self,
        id: RequestId,
        mut request: Request,
        cancellation: Cancellation,
    ) -> Result<(Accepted, Vec<Sequence<TextGenerator>>), Error> {
        let received = Instant::now();
        if !self.info.generates {
            return Err(Error::invalid("model", "it embeds or ranks, and cannot generate text"));
        }
        if self.info.has_encoder && request.prompt_logprobs.is_some() {
            return Err(Error::invalid(
                "prompt_logprobs",
                "an encoder does not predict its prompt",
            ));
        }
        // Before the defaults, so that the server can tell a conversation's id too.
        let removals_seen = self.tokenizer.follow_removals();
        let label = |input| self.label(input, &request, removals_seen);
        let labels: Vec<_> = request.prompts.iter().map(label).collect();
        self.defaults.fill(&mut request);
        request.sampling = request.sampling.or(self.info.sampling);
        for (text, bias) in std::mem::take(&mut request.text_bias) {
            let tokens = self.tokenizer.lexicon.model.vocab().encode_plain(&text);
            request.logit_bias.extend(tokens.into_iter().map(|token| (token, bias)));
        }
        self.tokenizer
            .check_tokens("logit_bias", request.logit_bias.iter().map(|&(token, _)| token))?;
        let inputs = std::mem::take(&mut request.prompts);
        let prompts: Vec<_> = inputs
            .iter()
            .zip(labels)
            .map(|(input, label)| {
                Ok(Encoded { label, ..self.encode(input, &request, &cancellation)? })
            })
            .collect::<Result<_, Error>>()?;
        check_logprobs(&prompts, &request)?;
        let accepted =
            Accepted { prompts: prompts.iter().map(|prompt| prompt.cells.clone()).collect() };
        let origin = Arc::new(Origin { id, request, cancellation, received });
        Ok((accepted, self.choices(&origin, prompts)))
    }

    fn choices(&self, origin: &Arc<Origin>, prompts: Vec<Encoded>) -> Vec<Sequence<TextGenerator>> {
        let request = &origin.request;
        let uses_dry = request.sampling.dry_multiplier > Some(0.0);
        let breakers = Arc::new(self.tokenizer.tokens_holding(if uses_dry {
            &request.dry_breakers
        } else {
            &[]
        }));
        let namespace = request.adapter.map(|adapter| self.namespaces[adapter]);
        let mut sequences = Vec::new();
        for mut encoded in prompts {
            if request.will_be_extended {
                encoded.landmarks.history_end = Some(encoded.cells.len());
            }
            let landmarks = Arc::new(std::mem::take(&mut encoded.landmarks));
            let encoded = Arc::new(encoded);
            for reply in 0..request.replies {
                let special = Arc::clone(&self.special);
                let prompt = Prompt {
                    label: encoded.label.clone(),
                    media: encoded.media.clone(),
                    runs_alone: encoded.runs_alone,
                    ..Prompt::new(namespace, encoded.cells.clone())
                };
                let generator = TextGenerator::new(
                    special,
                    Arc::clone(origin),
                    Arc::clone(&encoded),
                    Arc::clone(&breakers),
                    reply,
                );
                let apart = if self.info.has_encoder { prompt.len() } else { 0 };
                let choice = sequences.len();
                let context = self.info.context_tokens + apart;
                let mut sequence = Sequence::new(
                    Arc::clone(origin),
                    choice,
                    prompt,
                    Arc::clone(&landmarks),
                    context,
                    generator,
                );
                sequence.usage.files_left_out = encoded.files_left_out;
                sequence.found_scores = self.stored_scores(&sequence).unwrap_or_default();
                sequence.stored_scores = sequence.found_scores.len();
                sequences.push(sequence);
            }
        }
        sequences
    }

    fn stored_scores(&self, sequence: &Sequence<TextGenerator>) -> Option<Vec<TokenLogprobs>> {
        let cache = self.tokenizer.cache.as_ref()?;
        let spelling = |token| self.tokenizer.lexicon.model.vocab().spelling(token);
        Some(cache.scores(&sequence.history, sequence.shared_scoring()?, spelling))
    }

    pub fn embedding_job(
        &self,
        id: RequestId,
        embed: &Embed,
        cancellation: Cancellation,
    ) -> Result<EmbeddingJob, Error> {
        match embed.query {
            Some(_) if !self.info.ranks => {
                return Err(Error::invalid(
                    "model",
                    "it has no head that scores a text; serve a reranker, such as minilm-reranker",
                ));
            }
            None if self.info.has_encoder => {
                return Err(Error::invalid("model", "it generates text, and does not embed it"));
            }
            None if !self.info.embeds => {
                return Err(Error::invalid(
                    "model",
                    "it ranks texts, and does not embed them; use /v1/rerank",
                ));
            }
            _ => {}
        }
        let passage = |(at, input)| {
            let name = format!("{}[{at}]", embed.field);
            let name = if embed.texts.len() > 1 { &name } else { &embed.field };
            self.passage(input, name, embed, &cancellation)
        };
        let texts = embed.texts.iter().enumerate().map(passage).collect::<Result<_, _>>()?;
        Ok(EmbeddingJob { id, texts, cancellation })
    }

    /// `name` is the text's place in the request.
    fn passage(
        &self,
        input: &PromptInput,
        name: &str,
        embed: &Embed,
        cancellation: &Cancellation,
    ) -> Result<Passage, Error> {
        let longest = self.info.context_tokens.min(self.info.trained_context_tokens);
        let context = if embed.truncates { usize::MAX } else { longest };
        let limit = LengthLimit { field: "input", context, for_files: longest };
        let encoded = match (&embed.query, input) {
            (Some(query), PromptInput::Text { text, .. }) => {
                self.tokenizer.encode_pair(query, text, limit).map(|pair| {
                    pair.within(embed.max_document_tokens, embed.truncates.then_some(longest), name)
                })
            }
            _ => self.tokenizer.encode(input, None, limit, embed.partition, cancellation).map(
                |encoded| {
                    let mut tokens = PromptCell::text_of(&encoded.cells);
                    if embed.truncates {
                        self.tokenizer.fit(&mut tokens, longest, name);
                    }
                    Passage { tokens, document_start: None }
                },
            ),
        };
        // The tokenizer refuses a text from an estimate, without reading all of it.
        let about = if encoded.is_err() { "about " } else { "" };
        let checked = encoded.and_then(|passage| {
            check_length(passage.tokens.len(), name, longest, 0).map(|()| passage)
        });
        checked.map_err(|error| match error.kind {
            ErrorKind::ContextExceeded { prompt_tokens, .. } => {
                let or_flag = if longest < self.info.trained_context_tokens { ", or raise --ctx-size" } else { "" };
                let problem = format!("has {about}{prompt_tokens} tokens, but this model's maximum context length is {longest} tokens; shorten it{or_flag}");
                Error { kind: error.kind, ..Error::invalid(name, problem) }
            }
            _ => error,
        })
    }

    pub fn tokenize(
        &self,
        mut input: PromptInput,
        partition: Partition,
        cancellation: &Cancellation,
    ) -> Result<Vec<PromptCell>, Error> {
        self.defaults.fill_prompt(&mut input);
        Ok(self
            .tokenizer
            .encode(&input, None, LengthLimit::UNLIMITED, partition, cancellation)?
            .cells)
    }

    pub fn detokenize(&self, tokens: &[Token]) -> Result<String, Error> {
        self.tokenizer.decode(tokens)
    }

    fn label(&self, input: &PromptInput, request: &Request, removals_seen: u64) -> Label {
        let mut conversation = Conversation::of(input, request.partition, request.retention);
        if let PromptInput::Tokens(tokens) = input {
            let first = self.tokenizer.decode(&tokens[..tokens.len().min(OPENING_TOKENS)]);
            conversation.opening = opening_of(&first.unwrap_or_default());
        }
        Label {
            partition: request.partition,
            conversation: Some(Arc::new(conversation)),
            // An editor asks again at every keystroke, and never for the same prompt.
            is_fleeting: matches!(input, PromptInput::Infill(_)),
            removals_seen,
        }
    }

    fn encode(
        &self,
        input: &PromptInput,
        request: &Request,
        cancellation: &Cancellation,
    ) -> Result<Encoded, Error> {
        let field = if matches!(input, PromptInput::Chat(_)) { "messages" } else { "prompt" };
        let context = self.info.context_tokens;
        let for_files = context - request.max_tokens.unwrap_or(usize::MAX).min(context / 4).max(1);
        let encoded = self.tokenizer.encode(
            input,
            request.constraint.as_ref(),
            LengthLimit { field, context, for_files },
            request.partition,
            cancellation,
        )?;
        check_length(encoded.cells.len(), field, context, usize::from(!self.info.has_encoder))
            .map(|()| encoded)
    }
}

fn check_logprobs(prompts: &[Encoded], request: &Request) -> Result<(), Error> {
    if request.prompt_logprobs.is_some() && prompts.iter().any(|prompt| !prompt.media.is_empty()) {
        return Err(Error::invalid("prompt_logprobs", "an image has no logprobs"));
    }
    let tokens: usize = prompts.iter().map(|prompt| prompt.cells.len()).sum();
    match request.prompt_logprobs.map(|alternatives| tokens * request.replies * (1 + alternatives))
    {
        Some(count) if count > MAX_PROMPT_LOGPROBS => Err(Error::invalid(
            "prompt_logprobs",
            format!(
                "a request may ask for {MAX_PROMPT_LOGPROBS} logprobs of its prompts, but this one asks for {count}; ask for fewer alternatives or replies, or send fewer prompts"
            ),
        )),
        _ => Ok(()),
    }
}

fn check_length(length: usize, field: &str, context: usize, min_reply: usize) -> Result<(), Error> {
    match length {
        0 => Err(Error::invalid(field, "has no tokens, and the model needs one to start from")),
        length if length + min_reply > context => {
            Err(Error::context_exceeded(field, length, context))
        }
        _ => Ok(()),
    }
}
