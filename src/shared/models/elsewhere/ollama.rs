//! Ollama's store: a manifest for each name, whose layers are blobs under their digests.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Foreign, Store};
use crate::shared::files;
use crate::shared::models::catalogue::Flag;
use crate::shared::paths::{expand, variable};

/// Where its installer for Linux has the service keep them.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";
/// A Modelfile's parameters, and our flags for them. The rest are for Ollama's own placing of layers,
/// or for samplers that it has dropped.
const PARAMETERS: [(&str, &str); 12] = [
    ("num_ctx", "ctx_size"),
    ("num_predict", "max_tokens"),
    ("seed", "seed"),
    ("stop", "stop"),
    ("temperature", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repeat_penalty", "repeat_penalty"),
    ("repeat_last_n", "repeat_last_n"),
    ("presence_penalty", "presence_penalty"),
    ("frequency_penalty", "frequency_penalty"),
];

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

pub fn list() -> Vec<Foreign> {
    let roots = match variable("OLLAMA_MODELS") {
        Some(root) => vec![expand(&root)],
        None => vec![expand("~/.ollama/models"), SERVICE_STORE.into()],
    };
    let in_root = |root: &PathBuf| {
        let manifests = std::path::absolute(root.join("manifests")).unwrap_or_default();
        let files = files::walk(&manifests, 4).into_iter();
        files.filter_map(move |file| model(file.strip_prefix(&manifests).ok()?.to_str()?, &file))
    };
    roots.iter().flat_map(in_root).collect()
}

fn model(path: &str, manifest: &Path) -> Option<Foreign> {
    let (full, tag) = path.rsplit_once('/')?;
    let is_model = full.matches('/').count() == 2 && !tag.starts_with('.');
    let short = full.trim_start_matches("registry.ollama.ai/").trim_start_matches("library/");
    let mut aliases = vec![format!("{full}:{tag}")];
    aliases.extend((tag == "latest").then(|| short.to_owned()));
    let name = format!("{short}:{tag}");
    let file = manifest.into();
    is_model.then_some(Foreign { store: Store::Ollama, name, aliases, file })
}

pub fn read(model: &Foreign) -> Result<(Vec<PathBuf>, Vec<Flag>)> {
    let name = &model.name;
    let manifest = files::read_json::<Manifest>(&model.file)?;
    let blobs = model.file.ancestors().nth(5).context("a manifest lies in a store")?.join("blobs");
    let layer = |kind: &str| {
        let kind = format!("application/vnd.ollama.image.{kind}");
        let layer = manifest.layers.iter().flatten().find(|layer| layer.media_type == kind)?;
        Some(blobs.join(layer.digest.replace([':', '/'], "-")))
    };
    let weights = layer("model").with_context(|| {
        format!("only Ollama can run {name}, which has no GGUF here; get one with `longwick pull OWNER/REPO`")
    })?;
    ensure!(weights.is_file(), "the weights of {name} are missing; run `ollama pull {name}`");

    let flag =
        |key: &str, values| Flag { key: key.into(), values, origin: format!("Ollama's {name}") };
    let mut flags = Vec::new();
    if let Some(system) = layer("system") {
        flags.push(flag("system", vec![files::read_text(&system)?]));
    }
    flags.extend(layer("adapter").map(|file| flag("lora", vec![format!("={}", file.display())])));
    flags.extend(layer("projector").map(|file| flag("mmproj", vec![file.display().to_string()])));
    let given = layer("params").map(|file| files::read_json::<Map<String, Value>>(&file));
    let given = given.transpose()?.unwrap_or_default();
    for (theirs, ours) in PARAMETERS {
        let Some(value) = given.get(theirs) else { continue };
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let is_unset =
            |value: &&Value| *value == "" || (theirs == "num_ctx" && value.as_i64() < Some(2));
        flags.push(flag(ours, values.iter().filter(|value| !is_unset(value)).map(text).collect()));
    }
    Ok((vec![weights], flags))
}
