//! Converts a safetensors model to GGUF, a row at a time. What would come out only nearly right is
//! refused, since a model that is slightly wrong still writes fluent text.

mod architecture;
mod bert;
mod config;
mod dna;
mod gpt2;
mod idefics3;
mod llama;
mod quant;
mod recipe;
mod t5;
mod tokenizer;
mod unigram;
mod weights;
mod whisper;
mod wordpiece;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use tracing::info;

pub use self::quant::Quant;
use self::recipe::Recipe;
use super::gguf::{self, Tensor, Value};
use crate::shared::files;
use crate::shared::llama::{Precision, quantize};

#[derive(Debug, thiserror::Error)]
#[error(
    "Evo2 cannot be served: its Hyena layers need operators that ggml lacks. Carbon and GENERator are DNA models that can"
)]
pub struct Evo2;

/// Where `convert` puts the projector of a model that sees.
pub fn projector_of(model: &Path) -> PathBuf {
    model.with_extension("projector")
}

/// For the model and any projector, the header that `convert` would write, and the size of the data
/// after it. This needs no weights, and checks all that can be checked without them.
pub fn outline(folder: &Path, quant: Quant) -> Result<Vec<(Vec<u8>, u64)>> {
    let of = |(recipe, quant): (Recipe, Quant)| {
        let tensors = weights::outlines(&recipe)?;
        Ok(gguf::header(&recipe.metadata, &tensors, |tensor| {
            quant.storage(tensor, &tensors, recipe.layers)
        }))
    };
    recipes(folder, quant).and_then(|recipes| recipes.map(of).collect()).map_err(refusal)
}

/// The most disk that `convert` takes.
pub fn disk_bytes(folder: &Path, quant: Quant) -> Result<u64> {
    let unquantised = if quant == Quant::F16 { 0 } else { outline(folder, Quant::F16)?[0].1 };
    Ok(unquantised + outline(folder, quant)?.iter().map(|(_, bytes)| bytes).sum::<u64>())
}

pub fn convert(folder: &Path, quant: Quant, to: &Path) -> Result<()> {
    let recipes = recipes(folder, quant).map_err(refusal)?;
    info!("converting to GGUF ({})", quant.name());
    recipes
        .zip([to, &projector_of(to)])
        .try_for_each(|((recipe, quant), to)| write(recipe, folder, quant, to))
}

fn write(mut recipe: Recipe, folder: &Path, quant: Quant, to: &Path) -> Result<()> {
    let is_direct = quant == Quant::F16 || recipe.is_encoder_decoder();
    let tensors = weights::tensors(&mut recipe, folder).map_err(refusal)?;
    let explain = |path: &Path, error: std::io::Error| match error.kind() {
        std::io::ErrorKind::Other => refusal(error.into()),
        _ => anyhow!("cannot write {}: {error}", path.display()),
    };
    if is_direct {
        let file_type = recipe.metadata.iter_mut().filter(|(key, _)| key == "general.file_type");
        file_type.for_each(|(_, value)| *value = Value::U32(quant as u32));
        let storage = |tensor: &Tensor| quant.storage(tensor, &tensors, recipe.layers);
        let encode = |tensor: &Tensor, row: &[f32]| {
            let plain = tensor.encode(row)?;
            let wanted = storage(tensor);
            let precision =
                if wanted.block_values > 1 { Precision::with_id(wanted.id) } else { None };
            Ok(precision.map_or(plain, |precision| precision.narrow(row)))
        };
        return gguf::write_encoded(to, &recipe.metadata, &tensors, storage, encode)
            .map_err(|error| explain(to, error));
    }
    let unquantised = to.with_extension("f16");
    let quantised = gguf::write(&unquantised, &recipe.metadata, &tensors)
        .map_err(|error| explain(&unquantised, error))
        .and_then(|()| quantize(&unquantised, to, quant as u32).context("cannot quantise"));
    _ = fs::remove_file(unquantised);
    quantised
}

/// The model's, and then that of any projector, which is not quantised.
fn recipes(folder: &Path, quant: Quant) -> Result<impl Iterator<Item = (Recipe, Quant)>> {
    let config: serde_json::Value = files::read_json(&folder.join("config.json"))?;
    let recipes = match config["model_type"].as_str() {
        Some("bert") => vec![bert::recipe(folder, &config)?],
        Some("idefics3" | "smolvlm") => idefics3::recipes(folder, &config)?,
        Some("gpt2") => vec![gpt2::gpt2(folder, &config)?],
        Some("opt") => vec![gpt2::opt(folder, &config)?],
        Some("codegen") => vec![gpt2::codegen(folder, &config)?],
        Some("t5") => vec![t5::recipe(folder, &config)?],
        Some("whisper") => vec![whisper::recipe(folder, &config)?],
        _ if is_evo2(&format!("{} {}", config["model_type"], config["architectures"])) => {
            return Err(Evo2.into());
        }
        _ => vec![llama::recipe(folder, config)?],
    };
    Ok(recipes.into_iter().zip([quant, Quant::F16]))
}

pub fn is_evo2(name: &str) -> bool {
    let name = name.to_lowercase().replace(['-', '_'], "");
    name.contains("evo2") || name.contains("stripedhyena")
}

fn refusal(reason: anyhow::Error) -> anyhow::Error {
    if reason.is::<Evo2>() {
        return reason;
    }
    anyhow!(
        "this model cannot be converted exactly: {reason:#}. Use a GGUF of it instead; search for \
         its name at https://huggingface.co/models?library=gguf"
    )
}
