//! Ollama's store: a manifest for each name, whose layers are blobs under their digests.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Foreign, Store};
use crate::shared::files;
use crate::shared::llama::Header;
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

/// Families that Ollama lays out in its own way: the size that `latest` means, and the repository
/// of their GGUFs around the size.
const REPOSITORIES: [(&str, &str, &str, &str); 6] = [
    ("gemma3", "4b", "ggml-org/gemma-3-", "-it-GGUF"),
    ("gemma4", "e4b", "ggml-org/gemma-4-", "-it-GGUF"),
    ("gpt-oss", "20b", "ggml-org/gpt-oss-", "-GGUF"),
    ("qwen3.5", "9b", "unsloth/Qwen3.5-", "-GGUF"),
    ("qwen3.6", "35b", "unsloth/Qwen3.6-", "-GGUF"),
    ("qwen3.8", "27b", "ggml-org/Qwen3.8-", "-GGUF"),
];
/// A mixture's repository also names its active weights.
const MIXTURES: [(&str, &str); 3] = [("26B", "26B-A4B"), ("35B", "35B-A3B"), ("122B", "122B-A10B")];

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

fn repository_of(name: &str) -> Option<String> {
    let (family, tag) = name.split_once(':')?;
    let (_, usual, before, after) = REPOSITORIES.iter().find(|(known, ..)| *known == family)?;
    let size = tag.split('-').next().filter(|&size| size != "latest").unwrap_or(usual);
    let size =
        if ["gemma3", "gpt-oss"].contains(&family) { size.into() } else { size.to_uppercase() };
    let mixture = MIXTURES.iter().find(|(short, _)| *short == size);
    Some(format!("{before}{}{after}", mixture.map_or(size.as_str(), |(_, whole)| whole)))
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
    ensure!(
        !Header::read(std::slice::from_ref(&weights)).is_ok_and(|header| header.has_ollamas_layout),
        "only Ollama can load its file of {name}; get the same model's GGUF with `longwick pull {}`",
        repository_of(name).as_deref().unwrap_or("OWNER/REPO")
    );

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
