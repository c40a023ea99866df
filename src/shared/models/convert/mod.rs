//! Converts a model to GGUF, a row at a time. What would come out only nearly right is refused, since
//! a model that is slightly wrong still writes fluent text.
//!
//! A model's *origin* is a folder of safetensors, or for Evo2 a file of PyTorch's.

mod architecture;
mod bert;
mod config;
mod dna;
mod evo2;
mod gpt2;
mod idefics3;
mod llama;
mod pytorch;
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

use anyhow::{Context as _, Result, anyhow, bail};
use tracing::info;

pub use self::pytorch::is_pytorch;
pub use self::quant::Quant;
use self::recipe::Recipe;
use super::gguf::{self, Tensor, Value};
use crate::shared::files;
use crate::shared::llama::{Header, Precision, quantize};

/// Where `convert` puts the projector of a model that sees.
pub fn projector_of(model: &Path) -> PathBuf {
    model.with_extension("projector")
}

/// For the model and any projector, the header that `convert` would write, and the size of the data
/// after it. This needs no weights, and checks all that can be checked without them.
pub fn outline(origin: &Path, quant: Quant) -> Result<Vec<(Vec<u8>, u64)>> {
    let of = |(recipe, quant): (Recipe, Quant)| {
        let tensors = weights::outlines(&recipe)?;
        Ok(gguf::header(&recipe.metadata, &tensors, |tensor| {
            quant.storage(tensor, &tensors, recipe.layers)
        }))
    };
    let outlines = recipes(origin, quant).and_then(|recipes| recipes.map(of).collect());
    outlines.map_err(|error| refusal(origin, error))
}

/// The most disk that `convert` takes.
pub fn disk_bytes(origin: &Path, quant: Quant) -> Result<u64> {
    let is_direct = quant == Quant::F16 || is_pytorch(origin);
    let unquantised = if is_direct { 0 } else { outline(origin, Quant::F16)?[0].1 };
    Ok(unquantised + outline(origin, quant)?.iter().map(|(_, bytes)| bytes).sum::<u64>())
}

/// Whether it names the file of a published Evo2. It is an error if that one cannot be served.
pub fn is_published_evo2(name: &str) -> Result<bool> {
    Ok(evo2::Published::named(Path::new(name))?.is_some())
}

/// Fails if only the user can know how this Evo2's RoPE is scaled.
pub fn check_rope_is_known(file: &Path) -> Result<()> {
    evo2::check_rope_is_known(file).map_err(|error| refusal(file, error))
}

/// The same for one whose file is gone, from the `weights` that were made of it.
pub fn check_converted_rope(file: &Path, weights: &[PathBuf]) -> Result<()> {
    let checked =
        Header::read(weights).and_then(|header| evo2::check_converted_rope(file, &header));
    checked.map_err(|error| refusal(file, error))
}

pub fn convert(origin: &Path, quant: Quant, to: &Path) -> Result<()> {
    let recipes = recipes(origin, quant).map_err(|error| refusal(origin, error))?;
    info!("converting to GGUF ({})", quant.name());
    recipes
        .zip([to, &projector_of(to)])
        .try_for_each(|((recipe, quant), to)| write(recipe, origin, quant, to))
}

fn write(mut recipe: Recipe, origin: &Path, quant: Quant, to: &Path) -> Result<()> {
    let is_direct = quant == Quant::F16 || recipe.is_quantised_here();
    let tensors = weights::tensors(&mut recipe, origin).map_err(|error| refusal(origin, error))?;
    let explain = |path: &Path, error: std::io::Error| match error.kind() {
        std::io::ErrorKind::Other => refusal(origin, error.into()),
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
fn recipes(origin: &Path, quant: Quant) -> Result<impl Iterator<Item = (Recipe, Quant)>> {
    let recipes = if is_pytorch(origin) { vec![evo2::recipe(origin)?] } else { in_folder(origin)? };
    Ok(recipes.into_iter().zip([quant, Quant::F16]))
}

fn in_folder(folder: &Path) -> Result<Vec<Recipe>> {
    let config: serde_json::Value = files::read_json(&folder.join("config.json"))?;
    Ok(match config["model_type"].as_str() {
        Some("bert") => vec![bert::recipe(folder, &config)?],
        Some("idefics3" | "smolvlm") => idefics3::recipes(folder, &config)?,
        Some("gpt2") => vec![gpt2::gpt2(folder, &config)?],
        Some("opt") => vec![gpt2::opt(folder, &config)?],
        Some("codegen") => vec![gpt2::codegen(folder, &config)?],
        Some("t5") => vec![t5::recipe(folder, &config)?],
        Some("whisper") => vec![whisper::recipe(folder, &config)?],
        Some("evo2" | "stripedhyena2") => bail!("Evo2 converts only from its published .pt file"),
        _ => vec![llama::recipe(folder, config)?],
    })
}

fn refusal(origin: &Path, reason: anyhow::Error) -> anyhow::Error {
    if is_pytorch(origin) {
        return anyhow!("cannot use {}: {reason:#}", origin.display());
    }
    anyhow!(
        "this model cannot be converted exactly: {reason:#}. Use a GGUF of it instead; search for \
         its name at https://huggingface.co/models?library=gguf"
    )
}
