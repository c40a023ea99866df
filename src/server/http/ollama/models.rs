//! Ollama's routes about models, apart from pulling.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::wire::{Details, Model, Models, Running, Shown};
use crate::server::http::app::Shared;
use crate::server::http::body::Body;
use crate::server::pool::Chosen;
use crate::shared::llama::EVO2;
use crate::shared::protocol::{Defaults, Error, ErrorKind, Settings};

/// Clients turn features on by Ollama's version, so this is the one whose API is spoken here.
const SPOKEN_VERSION: &str = "0.13.4";

pub async fn version() -> Json<Value> {
    Json(json!({"version": SPOKEN_VERSION, "longwick_version": env!("CARGO_PKG_VERSION")}))
}

pub async fn tags(app: Shared) -> Json<Models> {
    Json(Models { models: join_all(app.pool.choices().iter().map(describe)).await })
}

pub async fn loaded(app: Shared) -> Json<Models> {
    const NEVER: Duration = Duration::from_secs(100 * 365 * 86_400);
    let mut models = Vec::new();
    let mut choices = app.pool.choices();
    choices.dedup_by(|adapter, own| Arc::ptr_eq(adapter, own));
    for model in &choices {
        let Some(info) = model.worker().and(model.info()) else { continue };
        let expiry = SystemTime::now() + app.pool.time_left(model).unwrap_or(NEVER).min(NEVER);
        let running = Running {
            size_vram: info.gpu_bytes,
            context_length: info.context_tokens,
            expires_at: timestamp(expiry),
        };
        models.push(Model {
            size: info.host_bytes + info.gpu_bytes,
            running: Some(running),
            ..describe(model).await
        });
    }
    Json(Models { models })
}

/// Editors ask this of every model when they start, so nothing is loaded for it. What only loading
/// tells for certain is taken from the header until then.
pub async fn show(app: Shared, mut body: Body) -> Result<Json<Shown>, Error> {
    let model = &app.pool.find(named(&mut body)?.as_deref())?;
    let header = model.header().await;
    let info = model.info();
    let template = model.settings.chat_template.as_ref().unwrap_or(&header.chat_template);
    let (generates, infills, thinks, context) = match &info {
        Some(info) => (info.generates, info.infills, info.thinks, info.context_tokens),
        None => (
            header.generates,
            header.infills,
            ["<think>", "[THINK]", "<|channel", "enable_thinking"]
                .iter()
                .any(|sign| template.contains(sign)),
            model.settings.ctx_size.unwrap_or(header.trained_context_tokens),
        ),
    };
    let abilities = [
        ("completion", generates),
        ("tools", generates && header.architecture != EVO2),
        ("insert", infills),
        ("thinking", thinks),
        ("vision", model.sees()),
        ("embedding", header.embeds && !header.ranks),
        ("reranking", header.ranks),
        ("transcription", header.transcribes()),
    ];
    let Model { modified_at, details, size, .. } = describe(model).await;
    let family = &header.architecture;
    Ok(Json(Shown {
        size,
        modified_at,
        details,
        template: info.map_or_else(|| template.clone(), |info| info.chat_template.clone()),
        system: model.settings.defaults.system.clone(),
        parameters: parameters(&model.settings),
        settings: placement(&model.settings),
        capabilities: abilities.into_iter().filter_map(|(name, has)| has.then_some(name)).collect(),
        model_info: json!({
            "general.architecture": family,
            "general.basename": model.name,
            "general.parameter_count": header.parameters,
            format!("{family}.context_length"): context,
            format!("{family}.embedding_length"): header.embedding_width,
        }),
    }))
}

pub async fn refuse_deleting() -> Error {
    Error::new(
        ErrorKind::Forbidden,
        "no client can delete a model; run `longwick rm MODEL` on the server's machine",
    )
}

pub async fn refuse_making() -> Error {
    Error::new(
        ErrorKind::Forbidden,
        "a model gets another name or other settings by an entry in the server's models.toml",
    )
}

/// Older clients call the field `name`.
pub(super) fn named(body: &mut Body) -> Result<Option<String>, Error> {
    Ok(body.take::<String>("model")?.filter(|name| !name.is_empty()).or(body.take("name")?))
}

/// As a Modelfile has them, one to a line.
fn parameters(settings: &Settings) -> Option<String> {
    let Defaults { sampling, seed, max_tokens, stop, .. } = &settings.defaults;
    let counts = json!({"num_ctx": settings.ctx_size, "num_predict": max_tokens, "seed": seed});
    // By way of text, since 0.6 as an f32 would show as 0.6000000238418579.
    let sampling: Value = serde_json::from_str(&serde_json::to_string(sampling).ok()?).ok()?;
    let given = counts
        .as_object()?
        .iter()
        .chain(sampling.as_object()?)
        .filter(|(_, value)| !value.is_null());
    let stops = stop.iter().map(|stop| format!("stop {}", json!(stop)));
    let lines: Vec<_> = given.map(|(name, value)| format!("{name} {value}")).chain(stops).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

fn placement(settings: &Settings) -> Value {
    let Settings { compute, parallel, gpu_layers, cpu_moe_layers, speculation, .. } = settings;
    json!({
        "kv_type": compute.kv_type,
        "flash_attn": compute.flash_attention,
        "threads": compute.threads,
        "parallel": parallel,
        "gpu_layers": gpu_layers,
        "n_cpu_moe": cpu_moe_layers,
        "speculate": speculation.mode,
    })
}

/// Clients use it only to tell models apart.
pub fn digest(name: &str, weights: &[PathBuf]) -> String {
    let (size, modified) = stamp(weights);
    blake3::hash(format!("{name} {size} {modified:?}").as_bytes()).to_string()
}

fn stamp(weights: &[PathBuf]) -> (u64, SystemTime) {
    let files: Vec<_> = weights.iter().filter_map(|part| part.metadata().ok()).collect();
    let modified = files.iter().filter_map(|file| file.modified().ok()).max();
    (files.iter().map(|file| file.len()).sum(), modified.unwrap_or(SystemTime::UNIX_EPOCH))
}

async fn describe(model: &Chosen) -> Model {
    let (size, modified) = stamp(&model.settings.weights);
    let header = model.header().await;
    let parameter_size = match header.parameters {
        0 => String::new(),
        count @ ..1_000_000_000 => format!("{:.0}M", count as f64 / 1e6),
        count => format!("{:.1}B", count as f64 / 1e9),
    };
    Model {
        name: model.name.clone(),
        model: model.name.clone(),
        modified_at: timestamp(modified),
        size,
        digest: digest(&model.name, &model.settings.weights),
        aliases: model.aliases().into(),
        details: Details {
            parent_model: "",
            format: "gguf",
            family: header.architecture.clone(),
            families: [header.architecture.clone()],
            parameter_size,
            quantization_level: header.quantization.clone(),
        },
        running: None,
    }
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}
