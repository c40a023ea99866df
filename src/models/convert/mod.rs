//! Converts a safetensors model to GGUF, a row at a time. What would come out only nearly right is
//! refused, since a model that is slightly wrong still writes fluent text.

mod architecture;
mod config;
mod quant;
mod tokenizer;
mod weights;

use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow};
use tracing::info;

use self::config::{Config, Metadata};
pub use self::quant::Quant;
use super::gguf;
use crate::llama;

/// The header that `convert` would write, and the size of the data after it. This needs no weights,
/// and checks all that can be checked without them.
pub fn outline(folder: &Path, quant: Quant) -> Result<(Vec<u8>, u64)> {
    let (config, metadata) = describe(folder).map_err(refusal)?;
    let tensors = weights::outlines(&config).map_err(refusal)?;
    Ok(gguf::header(&metadata, &tensors, |tensor| quant.storage(tensor, &config)))
}

/// The most disk that `convert` takes.
pub fn disk_bytes(folder: &Path, quant: Quant) -> Result<u64> {
    let unquantised = if quant == Quant::F16 { 0 } else { outline(folder, Quant::F16)?.1 };
    Ok(unquantised + outline(folder, quant)?.1)
}

pub fn convert(folder: &Path, quant: Quant, to: &Path) -> Result<()> {
    let (config, metadata) = describe(folder).map_err(refusal)?;
    info!("converting to GGUF ({})", quant.name());
    let tensors = weights::tensors(&config, folder).map_err(refusal)?;
    let unquantised = if quant == Quant::F16 { to.to_owned() } else { to.with_extension("f16") };
    let written =
        gguf::write(&unquantised, &metadata, &tensors).map_err(|error| match error.kind() {
            std::io::ErrorKind::Other => refusal(error.into()),
            _ => anyhow!("cannot write {}: {error}", unquantised.display()),
        });
    if quant == Quant::F16 {
        return written;
    }
    let quantised = written
        .and_then(|()| llama::quantize(&unquantised, to, quant as u32).context("cannot quantise"));
    _ = fs::remove_file(unquantised);
    quantised
}

fn describe(folder: &Path) -> Result<(Config, Metadata)> {
    let config = Config::read(folder)?;
    let mut metadata = config.metadata();
    metadata.extend(tokenizer::metadata(folder, &config)?);
    Ok((config, metadata))
}

fn refusal(reason: anyhow::Error) -> anyhow::Error {
    anyhow!(
        "this model cannot be converted exactly: {reason:#}. Use a GGUF of it instead; search for \
         its name at https://huggingface.co/models?library=gguf"
    )
}
