//! Flags that stand for a request's fields where it leaves them out.

use std::sync::Once;

use anyhow::{Context as _, Result};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};
use tracing::warn;

use crate::shared::protocol::{Defaults, Sampling, Thinking};

#[derive(Clone, Args)]
#[command(next_help_heading = "Replies, unless a request says otherwise")]
pub struct ReplyFlags {
    /// The system prompt of a chat that has none
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The longest reply [default: until the context is full]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<i128>,
    /// A text that ends a reply
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    seed: Option<i128>,
    /// Whether a model that can think does so
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    reasoning: Reasoning,
    /// The most tokens that it thinks for
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    reasoning_budget: Option<i64>,
    /// Variables for the chat template
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// 0 always takes the likeliest token [default, as for the other samplers: the model's]
    #[arg(long, alias = "temp", value_name = "X")]
    temperature: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// Keep the likeliest tokens that have this probability together
    #[arg(long, value_name = "X")]
    top_p: Option<f32>,
    /// Drop tokens with less than this share of the likeliest one's probability
    #[arg(long, value_name = "X")]
    min_p: Option<f32>,
    /// Divides the logits of recent tokens
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// How many tokens are recent; -1 is all
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    repeat_last_n: Option<i32>,
    /// Taken off a recent token's logit once
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Taken off it for each use
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// The strength of DRY, which penalises repeated phrases
    #[arg(long, value_name = "X")]
    dry_multiplier: Option<f32>,
    /// The samplers to keep, such as top_k;temperature. The others are off
    #[arg(long, value_name = "NAMES", value_delimiter = ';', value_parser = stage)]
    samplers: Vec<String>,
}

/// llama-server has several spellings for each.
fn stage(typed: &str) -> Result<String> {
    let plain = |name: &str| name.to_lowercase().replace(['-', '_'], "");
    let name = match plain(typed).as_str() {
        "nucleus" => "topp".into(),
        "temp" => "temperature".into(),
        "typ" | "typical" | "typicalp" => "typp".into(),
        other => other.to_owned(),
    };
    let known = Sampling::STAGES.into_iter().find(|known| plain(known) == name);
    known
        .map(String::from)
        .with_context(|| format!("it must be among {}", Sampling::STAGES.join(";")))
}

#[derive(Clone, Copy, ValueEnum)]
enum Reasoning {
    Auto,
    #[value(alias = "true")]
    On,
    #[value(alias = "false")]
    Off,
}

impl ReplyFlags {
    pub fn check(&self) -> Result<()> {
        let mut stages = self.samplers.clone();
        stages.sort_by_key(|stage| Sampling::STAGES.iter().position(|known| known == stage));
        if stages != self.samplers {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                warn!("--samplers cannot change their order, which is {}", stages.join(";"))
            });
        }
        Ok(self.defaults().sampling.check()?)
    }

    /// As in llama-server and Ollama, a negative number means no limit, or no seed.
    pub fn defaults(&self) -> Defaults {
        let mut sampling = Sampling {
            temperature: self.temperature,
            top_k: self.top_k.map(|count| count.max(0) as usize),
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            repeat_last_n: self.repeat_last_n.map(|count| count as u32 as usize),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            dry_multiplier: self.dry_multiplier,
            ..Sampling::default()
        };
        sampling.keep_only(&self.samplers);
        Defaults {
            system: self.system.clone().filter(|system| !system.is_empty()),
            sampling,
            seed: self.seed.and_then(|seed| seed.try_into().ok()),
            max_tokens: self
                .max_tokens
                .and_then(|count| count.min(i64::MAX.into()).try_into().ok()),
            stop: self.stop.clone(),
            thinking: match (self.reasoning, self.reasoning_budget) {
                (Reasoning::Off, _) | (_, Some(0)) => Some(Thinking::Off),
                (_, Some(tokens @ 1..)) => Some(Thinking::Budget(tokens as usize)),
                (Reasoning::On, _) => Some(Thinking::On),
                (Reasoning::Auto, _) => None,
            },
            variables: self.chat_template_kwargs.clone().unwrap_or_default(),
        }
    }
}
