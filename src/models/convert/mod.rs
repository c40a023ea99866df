//! Converts a safetensors model to GGUF, a row at a time. What would come out only nearly right is
//! refused, since a model that is slightly wrong still writes fluent text.

mod architecture;
mod bert;
mod config;
mod idefics3;
mod llama;
mod quant;
mod recipe;
mod tokenizer;
mod weights;
mod wordpiece;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use tracing::info;

pub use self::quant::Quant;
use self::recipe::Recipe;
use super::gguf;
use crate::files;
use crate::llama::quantize;

/// Where `convert` puts the projector of a model that sees.
pub fn projector_of(model: &Path) -> PathBuf {
    model.with_extension("projector")
}

/// For the model and any projector, the header that `convert` would write, and the size of the data
/// after it. This needs no weights, and checks all that can be checked without them.
pub fn outline(folder: &Path, quant: Quant) -> Result<Vec<(Vec<u8>, u64)>> {
    let of = |(recipe, quant): (Recipe, Quant)| {
        let tensors = weights::outlines(&recipe)?;
        Ok(gguf::header(&recipe.metadata, &tensors, |tensor| quant.storage(tensor, &recipe)))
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
    let tensors = weights::tensors(&mut recipe, folder).map_err(refusal)?;
    let unquantised = if quant == Quant::F16 { to.to_owned() } else { to.with_extension("f16") };
    let written =
        gguf::write(&unquantised, &recipe.metadata, &tensors).map_err(|error| match error.kind() {
            std::io::ErrorKind::Other => refusal(error.into()),
            _ => anyhow!("cannot write {}: {error}", unquantised.display()),
        });
    if quant == Quant::F16 {
        return written;
    }
    let quantised =
        written.and_then(|()| quantize(&unquantised, to, quant as u32).context("cannot quantise"));
    _ = fs::remove_file(unquantised);
    quantised
}

/// The model's, and then that of any projector, which is not quantised.
fn recipes(folder: &Path, quant: Quant) -> Result<impl Iterator<Item = (Recipe, Quant)>> {
    let config: serde_json::Value = files::read_json(&folder.join("config.json"))?;
    let recipes = match config["model_type"].as_str() {
        Some("bert") => vec![bert::recipe(folder, &config)?],
        Some("idefics3" | "smolvlm") => idefics3::recipes(folder, &config)?,
        _ => vec![llama::recipe(folder, config)?],
    };
    Ok(recipes.into_iter().zip([quant, Quant::F16]))
}

fn refusal(reason: anyhow::Error) -> anyhow::Error {
    anyhow!(
        "this model cannot be converted exactly: {reason:#}. Use a GGUF of it instead; search for \
         its name at https://huggingface.co/models?library=gguf"
    )
}
