//! A request's settings, under llama-server's names.

use serde_json::{Value, json};

use crate::server::pool::Chosen;
use crate::shared::protocol::{ModelInfo, Request};
use crate::shared::report;

/// What llama-server shows for a seed that is left to chance.
const NO_SEED: u64 = u32::MAX as u64;

/// With the model's defaults where the request says nothing.
pub fn in_effect(mut request: Request, model: &Chosen, info: &ModelInfo, streams: bool) -> Value {
    model.settings.defaults.fill(&mut request);
    let limit = request.max_tokens.map_or(-1, |count| count as i64);
    let bias = request.logit_bias.iter().map(|(token, bias)| json!({"token": token, "bias": bias}));
    let mut settings = json!({
        "model": model.name,
        "n_ctx": info.context_tokens,
        "seed": request.seed.unwrap_or(NO_SEED),
        "n_predict": limit,
        "max_tokens": limit,
        "stop": request.stop,
        "ignore_eos": request.ignore_eos,
        "stream": streams,
        "n_probs": request.logprobs.unwrap_or(0),
        "logit_bias": bias.collect::<Value>(),
        "dry_sequence_breakers": request.dry_breakers,
    });
    report::merge(&mut settings, json!(request.sampling.or(info.sampling)));
    settings
}
