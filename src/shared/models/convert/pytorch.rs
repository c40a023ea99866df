//! Opens a file that `torch.save` wrote. Such a file is a pickle, which may name any Python function
//! for its reader to call. This reader calls none.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context as _, Result, bail};
use pytorch_reader::{PickleValue, PytorchReader, Tensor};

/// Tensors, and what Transformer Engine stores beside them.
const DATA: [&str; 3] = ["torch.Tensor", "_io.BytesIO", "_codecs.encode"];
const TRANSFORMER_ENGINE: &str = "transformer_engine.common.recipe.";

/// By its name, so it need not exist.
pub fn is_pytorch(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    (extension == "pt" || extension == "pth") && !path.is_dir()
}

/// Their values are read only when they are asked for.
pub fn tensors(file: &Path) -> Result<HashMap<String, Tensor>> {
    const DAMAGED: &str = "it is damaged, or is not a file of PyTorch's";
    let mut left = vec![PytorchReader::read_pickle_data(file, None).context(DAMAGED)?];
    while let Some(value) = left.pop() {
        match value {
            PickleValue::List(items) => left.extend(items),
            PickleValue::Dict(fields) => left.extend(fields.into_values()),
            PickleValue::Unsupported(name) if !is_data(&name) => {
                bail!(
                    "it holds code: it would have Python call {:.100}, which was not done",
                    name.escape_debug().to_string()
                )
            }
            _ => {}
        }
    }
    Ok(PytorchReader::new(file).context(DAMAGED)?.into_tensors())
}

fn is_data(name: &str) -> bool {
    DATA.contains(&name) || name.starts_with(TRANSFORMER_ENGINE)
}
