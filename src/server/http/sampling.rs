//! The sampler's settings, which every dialect takes under the same names.

use serde::Deserialize;
use serde_json::Value;

use super::body::Body;
use crate::shared::protocol::{Error, PromptPart, Request, Sampling};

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
    let stages = body.take::<Vec<String>>("samplers")?.unwrap_or_default();
    Sampling::check_stages(&stages)?;
    sampling.keep_only(&stages);
    sampling.check().map(|()| sampling)
}

/// OpenAI's map, or llama-server's list of pairs, in which `false` forbids a token. A text stands
/// for each of its tokens.
pub fn read_bias(body: &mut Body, request: &mut Request) -> Result<(), Error> {
    const MAX_TEXT_BYTES: usize = 1 << 20;
    let refuse = |problem: &str| Err(Error::invalid("logit_bias", problem));
    let pairs: Vec<_> = match body.take_value("logit_bias") {
        Value::Null => Vec::new(),
        Value::Object(all) => {
            let key = |key: String| key.parse::<i64>().map_or(Value::String(key), Value::from);
            all.into_iter().map(|(token, bias)| (key(token), bias)).collect()
        }
        Value::Array(pairs) => {
            pairs.iter().map(|pair| (pair[0].clone(), pair[1].clone())).collect()
        }
        _ => return refuse("must map token ids or texts to numbers"),
    };
    for (key, bias) in pairs {
        let number = bias.as_f64().filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32);
        match (PromptPart::deserialize(&key), number.or((bias == false).then_some(f32::MIN))) {
            (Ok(PromptPart::Token(token)), Some(bias)) => request.logit_bias.push((token, bias)),
            (Ok(PromptPart::Text(text)), Some(bias)) => request.text_bias.push((text, bias)),
            _ => {
                return refuse(&format!(
                    "must map token ids or texts to numbers from -100 to 100, and {:.40} does not",
                    key.to_string()
                ));
            }
        }
    }
    match request.text_bias.iter().map(|(text, _)| text.len()).sum() {
        ..=MAX_TEXT_BYTES => Ok(()),
        _ => refuse("its texts may have 1 MiB together"),
    }
}
