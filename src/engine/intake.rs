//! Validates requests and turns them into jobs. It runs beside the engine's thread, so that
//! rendering and tokenising a long chat does not pause anyone's reply.

use std::sync::Arc;
use std::time::Instant;

use super::{Engine, Job};
use crate::chat::{Encoded, Encoder};
use crate::protocol::{Error, Prompt, Request, RequestId, Sampling, Settings};

pub struct Intake {
    pub encoder: Encoder,
    defaults: Sampling,
    context_tokens: usize,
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
        let finds_system_end = engine.memory.slots.layout().needs_checkpoints();
        Ok(Self {
            encoder: Encoder::new(
                Arc::clone(model),
                settings.chat_template.as_deref(),
                finds_system_end,
            )?,
            defaults: settings.sampling.or(published),
            context_tokens: engine.info.context_tokens,
        })
    }

    /// One job for each choice, in order; or none, if any part of the request is at fault.
    pub fn jobs(&self, id: RequestId, mut request: Request) -> Result<Vec<Job>, Error> {
        let received = Instant::now();
        self.encoder
            .check_tokens("logit_bias", request.logit_bias.iter().map(|&(token, _)| token))?;
        request.sampling = request.sampling.or(self.defaults);
        let prompts = std::mem::take(&mut request.prompts);
        let request = Arc::new(request);
        let mut jobs = Vec::new();
        for prompt in prompts {
            let prompt = Arc::new(self.encode(&prompt)?);
            for _ in 0..request.replies {
                let (prompt, request) = (Arc::clone(&prompt), Arc::clone(&request));
                jobs.push(Job { id, choice: jobs.len(), prompt, request, received });
            }
        }
        Ok(jobs)
    }

    fn encode(&self, prompt: &Prompt) -> Result<Encoded, Error> {
        let field = if matches!(prompt, Prompt::Chat(_)) { "messages" } else { "prompt" };
        let encoded = self.encoder.encode(prompt)?;
        match encoded.tokens.len() {
            0 => Err(Error::invalid(field, "has no tokens, and the model needs one to start from")),
            length if length >= self.context_tokens => {
                Err(Error::context_exceeded(field, length, self.context_tokens))
            }
            _ => Ok(encoded),
        }
    }
}
