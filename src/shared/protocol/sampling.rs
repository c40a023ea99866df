//! The sampler's settings.

use serde::{Deserialize, Serialize};

use super::Error;

/// Sampler settings. What a request leaves out comes from the catalogue, then from the GGUF.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    pub temperature: Option<f32>,
    /// Zero keeps every token.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub repeat_last_n: Option<usize>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub dry_multiplier: Option<f32>,
    pub dry_base: Option<f32>,
    pub dry_allowed_length: Option<usize>,
    pub dry_penalty_last_n: Option<usize>,
    pub xtc_probability: Option<f32>,
    pub xtc_threshold: Option<f32>,
}

impl Sampling {
    /// llama-server's `samplers`, in the order in which they run here. Those without a setting here do
    /// nothing, and are refused by their own fields.
    pub const STAGES: [&'static str; 10] = [
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
        "infill",
        "temperature",
    ];

    /// For settings that nobody gives. They are llama-server's.
    pub const USUAL: Self = Self {
        temperature: Some(0.8),
        top_k: Some(40),
        top_p: Some(0.95),
        min_p: Some(0.05),
        repeat_penalty: Some(1.0),
        repeat_last_n: Some(64),
        presence_penalty: Some(0.0),
        frequency_penalty: Some(0.0),
        dry_multiplier: Some(0.0),
        dry_base: Some(1.75),
        dry_allowed_length: Some(2),
        dry_penalty_last_n: None,
        xtc_probability: Some(0.0),
        xtc_threshold: Some(0.1),
    };

    pub fn or(self, fallback: Self) -> Self {
        Self {
            temperature: self.temperature.or(fallback.temperature),
            top_k: self.top_k.or(fallback.top_k),
            top_p: self.top_p.or(fallback.top_p),
            min_p: self.min_p.or(fallback.min_p),
            repeat_penalty: self.repeat_penalty.or(fallback.repeat_penalty),
            repeat_last_n: self.repeat_last_n.or(fallback.repeat_last_n),
            presence_penalty: self.presence_penalty.or(fallback.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(fallback.frequency_penalty),
            dry_multiplier: self.dry_multiplier.or(fallback.dry_multiplier),
            dry_base: self.dry_base.or(fallback.dry_base),
            dry_allowed_length: self.dry_allowed_length.or(fallback.dry_allowed_length),
            dry_penalty_last_n: self.dry_penalty_last_n.or(fallback.dry_penalty_last_n),
            xtc_probability: self.xtc_probability.or(fallback.xtc_probability),
            xtc_threshold: self.xtc_threshold.or(fallback.xtc_threshold),
        }
    }

    /// Fails unless these are known stages, in the order in which they run here.
    pub fn check_stages(stages: &[String]) -> Result<(), Error> {
        let place = |stage: &String| Self::STAGES.iter().position(|known| known == stage);
        let places: Option<Vec<_>> = stages.iter().map(place).collect();
        let problem = || format!("must be some of {}, in that order", Self::STAGES.join(", "));
        places
            .filter(|places| places.is_sorted())
            .map(drop)
            .ok_or_else(|| Error::invalid("samplers", problem()))
    }

    /// Turns the other stages off. An empty list is no choice, as in llama-server's clients.
    pub fn keep_only(&mut self, stages: &[String]) {
        if stages.is_empty() {
            return;
        }
        let lacks = |name: &str| !stages.iter().any(|stage| stage == name);
        self.top_k = lacks("top_k").then_some(0).or(self.top_k);
        for (stage, setting, neutral) in [
            ("penalties", &mut self.repeat_penalty, 1.0),
            ("penalties", &mut self.presence_penalty, 0.0),
            ("penalties", &mut self.frequency_penalty, 0.0),
            ("dry", &mut self.dry_multiplier, 0.0),
            ("top_p", &mut self.top_p, 1.0),
            ("min_p", &mut self.min_p, 0.0),
            ("xtc", &mut self.xtc_probability, 0.0),
            ("temperature", &mut self.temperature, 1.0),
        ] {
            *setting = lacks(stage).then_some(neutral).or(*setting);
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        let bounds = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repeat_penalty", self.repeat_penalty, 0.01, 100.0),
            ("presence_penalty", self.presence_penalty, -2.0, 2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0, 2.0),
            ("dry_multiplier", self.dry_multiplier, 0.0, 100.0),
            ("dry_base", self.dry_base, 1.0, 100.0),
            ("xtc_probability", self.xtc_probability, 0.0, 1.0),
            ("xtc_threshold", self.xtc_threshold, 0.0, 1.0),
        ];
        for (field, value, low, high) in bounds {
            if let Some(value) = value.filter(|value| !(low..=high).contains(value)) {
                let problem = format!("must be from {low} to {high}, but is {value}");
                return Err(Error::invalid(field, problem));
            }
        }
        Ok(())
    }
}
