//! Fields of the dialects that would change an answer, but have no effect here. They are refused by
//! name, unless their value asks for nothing.

use serde_json::Value;

use super::body::Body;
use crate::shared::protocol::Error;

/// Each with the values, as JSON, that are let through besides null and an empty one.
const FIELDS: &[(&str, &[&str])] = &[
    // OpenAI's
    ("audio", &[]),
    ("background", &["false"]),
    ("best_of", &["1"]),
    ("conversation", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("web_search_options", &[]),
    // Anthropic's
    ("container", &[]),
    ("mcp_servers", &[]),
    // Ollama's and llama-server's
    ("adaptive_target", &["-1"]),
    ("dynatemp_range", &["0"]),
    ("grammar_lazy", &["false"]),
    ("image_data", &[]),
    ("lora", &[]),
    ("min_keep", &["0", "1"]),
    ("mirostat", &["0"]),
    ("mirostat_mode", &["0"]),
    ("post_sampling_probs", &["false"]),
    ("reasoning_format", &[r#""auto""#, r#""deepseek""#]),
    ("template", &[]),
    ("tfs_z", &["1"]),
    ("top_a", &["0"]),
    ("top_n_sigma", &["-1", "0"]),
    ("typical_p", &["1"]),
    // vLLM's
    ("allowed_token_ids", &[]),
    ("bad_words", &[]),
    ("chat_template", &[]),
    ("include_stop_str_in_output", &["false"]),
    ("length_penalty", &["1"]),
    ("min_tokens", &["0"]),
    ("prompt_embeds", &[]),
    ("skip_special_tokens", &["true"]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
];

pub fn refuse(body: &Body) -> Result<(), Error> {
    FIELDS.iter().try_for_each(|(field, neutral)| refuse_field(body, field, neutral))
}

pub fn refuse_field(body: &Body, field: &str, neutral: &[&str]) -> Result<(), Error> {
    let value = body.peek(field);
    let is_value = |json: &&str| {
        let other: Value = serde_json::from_str(json).expect("these are JSON");
        other == *value || other.as_f64().is_some_and(|number| value.as_f64() == Some(number))
    };
    if value.is_null() || ["[]", r#""""#].iter().chain(neutral).any(is_value) {
        return Ok(());
    }
    let or_else: String =
        neutral.first().map(|value| format!(", or send {value}")).unwrap_or_default();
    Err(Error::invalid(field, format!("is not supported here; leave it out{or_else}")))
}
