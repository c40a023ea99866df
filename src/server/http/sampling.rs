//! The sampler's settings, which every dialect takes under the same names.

use serde_json::Value;

use super::body::Body;
use crate::shared::protocol::{Error, Sampling, Token};

/// llama-server's `samplers`, in the order in which they run here. Those without a setting here do
/// nothing, and are refused by their own fields.
const STAGES: [&str; 10] = [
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

pub fn read(body: &mut Body) -> Result<Sampling, Error> {
    let mut sampling = Sampling {
        temperature: body.take("temperature")?,
        top_k: body.bounded("top_k", -1..=i64::MAX)?.map(|top_k| top_k.max(0) as usize),
        top_p: body.take("top_p")?,
        min_p: body.take("min_p")?,
        repeat_penalty: body.take("repeat_penalty")?.or(body.take("repetition_penalty")?),
        repeat_last_n: body.count_or_all("repeat_last_n")?,
        presence_penalty: body.take("presence_penalty")?,
        frequency_penalty: body.take("frequency_penalty")?,
        dry_multiplier: body.take("dry_multiplier")?,
        // As in llama-server, where clients send 0 for the default.
        dry_base: body.take("dry_base")?.filter(|&base| base >= 1.0),
        dry_allowed_length: body.count("dry_allowed_length", 1 << 20)?,
        dry_penalty_last_n: body.count_or_all("dry_penalty_last_n")?,
        xtc_probability: body.take("xtc_probability")?,
        xtc_threshold: body.take("xtc_threshold")?,
    };
    if let Some(stages) = body.take::<Vec<String>>("samplers")?.filter(|stages| !stages.is_empty())
    {
        keep_only(&stages, &mut sampling)?;
    }
    sampling.check().map(|()| sampling)
}

fn keep_only(stages: &[String], sampling: &mut Sampling) -> Result<(), Error> {
    let places: Vec<_> =
        stages.iter().map(|stage| STAGES.iter().position(|known| known == stage)).collect();
    if places[0].is_none() || !places.is_sorted() {
        return Err(Error::invalid(
            "samplers",
            format!("must be some of {}, in that order", STAGES.join(", ")),
        ));
    }
    let lacks = |name: &str| !stages.iter().any(|stage| stage == name);
    sampling.top_k = lacks("top_k").then_some(0).or(sampling.top_k);
    for (stage, setting, neutral) in [
        ("penalties", &mut sampling.repeat_penalty, 1.0),
        ("penalties", &mut sampling.presence_penalty, 0.0),
        ("penalties", &mut sampling.frequency_penalty, 0.0),
        ("dry", &mut sampling.dry_multiplier, 0.0),
        ("top_p", &mut sampling.top_p, 1.0),
        ("min_p", &mut sampling.min_p, 0.0),
        ("xtc", &mut sampling.xtc_probability, 0.0),
        ("temperature", &mut sampling.temperature, 1.0),
    ] {
        *setting = lacks(stage).then_some(neutral).or(*setting);
    }
    Ok(())
}

/// OpenAI's map, or llama-server's list of pairs, in which `false` forbids a token.
pub fn bias(body: &mut Body) -> Result<Vec<(Token, f32)>, Error> {
    let read = |token: &str, bias: &Value| {
        let number = bias.as_f64().filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32);
        let problem =
            || format!("must map token ids to numbers from -100 to 100, and {token:.40} does not");
        let bias = number.or((bias == false).then_some(f32::MIN));
        token.parse().ok().zip(bias).ok_or_else(|| Error::invalid("logit_bias", problem()))
    };
    match body.take_value("logit_bias") {
        Value::Null => Ok(Vec::new()),
        Value::Object(all) => all.iter().map(|(token, bias)| read(token, bias)).collect(),
        Value::Array(pairs) => {
            pairs.iter().map(|pair| read(&pair[0].to_string(), &pair[1])).collect()
        }
        _ => Err(Error::invalid("logit_bias", "must map token ids to numbers")),
    }
}
