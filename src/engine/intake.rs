//! Validates requests and turns them into jobs. It runs beside the engine's thread, so that
//! rendering and tokenising a long chat does not pause anyone's reply.

use std::sync::Arc;
use std::time::Instant;

use super::{Engine, Job};
use crate::cache::Notes;
use crate::chat::Encoder;
use crate::protocol::{
    Error, ModelInfo, PromptInput, Request, RequestId, Sampling, Settings, Token,
};

pub struct Intake {
    pub encoder: Encoder,
    pub info: ModelInfo,
}

impl Intake {
    pub fn new(engine: &Engine, settings: &Settings) -> anyhow::Result<Self> {
        let model = engine.model();
        let number = |key: &str| model.metadata::<f32>(&format!("general.sampling.{key}"));
        let published = Sampling {
            temperature: number("temp"),
            top_k: number("top_k").map(|top_k| top_k as usize),
            top_p: number("top_p"),
            min_p: number("min_p"),
            repeat_penalty: number("penalty_repeat"),
            repeat_last_n: number("penalty_last_n")
                .filter(|last| *last >= 0.0)
                .map(|last| last as usize),
            ..Sampling::default()
        };
        let needs_checkpoints = engine.memory.slots.layout().needs_checkpoints();
        let (template, notes) =
            (settings.chat_template.as_deref(), Notes::new(engine.memory.cache.clone()));
        let encoder = Encoder::new(Arc::clone(model), template, needs_checkpoints, notes)?;
        let info = ModelInfo {
            thinks: encoder.conversations.probe.reply.thinks,
            chat_template: encoder.conversations.template.abilities.source.clone(),
            sampling: settings.sampling.or(published).or(Sampling::USUAL),
            ..engine.info.clone()
        };
        Ok(Self { encoder, info })
    }

    /// The tokens of texts to embed.
    pub fn texts(
        &self,
        prompts: &[PromptInput],
        truncates: bool,
    ) -> Result<Vec<Vec<Token>>, Error> {
        let longest = self.info.context_tokens.min(self.info.trained_context_tokens);
        let encode = |prompt| {
            let mut tokens = self.encoder.encode(prompt, None, longest)?.tokens;
            if truncates {
                self.encoder.truncate(&mut tokens, longest);
            }
            check_length(&tokens, "input", longest, 0).map(|()| tokens)
        };
        prompts.iter().map(encode).collect()
    }

    /// One job for each choice, in order; or none, if any part of the request is at fault.
    pub fn jobs(&self, id: RequestId, mut request: Request) -> Result<Vec<Job>, Error> {
        let received = Instant::now();
        if !self.info.generates {
            return Err(Error::invalid("model", "it makes embeddings, and cannot generate text"));
        }
        // KV cannot give back the logits of a prompt's tokens, so scoring computes them all.
        request.cache_prompt &= request.prompt_logprobs.is_none();
        self.encoder
            .check_tokens("logit_bias", request.logit_bias.iter().map(|&(token, _)| token))?;
        request.sampling = request.sampling.or(self.info.sampling);
        let prompts = std::mem::take(&mut request.prompts);
        let request = Arc::new(request);
        let uses_dry = request.sampling.dry_multiplier > Some(0.0);
        let breakers = if uses_dry { &request.dry_breakers[..] } else { &[] };
        let breakers = Arc::new(self.encoder.tokens_holding(breakers));
        let context = self.info.context_tokens;
        let room = context - request.max_tokens.unwrap_or(usize::MAX).min(context / 4).max(1);
        let mut jobs = Vec::new();
        for prompt in prompts {
            let field = if matches!(prompt, PromptInput::Chat(_)) { "messages" } else { "prompt" };
            let prompt =
                Arc::new(self.encoder.encode(&prompt, request.constraint.as_ref(), room)?);
            check_length(&prompt.tokens, field, context, 1)?;
            for _ in 0..request.replies {
                let (prompt, request) = (Arc::clone(&prompt), Arc::clone(&request));
                let breakers = Arc::clone(&breakers);
                jobs.push(Job { id, choice: jobs.len(), prompt, request, breakers, received });
            }
        }
        Ok(jobs)
    }
}

fn check_length(
    tokens: &[Token],
    field: &str,
    context: usize,
    min_reply: usize,
) -> Result<(), Error> {
    match tokens.len() {
        0 => Err(Error::invalid(field, "has no tokens, and the model needs one to start from")),
        length if length + min_reply > context => {
            Err(Error::context_exceeded(field, length, context))
        }
        _ => Ok(()),
    }
}
